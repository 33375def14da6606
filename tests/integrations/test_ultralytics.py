"""The assigner and the criterion against ultralytics' own."""

import copy
import functools
import io
import math
import pickle

import pytest
import torch

pytest.importorskip("ultralytics")

from ultralytics import YOLO
from ultralytics.utils import loss as stock_losses
from ultralytics.utils import tal

import iou_ext
from bench import yolo_inputs
from bench.operator_log import OperatorLog
from bench.yolo_inputs import make_grid, make_head_outputs, make_labels, make_predictions
from iou_ext.integrations.ultralytics.criterion import FusedCriterion
from tests.support import forbid_host_sync

CLASS_COUNT = 5
MODEL_NAMES = ["yolo11n", "yolo26n", "yolo11n-obb", "yolo26n-obb"]
SCENES = {
    "ordinary": ([9, 0, 4], {"side_range": (20, 150)}),
    "crowded": ([150, 90], {"side_range": (16, 80)}),
    "tiny": ([25, 25], {"side_range": (1.5, 14)}),
    "thin": ([6, 7], {"side_range": (50, 110), "max_aspect_ratio": 60}),
    "empty": ([0, 0], {}),
}
GRID = make_grid(160, 576)


@pytest.fixture(scope="module")
def get_model():
    """Returns a fresh shallow copy of a model that is built once."""
    models = {}

    def get(name, device="cpu"):
        if (name, device) not in models:
            with torch.random.fork_rng():
                models[name, device] = yolo_inputs.make_model(name, CLASS_COUNT).to(device)
        model = copy.copy(models[name, device])
        model.args = copy.copy(model.args)
        return model

    return get


def make_scene(name, scene="ordinary", is_trained=True, device="cpu"):
    """The labels, and the outputs of each of the model's heads."""
    counts, options = SCENES[scene]
    labels = make_labels(counts, GRID, CLASS_COUNT, is_oriented="obb" in name, **options)
    bin_count, head_count = (1, 2) if "26" in name else (16, 1)
    heads = [
        make_head_outputs(labels, len(counts), GRID, bin_count, CLASS_COUNT, is_trained=is_trained)
        for _ in range(head_count)
    ]
    return labels, [{key: value.to(device) for key, value in head.items()} for head in heads]


def run_criterion(model, labels, heads):
    """The loss, the logged terms, and the gradient for every head output."""
    heads = [
        {key: value.detach().requires_grad_() for key, value in head.items()} for head in heads
    ]
    loss, logged = model.loss(labels, make_predictions(heads, GRID))
    leaves = [leaf for head in heads for leaf in head.values()]
    weights = torch.arange(1, len(loss) + 1, device=loss.device)
    grads = torch.autograd.grad((loss * weights).sum(), leaves, materialize_grads=True)
    return loss.detach(), logged, grads


def assert_same_training(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-3, atol=1e-7)
    assert list(actual[1]) == list(expected[1])
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=1e-7)
    for actual_grad, expected_grad in zip(actual[2], expected[2], strict=True):
        scale = expected_grad.abs().max().item()
        torch.testing.assert_close(actual_grad, expected_grad, rtol=1e-3, atol=1e-3 * scale)


@pytest.mark.parametrize("is_trained", [False, True], ids=["untrained", "trained"])
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_assignments_equal_the_stock_assigner(name, scene, is_trained, kernel_device):
    labels, (head, *_) = make_scene(name, scene, is_trained, kernel_device)
    arguments = yolo_inputs.make_assigner_arguments(
        labels, head, make_grid(160, 576, kernel_device)
    )
    if "obb" not in name:
        arguments["pred"][:, ::7] = arguments["pred"][:, ::7].roll(2, -1)  # inverted
    limits = {"top_k": 7, "max_per_target": 1} if "26" in name else {}
    assign = yolo_inputs.make_stock_assigner("obb" in name, head["boxes"].shape[1] // 4, **limits)
    _, _, dense_scores, is_foreground, index = assign(**arguments)
    score = dense_scores.sum(-1)

    actual = iou_ext.assign_task_aligned(**arguments, **limits)
    # The stock top-k also claims anchors whose metric is 0, which get a score of 0.
    expected_index = torch.where(is_foreground & (score > 0), index.long(), -1)
    assert torch.equal(actual.index, expected_index)
    torch.testing.assert_close(actual.score, score, rtol=1e-3, atol=1e-5)
    assert (actual.index >= 0).any() or scene == "empty"


@pytest.mark.parametrize("is_trained", [False, True], ids=["untrained", "trained"])
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_terms_and_gradients_equal_the_stock_criterion(
    name, scene, is_trained, get_model, device, monkeypatch
):
    if scene == "tiny":
        # For nearly identical tiny boxes, float32 and the epsilon cost the stock ProbIoU 3 digits.
        probiou = functools.partial(stock_losses.probiou, eps=1e-15)
        monkeypatch.setattr(
            stock_losses,
            "probiou",
            lambda a, b, floor: probiou(a.double(), b.double(), floor=floor),
        )
    inputs = make_scene(name, scene, is_trained, device)
    patched = iou_ext.patch_model(get_model(name, device), verify=False)
    assert_same_training(
        run_criterion(patched, *inputs), run_criterion(get_model(name, device), *inputs)
    )


@pytest.mark.parametrize("name", [*MODEL_NAMES, "yolov8n", "yolov10n", "yolov8n-p2", "yolo26n-p6"])
def test_parameter_gradients_equal_the_stock_model(name, device):
    stock = yolo_inputs.make_model(name, CLASS_COUNT).to(device)
    patched = iou_ext.patch_model(copy.deepcopy(stock))
    grid = make_grid(128, 128)
    batch = make_labels([3, 2], grid, CLASS_COUNT, is_oriented="obb" in name, side_range=(30, 90))
    batch["img"] = torch.rand(2, 3, 128, 128, device=device)
    results = []
    for model in (patched, stock):
        loss, logged = model(batch)
        loss.sum().backward()
        grads = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        results.append((loss.detach(), logged, [torch.cat(grads)]))
    assert isinstance(patched.criterion, FusedCriterion)
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert_same_training(*results)


@pytest.mark.parametrize("name", ["yolo11n-obb", "yolo26n"])
def test_gains_class_weights_and_schedule_set_after_patching(name, get_model):
    inputs = make_scene(name)
    results = []
    for model in (iou_ext.patch_model(get_model(name)), get_model(name)):
        model.args.box, model.args.cls, model.args.dfl, model.args.angle = 2, 3, 0.25, 5
        model.args.epochs = 6
        model.class_weights = torch.linspace(0.5, 2, CLASS_COUNT)
        run_criterion(model, *inputs)
        if name == "yolo26n":
            model.criterion.updates = 2
            model.criterion.update()
        results.append(run_criterion(model, *inputs))
    assert_same_training(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_autocast_gives_the_float32_values(name, dtype, get_model, device):
    labels, heads = make_scene(name, device=device)
    heads = [{key: value.to(dtype) for key, value in head.items()} for head in heads]
    widened = [{key: value.float() for key, value in head.items()} for head in heads]
    model = iou_ext.patch_model(get_model(name, device), verify=False)
    with torch.autocast(device, dtype):
        loss, _, grads = run_criterion(model, labels, heads)
    expected_loss, _, expected_grads = run_criterion(model, labels, widened)
    torch.testing.assert_close(loss, expected_loss)
    torch.testing.assert_close(grads, tuple(grad.to(dtype) for grad in expected_grads))


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_non_finite_box_reaches_the_loss_and_the_gradient(name, get_model, device):
    labels, heads = make_scene(name, device=device)
    heads[0]["boxes"][1, 0, 5] = math.nan  # in the image without targets
    model = iou_ext.patch_model(get_model(name, device), verify=False)
    loss, _, grads = run_criterion(model, labels, heads)
    assert loss.sum().isnan()
    assert grads[0].isnan().any(1).nonzero().tolist() == [[1, 5]]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_fifth_of_the_operators_and_no_host_sync(name, get_model):
    inputs, logs = make_scene(name), []
    for model in (iou_ext.patch_model(get_model(name), verify=False), get_model(name)):
        run_criterion(model, *inputs)
        with OperatorLog() as log:
            run_criterion(model, *inputs)
        logs.append(log)
    patched, stock = logs
    assert len(patched.operators) <= len(stock.operators) / 5
    assert stock.synchronizing
    assert not patched.synchronizing


def test_no_host_sync_on_a_gpu(get_model, gpu):
    model = iou_ext.patch_model(get_model("yolo26n-obb", gpu))
    inputs = make_scene("yolo26n-obb", device=gpu)
    with forbid_host_sync():
        run_criterion(model, *inputs)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("yolo11n", "siou", {}),
        ("yolo11n", "nwd", {"scale": 12.8}),
        ("yolo26n", "mpdiou", {"scale": 600.0}),
        ("yolo26n", "eiou", {"focal_gamma": 0.5, "inner_ratio": 0.8, "power": 2}),
        ("yolo11n-obb", "iou", {}),
        ("yolo26n-obb", "diou", {}),
    ],
)
def test_box_loss_replaces_the_overlap_loss_in_pixels(name, kind, options, get_model, monkeypatch):
    inputs = make_scene(name)
    box_loss = iou_ext.IoULoss(
        kind, fmt="cxcywh_rad" if "obb" in name else "ltrb", reduction="none", **options
    )
    actual = run_criterion(iou_ext.patch_model(get_model(name), box_loss=box_loss), *inputs)

    forward = stock_losses.BboxLoss.forward

    def replace_overlap_loss(self, *arguments):
        _, pred, _, target, scores, normalizer, is_foreground, _, stride = arguments
        scale = torch.cat([stride.expand(-1, 4), torch.ones_like(stride)], 1)[:, : pred.shape[-1]]
        loss = iou_ext.reference.iou_loss(
            pred * scale,
            target * scale,
            kind,
            fmt="cxcywh_rad" if "obb" in name else "xyxy",
            weight=scores.sum(-1),
            mask=is_foreground,
            normalizer=normalizer,
            **options,
        )
        return loss, forward(self, *arguments)[1]

    monkeypatch.setattr(stock_losses.BboxLoss, "forward", replace_overlap_loss)
    assert_same_training(actual, run_criterion(get_model(name), *inputs))


def test_wise_iou_mean_moves_once_a_step_and_not_in_validation(get_model, device):
    labels, heads = make_scene("yolo26n", device=device)
    means = []
    for momentum in (1.0, 0.25):
        box_loss = iou_ext.WiseIoULoss(momentum=momentum)
        model = iou_ext.patch_model(get_model("yolo26n", device), box_loss=box_loss, verify=True)
        model.loss(labels, (None, make_predictions(heads, GRID)))
        assert box_loss.mean_iou_loss == 1
        run_criterion(model, labels, heads)
        assert box_loss.mean_iou_loss.device.type == device
        means.append(box_loss.mean_iou_loss.item())
    assert 0 < means[0] < 0.9
    assert means[1] == pytest.approx(0.75 + 0.25 * means[0])


def test_a_box_loss_for_the_wrong_geometry_raises_when_patching(get_model):
    with pytest.raises(ValueError, match="probiou"):
        iou_ext.patch_model(get_model("yolo11n-obb"), box_loss=iou_ext.IoULoss("siou"))


def set_assigner_attribute(name, value):
    def edit(monkeypatch):
        forward = tal.TaskAlignedAssigner.forward
        monkeypatch.setattr(
            tal.TaskAlignedAssigner,
            "forward",
            lambda self, *arguments: (setattr(self, name, value), forward(self, *arguments))[1],
        )

    return edit


def remove_min_stride(monkeypatch):
    widen = tal.TaskAlignedAssigner.widen_thin_boxes
    monkeypatch.setattr(tal.TaskAlignedAssigner, "widen_thin_boxes", lambda *args: widen(*args) * 0)


def change_overlap_loss(monkeypatch):
    bbox_iou = stock_losses.bbox_iou
    monkeypatch.setattr(
        stock_losses, "bbox_iou", lambda a, b, **_: bbox_iou(a, b, False, DIoU=True)
    )


@pytest.mark.parametrize(
    "edit",
    [
        set_assigner_attribute("topk", 13),
        set_assigner_attribute("alpha", 1.0),
        set_assigner_attribute("stride_val", 8),
        set_assigner_attribute("reg_max", 64),
        remove_min_stride,
        change_overlap_loss,
        lambda monkeypatch: monkeypatch.setattr(stock_losses.E2ELoss, "decay", lambda *_: 0.8),
    ],
    ids=["top_k", "alpha", "min_side", "max_side", "min_stride", "overlap_loss", "schedule"],
)
def test_an_edited_criterion_raises(edit, get_model, monkeypatch):
    edit(monkeypatch)
    model = get_model("yolo26n")
    with pytest.raises(RuntimeError, match=r"_loss.*ultralytics 8\.4\..*verify=False"):
        iou_ext.patch_model(model)
    assert not hasattr(model, "criterion")
    assert isinstance(iou_ext.patch_model(model, verify=False).criterion, FusedCriterion)


def test_an_edited_criterion_instance_raises(get_model):
    model = get_model("yolo11n")
    model.criterion = stock_losses.v8DetectionLoss(model, tal_topk=5)
    with pytest.raises(RuntimeError, match="verify=False"):
        iou_ext.patch_model(model)


def test_patching_changes_no_weights_rng_or_other_model():
    model = YOLO("yolo26n.yaml")
    state, rng_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    callback_count = len(model.callbacks["on_pretrain_routine_end"])
    assert iou_ext.patch_model(iou_ext.patch_model(model)) is model
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert len(model.callbacks["on_pretrain_routine_end"]) == callback_count + 1
    assert len(YOLO("yolo11n.yaml").callbacks["on_pretrain_routine_end"]) == callback_count
    with pytest.raises(RuntimeError, match="subprocesses"):
        model.tune()


def test_patching_works_in_inference_mode_and_under_autocast(get_model):
    model, inputs = get_model("yolo26n-obb"), make_scene("yolo26n-obb")
    with torch.inference_mode(), torch.autocast("cpu"):
        iou_ext.patch_model(model)
    assert_same_training(
        run_criterion(model, *inputs), run_criterion(get_model("yolo26n-obb"), *inputs)
    )


def test_a_copy_stays_patched_and_a_pickle_does_not(get_model):
    model = iou_ext.patch_model(get_model("yolo11n"), verify=False)
    duplicate = copy.deepcopy(model)
    duplicate.args.box *= 2
    inputs = make_scene("yolo11n")
    assert isinstance(duplicate.criterion, FusedCriterion)
    assert run_criterion(duplicate, *inputs)[0][0] == 2 * run_criterion(model, *inputs)[0][0]
    torch.save(model, buffer := io.BytesIO())
    assert b"iou_ext" not in buffer.getvalue()
    assert pickle.loads(pickle.dumps(model)).criterion is None


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo11n-pose", "yolo11n-cls"])
def test_other_tasks_raise(name):
    with pytest.raises(TypeError, match="detection and oriented"):
        iou_ext.patch_model(YOLO(f"{name}.yaml"))


def test_labels_of_the_wrong_task_raise(get_model):
    model = iou_ext.patch_model(get_model("yolo11n-obb"), verify=False)
    with pytest.raises(ValueError, match=r"bboxes.*\[N, 5\]"):
        run_criterion(model, make_scene("yolo11n")[0], make_scene("yolo11n-obb")[1])
