"""The numerical rules of docs/numerics.md, in its order."""

import math

import pytest
import torch

import iou_ext
from iou_ext import KINDS
from iou_ext._runtime import extension
from tests.support import (
    FORMATS,
    assert_same,
    assert_within,
    check_against_reference,
    compute_value_and_grads,
    make_boxes,
    make_degenerate_boxes,
    make_mixed_boxes,
    run_with_thread_counts,
)

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("exponent", [-100, -60, -33, -29, 23, 27, 60, 100])
def test_units_do_not_matter(api, kernel_device, fmt, exponent):
    pred, target = make_mixed_boxes(2, 200, fmt=fmt, device=kernel_device)
    options, unit = {"fmt": fmt, "reduction": "none"}, 2.0**exponent
    expected = compute_value_and_grads(api.iou_loss, pred, target, "all", **options)
    actual = compute_value_and_grads(api.iou_loss, pred * unit, target * unit, "all", **options)
    assert_same(actual[0], expected[0])
    assert_within(actual[1] * unit, expected[1], 1e-12)


@pytest.mark.parametrize("exponent", [-1000, -300, 300, 1017])
def test_units_do_not_matter_in_float64(api, kernel_device, exponent):
    pred, target = make_mixed_boxes(2, 200, dtype=torch.float64, device=kernel_device)
    actual = api.iou_loss(pred * 2.0**exponent, target * 2.0**exponent, "all", reduction="none")
    assert_within(actual, api.iou_loss(pred, target, "all", reduction="none"), 1e-14)


@pytest.mark.parametrize("fmt", FORMATS)
def test_coordinates_of_wildly_different_scales(kernel_device, fmt):
    exponents = torch.randint(-30, 31, (2, 3000, 4))
    pred, target = (torch.randn(2, 3000, 4) * 10.0**exponents).to(kernel_device)
    actual = compute_value_and_grads(
        iou_ext.iou_loss, pred, target, "all", fmt=fmt, reduction="none"
    )
    assert all(result.isfinite().all() for result in actual)
    if fmt in ("xyxy", "ltrb"):  # the float64 reference rounds the edges of other formats
        assert_within(
            actual[0],
            iou_ext.reference.iou_loss(pred, target, "all", fmt=fmt, reduction="none"),
            5e-6,
        )


def test_the_ends_of_the_range(kernel_device):
    pred = torch.tensor([[-3e38, -3e38, 3e38, 3e38], [0, 0, 1e30, 1e-30], [3e38, 0, -3e38, 1]])
    target = torch.tensor([[-1e38, -2e38, 3e38, 1e38], [1e29, 0, 2e30, 3e-30], [0, 0, 1e38, 2]])
    check_against_reference(
        "iou_loss", pred.to(kernel_device), target.to(kernel_device), "all", reduction="none"
    )
    tiny = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 4]], device=kernel_device) * 2.0**-149
    assert iou_ext.iou_loss(tiny[0], tiny[1], "iou") == 0.5


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_thin_boxes_that_cross_at_an_edge(kernel_device, fmt):
    """The overlap is a tiny difference of large computed edges."""
    wide = torch.rand(500, 4) * torch.tensor([0.1, 0.1, 1, 1e-4]) + torch.tensor([0, 0, 1, 1e-4])
    edge = wide[:, 0] + wide[:, 2] * (1 if fmt == "xywh" else 0.5)
    tall = torch.stack([edge - 3e-5, wide[:, 1] - 0.3, 1e-4 + 0 * edge, 1 + 0 * edge], -1)
    check_against_reference(
        "iou_loss", wide.to(kernel_device), tall.to(kernel_device), "iou", fmt=fmt, reduction="none"
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_identical_boxes(api, kernel_device, fmt, dtype):
    boxes = make_boxes(300, fmt=fmt, dtype=dtype, device=kernel_device)
    loss, *grads = compute_value_and_grads(
        api.iou_loss, boxes, boxes, "all", fmt=fmt, reduction="none"
    )
    assert (loss == 0).all()
    assert (api.aligned_iou(boxes, boxes, "all", fmt=fmt) == 1).all()
    assert all(grad.abs().max().item() < 1e-15 for grad in grads)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_nearly_identical_boxes_stay_in_range(api, kernel_device, fmt, dtype):
    a = make_boxes(3000, fmt=fmt, dtype=dtype, device=kernel_device)
    b = a * (1 + torch.finfo(dtype).eps * torch.randint_like(a, -1, 2))
    assert api.iou_loss(a, b, "all", fmt=fmt, reduction="none").min() >= 0
    assert api.aligned_iou(a, b, fmt=fmt).max() <= 1


def test_inverted_boxes(api, kernel_device):
    box, mirrored = torch.tensor([[2.0, 2, 6, 8], [6, 8, 2, 2]], device=kernel_device)
    assert api.iou_loss(mirrored, box, "iou") == 1 + 0.5 + 0.5
    assert api.iou_loss(box, mirrored, "iou") == 0
    assert api.aligned_iou(mirrored, box) == api.aligned_iou(box, mirrored) == 0


def test_a_point_has_no_aspect_ratio_but_a_line_has(api, kernel_device):
    point, line, box = torch.tensor(
        [[3.0, 4, 3, 4], [3, 4, 5, 4], [2, 2, 6, 8]], device=kernel_device
    )
    assert api.iou_loss(point, box, "ciou") == api.iou_loss(point, box, "diou")
    assert api.iou_loss(box, point, "ciou") == api.iou_loss(box, point, "diou")
    assert api.iou_loss(line, box, "ciou") > api.iou_loss(line, box, "diou") + 0.1


def test_a_flat_box_can_open_again(api, kernel_device):
    line, box = torch.tensor([[1.0, 2, 3, 2], [0, 0, 4, 4]], device=kernel_device)
    assert compute_value_and_grads(api.iou_loss, line, box, "iou")[1].tolist() == [
        0,
        1 / 8,
        0,
        -1 / 8,
    ]


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("fmt", FORMATS)
def test_a_non_finite_box_affects_its_own_row_only(api, kernel_device, fmt, bad):
    finite_boxes = make_mixed_boxes(2, 80, fmt=fmt, device=kernel_device)
    boxes, non_finite = finite_boxes.clone(), torch.arange(80, device=kernel_device) % 10 == 0
    for position in range(8):
        boxes[position // 4, 10 * position, position % 4] = bad
    for kind in KINDS:
        actual = compute_value_and_grads(api.iou_loss, *boxes, kind, fmt=fmt, reduction="none")
        expected = compute_value_and_grads(
            api.iou_loss, *finite_boxes, kind, fmt=fmt, reduction="none"
        )
        for result, clean_result in zip(actual, expected, strict=True):
            assert result[non_finite].isnan().all()
            assert_same(result[~non_finite], clean_result[~non_finite])
        assert api.iou_loss(*boxes, kind, fmt=fmt).isnan()
        assert api.aligned_iou(*boxes, kind, fmt=fmt)[non_finite].isnan().all()


@pytest.mark.parametrize("grad_scale", [1.0, 3.0, math.inf, math.nan])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("switch", ["mask", "weight"])
def test_rows_that_are_masked_out_give_exact_zeros(
    api, kernel_device, switch, reduction, grad_scale
):
    pred, target = make_boxes(2, 100, device=kernel_device)
    kept = torch.arange(100, device=kernel_device) % 3 == 0
    options = {switch: kept if switch == "mask" else kept.float(), "reduction": reduction}
    expected = api.iou_loss(pred, target, "ciou", **options)
    pred[1::3], target[2:50:3] = math.nan, math.inf
    grad_output = torch.full(expected.shape, grad_scale)
    loss, *grads = compute_value_and_grads(
        api.iou_loss, pred, target, "ciou", grad_output=grad_output, **options
    )
    assert_same(loss, expected)
    for grad in grads:
        assert (grad[~kept] == 0).all()
        assert (grad[kept].isfinite() == math.isfinite(grad_scale)).all()


@pytest.mark.parametrize("kind", ["giou", "all"])
@pytest.mark.parametrize("cause", ["empty", "empty batch", "mask", "number", "tensor"])
def test_no_rows(api, kernel_device, kind, cause):
    shape = {"empty": (0, 4), "empty batch": (3, 0, 4)}.get(cause, (1500, 4))
    pred = torch.full(shape, math.nan, device=kernel_device)
    options = {
        "mask": {"mask": torch.zeros(1500, dtype=torch.bool, device=kernel_device)},
        "number": {"normalizer": 0},
        "tensor": {"normalizer": torch.zeros(1, device=kernel_device)},
    }.get(cause, {})
    results = compute_value_and_grads(api.iou_loss, pred, pred, kind, **options)
    results += iou_ext.loss_and_grad(pred, pred, kind, **options)
    assert all((result == 0).all() for result in results)
    assert results[1].shape == shape


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_a_half_gradient_is_rounded_after_grad_output(api, kernel_device, dtype):
    pred, target = (make_boxes(2, 5000, device=kernel_device) * 30).to(dtype)
    grad_scale = torch.tensor(65536.0)
    actual = compute_value_and_grads(api.iou_loss, pred, target, grad_output=grad_scale)[1]
    expected = compute_value_and_grads(api.iou_loss, pred.float(), target, grad_output=grad_scale)[
        1
    ]
    assert (expected / grad_scale).abs().median() < 2.0**-23  # float16 would lose it unscaled
    assert_within(
        actual, expected, torch.finfo(dtype).eps * 0.51 * expected.cpu().abs().clamp(min=2.0**-14)
    )
    overflowed = compute_value_and_grads(
        api.iou_loss, pred.half(), target, grad_output=grad_scale**3
    )[1]
    assert overflowed.isinf().any()


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_autocast_changes_nothing(api, device, dtype):
    pred, target = make_boxes(2, 50, dtype=dtype, device=device)
    with torch.autocast(device, dtype):
        actual = api.iou_loss(pred, target, "all")
    assert_same(actual, api.iou_loss(pred.float(), target.float(), "all"))


def test_the_mean_of_a_hundred_million_rows(device):
    pred, target = make_boxes(2, 1000, device=device)
    expected = iou_ext.reference.iou_loss(pred.double(), target)
    assert_within(
        iou_ext.iou_loss(pred.expand(10**5, 1000, 4), target), expected, 1e-6 * expected.item()
    )


def test_more_than_two_to_the_31_rows(device):
    pred, target = make_boxes(2, 2**16, device=device)
    mask = torch.zeros(2**15 + 1, 1, dtype=torch.bool, device=device)
    mask[-1] = True
    actual = iou_ext.iou_loss(pred.expand(len(mask), -1, 4), target, "iou", mask=mask)
    assert_within(actual, iou_ext.iou_loss(pred, target, "iou"), 1e-6)


def test_offsets_beyond_two_to_the_32_bytes(device):
    boxes = make_boxes(2, 3, dtype=torch.uint8, device=device)
    apart = boxes.new_empty_strided((3, 4), (2**31 + 1, 1)).copy_(boxes[0])
    assert_same(iou_ext.iou_loss(apart, boxes[1]), iou_ext.iou_loss(*boxes))


def run_every_kernel(pred, target, weight):
    return [
        *compute_value_and_grads(iou_ext.iou_loss, pred, target, "all", weight=weight),
        *compute_value_and_grads(iou_ext.iou_loss, pred, target[0], "ciou"),
        *compute_value_and_grads(iou_ext.pairwise_iou, pred[:20000], target[:9], "giou"),
        *iou_ext.match(target[:30], pred, high=0.7, low=0.3, keep_best=True),
    ]


def test_runs_and_thread_counts_give_the_same_bits(device):
    inputs = *make_mixed_boxes(2, 100_003, device=device), torch.rand(100_003, device=device)
    results = run_with_thread_counts(lambda: run_every_kernel(*inputs), (1, 2, 3, 7))
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_same(other, first)


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_row_gives_the_same_bits_on_every_target_and_beside_any_row(kernel_device, fmt):
    boxes = make_boxes(2, 512, fmt=fmt)
    interleaved = (
        torch.stack([boxes, make_degenerate_boxes(2, 512)], 2).flatten(1, 2).to(kernel_device)
    )
    actual = compute_value_and_grads(
        iou_ext.iou_loss, *interleaved, "all", fmt=fmt, reduction="none"
    )
    extension.set_cpu_backend(extension.instruction_set)
    expected = compute_value_and_grads(iou_ext.iou_loss, *boxes, "all", fmt=fmt, reduction="none")
    assert_same(actual[0][:, ::2], expected[0])
    assert_same(actual[1][::2], expected[1])
