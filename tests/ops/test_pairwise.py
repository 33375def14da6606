import math

import pytest
import torch
from torchvision import ops

import iou_ext
from iou_ext import KINDS
from tests.support import (
    FORMATS,
    assert_same,
    assert_within,
    check_against_reference,
    compute_value_and_grads,
    make_boxes,
    make_leaf,
    make_mixed_boxes,
)


def assert_equals_aligned(a, b, kind="iou", fmt="xyxy"):
    expected = iou_ext.aligned_iou(a[..., :, None, :], b[..., None, :, :], kind, fmt=fmt)
    assert_same(iou_ext.pairwise_iou(a, b, kind, fmt=fmt), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("fmt", FORMATS[:3])
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_and_formats(kernel_device, kind, fmt, dtype):
    for boxes in (make_boxes, make_mixed_boxes):
        a, b = (boxes(n, fmt=fmt, dtype=dtype, device=kernel_device) for n in (19, 70))
        check_against_reference("pairwise_iou", a, b, kind, fmt=fmt)
        assert_equals_aligned(a, b, kind, fmt)
        assert_equals_aligned(b, a[:1], kind, fmt)


@pytest.mark.parametrize(
    ("n", "m"),
    [(1, 1), (1, 17), (3, 255), (7, 256), (8, 257), (33, 1023), (2, 1025), (257, 31), (2, 16500)],
)
def test_sizes(kernel_device, n, m):
    a, b = make_mixed_boxes(n, device=kernel_device), make_boxes(m, device=kernel_device)
    for first, second in ((a, b), (b, a)):
        check_against_reference("pairwise_iou", first, second, "giou")
        assert_equals_aligned(first, second, "giou")


@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((), (2, 3)), ((2, 1), (1, 3))], ids=str)
def test_batches_strides_and_dtypes(kernel_device, left, right):
    labels = torch.cat([make_boxes(*left, 40, device=kernel_device)] * 2, -1)[..., :21, 4:]
    channel_first = (
        make_boxes(*right, 30, dtype=torch.bfloat16, device=kernel_device).mT.contiguous().mT
    )
    check_against_reference("pairwise_iou", labels, channel_first, "ciou")
    check_against_reference("pairwise_iou", channel_first.half(), labels.int(), "iou")


@pytest.mark.parametrize(("left", "right"), [((0,), (5,)), ((5,), (0,)), ((0, 3), (2,))], ids=str)
def test_empty_sets(api, kernel_device, left, right):
    a, b = make_boxes(*left, device=kernel_device), make_boxes(*right, device=kernel_device)
    values, *grads = compute_value_and_grads(api.pairwise_iou, a, b)
    assert values.shape == (*left, *right)
    assert_same(grads[0], torch.zeros_like(a))
    assert_same(grads[1], torch.zeros_like(b))


def test_a_non_finite_box_affects_its_own_row_or_column(api, kernel_device):
    a, b = make_boxes(5, device=kernel_device), make_boxes(40, device=kernel_device)
    expected = api.pairwise_iou(a, b, "diou")
    a[2, 1], b[33, 2] = math.nan, math.inf
    expected[2], expected[:, 33] = math.nan, math.nan
    assert_same(api.pairwise_iou(a, b, "diou"), expected)


def test_each_gradient_alone_under_a_strided_grad_output(kernel_device):
    boxes = make_mixed_boxes(20, device=kernel_device), make_mixed_boxes(300, device=kernel_device)
    grad_output = torch.rand(300, 20, device=kernel_device).T
    _, *both = compute_value_and_grads(
        iou_ext.pairwise_iou, *boxes, grad_output=grad_output.contiguous()
    )
    for side in (0, 1):
        inputs = [t.detach().requires_grad_(i == side) for i, t in enumerate(boxes)]
        iou_ext.pairwise_iou(*inputs).backward(grad_output)
        assert_same(inputs[side].grad, both[side])


def test_first_and_second_derivatives(device):
    boxes = [make_leaf(make_boxes(n, dtype=torch.float64, device=device)) for n in (3, 4)]
    assert torch.autograd.gradcheck(lambda a, b: iou_ext.pairwise_iou(a, b, "giou"), boxes)
    assert torch.autograd.gradgradcheck(lambda a, b: iou_ext.pairwise_iou(a, b, "giou"), boxes)


def test_torchvision_agrees(kernel_device):
    a, b = make_boxes(50), make_boxes(600)
    assert_same(iou_ext.pairwise_iou(a.to(kernel_device), b.to(kernel_device)), ops.box_iou(a, b))
    assert_within(
        iou_ext.pairwise_iou(a.to(kernel_device), b.to(kernel_device), "ciou"),
        ops.complete_box_iou(a, b),
        5e-6,
    )


def test_backward_keeps_nothing_the_size_of_the_matrix():
    a, b = make_leaf(make_boxes(1000)), make_leaf(make_boxes(3000))
    with torch.profiler.profile(profile_memory=True) as run:
        iou_ext.pairwise_iou(a, b, "ciou").sum().backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in run.events())
    assert allocated - 1000 * 3000 * 4 < 10 * (a.nbytes + b.nbytes)
