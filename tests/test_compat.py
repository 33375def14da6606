"""The drop-in functions, against torchvision's own."""

import inspect

import pytest
import torch
from torchvision import ops, tv_tensors

from iou_ext import compat
from tests.rotated_support import make_rotated_boxes
from tests.support import assert_same, assert_within, compute_value_and_grads, make_boxes

LOSSES = [name for name in compat.__all__ if name.endswith("_loss")]
MATRICES = [name for name in compat.__all__ if name not in LOSSES]


def list_parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def assert_agrees(name, a, b, *args):
    actual = compute_value_and_grads(getattr(compat, name), a, b, *args)
    expected = compute_value_and_grads(getattr(ops, name), a.double(), b.double(), *args)
    for actual_value, baseline_value in zip(actual, expected, strict=True):
        assert_within(actual_value, baseline_value, 5e-6 * baseline_value.abs().cpu().clamp(min=1))


@pytest.mark.parametrize("name", compat.__all__)
def test_signature(name):
    assert list_parameters(getattr(compat, name)) == list_parameters(getattr(ops, name))


@pytest.mark.parametrize("shape", [(), (0,), (70,), (3, 11)], ids=str)
@pytest.mark.parametrize("reduction", [(), ("mean",), ("sum",)], ids=str)
@pytest.mark.parametrize("name", LOSSES)
def test_losses(device, name, reduction, shape):
    assert_agrees(name, *make_boxes(2, *shape, device=device), *reduction)


@pytest.mark.parametrize(("n", "m"), [(9, 21), (0, 5)])
@pytest.mark.parametrize("name", MATRICES)
def test_matrices(device, name, n, m):
    assert_agrees(name, make_boxes(n, device=device), make_boxes(m, device=device))


@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_box_iou_formats(fmt):
    boxes = make_boxes(2, 9, fmt=fmt)
    expected = ops.box_iou(*ops.box_convert(boxes.double(), fmt, "xyxy"))
    assert_within(compat.box_iou(*boxes, fmt), expected, 5e-6)


for_each_rotated_format = pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])


def make_torchvision_boxes(count, fmt):
    boxes = make_rotated_boxes(count, fmt="cxcywhr", dtype=torch.float64)
    return ops.box_convert(boxes, "cxcywhr", fmt)


@for_each_rotated_format
def test_rotated_formats(device, fmt):
    a, b = (make_torchvision_boxes(count, fmt).float() for count in (9, 21))
    actual = compat.box_iou(a.to(device), b.to(device), fmt.upper())
    assert actual.dtype == torch.float32
    assert_within(actual, ops.box_iou(a.double(), b.double(), fmt), 1e-5)
    wrapped = tv_tensors.BoundingBoxes(a, format=fmt, canvas_size=(99, 99))
    assert_within(compat.box_iou(wrapped, b, fmt), actual, 1e-6)
    assert compat.box_iou(a.expand(2, 9, -1), b[:0], fmt).shape == (2, 9, 0)


@for_each_rotated_format
def test_rotated_gradients(fmt):
    boxes = [make_torchvision_boxes(2, fmt).requires_grad_() for _ in range(2)]
    assert torch.autograd.gradcheck(lambda a, b: compat.box_iou(a, b, fmt), boxes)
    results = compute_value_and_grads(compat.box_iou, boxes[0] * 0, boxes[1], fmt)
    assert all(result.isfinite().all() for result in results)


def test_corners_in_either_direction_and_far_from_the_origin():
    square = torch.tensor([[0, 0, 3, 0, 3, 3, 0, 3]]) + 2**24 - 4
    reversed_square = square.view(1, 4, 2).flip(1).view(1, 8)
    others = torch.cat([reversed_square, square + 1]).float()
    assert compat.box_iou(square, others, "xyxyxyxy")[0].tolist() == pytest.approx([1, 4 / 14])
    others[0, 7] = torch.inf
    assert compat.box_iou(square, others, "xyxyxyxy").isnan().tolist() == [[True, False]]


@for_each_rotated_format
def test_rotated_errors(fmt):
    boxes = make_torchvision_boxes(3, fmt)
    with pytest.raises(ValueError, match="boxes2 must have shape"):
        compat.box_iou(boxes, boxes[:, :4], fmt)
    with pytest.raises(TypeError, match=r"boxes1 must be a torch\.Tensor"):
        compat.box_iou(boxes.tolist(), boxes, fmt)
    wrong_format = tv_tensors.BoundingBoxes(boxes[:, :4], format="XYXY", canvas_size=(99, 99))
    with pytest.raises(ValueError, match="boxes1 holds boxes in format XYXY"):
        compat.box_iou(wrong_format, boxes, fmt)


@pytest.mark.parametrize("name", [*LOSSES, "distance_box_iou", "complete_box_iou"])
def test_eps(name):
    function, boxes = getattr(compat, name), make_boxes(2, 9) / 1e4
    for valid_eps in (0, 1e-5):
        assert_same(function(*boxes, eps=valid_eps), function(*boxes))
    for invalid_eps in (1e-4, -1e-7, float("nan")):
        with pytest.raises(ValueError, match="eps must be from 0 to 1e-05"):
            function(*boxes, eps=invalid_eps)
    with pytest.raises(TypeError, match="eps must be a number"):
        function(*boxes, eps=None)


@pytest.mark.torch_integration
@pytest.mark.parametrize("name", compat.__all__)
def test_compiles_whole(device, name):
    function, boxes = getattr(compat, name), make_boxes(2, 9, device=device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    actual, expected = (
        compute_value_and_grads(compiled, *boxes),
        compute_value_and_grads(function, *boxes),
    )
    for actual_value, baseline_value in zip(actual, expected, strict=True):
        assert_same(actual_value, baseline_value)
