"""`patch_model` against the real transformers."""

import copy
import datetime
import gc
import os
import pickle
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import iou_ext
from bench.operator_log import OperatorLog
from tests.support import assert_within, forbid_host_sync

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")

from tests.integrations.transformers_models import (  # noqa: E402
    CLASS_COUNT,
    FAMILIES,
    QUERY_COUNT,
    assert_same_step,
    check_patched_copy,
    make_batch,
    make_config,
    make_labels,
    make_model,
    run_step,
)

CRITERIA = ("Detr", "DeformableDetr", "RTDetr", "DFine")  # RT-DETR v2 shares v1's

DETR_OPTIONS = {
    "class_cost": 4,
    "bbox_cost": 1,
    "giou_cost": 3,
    "bbox_loss_coefficient": 2,
    "giou_loss_coefficient": 7,
    "eos_coefficient": 0.4,
}
RT_DETR_OPTIONS = {
    "matcher_alpha": 0.6,
    "matcher_gamma": 1.5,
    "matcher_class_cost": 6.0,
    "matcher_bbox_cost": 1.0,
    "matcher_giou_cost": 3.0,
    "focal_loss_alpha": 0.4,
    "focal_loss_gamma": 1.3,
    "weight_loss_vfl": 0.7,
    "weight_loss_bbox": 3.0,
    "weight_loss_giou": 1.1,
}
D_FINE_OPTIONS = {
    "weight_loss_fgl": 0.4,
    "weight_loss_ddf": 0.9,
    "max_num_bins": 12,
    "reg_scale": 8.0,
    "up": 0.3,
}


def capture_arguments(model, batch, as_leaves=True):
    """The positional and keyword arguments that the model passes to its criterion."""
    captured = []
    model_copy = copy.deepcopy(model)
    model_copy.loss_function = lambda *args, **kwargs: (
        captured.append((args, kwargs)) or (None,) * 3
    )
    model_copy(**batch)
    if not as_leaves:
        return captured[0]
    return tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), captured[0]
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "target_counts",
    [(4, 0, 2), (0, 0), (QUERY_COUNT + 3, 1)],
    ids=["mixed", "no targets", "more targets than queries"],
)
def test_training_step_equals_stock(family, target_counts, device):
    check_patched_copy(make_model(family).to(device), make_batch(target_counts, device))


@pytest.mark.parametrize("family", CRITERIA)
def test_validation_step_equals_stock(family):
    check_patched_copy(make_model(family).eval(), make_batch())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"auxiliary_loss": False}) for family in CRITERIA),
        ("Detr", DETR_OPTIONS),
        ("Detr", {"decoder_layers": 1}),
        ("DeformableDetr", DETR_OPTIONS | {"focal_alpha": 0.6, "with_box_refine": True}),
        ("DeformableDetr", {"focal_alpha": -1.0}),
        ("RTDetr", RT_DETR_OPTIONS),
        ("RTDetr", {"use_focal_loss": False, "num_denoising": 0}),
        ("DFine", RT_DETR_OPTIONS | D_FINE_OPTIONS),
        ("DFine", {"num_denoising": 0}),
        ("DFine", {"decoder_layers": 1, "tie_word_embeddings": False}),
    ],
)
def test_configuration_options_keep_working(family, options):
    check_patched_copy(make_model(family, **options), make_batch())


def test_configuration_is_read_at_each_step():
    stock = make_model("RTDetr")
    patched = iou_ext.patch_model(copy.deepcopy(stock))
    stock.config.weight_loss_bbox = patched.config.weight_loss_bbox = 0.5
    batch = make_batch()
    assert_same_step(run_step(patched, batch), run_step(stock, batch))


@pytest.mark.parametrize("family", CRITERIA)
def test_autocast_equals_stock_on_float32_outputs(family, device):
    """Gradients are compared at the head outputs: each bfloat16 layer below them adds noise."""
    model = make_model(family).to(device)
    stock = model.loss_function
    with torch.autocast(device, torch.bfloat16):
        arguments = capture_arguments(model, make_batch(device=device), as_leaves=False)
        actual = iou_ext.patch_model(model, verify=False).loss_function(
            *arguments[0], **arguments[1]
        )
    assert arguments[0][0].dtype == torch.bfloat16
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, arguments
    )
    expected = stock(*args, **kwargs)
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-6)

    # Only DETR's final outputs are not views of its layers' outputs.
    outputs = tree_leaves(arguments if family == "Detr" else (arguments[0][5:], arguments[1]))
    outputs = [t for t in outputs if torch.is_tensor(t) and t.requires_grad]
    grads = [torch.autograd.grad(r[0], outputs, retain_graph=True) for r in (actual, expected)]
    for actual_grad, expected_grad in zip(*grads, strict=True):
        size = expected_grad.abs().float().cpu()
        assert_within(
            actual_grad, expected_grad, torch.finfo(torch.bfloat16).eps * size + 1e-4 * size.max()
        )


@pytest.mark.parametrize("family", CRITERIA)
def test_separate_final_outputs_are_used(family):
    stock = make_model(family)
    (logits, labels, device, boxes, *rest), kwargs = capture_arguments(stock, make_batch())
    args = logits.flip(1), labels, device, boxes.flip(1) * 0.9, *rest
    expected = stock.loss_function(*args, **kwargs)[1]
    actual = iou_ext.patch_model(stock, verify=False).loss_function(*args, **kwargs)[1]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", CRITERIA)
@pytest.mark.parametrize("source", ["prediction", "target"])
def test_nan_box_gives_nan_loss(family, source):
    model = make_model(family)
    args, kwargs = capture_arguments(model, make_batch())
    with torch.no_grad():
        (args[3][0] if source == "prediction" else args[1][0]["boxes"])[-2, 2] = torch.nan
    with pytest.raises(ValueError, match="corner"):
        model.loss_function(*args, **kwargs)
    assert iou_ext.patch_model(model, verify=False).loss_function(*args, **kwargs)[0].isnan()


def test_label_out_of_range_raises():
    batch = make_batch()
    batch["labels"][0]["class_labels"][1] = CLASS_COUNT + 1
    with pytest.raises(IndexError, match="labels"):
        iou_ext.patch_model(make_model("Detr"), verify=False)(**batch)


def test_wrong_number_of_labels_raises():
    batch = make_batch() | {"labels": make_labels([3])}
    with pytest.raises(ValueError, match="labels has 1 entries; expected 3"):
        iou_ext.patch_model(make_model("Detr"), verify=False)(**batch)


@pytest.mark.parametrize("family", CRITERIA)
def test_criterion_has_no_data_dependent_operator(family):
    model = iou_ext.patch_model(make_model(family), verify=False)
    args, kwargs = capture_arguments(model, make_batch())
    with OperatorLog() as log:
        model.loss_function(*args, **kwargs)[0].backward()
    assert log.operators.count(torch.ops.iou_ext.hungarian.default) == 1
    assert not log.synchronizing


@pytest.mark.parametrize("family", CRITERIA)
def test_criterion_does_not_synchronize(family, gpu):
    model = iou_ext.patch_model(make_model(family).to(gpu))
    args, kwargs = capture_arguments(model, make_batch(device=gpu))
    with forbid_host_sync():
        model.loss_function(*args, **kwargs)[0].backward()


def test_edited_criterion_is_reported():
    model = make_model("RTDetr")
    criterion = model.loss_function

    def edit_criterion(*args, **kwargs):
        loss, loss_dict, _ = criterion(*args, **kwargs)
        return loss, loss_dict | {"loss_bbox_dn_1": 2 * loss_dict["loss_bbox_dn_1"]}, None

    model.loss_function = edit_criterion
    with pytest.raises(RuntimeError, match=r"'loss_bbox_dn_1'.*verify=False"):
        iou_ext.patch_model(model)
    assert model.loss_function is edit_criterion
    iou_ext.patch_model(model, verify=False)
    with pytest.raises(RuntimeError, match="loss_bbox_dn_1"):  # still compared with the edit
        iou_ext.patch_model(model)


def test_changed_matcher_is_reported(monkeypatch):
    from transformers.loss import loss_rt_detr

    similarity = loss_rt_detr.generalized_box_iou
    match = loss_rt_detr.RTDetrHungarianMatcher.forward

    def match_without_overlap(*args):
        with monkeypatch.context() as patch:
            patch.setattr(loss_rt_detr, "generalized_box_iou", lambda a, b: 0 * similarity(a, b))
            return match(*args)

    monkeypatch.setattr(loss_rt_detr.RTDetrHungarianMatcher, "forward", match_without_overlap)
    with pytest.raises(RuntimeError, match="differs"):
        iou_ext.patch_model(make_model("RTDetr"))


@pytest.mark.parametrize("model_class", ["DetrModel", "DetrForSegmentation"])
def test_unsupported_model_raises(model_class):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4]
    )
    config = make_config("Detr", backbone_config=backbone, d_model=128, encoder_attention_heads=8)
    with pytest.raises(TypeError, match="D-FINE"):
        iou_ext.patch_model(getattr(transformers, model_class)(config))


def test_patch_changes_one_instance_and_no_random_state():
    model, other = make_model("DFine"), make_model("DFine")
    stock, random_state = other.loss_function, torch.get_rng_state()
    assert iou_ext.patch_model(iou_ext.patch_model(model)) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert other.loss_function is stock
    assert model.loss_function is not stock


def test_patched_model_is_freed_without_garbage_collection():
    model = iou_ext.patch_model(make_model("Detr"), verify=False)
    reference = weakref.ref(model)
    gc.collect()
    del model
    assert reference() is None


def test_saved_files_equal_stock(tmp_path):
    model = make_model("RTDetr")
    model.save_pretrained(tmp_path / "stock")
    iou_ext.patch_model(model, box_loss=iou_ext.WiseIoULoss()).save_pretrained(tmp_path / "patched")
    stock, patched = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        for name in ("stock", "patched")
    )
    assert patched == stock


@pytest.mark.parametrize("family", CRITERIA)
@pytest.mark.parametrize(
    ("kind", "options"), [("siou", {}), ("ciou", {"power": 3.0}), ("nwd", {"scale": 0.05})]
)
def test_box_loss_replaces_the_overlap_term(family, kind, options, monkeypatch):
    """The expected step is the stock criterion with the reference loss in its overlap term."""
    from transformers.loss import loss_for_object_detection, loss_rt_detr

    stock = make_model(family)
    box_loss = iou_ext.IoULoss(kind, fmt="ltrb", reduction="sum", **options)
    patched = iou_ext.patch_model(copy.deepcopy(stock), box_loss=box_loss, verify=False)
    for module in (loss_for_object_detection, loss_rt_detr):

        def compute_similarity(a, b, giou=module.generalized_box_iou):
            if not torch.is_grad_enabled():  # the matcher
                return giou(a, b)
            return (1 - iou_ext.reference.iou_loss(a, b, kind, reduction="none", **options)).diag()

        monkeypatch.setattr(module, "generalized_box_iou", compute_similarity)
    batch = make_batch()
    assert_same_step(run_step(patched, batch), run_step(stock, batch))


@pytest.mark.parametrize("family", CRITERIA)
def test_wise_iou_mean_moves_once_per_training_step(family, device):
    box_loss = iou_ext.WiseIoULoss(momentum=0.5)
    model = make_model(family)
    # The plain IoU loss gives each layer's mean of L, times its weight of 2 in RT-DETR and D-FINE.
    plain = iou_ext.patch_model(copy.deepcopy(model), box_loss=iou_ext.IoULoss("iou"), verify=False)
    iou_ext.patch_model(model, box_loss=box_loss).to(device)
    assert box_loss.mean_iou_loss == 1
    batch = make_batch(device=device)
    loss_dict = run_step(plain.to(device), batch)[0].loss_dict
    layers = [term for name, term in loss_dict.items() if "giou" in name and "_dn_" not in name]
    mean = torch.stack(layers).mean().item() / (2 if family in ("RTDetr", "DFine") else 1)

    assert run_step(model, batch)[0].loss.isfinite()
    assert box_loss.mean_iou_loss.device.type == device
    assert box_loss.mean_iou_loss.item() == pytest.approx((1 + mean) / 2, rel=1e-5)
    model.eval()(**batch)
    assert box_loss.mean_iou_loss.item() == pytest.approx((1 + mean) / 2, rel=1e-5)


def test_pickled_model_loads_as_the_stock_model():
    stock = make_model("Detr")
    data = pickle.dumps(iou_ext.patch_model(copy.deepcopy(stock), verify=False))
    assert b"iou_ext" not in data
    batch = make_batch()
    assert torch.equal(run_step(pickle.loads(data), batch)[0].loss, run_step(stock, batch)[0].loss)


def test_copy_follows_its_own_training_mode():
    model = iou_ext.patch_model(make_model("Detr"), box_loss=iou_ext.WiseIoULoss(), verify=False)
    duplicate = copy.deepcopy(model.eval()).train()
    duplicate(**make_batch())
    assert duplicate.loss_function.box_loss.mean_iou_loss < 1
    assert model.loss_function.box_loss.mean_iou_loss == 1


def collate_examples(examples):
    images = torch.cat([example["pixel_values"] for example in examples])
    return {"pixel_values": images, "labels": [example["labels"][0] for example in examples]}


@pytest.mark.parametrize("family", ["Detr", "DFine"])
def test_trainer_gives_the_stock_losses(family, tmp_path):
    stock = make_model(family)
    dataset = [make_batch([count]) for count in (3, 0, 1, 2)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            max_steps=3,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=1e-3,
            logging_steps=1,
            eval_strategy="epoch",
            save_strategy="epoch",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate_examples, dataset, dataset)
        trainer.train()
        keys = "loss", "grad_norm", "eval_loss"
        return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]

    try:
        actual = train(iou_ext.patch_model(copy.deepcopy(stock)))
        expected = train(stock)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(expected) == 8
    assert actual == pytest.approx(expected, rel=1e-3)


def run_process(rank, rendezvous_file):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # accelerate requires MASTER_ADDR, although the processes meet through the file.
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    timeout = datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous_file}", timeout, 2, rank)
    assert accelerate.PartialState(cpu=True).num_processes == 2
    for family in CRITERIA:
        torch.manual_seed(0)
        stock = make_model(family)
        patched = iou_ext.patch_model(copy.deepcopy(stock))
        torch.manual_seed(rank)
        batch = make_batch([(7, 4), (0, 1)][rank])
        steps = []
        for model in (patched, stock):
            wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            steps.append(run_step(wrapped, batch))
        assert_same_step(*steps)

    # The comparison waits for the first step here, because it all-reduces.
    edited = make_model("Detr")
    criterion = edited.loss_function
    edited.loss_function = lambda *args: (2 * (result := criterion(*args))[0], *result[1:])
    iou_ext.patch_model(edited)
    with pytest.raises(RuntimeError, match="the term 'loss'"):
        edited(**make_batch())
    torch.distributed.destroy_process_group()


def test_two_processes_equal_stock(tmp_path):
    torch.multiprocessing.spawn(run_process, (tmp_path / "rendezvous",), nprocs=2)


def test_pretrained_detr_equals_stock():
    stock = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", auxiliary_loss=True
    )
    images = torch.nn.functional.interpolate(torch.randn(2, 3, 5, 5), 160)
    with torch.no_grad():
        output = stock(images)
    # Targets near the model's own predictions, many of which are near duplicates of each other.
    labels = [
        {"class_labels": logits[:9, :-1].argmax(-1), "boxes": boxes[:9] * 0.97}
        for logits, boxes in zip(output.logits, output.pred_boxes, strict=True)
    ]
    stock.model.backbone.requires_grad_(False)
    check_patched_copy(stock, {"pixel_values": images, "labels": labels})
