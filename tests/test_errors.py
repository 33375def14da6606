"""Bad input gets a message that names the argument; unusual input is read correctly."""

import pytest
import torch
from torchvision import tv_tensors

import iou_ext
from tests.support import assert_same, make_boxes

BOXES = torch.ones(2, 3, 4)
TRUE = torch.ones(2, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pred": BOXES.tolist()}, TypeError, "pred must be a torch.Tensor, got list"),
        ({"target": BOXES.numpy()}, TypeError, "target must be a torch.Tensor, got ndarray"),
        ({"pred": BOXES.to_sparse()}, TypeError, "pred must be a dense.*sparse_coo"),
        ({"pred": BOXES.to_mkldnn()}, TypeError, "pred must be a dense.*mkldnn"),
        ({"pred": torch.nested.as_nested_tensor(BOXES, layout=torch.jagged)}, TypeError, "nested"),
        ({"pred": BOXES.cfloat()}, TypeError, "pred must be float64.*complex64"),
        ({"pred": BOXES.to(torch.float8_e5m2)}, TypeError, "pred must be float64.*float8"),
        ({"pred": BOXES.bool()}, TypeError, "pred must hold.*bool"),
        (
            {"pred": torch.ones(2, 3, 5)},
            ValueError,
            r"pred must have shape \[..., 4\], got \[2, 3, 5",
        ),
        ({"pred": torch.ones(())}, ValueError, r"pred must have shape \[..., 4\], got \[\]"),
        ({"target": torch.ones(2, 4)}, ValueError, "pred and target must broadcast"),
        ({"pred": torch.ones(3, 1, 4), "target": torch.ones(3, 4)}, ValueError, "every pair"),
        ({"target": BOXES.to("meta")}, ValueError, r"target must be on the same device.*got meta"),
        ({"kind": "xiou"}, ValueError, "kind must be one of.*'eiou', .*'all'.*got 'xiou'"),
        ({"kind": "probiou"}, ValueError, r"got 'probiou' \(fmt is 'xyxy'\)"),
        ({"kind": None}, TypeError, "kind must be one of.*got None"),
        ({"fmt": "yxyx"}, ValueError, "fmt must be one of.*got 'yxyx'"),
        ({"reduction": "max"}, ValueError, "reduction must be one of.*got 'max'"),
        ({"mask": TRUE.float()}, TypeError, "mask must have dtype torch.bool, got torch.float32"),
        ({"mask": TRUE[0]}, ValueError, r"mask must have shape \[2, 3\].*got \[3\]"),
        ({"mask": TRUE.to("meta")}, ValueError, "mask must be on the same device"),
        ({"weight": BOXES}, ValueError, r"weight must have shape.*got \[2, 3, 4\]"),
        ({"weight": torch.ones(2, 2)}, ValueError, r"weight must have shape.*got \[2, 2\]"),
        ({"weight": 2.0}, TypeError, "weight must be a torch.Tensor, got float"),
        ({"normalizer": "2"}, TypeError, "normalizer must be a number.*got str"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer must have one element"),
        ({"normalizer": 2, "reduction": "sum"}, ValueError, "normalizer needs reduction='mean'"),
    ],
)
def test_loss_arguments(api, change, error, message):
    with pytest.raises(error, match=message):
        api.iou_loss(**{"pred": BOXES, "target": BOXES, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": torch.ones(4)}, ValueError, r"targets must have shape \[..., N, 4\]"),
        ({"anchors": torch.ones(3, 3, 4)}, ValueError, "targets and anchors must broadcast"),
        ({"fmt": "ltrb"}, ValueError, "fmt must be one of.*got 'ltrb'"),
        ({"low": 0.8}, ValueError, "low must be at most high"),
        ({"low": float("nan")}, ValueError, "low must be at most high"),
        ({"high": "0.5"}, TypeError, "high must be a number"),
        ({"keep_best": "no"}, TypeError, "keep_best must be True or False"),
        ({"target_mask": TRUE.int()}, TypeError, "target_mask must have dtype torch.bool"),
        ({"target_mask": TRUE[:, :1]}, ValueError, r"target_mask must have shape \[2, 3\]"),
    ],
)
def test_match_arguments(api, change, error, message):
    with pytest.raises(error, match=message):
        api.match(**{"targets": BOXES, "anchors": BOXES, "high": 0.5, "low": 0.4, **change})


def test_other_functions_check_their_arguments():
    with pytest.raises(ValueError, match=r"kind must be one of.*got 'all'"):
        iou_ext.pairwise_iou(BOXES, BOXES, "all")
    with pytest.raises(ValueError, match=r"b must have shape \[..., 4\]"):
        iou_ext.aligned_iou(BOXES, BOXES[..., :3])
    with pytest.raises(ValueError, match="reduction must be one of"):
        iou_ext.IoULoss(reduction="average")


def test_names_take_any_letter_case(api):
    pred, target = make_boxes(2, 5)
    actual = api.iou_loss(pred, target, "CIoU", fmt="XYXY", reduction="Sum")
    assert_same(actual, api.iou_loss(pred, target, "ciou", reduction="sum"))


def test_torchvision_bounding_boxes(api):
    pred, target = make_boxes(2, 5, fmt="xywh")
    boxes = tv_tensors.BoundingBoxes(target, format="XYWH", canvas_size=(100, 100))
    assert_same(api.iou_loss(pred, boxes, fmt="xywh"), api.iou_loss(pred, target, fmt="xywh"))
    with pytest.raises(ValueError, match="target holds boxes in format XYWH, but fmt is 'xyxy'"):
        api.iou_loss(pred, boxes)


def test_a_tensor_whose_storage_was_freed(device):
    pred, target = make_boxes(5, device=device), make_boxes(5, device=device)
    pred.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        iou_ext.iou_loss(pred, target)


def test_a_direct_call_of_an_op_stays_in_bounds():
    with pytest.raises(ValueError, match="expected 1 or 3 to broadcast"):
        torch.ops.iou_ext.loss(BOXES, BOXES, torch.ones(2), None, None, "iou", "xyxy", "sum", False)
    with pytest.raises(ValueError, match="expected 1 or 3 to broadcast"):
        torch.ops.iou_ext.pairwise_backward(
            torch.ones(2, 5, 5), [True] * 2, BOXES, BOXES, "iou", "xyxy"
        )
