"""Inputs that are easy to misread: inverted boxes, wide integers, bool bytes, huge shapes."""

import inspect

import pytest
import torch
from torchvision import ops, tv_tensors

import iou_ext
from iou_ext import KINDS, compat, reference
from tests.support import (
    assert_same,
    assert_within,
    check_against_reference,
    compute_value_and_grads,
    make_boxes,
    make_degenerate_boxes,
)

WIDE_INTEGERS = [(torch.int32, 1_700_000_000), (torch.uint32, 4 * 10**9)]
WIDE_INTEGERS += [(torch.int64, 2**53 - 200), (torch.uint64, 2**53 - 200)]


def test_an_inverted_box_is_empty_as_in_torchvision(api, kernel_device):
    boxes, degenerate = make_boxes(30) / 20 - 2, make_degenerate_boxes(200)
    expected = ops.box_iou(boxes, degenerate).abs().nan_to_num(0)
    assert (expected[:, (degenerate[:, 2:] < degenerate[:, :2]).any(-1)] == 0).all()
    a, b = boxes.to(kernel_device), degenerate.to(kernel_device)
    assert_within(api.pairwise_iou(a, b), expected, 1e-6)
    assert_within(api.pairwise_iou(b, a), expected.T, 1e-6)
    assert_within(api.aligned_iou(a[:, None], b), expected, 1e-6)
    assert_within(api.match(a, b, high=0.5, low=0.5).iou, expected.amax(0), 1e-6)
    assert_within(api.match(b, a, high=0.5, low=0.5).iou, expected.amax(1), 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_an_inverted_box_equals_its_midpoint(api, kernel_device, kind):
    box, inverted, point = torch.tensor([[0.0, 0, 4, 4], [3, 2, 0, 1], [1.5] * 4]).to(kernel_device)
    assert_same(api.aligned_iou(box, inverted, kind), api.aligned_iou(box, point, kind))
    assert_same(api.aligned_iou(inverted, box, kind), api.aligned_iou(point, box, kind))


@pytest.mark.parametrize(("dtype", "origin"), WIDE_INTEGERS, ids=str)
@pytest.mark.parametrize("fmt", ["xyxy", "xywh"])
def test_wide_integers_are_not_rounded(api, kernel_device, dtype, origin, fmt):
    near = make_boxes(2, 70, fmt=fmt).long()
    shift = torch.tensor([origin, 0, origin * (fmt == "xyxy"), 0])
    far, near = (near + shift).to(dtype).to(kernel_device), near.float().to(kernel_device)
    for run in (
        lambda a, b: api.iou_loss(a, b, "all", fmt=fmt, reduction="none"),
        lambda a, b: api.iou_loss(a, b, fmt=fmt),
        lambda a, b: api.loss_and_grad(a, b, "ciou", fmt=fmt, reduction="sum")[1],
        lambda a, b: api.pairwise_iou(a, b, "giou", fmt=fmt),
        lambda a, b: api.pairwise_iou(a, b[:1], fmt=fmt),
        lambda a, b: api.match(a, b, high=0.5, low=0.3, keep_best=True, fmt=fmt).iou,
        lambda a, b: api.match(a, b, high=0.5, low=0.3, keep_best=True, fmt=fmt).index,
    ):
        actual, expected = run(*far), run(*near)
        assert actual.dtype == expected.dtype
        assert_within(actual, expected, 1e-6)
    assert compat.box_iou(far[0], far[0], fmt).diag().eq(1).all()


@pytest.mark.parametrize("name", ["iou_loss", "pairwise_iou"])
def test_float_predictions_against_wide_integer_targets(kernel_device, name):
    # float32 holds multiples of 4 here, and the targets are odd.
    pred = (make_boxes(40).round() * 4 + 2**25).to(kernel_device)
    check_against_reference(name, pred, pred.long() + 3, "giou")


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32], ids=str)
@pytest.mark.parametrize("is_channel_first", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_wide_integer_among_small_ones_is_not_rounded(
    kernel_device, dtype, is_channel_first, sign
):
    """The CPU scans for such a value, and computes in float32 if there is none."""
    boxes = torch.tensor([0, 0, 4, 4]).repeat(2, 5000, 1)
    boxes[-1, -1, 1::2] = torch.tensor([2**24, 2**24 + 1]) - (sign < 0 and dtype.is_signed) * (
        2**25 + 1
    )
    boxes = boxes.to(dtype).to(kernel_device)
    boxes = boxes.mT.contiguous().mT if is_channel_first else boxes
    assert (iou_ext.aligned_iou(boxes, boxes) == 1).all()
    assert iou_ext.pairwise_iou(boxes, boxes[:, -1:])[-1, -1] == 1
    assert iou_ext.match(boxes[:, -1:], boxes, high=0.5, low=0.5).iou[-1, -1] == 1


def test_any_byte_of_a_bool_is_true(api, kernel_device):
    pred, target = make_boxes(2, 3000, device=kernel_device)
    selected = torch.rand(3000, device=kernel_device) < 0.1
    flags = (selected.to(torch.uint8) * 255).view(torch.bool)
    true = torch.full((), 255, dtype=torch.uint8, device=kernel_device).view(torch.bool)
    for actual, expected in (
        ({"weight": flags}, {"weight": selected.float()}),
        ({"weight": flags, "mask": flags}, {"mask": selected}),
        ({"normalizer": true}, {"normalizer": 1}),
    ):
        results = (
            compute_value_and_grads(api.iou_loss, pred, target, **x) for x in (actual, expected)
        )
        for result, expected_result in zip(*results, strict=True):
            assert_same(result, expected_result)
        assert_same(*(api.loss_and_grad(pred, target, **x)[1] for x in (actual, expected)))


def test_too_many_pairs_are_refused_at_once(api, device):
    box = make_boxes(device=device)
    rows, many = box.expand(10**15, 4), box.expand(2**21, 4)
    for call in (
        lambda: api.iou_loss(rows, box),
        lambda: api.loss_and_grad(rows, box),
        lambda: api.aligned_iou(many[:, None], many),
        lambda: api.pairwise_iou(many, many),
        lambda: api.match(many, many, high=0.5, low=0.5),
        lambda: torch.ops.iou_ext.loss(rows, box, None, None, None, "iou", "xyxy", "sum", False),
    ):
        with pytest.raises(ValueError, match=r"2\*\*40"):
            call()


def test_an_empty_result_returns_at_once(api, device):
    targets = make_boxes(3, device=device).expand(2**40, 3, 4)
    anchors = targets[:, :0]
    assert api.match(targets, anchors, high=0.5, low=0.5, keep_best=True).index.shape == (2**40, 0)
    assert api.pairwise_iou(targets, anchors).shape == (2**40, 3, 0)
    assert api.iou_loss(anchors, anchors) == 0


@pytest.mark.parametrize("remaining_bytes", [0, 64])
def test_a_view_beyond_its_storage_is_refused(device, remaining_bytes):
    pred, target = make_boxes(9, device=device)[2:], make_boxes(7, device=device)
    pred.untyped_storage().resize_(remaining_bytes)
    for function in (iou_ext.iou_loss, iou_ext.loss_and_grad, iou_ext.pairwise_iou):
        with pytest.raises(ValueError, match="storage was freed or resized"):
            function(pred, target)


def test_vmap_checks_the_format_of_bounding_boxes(api):
    boxes = tv_tensors.BoundingBoxes(make_boxes(5), format="XYWH", canvas_size=(99, 99))
    with pytest.raises(ValueError, match="target holds boxes in format XYWH"):
        torch.vmap(api.iou_loss)(make_boxes(5), boxes)


def test_compat_errors_name_its_own_arguments():
    boxes = make_boxes(3)
    with pytest.raises(ValueError, match="boxes1 must have shape"):
        compat.box_iou(boxes[:, :3], boxes)
    with pytest.raises(TypeError, match=r"boxes2 must be a torch\.Tensor"):
        compat.complete_box_iou_loss(boxes, None)


@pytest.mark.parametrize("kind", KINDS)
def test_zero_padding_gives_the_same_bits_on_both_paths(kernel_device, kind):
    """A point against a regular box takes the fast path, unless a neighbour needs the slow one."""
    pred, target = make_boxes(2, 256, device=kernel_device)
    target[::2] = 0
    check_against_reference("iou_loss", pred, target, kind, reduction="none")
    check_against_reference("pairwise_iou", target[:9], pred[:40], kind)
    expected = compute_value_and_grads(iou_ext.iou_loss, pred, target, kind, reduction="none")
    pred[1::2] = pred[1::2].flip(-1)
    actual = compute_value_and_grads(iou_ext.iou_loss, pred, target, kind, reduction="none")
    for result, expected_result in zip(actual, expected, strict=True):
        assert_same(result[::2], expected_result[::2])


def test_reference_has_every_function_with_the_same_signature():
    names = [name for name in iou_ext.__all__ if inspect.isfunction(getattr(iou_ext, name))]
    for name in set(names) - {"build_info", "patch_model"}:
        assert inspect.signature(getattr(reference, name)) == inspect.signature(
            getattr(iou_ext, name)
        )
