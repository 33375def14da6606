import math

import pytest
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

import iou_ext
from tests.integrations import mmdet_cases
from tests.support import FORMATS, assert_same, convert_format, make_boxes, make_degenerate_boxes


def make_grid_anchors(count):
    """A regular grid, on which many anchors tie."""
    steps = torch.arange(0, 100, 2.0)
    centres = torch.cartesian_prod(steps, steps)
    return torch.cat([torch.cat([centres - r, centres + r], -1) for r in range(2, 20, 2)])[:count]


@pytest.mark.parametrize("keep_best", [False, True])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (3, 255), (20, 257), (257, 1281), (7, 22500)])
def test_torchvision_agrees(api, kernel_device, n, m, keep_best):
    anchors = make_grid_anchors(m)
    targets = anchors[torch.randint(m, (n,))] + torch.randint(0, 3, (n, 4)) * 0.5
    matrix = box_iou(targets, anchors)
    options = {"high": 0.5, "low": 0.25, "keep_best": keep_best}
    index, iou = api.match(targets.to(kernel_device), anchors.to(kernel_device), **options)
    assert_same(index, Matcher(0.5, 0.25, keep_best)(matrix))
    assert_same(iou, matrix.amax(0))


@pytest.mark.parametrize("keep_best", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("fmt", FORMATS[:3])
def test_padded_batches_of_degenerate_boxes(kernel_device, fmt, dtype, keep_best):
    targets = make_degenerate_boxes(3, 12, fmt=fmt, dtype=dtype).repeat(1, 1, 2)[..., 4:]
    anchors = make_degenerate_boxes(2, 1, 300, fmt=fmt, dtype=dtype)
    targets[0, 0, 1], anchors[1, 0, 7, 2] = math.nan, math.inf
    mask = torch.arange(12) < torch.tensor([[12], [0], [5]])
    options = {"high": 0.7, "low": 0.2, "keep_best": keep_best, "fmt": fmt}
    actual = iou_ext.match(
        targets.to(kernel_device),
        anchors.to(kernel_device),
        target_mask=mask.to(kernel_device),
        **options,
    )
    expected = iou_ext.reference.match(targets, anchors, target_mask=mask, **options)
    assert_same(actual.index, expected.index)
    assert_same(actual.iou, expected.iou)


@pytest.mark.parametrize("fmt", FORMATS[:3])
def test_the_iou_is_pairwise_ious(kernel_device, fmt):
    targets, anchors = (
        make_boxes(9, fmt=fmt, device=kernel_device),
        make_boxes(700, fmt=fmt, device=kernel_device),
    )
    actual = iou_ext.match(targets, anchors, high=0, low=0, fmt=fmt)
    expected = iou_ext.pairwise_iou(targets, anchors, fmt=fmt).max(0)
    assert_same(actual.iou, expected.values)
    assert_same(actual.index, expected.indices)


def test_values_exactly_at_a_threshold(api, kernel_device):
    target = torch.tensor([[0, 0, 10, 1]], device=kernel_device)
    anchors = torch.tensor([[0, 0, w, 1] for w in (2, 3, 6, 7)], device=kernel_device)
    # 0.7 rounds down in float32 and 0.3 up, as the IoUs do.
    assert api.match(target, anchors, high=0.7, low=0.3).index.tolist() == [-1, -2, -2, 0]


def test_ties_go_to_the_lowest_index(api, kernel_device):
    targets = torch.tensor([[5, 5, 6, 6], [0, 0, 2, 1], [0, 0, 1, 2]], device=kernel_device)
    anchor = torch.tensor([[0, 0, 1, 1]], device=kernel_device)
    assert api.match(targets, anchor, high=0.5, low=0.5).index.tolist() == [1]


def test_a_target_that_overlaps_nothing_keeps_nothing(api, kernel_device):
    targets = convert_format(
        torch.tensor([[50.0, 50, 60, 60], [0, 0, 9, 9]], device=kernel_device), "xywh"
    )
    anchors = torch.tensor([[0, 0, 3, 3], [20, 20, 3, 3]], device=kernel_device)
    actual = api.match(targets, anchors, high=0.5, low=0.4, keep_best=True, fmt="xywh")
    assert actual.index.tolist() == [1, -1]


@pytest.mark.parametrize("keep_best", [False, True])
def test_no_targets_and_no_anchors(api, kernel_device, keep_best):
    boxes = make_boxes(2, 3, device=kernel_device).requires_grad_()
    options = {"high": 0, "low": 0, "keep_best": keep_best}
    index, iou = api.match(boxes[:, :0], boxes, **options)
    assert index.tolist() == [[-1] * 3] * 2
    assert iou.tolist() == [[0] * 3] * 2
    assert not iou.requires_grad
    assert api.match(boxes, boxes[:, :0], **options).index.shape == (2, 0)
    assert api.match(boxes[:0], boxes[0], **options).index.shape == (0, 3)


@pytest.mark.parametrize("name", ["assigner", "assigner min_pos_iou", "assigner no low quality"])
def test_mmdetection_agrees(api, kernel_device, name):
    targets, anchors, _ = (boxes.to(kernel_device) for boxes in mmdet_cases.make_assigner_boxes())
    options = mmdet_cases.ASSIGNER_CASES[name]
    index, iou = api.match(
        targets,
        anchors,
        high=options["pos_iou_thr"],
        low=options["neg_iou_thr"],
        keep_best=options.get("match_low_quality", True),
        min_best_iou=options.get("min_pos_iou", 0),
        reassign_best=True,
    )
    assert_same(index + 1, mmdet_cases.load_recorded(name)[0].long())
    assert_same(iou, box_iou(targets.cpu(), anchors.cpu()).amax(0))


def test_min_best_iou_is_inclusive(api, kernel_device):
    target, anchor = torch.tensor([[[0, 0, 10, 1]], [[0, 0, 7, 1]]], device=kernel_device)
    options = {"high": 0.9, "low": 0.8, "keep_best": True}
    assert api.match(target, anchor, min_best_iou=0.7, **options).index.tolist() == [0]
    assert api.match(target, anchor, min_best_iou=0.7001, **options).index.tolist() == [-1]


@pytest.mark.parametrize(
    "options",
    [{"min_best_iou": math.nan}, {"min_best_iou": 30}, {"min_best_iou": "0"}, {"reassign_best": 1}],
    ids=str,
)
def test_invalid_keep_best_options(api, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} must"):
        api.match(make_boxes(2), make_boxes(2), high=0.5, low=0.4, keep_best=True, **options)


def match_by_matrix(matrix, high, low, min_best_iou, reassign_best):
    """`keep_best`, one target at a time, on a matrix in which -1 marks what takes no part."""
    iou, best = matrix.max(0)
    index = torch.where((iou < low) | (iou < 0), -1, torch.where(iou < high, -2, best))
    for target, row in enumerate(matrix):
        if row.max() > 0 and row.max() >= min_best_iou:
            index = torch.where(row == row.max(), target if reassign_best else best, index)
    return index


@pytest.mark.parametrize("reassign_best", [False, True])
@pytest.mark.parametrize("high", [0, 0.5])
@pytest.mark.parametrize(
    ("fmt", "offset"), [("xyxy", 0), ("xywh", 2**22), ("cxcywh", 2**22), ("cxcywh_rad", 0)]
)
def test_skipping_distant_targets_changes_nothing(kernel_device, fmt, offset, high, reassign_best):
    """Anchors lie in order along a strip. At the offset, computed edges round by up to 0.25."""

    def make_strip(positions):
        corner = torch.stack([positions, torch.randint(8, positions.shape)], 1) + offset
        size = torch.randint(1, 48, corner.shape) / 8
        angle = [torch.rand(len(corner), 1) * 7] if fmt == "cxcywh_rad" else []
        return torch.cat([corner, corner + size if fmt == "xyxy" else size, *angle], 1)

    anchors, targets = make_strip(torch.arange(1300) // 2), make_strip(torch.randint(700, (270,)))
    targets[0, 0], targets[100, 2], anchors[300, 0], anchors[600, 3] = [math.nan, math.inf] * 2
    targets[260:] = targets[40:50]
    mask = (torch.rand(270) < 0.8) & (torch.arange(270) != 1)
    targets, anchors = targets.to(kernel_device), anchors.to(kernel_device)
    options = {"high": high, "low": high / 2, "min_best_iou": 0.2, "reassign_best": reassign_best}
    actual = iou_ext.match(
        targets, anchors, keep_best=True, fmt=fmt, target_mask=mask.to(kernel_device), **options
    )
    matrix = iou_ext.pairwise_iou(targets, anchors, fmt=fmt).cpu().nan_to_num(-1)
    matrix[~mask] = -1
    assert_same(actual.index, match_by_matrix(matrix, **options))
    assert_same(actual.iou.nan_to_num(-1), matrix.amax(0))
