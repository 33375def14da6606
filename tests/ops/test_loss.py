"""The row-by-row kernels against the reference, over everything that a caller can vary."""

from functools import partial

import pytest
import torch

import iou_ext
from iou_ext import KINDS, reference
from tests.support import (
    FORMATS,
    assert_grad_close,
    assert_same,
    assert_within,
    check_against_reference,
    compute_value_and_grads,
    get_shorter_hull_side,
    make_boxes,
    make_degenerate_boxes,
    make_mixed_boxes,
)

EVERY_KIND = (*KINDS, "all")
# Vectors, warps, blocks, tasks, the emulated GPU's grid, and the threshold for threads.
BOUNDARIES = (2, 4, 8, 16, 32, 256, 1024, 2048, 5120, 16384)
INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_kinds_and_formats(kernel_device, kind, fmt, dtype):
    for boxes in (make_boxes, make_degenerate_boxes):
        a, b = boxes(2, 600, fmt=fmt, dtype=dtype, device=kernel_device)
        check_against_reference("iou_loss", a, b, kind, fmt=fmt, reduction="none")
        check_against_reference("iou_loss", a, b, kind, fmt=fmt)
        check_against_reference("aligned_iou", a, b, kind, fmt=fmt)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_gradient_alone_equals_both_together(kernel_device, kind, fmt):
    pred, target = make_mixed_boxes(2, 1100, fmt=fmt, device=kernel_device)
    for reduction in ("sum", "none"):
        options = {"fmt": fmt, "reduction": reduction}
        _, *both = compute_value_and_grads(iou_ext.iou_loss, pred, target, kind, **options)
        for side in (0, 1):
            boxes = [pred.detach(), target.detach()]
            boxes[side].requires_grad_()
            iou_ext.iou_loss(*boxes, kind, **options).sum().backward()
            assert_same(boxes[side].grad, both[side])


@pytest.mark.parametrize("rows", sorted({edge + d for edge in BOUNDARIES for d in (-1, 0, 1)}))
def test_lengths(kernel_device, rows):
    pred, target = make_mixed_boxes(2, rows, device=kernel_device)
    check_against_reference("iou_loss", pred, target, "ciou")
    check_against_reference(
        "iou_loss", pred.half(), target, "all", reduction="none", mask=pred[:, 0] > 9
    )
    loss, grad = iou_ext.loss_and_grad(pred, target, "giou", reduction="sum")
    expected = compute_value_and_grads(
        reference.iou_loss, pred.cpu().double(), target.cpu(), reduction="sum"
    )
    assert_within(loss, expected[0], 1e-6 * expected[0])
    assert_grad_close(grad, expected[1], 1 / get_shorter_hull_side(pred, target, "xyxy"))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, *INTEGERS], ids=str
)
def test_dtypes(kernel_device, dtype):
    pred, target = make_boxes(2, 333, dtype=dtype, device=kernel_device)
    for other in (target, target.float()):
        check_against_reference("iou_loss", pred, other, "eiou", reduction="sum")
        check_against_reference("iou_loss", other, pred, "giou", reduction="none")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_is_read_and_rounded_as_torch_does(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(kernel_device)
    far, near = torch.tensor([[5, 5, 6, 6], [0, 0, 2, 2]], device=kernel_device)
    disjoint = iou_ext.iou_loss(far.expand(2**16, 4), near, "iou", weight=values, reduction="none")
    assert_same(disjoint, values.float())

    # The gradient of the IoU is -1/2 or 1/2 here. Ties lie halfway between neighbouring values.
    finite = values[values.isfinite()].float().sort().values
    grad_scales = torch.cat([values.float(), finite[:-1] / 2 + finite[1:] / 2, finite * 1.0003]) * 2
    pred = torch.tensor([0.25, 0.25, 0.75, 0.75], dtype=dtype, device=kernel_device).expand(
        len(grad_scales), 4
    )
    _, grad, _ = compute_value_and_grads(
        iou_ext.aligned_iou, pred, near // 2, grad_output=grad_scales
    )
    assert_same(grad[:, 2], (grad_scales / 2).to(dtype))


def make_unaligned(boxes):
    return torch.cat([boxes.new_zeros(1), boxes.flatten()])[1:].view_as(boxes)


LAYOUTS = {
    "label columns": lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    "channel-first": lambda t: t.mT.contiguous().mT,
    "batch last": lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "every second row": lambda t: t.repeat_interleave(2, 1)[:, ::2],
    "every second number": lambda t: t.repeat_interleave(2, 2)[..., ::2],
    "padded batch": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "unaligned": make_unaligned,
    "negative bit": lambda t: torch._neg_view(-t),
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_change_no_bit(kernel_device, layout, dtype):
    pred, target = make_mixed_boxes(2, 3, 307, dtype=dtype, device=kernel_device)
    expected = compute_value_and_grads(iou_ext.iou_loss, pred, target, "ciou")
    views = LAYOUTS[layout](pred), LAYOUTS[layout](target)
    for actual, expected_value in zip(
        compute_value_and_grads(iou_ext.iou_loss, *views, "ciou"), expected, strict=True
    ):
        assert_same(actual, expected_value)
    assert_same(views[0], pred)
    assert_same(views[1], target)


@pytest.mark.parametrize("kernel_device", iou_ext.build_info()["cpu_available"], indirect=True)
def test_boxes_at_an_odd_address(kernel_device):
    pred, target = make_boxes(2, 64)
    memory = bytearray(b"\0" + pred.numpy().tobytes())
    odd = torch.frombuffer(memory, dtype=torch.float32, offset=1).view(64, 4)
    assert_same(iou_ext.iou_loss(odd, target), iou_ext.iou_loss(pred, target))


@pytest.mark.parametrize("small", [(), (50,), (3, 1, 50), (1, 4, 1), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_broadcasting(kernel_device, small, dtype):
    full, part = (
        make_mixed_boxes(3, 4, 50, device=kernel_device),
        make_boxes(*small, dtype=dtype, device=kernel_device),
    )
    for kind in ("diou", "all"):
        check_against_reference("iou_loss", full, part, kind)
        check_against_reference("iou_loss", part, full, kind, reduction="none")
    check_against_reference("aligned_iou", full[:, :, :1], part, "giou")


@pytest.mark.parametrize("rank", [0, 8, 9])
def test_ranks(kernel_device, rank):
    pred, target = make_boxes(2, *[2] * rank, device=kernel_device)
    check_against_reference(
        "iou_loss", pred.permute(*reversed(range(rank)), rank), target, "giou", reduction="none"
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(3, 700), (3, 700, 1), (3, 1), (1, 700), (1, 1, 1), ()], ids=str)
def test_masks_and_weights(kernel_device, shape, reduction):
    pred, target = make_mixed_boxes(2, 3, 700, device=kernel_device)
    weight = torch.rand(shape, device=kernel_device)
    for share in (0.03, 0.9):
        mask = torch.rand(shape, device=kernel_device) < share
        check_against_reference("iou_loss", pred, target, "giou", mask=mask, reduction=reduction)
        check_against_reference(
            "iou_loss", pred, target, "all", mask=mask, weight=weight, reduction=reduction
        )
    check_against_reference("iou_loss", pred, target, "ciou", weight=weight, reduction=reduction)


@pytest.mark.parametrize("selected", [0, 1, 16, 255, 257, 512, 513])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sparse_mask_changes_no_bit_of_its_rows(kernel_device, dtype, selected):
    """On the CPU, up to 512 of each 2,048 rows are gathered."""
    pred, target = make_mixed_boxes(2, 3, 1001, dtype=dtype, device=kernel_device)
    pred, target = pred.mT.contiguous().mT, target[:1]
    flags = torch.zeros(3003, dtype=torch.uint8)
    flags[torch.randperm(2048)[:selected]] = 2  # any byte but 0 is true
    flags[-1] = 1
    mask = flags.view(3, 1001).to(kernel_device)
    weight = torch.rand(3, 1001, device=kernel_device)
    options = {"reduction": "none", "grad_output": torch.rand(len(KINDS), 3, 1001)}
    loss = partial(compute_value_and_grads, iou_ext.iou_loss, pred, target, "all", **options)
    actual, expected = (
        loss(weight=weight, mask=mask.view(torch.bool)),
        loss(weight=weight * (mask != 0)),
    )
    for actual_value, baseline_value in zip(actual, expected, strict=True):
        assert_same(actual_value, baseline_value)


def test_a_mask_selects_as_indexing_does(api, kernel_device):
    pred, target = make_boxes(2, 4, 90, device=kernel_device)
    mask, weight = (
        torch.rand(4, 90, device=kernel_device) < 0.3,
        torch.rand(4, 90, device=kernel_device),
    )
    rows = api.iou_loss(pred[mask], target[mask], reduction="none")
    actual = api.iou_loss(pred, target, mask=mask, weight=weight)
    assert_within(actual, (rows * weight[mask]).mean(), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.float64], ids=str)
def test_weight_and_normalizer_dtypes(kernel_device, dtype):
    pred, target = make_boxes(2, 100, device=kernel_device)
    weight = torch.randint(0, 2, (200,), device=kernel_device).to(dtype)[::2]
    total = iou_ext.iou_loss(pred, target, weight=weight.float(), reduction="sum")
    normalizer = torch.tensor([[8]], device=kernel_device).to(dtype)
    expected = total / normalizer.item()
    for divisor in (normalizer, normalizer.cpu(), float(normalizer)):
        assert_same(iou_ext.iou_loss(pred, target, weight=weight, normalizer=divisor), expected)
        check_against_reference("iou_loss", pred, target, "diou", weight=weight, normalizer=divisor)


@pytest.mark.parametrize("kind", ["ciou", "all"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("pred_shape", [(3, 401), (401,), (3, 1)], ids=str)
def test_loss_and_grad(kernel_device, kind, reduction, pred_shape):
    pred, target = (
        make_boxes(*pred_shape, dtype=torch.float16, device=kernel_device),
        make_mixed_boxes(3, 401, device=kernel_device),
    )
    for mask in (None, torch.rand(1, 401, device=kernel_device) < 0.5):
        options = {"mask": mask, "reduction": reduction}
        loss, grad = iou_ext.loss_and_grad(pred.requires_grad_(), target, kind, **options)
        assert not loss.requires_grad and not grad.requires_grad
        assert grad.dtype == torch.float32
        assert_same(loss, iou_ext.iou_loss(pred, target, kind, **options))
        kinds = KINDS if kind == "all" else [kind]
        for name, actual in zip(kinds, grad if kind == "all" else [grad], strict=True):
            expected = compute_value_and_grads(
                reference.iou_loss, pred.double(), target, name, **options
            )[1]
            assert_within(actual, expected, 1e-5 * expected.abs().max().item())


def test_all_is_the_five_stacked(kernel_device):
    pred, target = make_mixed_boxes(2, 500, device=kernel_device)
    expected = [iou_ext.iou_loss(pred, target, kind, reduction="none") for kind in KINDS]
    assert_same(iou_ext.iou_loss(pred, target, "ALL", reduction="none"), torch.stack(expected))
