"""iou_ext.integrations.mmdet, against values recorded from mmdetection's own classes."""

import math

import pytest
import torch

from iou_ext.integrations import mmdet
from tests.integrations.mmdet_cases import (
    LOSS_CASES,
    OVERLAP_CASES,
    ROW_COUNT,
    evaluate_loss,
    evaluate_overlaps,
    load_recorded,
    make_box_pairs,
)
from tests.support import assert_same, assert_within

every_loss = pytest.mark.parametrize(
    "loss_class", [mmdet.IoULoss, mmdet.GIoULoss, mmdet.DIoULoss, mmdet.CIoULoss]
)


def assert_recorded(results, name):
    for actual, expected in zip(results, load_recorded(name), strict=True):
        assert_within(actual.flatten(), expected, 2e-5 * expected.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", LOSS_CASES)
def test_losses_and_gradients(device, name, dtype):
    assert_recorded(evaluate_loss(mmdet, name, device, dtype), name)


@pytest.mark.parametrize("name", OVERLAP_CASES)
def test_bbox_overlaps(device, name):
    assert_recorded(evaluate_overlaps(mmdet.bbox_overlaps, name, device, torch.float32), name)


def test_the_recorded_pairs_cover_both_sides_of_the_ciou_threshold():
    iou = load_recorded("iou, is_aligned=True")[0]
    assert (iou > 0.5).any() and ((iou > 0) & (iou < 0.5)).any() and (iou == 0).any()


def test_ciou_is_capped_at_2():
    inverted, target = torch.tensor([[[190.0, 190, 100, 100]], [[0, 0, 1, 1]]])
    assert mmdet.DIoULoss()(inverted, target) > 2
    assert mmdet.CIoULoss()(inverted, target) == 2


@every_loss
@pytest.mark.parametrize("row_count", [0, ROW_COUNT])
@pytest.mark.parametrize("avg_factor", [None, 0, torch.tensor(0)], ids=repr)
def test_no_weighted_rows_give_zero_with_a_gradient(loss_class, row_count, avg_factor):
    pred, target = (boxes[:row_count] for boxes in make_box_pairs())
    pred[:1] = math.nan
    loss = loss_class()(pred.requires_grad_(), target, torch.zeros(row_count), avg_factor)
    assert loss == 0
    assert_same(torch.autograd.grad(loss, pred)[0], torch.zeros_like(pred))


@every_loss
def test_weights_of_any_dtype(loss_class):
    pred, target = make_box_pairs()
    weight = torch.rand(ROW_COUNT, 4) < 0.5
    assert_same(loss_class()(pred, target, weight), loss_class()(pred, target, weight.float()))


@every_loss
def test_invalid_arguments(loss_class):
    pred, target = make_box_pairs()
    with pytest.raises(ValueError, match="avg_factor"):
        loss_class(reduction="sum")(pred, target, avg_factor=2)
    for error in (ValueError, AssertionError):
        with pytest.raises(error, match="reduction_override"):
            loss_class()(pred, target, reduction_override=True)
    with pytest.raises(ValueError, match="weight"):
        loss_class()(pred, target, torch.ones(ROW_COUNT + 1))
    with pytest.raises(TypeError, match="average_factor"):
        loss_class()(pred, target, average_factor=2)


def test_invalid_options():
    boxes = torch.zeros(2, 3, 4)
    with pytest.raises(ValueError, match="eps"):
        mmdet.GIoULoss(eps=0.1)
    with pytest.raises(ValueError, match="mode"):
        mmdet.IoULoss(mode="cube")
    with pytest.raises(ValueError, match="mode"):
        mmdet.bbox_overlaps(boxes, boxes, "diou")
    with pytest.raises(ValueError, match="batch dimensions"):
        mmdet.bbox_overlaps(boxes, boxes[:1])
    with pytest.raises(ValueError, match="number of boxes"):
        mmdet.bbox_overlaps(boxes, boxes[:, :1], is_aligned=True)


def test_bbox_overlaps_without_boxes():
    assert mmdet.bbox_overlaps(torch.zeros(0, 5), torch.zeros(3, 4)).shape == (0, 3)
    assert mmdet.bbox_overlaps(torch.zeros(2, 3, 4), torch.zeros(2, 0, 4)).shape == (2, 3, 0)
    assert mmdet.bbox_overlaps(torch.zeros(0, 4), torch.zeros(0, 4), is_aligned=True).shape == (0,)
