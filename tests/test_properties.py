"""What the mathematics promises for non-inverted boxes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import iou_ext
from tests.support import assert_same, assert_within

# Eighths, so that shifting a box or scaling it by a small integer is exact.
positions = st.integers(-400, 400).map(lambda n: n / 8)
sizes = st.integers(1, 400).map(lambda n: n / 8)
boxes = st.builds(lambda x, y, w, h: [x, y, x + w, y + h], positions, positions, sizes, sizes)


def compute_losses(a, b, device):
    return iou_ext.iou_loss(torch.as_tensor(a).to(device), torch.as_tensor(b).to(device), "all")


@given(boxes, boxes)
def test_symmetry(device, a, b):
    assert_same(compute_losses(a, b, device), compute_losses(b, a, device))


@given(boxes, boxes, st.integers(1, 50), st.integers(-(10**6), 10**6))
def test_scale_and_translation(device, a, b, scale, shift):
    a, b = torch.tensor(a), torch.tensor(b)
    assert_within(compute_losses(a * scale, b * scale, device), compute_losses(a, b, device), 2e-6)
    assert_same(compute_losses(a + shift, b + shift, device), compute_losses(a, b, device))


@given(boxes, boxes)
def test_order_and_ranges(device, a, b):
    iou, giou, diou, ciou, eiou = compute_losses(a, b, device).tolist()
    assert 0 <= iou <= 1
    assert iou <= giou <= 2
    assert iou <= diou <= 2
    assert diou <= ciou <= 2.5
    assert diou <= eiou <= 4


@given(boxes, boxes, boxes)
def test_triangle_inequality(device, a, b, c):
    slack = (
        compute_losses(a, b, device) + compute_losses(b, c, device) - compute_losses(a, c, device)
    )
    assert slack[:2].min() >= -1e-6


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=8, max_size=8))
def test_any_finite_boxes_match_the_reference(device, numbers):
    a, b = torch.tensor(numbers).view(2, 4)
    assert_within(compute_losses(a, b, device), iou_ext.reference.iou_loss(a, b, "all"), 5e-6)
