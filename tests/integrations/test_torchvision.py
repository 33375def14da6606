"""patch_model on torchvision's real detectors, each compared with an unpatched copy."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn

import iou_ext
from bench.operator_log import OperatorLog
from iou_ext import patch_model
from tests.support import assert_same, assert_within, forbid_host_sync

torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection
AnchorGenerator = detection.anchor_utils.AnchorGenerator
det_utils = detection._utils

CLASS_COUNT = 5
CHANNELS = 64  # with 32, FCOS's group normalization would leave the biases no gradient
IMAGE_SIZE = 128
DENSE_DETECTORS = ["retinanet", "retinanet-giou", "fcos"]
DETECTORS = [*DENSE_DETECTORS, "faster_rcnn"]


class Backbone(nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, CHANNELS, size, size) for size in (8, 16, 32))

    def forward(self, images):
        return {str(index): level(images) for index, level in enumerate(self.levels)}


def make_pooler(size):
    return torchvision.ops.MultiScaleRoIAlign(["0", "1", "2"], size, 1)


def build_detector(name, **options):
    family, _, loss_type = name.partition("-")
    options |= {"min_size": IMAGE_SIZE, "max_size": IMAGE_SIZE}
    anchors = AnchorGenerator(((16, 24), (32, 48), (64, 96)), ((0.5, 1, 2),) * 3)
    if family == "fcos":
        anchors = AnchorGenerator(((8,), (16,), (32,)), ((1,),) * 3)
        return detection.FCOS(Backbone(), CLASS_COUNT, anchor_generator=anchors, **options)
    if family == "retinanet":
        model = detection.RetinaNet(Backbone(), CLASS_COUNT, anchor_generator=anchors, **options)
        model.head.regression_head._loss_type = loss_type or "l1"
        return model
    options |= {
        "rpn_anchor_generator": anchors,
        "rpn_post_nms_top_n_train": 60,
        "rpn_batch_size_per_image": 32,
        "box_batch_size_per_image": 16,
        "box_roi_pool": make_pooler(2),
        "box_head": detection.faster_rcnn.TwoMLPHead(CHANNELS * 4, 1024),
    }
    if family == "mask_rcnn":
        mask_head = nn.Conv2d(CHANNELS, 256, 1)
        options |= {"mask_roi_pool": make_pooler(2), "mask_head": mask_head}
        return detection.MaskRCNN(Backbone(), CLASS_COUNT, **options)
    return detection.FasterRCNN(Backbone(), CLASS_COUNT, **options)


def make_batch(target_counts=(7, 0, 20), device="cpu"):
    images, targets = [], []
    for count in target_counts:
        corner = torch.rand(count, 2) * 60
        boxes = torch.cat([corner, corner + 4 + torch.rand(count, 2) * 64], 1)
        labels = torch.randint(1, CLASS_COUNT, (count,))
        masks = torch.randint(2, (count, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8)
        images.append(torch.rand(3, IMAGE_SIZE, IMAGE_SIZE, device=device))
        target = {"boxes": boxes, "labels": labels, "masks": masks}
        targets.append({key: value.to(device) for key, value in target.items()})
    return images, targets


def run_step(model, batch):
    """The loss terms, each parameter's gradient, and the next random number."""
    torch.manual_seed(1)
    terms = model(*batch)
    parameters = dict(model.named_parameters())
    grads = torch.autograd.grad(sum(terms.values()), [*parameters.values()], materialize_grads=True)
    next_random = torch.rand((), device=batch[0][0].device)
    return terms | dict(zip(parameters, grads, strict=True)) | {"next random number": next_random}


def assert_results_close(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert_within(actual[name], value, tolerance * value.abs().max().item())


def assert_same_step(stock, batch):
    assert_results_close(run_step(patch_model(copy.deepcopy(stock)), batch), run_step(stock, batch))


def capture_loss_arguments(model, batch):
    """The arguments of a dense detector's `compute_loss`, with the head outputs as leaves."""
    recorder = copy.deepcopy(model)
    recorder.compute_loss = lambda *arguments: arguments
    targets, outputs, *rest = recorder(*batch)
    # FCOS's ReLU gives boxes with a side of 0, a non-differentiable point whose gradient it drops.
    outputs["bbox_regression"] = outputs["bbox_regression"] + 0.01
    return targets, {k: v.detach().requires_grad_() for k, v in outputs.items()}, *rest


def differentiate_terms(terms, outputs):
    grads = torch.autograd.grad(sum(terms.values()), [*outputs.values()])
    return terms | {f"gradient of {name}": grad for name, grad in zip(outputs, grads, strict=True)}


@pytest.fixture(autouse=True)
def _disable_tf32():
    """TF32 convolutions would amplify the criteria's rounding differences on a GPU."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("target_counts", [(7, 0, 20), (0, 0), (1,)], ids=str)
@pytest.mark.parametrize(
    "name", [*DETECTORS, "retinanet-smooth_l1", "retinanet-diou", "retinanet-ciou", "mask_rcnn"]
)
def test_a_step_matches_the_stock_model(device, name, target_counts):
    assert_same_step(build_detector(name).to(device), make_batch(target_counts, device))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("retinanet", {"fg_iou_thresh": 0.65, "bg_iou_thresh": 0.2}),
        ("retinanet", {"proposal_matcher": det_utils.Matcher(0.5, 0.5, False)}),
        ("fcos", {"center_sampling_radius": 0.7}),
        ("faster_rcnn", {"rpn_bg_iou_thresh": 0.1, "box_bg_iou_thresh": 0.1}),
    ],
)
def test_constructor_options_keep_working(device, name, options):
    assert_same_step(build_detector(name, **options).to(device), make_batch(device=device))


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_box_coder_options_keep_working(device, name):
    model = build_detector(name).to(device)
    if name == "fcos":
        model.head.box_coder.normalize_by_size = False
    else:
        model.head.regression_head.box_coder = det_utils.BoxCoder((2, 3, 0.5, 0.25), 0.001)
    assert_same_step(model, make_batch(device=device))


@pytest.mark.parametrize("name", DETECTORS)
def test_anchors_that_differ_between_images(name):
    class ShiftedAnchors(AnchorGenerator):
        def forward(self, *inputs):
            return [anchors + 3 * image for image, anchors in enumerate(super().forward(*inputs))]

    model = build_detector(name)
    getattr(model, "rpn", model).anchor_generator.__class__ = ShiftedAnchors
    assert_same_step(model, make_batch())


@pytest.mark.parametrize("name", DETECTORS)
def test_float64_models(name):
    images, targets = make_batch()
    targets = [target | {"boxes": target["boxes"].double()} for target in targets]
    assert_same_step(build_detector(name).double(), ([i.double() for i in images], targets))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_autocast_gives_the_float32_values(device, name, dtype):
    stock = build_detector(name).to(device)
    targets, outputs, anchors, *rest = capture_loss_arguments(stock, make_batch(device=device))
    half = {key: value.detach().to(dtype).requires_grad_() for key, value in outputs.items()}
    full = {key: value.detach().float().requires_grad_() for key, value in half.items()}
    anchors = [image_anchors.to(dtype) for image_anchors in anchors]
    expected = stock.compute_loss(targets, full, [a.float() for a in anchors], *rest)
    with torch.autocast(device, dtype):
        actual = patch_model(stock).compute_loss(targets, half, anchors, *rest)
    assert_results_close(actual, expected)
    assert_results_close(
        differentiate_terms(actual, half),
        differentiate_terms(expected, full),
        torch.finfo(dtype).eps,
    )


@pytest.mark.parametrize("name", DETECTORS)
def test_training_with_autocast_and_a_grad_scaler(device, name):
    model = patch_model(build_detector(name).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler(device, init_scale=16)
    before = copy.deepcopy(model.backbone.levels[0].weight)
    with torch.autocast(device, torch.bfloat16):
        loss = sum(model(*make_batch((3,), device)).values())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert not torch.equal(model.backbone.levels[0].weight, before)


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_the_loss_has_no_data_dependent_operator(name):
    model = build_detector(name)
    arguments = capture_loss_arguments(model, make_batch())
    for is_patched in (False, True):
        if is_patched:
            patch_model(model)
        with OperatorLog() as log:
            sum(model.compute_loss(*arguments).values()).backward()
        assert bool(log.synchronizing) != is_patched, log.synchronizing
    assert torch.ops.aten.index.Tensor not in log.operators


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_the_loss_does_not_synchronize(gpu, name):
    model = build_detector(name).to(gpu)
    arguments = capture_loss_arguments(model, make_batch(device=gpu))
    patch_model(model)
    with forbid_host_sync():
        sum(model.compute_loss(*arguments).values()).backward()


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_nan_is_visible_in_the_foreground_only(device, name):
    stock = build_detector(name).to(device)
    patched = patch_model(copy.deepcopy(stock))
    targets, outputs, *rest = capture_loss_arguments(stock, make_batch(device=device))
    expected = differentiate_terms(stock.compute_loss(targets, outputs, *rest), outputs)
    outputs["bbox_regression"].data[1] = math.nan  # the image without targets
    actual = differentiate_terms(patched.compute_loss(targets, outputs, *rest), outputs)
    assert_results_close(actual, expected)
    outputs["bbox_regression"].data[0] = math.nan
    assert patched.compute_loss(targets, outputs, *rest)["bbox_regression"].isnan()


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_a_label_out_of_range_raises(name):
    images, targets = make_batch()
    targets[0]["labels"][:] = CLASS_COUNT
    with pytest.raises(IndexError, match="label"):
        patch_model(build_detector(name))(images, targets)


@pytest.mark.parametrize("name", ["retinanet-giou", "fcos"])
@pytest.mark.parametrize(
    "options",
    [{"kind": "eiou"}, {"kind": "nwd", "scale": 12.8}, {"kind": "ciou", "power": 3}],
    ids=str,
)
def test_box_loss_replaces_the_overlap_loss(device, monkeypatch, name, options):
    stock = build_detector(name).to(device)
    box_loss = iou_ext.IoULoss(**options, fmt="xywh", reduction="none")  # both are overridden
    patched = patch_model(copy.deepcopy(stock), box_loss=box_loss)
    monkeypatch.setattr(
        detection.fcos if name == "fcos" else det_utils,
        "generalized_box_iou_loss",
        lambda pred, target, **_: iou_ext.reference.iou_loss(
            pred, target, **options, reduction="sum"
        ),
    )
    batch = make_batch(device=device)
    assert_results_close(run_step(patched, batch), run_step(stock, batch))


@pytest.mark.parametrize("name", ["retinanet-giou", "fcos"])
def test_wise_iou_updates_its_mean_once_a_step(device, name):
    model = build_detector(name).to(device)
    keys = list(model.state_dict())
    box_loss = iou_ext.WiseIoULoss(momentum=0.5)
    patch_model(model, box_loss=box_loss)
    assert box_loss.mean_iou_loss == 1
    batch, means = make_batch(device=device), [1.0]
    for _ in range(2):
        model(*batch)
        means.append(box_loss.mean_iou_loss.item())
    assert means[1] < 1
    assert means[1] - means[2] == pytest.approx((means[0] - means[1]) / 2, rel=1e-3)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("name", ["retinanet", "faster_rcnn"])
def test_box_loss_needs_an_overlap_loss(name):
    with pytest.raises(ValueError, match="box_loss replaces a box-overlap loss"):
        patch_model(build_detector(name), box_loss=iou_ext.IoULoss())


def double_the_class_loss(model):
    head = model.head.classification_head
    stock = head.compute_loss
    head.compute_loss = lambda *arguments: 2 * stock(*arguments)


def detach_the_centerness(model):
    stock = model.head.compute_loss
    model.head.compute_loss = lambda targets, outputs, *rest: stock(
        targets, outputs | {"bbox_ctrness": outputs["bbox_ctrness"].detach()}, *rest
    )


def add_a_term(model):
    stock = model.compute_loss
    model.compute_loss = lambda *arguments: stock(*arguments) | {"extra": torch.ones(())}


def use_the_ssd_matcher(model):
    model.roi_heads.proposal_matcher = model.rpn.proposal_matcher = det_utils.SSDMatcher(0.7)


def use_giou_similarity(model):
    model.rpn.box_similarity = torchvision.ops.generalized_box_iou


EDITS = [
    ("retinanet", double_the_class_loss, "the term 'classification' is"),
    ("fcos", detach_the_centerness, "gradient of the term 'bbox_ctrness'"),
    ("faster_rcnn", use_the_ssd_matcher, "anchor labels"),
    ("faster_rcnn", use_giou_similarity, "anchor labels"),
]


@pytest.mark.parametrize(("name", "edit", "message"), [*EDITS, ("fcos", add_a_term, "'extra'")])
def test_an_edited_criterion_is_reported(name, edit, message):
    model = build_detector(name)
    edit(model)
    batch = make_batch()
    expected = run_step(model, batch)
    with pytest.raises(RuntimeError, match=f"{message}.*torchvision 0.*verify=False"):
        patch_model(model)
    assert_results_close(run_step(model, batch), expected, 0)


@pytest.mark.parametrize(("name", "edit", "message"), EDITS)
def test_an_edit_after_patching_is_reported(name, edit, message):
    model = patch_model(build_detector(name))
    edit(model)
    with pytest.raises(RuntimeError, match=message):
        model(*make_batch())


def test_verify_false_uses_the_tested_criterion():
    stock, batch = build_detector("retinanet"), make_batch()
    edited = copy.deepcopy(stock)
    double_the_class_loss(edited)
    assert_results_close(run_step(patch_model(edited, verify=False), batch), run_step(stock, batch))


@pytest.mark.parametrize("name", DETECTORS)
def test_patching_has_no_side_effects(name):
    model, other = build_detector(name), build_detector(name)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert patch_model(patch_model(model)) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(model.state_dict()) == list(state)
    for key, value in model.state_dict().items():
        assert_same(value, state[key])
    assert all(parameter.grad is None for parameter in model.parameters())
    with OperatorLog() as log:
        other(*make_batch())
    assert torch.ops.aten.index.Tensor in log.operators


@pytest.mark.parametrize("name", DETECTORS)
def test_a_pickled_model_is_the_stock_model(name):
    stock, batch, file = build_detector(name), make_batch(), io.BytesIO()
    box_loss = iou_ext.IoULoss("eiou") if name == "fcos" else None
    patched = patch_model(copy.deepcopy(stock), box_loss=box_loss)
    torch.save(patched, file, _use_new_zipfile_serialization=False)
    assert b"iou_ext" not in file.getvalue()
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert_results_close(run_step(loaded, batch), run_step(stock, batch), 0)


def test_a_deep_copy_stays_patched_and_reads_its_own_options():
    model, batch = (
        patch_model(build_detector("fcos"), box_loss=iou_ext.IoULoss("eiou")),
        make_batch(),
    )
    duplicate = copy.deepcopy(model)
    expected = run_step(model, batch)
    model.center_sampling_radius = 0.5
    assert_results_close(run_step(duplicate, batch), expected, 0)
    assert model(*batch)["classification"] != expected["classification"]


def test_an_unsupported_detector_raises():
    with pytest.raises(TypeError, match=r"SSD.*RetinaNet, FCOS"):
        patch_model(detection.ssdlite320_mobilenet_v3_large(weights_backbone=None))


@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="eager"), nn.DataParallel])
def test_a_wrapped_model_is_patched_through_its_wrapper(wrap):
    model = build_detector("fcos")
    wrapper = wrap(model)
    assert patch_model(wrapper) is wrapper
    assert "compute_loss" in vars(model)


@pytest.mark.parametrize("name", DENSE_DETECTORS)
def test_the_loss_compiles_into_one_graph(device, name):
    model = build_detector(name).to(device)
    targets, outputs, *rest = capture_loss_arguments(model, make_batch(device=device))
    expected = differentiate_terms(model.compute_loss(targets, outputs, *rest), outputs)
    patch_model(model)
    compiled = torch.compile(lambda *a: model.compute_loss(*a), fullgraph=True, backend="aot_eager")
    assert_results_close(differentiate_terms(compiled(targets, outputs, *rest), outputs), expected)


@pytest.mark.parametrize("name", DETECTORS)
def test_ddp_reaches_every_parameter_on_a_rank_without_targets(monkeypatch, name):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        model = patch_model(nn.parallel.DistributedDataParallel(build_detector(name)))
        for target_counts in ((0,), (3,)):  # the second step raises if the first missed a gradient
            sum(model(*make_batch(target_counts)).values()).backward()
            assert all(parameter.grad is not None for parameter in model.parameters())
    finally:
        torch.distributed.destroy_process_group()
