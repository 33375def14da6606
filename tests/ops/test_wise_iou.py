"""WiseIoULoss: its focusing factors and its running mean."""

import copy
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import iou_ext
from iou_ext import WiseIoULoss, reference
from tests import loss_oracle
from tests.support import (
    FORMATS,
    assert_same,
    assert_within,
    compute_value_and_grads,
    convert_format,
    make_boxes,
    make_leaf,
    make_mixed_boxes,
)

for_each_version = pytest.mark.parametrize("version", [1, 2, 3])


def compute_factor(version, beta, alpha=1.7, delta=2.7):
    factors = torch.ones_like(beta), beta.sqrt(), beta / (delta * alpha ** (beta - delta))
    return factors[version - 1]


@for_each_version
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_published_formula_over_several_steps(kernel_device, version, dtype):
    settings = {"alpha": 1.9, "delta": 3}
    module = WiseIoULoss(version, fmt="xywh", reduction="none", momentum=0.25, **settings)
    module, mean = module.to(kernel_device), 1.0
    for _ in range(3):
        boxes = make_boxes(2, 37, dtype=torch.float64).mul(64).round() / 64
        boxes += torch.tensor([0, 1 / 128])[:, None, None]  # no two edges coincide
        iou_losses, _ = loss_oracle.compute_losses_and_grads(boxes, "iou")
        losses, slopes = loss_oracle.compute_losses_and_grads(boxes, "wiou")
        mean += 0.25 * (iou_losses.mean().item() - mean)
        factor = compute_factor(version, iou_losses / mean, **settings)

        inputs = convert_format(boxes, "xywh").to(kernel_device, dtype)
        loss, *grads = compute_value_and_grads(module, *inputs)
        assert module.mean_iou_loss.item() == pytest.approx(mean, rel=1e-6)
        assert_within(loss, losses * factor, 1e-5)
        size_slopes = slopes[..., 2:]
        expected = torch.cat([slopes[..., :2] + size_slopes, size_slopes], -1) * factor[:, None]
        assert_within(torch.stack(grads), expected, 1e-6)


def test_defaults(device):
    boxes = torch.tensor([[0, 0, 4, 2], [3, 0, 5, 2]], device=device)  # an IoU of 1/5
    beta = 0.8 / (1 + 0.01 * (0.8 - 1))
    expected = 0.8 * math.exp(4 / 29) * beta / (2.7 * 1.7 ** (beta - 2.7))
    assert WiseIoULoss().to(device)(*boxes).item() == pytest.approx(expected)


def test_mean_counts_only_selected_finite_rows_of_non_zero_weight(kernel_device):
    device = kernel_device
    pred, target = make_boxes(2, 4, 10, device=device)
    mask = torch.rand(4, 10, device=device) < 0.7
    weight = torch.tensor([[0.0], [2], [0.5], [1]], device=device)
    pred[1, :3, 0], target[2, :2, 3] = math.nan, math.inf
    iou = reference.aligned_iou(pred, target)
    module = WiseIoULoss(momentum=1).to(device)
    module(pred, target, mask=mask, weight=weight)
    assert_within(module.mean_iou_loss, 1 - iou[mask & (weight != 0) & ~iou.isnan()].mean(), 1e-6)


def test_mean_ignores_the_inversion_penalty():
    module = WiseIoULoss(momentum=1)
    module(torch.tensor([[3.0, 0, 1, 2], [0, 0, 4, 1]]), torch.tensor([0.0, 0, 4, 2]))
    assert module.mean_iou_loss.item() == pytest.approx((1 + 0.5) / 2)


@for_each_version
def test_mean_survives_batches_without_rows(device, version):
    pred, target = make_boxes(2, 9, device=device)
    module = WiseIoULoss(version).to(device)
    module(pred, target)
    expected = module.mean_iou_loss.clone()
    nothing = torch.zeros(9, device=device)
    for boxes, rows in (
        ((pred[:0], target[:0]), {}),
        ((pred, target), {"mask": nothing.bool()}),
        ((pred, target), {"weight": nothing}),
    ):
        assert not any(result.any() for result in compute_value_and_grads(module, *boxes, **rows))
    assert module(pred * math.nan, target).isnan()
    assert_same(module.mean_iou_loss, expected)


@for_each_version
def test_a_mean_of_zero_gives_finite_results(device, version):
    pred, target = make_boxes(2, 9, device=device)
    module = WiseIoULoss(version, momentum=1).to(device)
    assert module(target, target) == 0
    assert module.mean_iou_loss == 0
    assert all(
        result.isfinite().all() for result in compute_value_and_grads(module.eval(), pred, target)
    )


def test_evaluation_uses_the_saved_mean_and_leaves_it(device):
    boxes = make_boxes(2, 50, device=device)
    trained = WiseIoULoss(momentum=0.5).to(device)
    expected = trained(*boxes)
    restored = WiseIoULoss().to(device).eval()
    restored.load_state_dict(trained.state_dict())
    assert_within(restored(*boxes), expected, 1e-6)
    assert_same(restored.mean_iou_loss, trained.mean_iou_loss)


def test_backward_uses_the_mean_of_its_own_forward(device):
    pred, target = make_boxes(2, 50, device=device)
    module = WiseIoULoss(reduction="none", momentum=0.5).to(device)
    _, expected, _ = compute_value_and_grads(copy.deepcopy(module), pred, target)
    pred = make_leaf(pred)
    losses = module(pred, target)
    module(target, target)
    for create_graph in (False, True):
        grad = torch.autograd.grad(losses.sum(), pred, retain_graph=True, create_graph=create_graph)
        assert_within(grad[0], expected, 1e-6)


def test_half_precision_models_keep_a_moving_mean():
    boxes = make_boxes(2, 50)
    module, expected = WiseIoULoss(momentum=0.001).bfloat16(), WiseIoULoss(momentum=0.001)
    for _ in range(5):
        assert_within(module(*boxes), expected(*boxes), 1e-6)
    assert_within(module.mean_iou_loss, expected.mean_iou_loss, 1e-6)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_moves_the_mean_once(use_reentrant):
    pred, target = make_boxes(2, 50)
    _, expected, _ = compute_value_and_grads(WiseIoULoss(momentum=0.5), pred, target)
    module, pred = WiseIoULoss(momentum=0.5), make_leaf(pred)
    checkpoint(module, pred, target, use_reentrant=use_reentrant).backward()
    assert_within(pred.grad, expected, 1e-7)

    first, second = (checkpoint(module, pred, target, use_reentrant=use_reentrant) for _ in "12")
    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        (first + second).backward()


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_mean_of_many_strided_and_degenerate_rows(kernel_device, dtype, fmt):
    pred, target = make_mixed_boxes(2, 3, 6002, fmt=fmt, dtype=dtype, device=kernel_device)
    pred, target = pred[:, ::2], target[:1, :3001]
    module = WiseIoULoss(fmt=fmt, momentum=1)
    module(pred, target)
    _, iou = reference.iou_loss(pred, target, fmt=fmt, return_iou=True)
    assert_within(module.mean_iou_loss, 1 - iou.double().mean(), 2e-7)


def test_return_iou(device):
    boxes = make_boxes(2, 50, device=device)
    loss, iou = WiseIoULoss().to(device)(*boxes, return_iou=True)
    assert_same(loss, WiseIoULoss().to(device)(*boxes))
    assert_within(iou, iou_ext.aligned_iou(*boxes), 1e-6)


def test_no_host_sync():
    """Meta tensors have no values, so any read on the host raises."""
    pred, target = torch.empty(2, 9, 4, device="meta")
    mask = torch.empty(9, dtype=torch.bool, device="meta")
    assert WiseIoULoss().to("meta")(pred, target, mask=mask).is_meta


@pytest.mark.torch_integration
def test_compiles_whole(device):
    eager, module = (WiseIoULoss(momentum=0.5).to(device) for _ in range(2))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for boxes in make_boxes(2, 2, 20, device=device):
        results = (compute_value_and_grads(function, *boxes) for function in (compiled, eager))
        for actual, expected in zip(*results, strict=True):
            assert_within(actual, expected, 1e-6)
        assert_within(module.mean_iou_loss, eager.mean_iou_loss, 1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", 0),
        ("version", 4),
        ("alpha", 0),
        ("delta", -1),
        ("momentum", 1.5),
        ("momentum", -0.1),
        ("momentum", math.nan),
        ("fmt", "cxcywh_rad"),
        ("reduction", "max"),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=name):
        WiseIoULoss(**{name: value})


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_refuses_the_mean_of_a_later_call(device, use_reentrant):
    criterion, (pred, target) = iou_ext.WiseIoULoss().to(device), make_boxes(2, 9, device=device)
    pred = pred.clone().requires_grad_()
    first = checkpoint(criterion, pred, target, use_reentrant=use_reentrant)
    criterion(pred, target.flip(0))
    with pytest.raises(RuntimeError, match="after a later call"):
        first.backward()
