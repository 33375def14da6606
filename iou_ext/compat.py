"""torchvision's seven box IoU functions, under their names and signatures.

Replace `from torchvision.ops import ...` with `from iou_ext.compat import ...`. Boxes are
`(x1, y1, x2, y2)`. Values agree with torchvision's on ordinary boxes; degenerate ones follow the
rules of `iou_ext`. No division needs `eps` here, so a value up to 1e-5 has no effect, and a larger
one, which would have changed the result, is refused.
"""

import torch
from torch import Tensor

from iou_ext._losses.elementary import compute_squared_norm, safe_power
from iou_ext._losses.operators import LOSS
from iou_ext._losses.validation import validate_loss
from iou_ext._pairwise.pairwise import PAIRWISE, validate_pairwise
from iou_ext._runtime.tensors import get_result_dtype, get_widest_dtype
from iou_ext._runtime.validation import (
    check_boxes,
    check_choice,
    check_eps,
    unwrap_bounding_boxes,
)

__all__ = [
    "box_iou",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
]

_NAMES = ("boxes1", "boxes2")
_CORNER_FORMAT_SIZES = {"xywhr": 5, "xyxyxyxy": 8}
_FORMATS = ("xyxy", "xywh", "cxcywh", "cxcywhr", *_CORNER_FORMAT_SIZES)


def _compute_loss(boxes1: Tensor, boxes2: Tensor, kind: str, reduction: str) -> Tensor:
    return LOSS(
        *validate_loss(boxes1, boxes2, kind, "xyxy", None, None, reduction, None, names=_NAMES)
    )


def _compute_matrix(boxes1: Tensor, boxes2: Tensor, kind: str, fmt: str = "xyxy") -> Tensor:
    return PAIRWISE(*validate_pairwise(boxes1, boxes2, kind, fmt, _NAMES))


def _convert_corner_format(name: str, boxes: Tensor, fmt: str) -> Tensor:
    """To "cxcywhr" in float64, because a rounded centre would move a small, distant box."""
    check_boxes(name, boxes, fmt, 2, _CORNER_FORMAT_SIZES[fmt])
    boxes = unwrap_bounding_boxes(boxes).to(get_widest_dtype(boxes))
    if fmt == "xywhr":
        x, y, w, h, degrees = boxes.unbind(-1)
        angle, signed_h = degrees.deg2rad(), h
    else:
        u, v = boxes[..., 2:4] - boxes[..., :2], boxes[..., 4:6] - boxes[..., 2:4]
        w, h = (safe_power(compute_squared_norm(edge), 0.5) for edge in (u, v))
        angle = torch.atan2(-u[..., 1], torch.where(w == 0, 1, u[..., 0]))
        # The corners may run in either direction. The fourth only passes on a NaN or an inf.
        signed_h = torch.where(u[..., 0] * v[..., 1] < u[..., 1] * v[..., 0], -h, h)
        (x, y), degrees = (boxes[..., :2] + 0 * boxes[..., 6:]).unbind(-1), angle.rad2deg()
    cos, sin = angle.cos(), angle.sin()
    center = x + (w * cos + signed_h * sin) / 2, y + (signed_h * cos - w * sin) / 2
    return torch.stack([*center, w, h, degrees], -1)


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """The GIoU loss of xyxy predictions `boxes1` `[..., 4]` against targets `boxes2` `[..., 4]`.

    Example:
        >>> generalized_box_iou_loss(torch.tensor([[0, 0, 1, 1]]), torch.tensor([[3, 0, 4, 1]]))
        tensor([1.5000])
    """
    check_eps(eps)
    return _compute_loss(boxes1, boxes2, "giou", reduction)


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """The DIoU loss of xyxy predictions `boxes1` `[..., 4]` against targets `boxes2` `[..., 4]`.

    Example:
        >>> distance_box_iou_loss(torch.tensor([[0, 0, 2, 3]]), torch.tensor([[2, 0, 4, 3]]))
        tensor([1.1600])
    """
    check_eps(eps)
    return _compute_loss(boxes1, boxes2, "diou", reduction)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    """The CIoU loss of xyxy predictions `boxes1` `[..., 4]` against targets `boxes2` `[..., 4]`.

    Example:
        >>> complete_box_iou_loss(torch.tensor([[1, 1, 3, 3]]), torch.tensor([[0, 0, 4, 4]]))
        tensor([0.7500])
    """
    check_eps(eps)
    return _compute_loss(boxes1, boxes2, "ciou", reduction)


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    """The IoU matrix `[..., N, M]` of boxes `[..., N, K]` and `[..., M, K]`.

    `fmt` is `"xyxy"`, `"xywh"` or `"cxcywh"`; or, for rotated boxes, `"cxcywhr"`, `"xywhr"` (first
    corner, size and degrees) or `"xyxyxyxy"` (the four corners in order).

    Example:
        >>> box_iou(torch.tensor([[0, 0, 2, 2]]), torch.tensor([[0, 0, 2, 4]]))
        tensor([[0.5000]])
    """
    fmt = check_choice("fmt", fmt, _FORMATS)
    if fmt not in _CORNER_FORMAT_SIZES:
        return _compute_matrix(boxes1, boxes2, "iou", fmt)
    a = _convert_corner_format("boxes1", boxes1, fmt)
    b = _convert_corner_format("boxes2", boxes2, fmt)
    return _compute_matrix(a, b, "iou", "cxcywhr").to(get_result_dtype(boxes1, boxes2))


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """The GIoU matrix `[..., N, M]` of xyxy boxes `[..., N, 4]` and `[..., M, 4]`.

    Example:
        >>> generalized_box_iou(torch.tensor([[0, 0, 1, 1]]), torch.tensor([[3, 0, 4, 1]]))
        tensor([[-0.5000]])
    """
    return _compute_matrix(boxes1, boxes2, "giou")


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """The DIoU matrix `[..., N, M]` of xyxy boxes `[..., N, 4]` and `[..., M, 4]`.

    Example:
        >>> distance_box_iou(torch.tensor([[0, 0, 2, 3]]), torch.tensor([[2, 0, 4, 3]]))
        tensor([[-0.1600]])
    """
    check_eps(eps)
    return _compute_matrix(boxes1, boxes2, "diou")


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    """The CIoU matrix `[..., N, M]` of xyxy boxes `[..., N, 4]` and `[..., M, 4]`.

    Example:
        >>> complete_box_iou(torch.tensor([[1, 1, 3, 3]]), torch.tensor([[0, 0, 4, 4]]))
        tensor([[0.2500]])
    """
    check_eps(eps)
    return _compute_matrix(boxes1, boxes2, "ciou")
