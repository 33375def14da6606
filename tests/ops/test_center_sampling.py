"""FCOS's assignment, against the indices that torchvision's FCOS passes to its head."""

import math
from types import SimpleNamespace

import pytest
import torch

from iou_ext._assigners.center_sampling import assign_center_sampling
from tests.support import assert_same, assert_within

detection = pytest.importorskip("torchvision.models.detection")

STRIDES = (4, 8, 16)
LEVEL_SIZES = [(136 // stride) ** 2 for stride in STRIDES]


def make_anchors():
    levels = []
    for stride in STRIDES:
        steps = torch.arange(136 // stride) * float(stride)
        centers = torch.cartesian_prod(steps, steps)
        levels.append(torch.cat([centers - stride / 2, centers + stride / 2], 1))
    return torch.cat(levels)


def make_targets(count, is_rounded):
    """Rounded coordinates lie exactly on the boundaries of the rule, and tie in area."""
    corner = torch.rand(count, 2) * 60
    boxes = torch.cat([corner, corner + 2 + torch.rand(count, 2) ** 2 * 150], 1)
    return boxes.round() if is_rounded else boxes


def assign_with_torchvision(targets, anchors, radius):
    head = SimpleNamespace(compute_loss=lambda targets, outputs, anchors, indices: indices[0])
    model = SimpleNamespace(center_sampling_radius=radius, head=head)
    return detection.FCOS.compute_loss(model, [{"boxes": targets}], {}, [anchors], LEVEL_SIZES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize(("count", "radius"), [(0, 1.5), (9, 1.5), (300, 1.5), (40, 2.3)])
def test_torchvision_agrees(kernel_device, count, radius, is_rounded, dtype):
    targets, anchors = make_targets(count, is_rounded).to(dtype), make_anchors().to(dtype)
    inputs = (t.to(kernel_device) for t in (targets, anchors, torch.ones(count, dtype=torch.bool)))
    results = assign_center_sampling(*inputs, radius, LEVEL_SIZES[0], LEVEL_SIZES[-1])
    index, distances, centerness = (result.cpu() for result in results)
    assert_same(index, assign_with_torchvision(targets, anchors, radius))

    foreground = index >= 0
    assert foreground.any() == (count > 0)
    coder = detection._utils.BoxLinearCoder(normalize_by_size=False)
    expected = coder.encode(anchors[foreground], targets[index[foreground]])
    assert_same(distances[foreground], expected)
    sides = expected.view(-1, 2, 2)
    assert_within(centerness[foreground], (sides.amin(1) / sides.amax(1)).prod(1).sqrt(), 1e-6)
    assert not distances[~foreground].any() and not centerness[~foreground].any()


def test_masked_and_non_finite_targets_take_no_part(kernel_device):
    targets, anchors = make_targets(60, True).view(2, 30, 4).half(), make_anchors()
    mask = torch.rand(2, 30) < 0.7
    targets[0, :5, 2], targets[1, :5, 0] = math.inf, math.nan
    inputs = (t.to(kernel_device) for t in (targets, anchors, mask))
    index = assign_center_sampling(*inputs, 1.5, LEVEL_SIZES[0], LEVEL_SIZES[-1])[0]
    for image in range(2):
        selected = (mask[image] & targets[image].isfinite().all(1)).nonzero()[:, 0]
        expected = assign_with_torchvision(targets[image, selected].float(), anchors, 1.5)
        assert_same(index[image], torch.where(expected < 0, -1, selected[expected]))
