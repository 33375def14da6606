"""The fastest plain-PyTorch formulas: no masks, no indexing, and no degenerate-box rules."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchvision import ops

EPS = 1e-7

TORCHVISION_LOSSES: dict[str, Callable[..., Tensor]] = {
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}
TORCHVISION_PAIRWISE: dict[str, Callable[..., Tensor]] = {
    "iou": ops.box_iou,
    "giou": ops.generalized_box_iou,
    "ciou": ops.complete_box_iou,
}


def split_edges(boxes: Tensor, transpose: bool, fmt: str = "xyxy") -> Sequence[Tensor]:
    """x1, y1, x2, y2. Transposing first lets the compiler read each with unit stride."""
    if boxes.dtype is not torch.float64:
        boxes = boxes.float()
    a, b, c, d = boxes.movedim(-1, 0).contiguous().unbind(0) if transpose else boxes.unbind(-1)
    if fmt == "cxcywh":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    if fmt == "xywh":
        return a, b, a + c, b + d
    return (-a, -b, c, d) if fmt == "ltrb" else (a, b, c, d)


def compute_similarity(a: Sequence[Tensor], b: Sequence[Tensor], kind: str) -> Tensor:
    if kind == "all":
        return torch.stack(
            [compute_similarity(a, b, k) for k in ("iou", "giou", "diou", "ciou", "eiou")]
        )
    (x1, y1, x2, y2), (u1, v1, u2, v2) = a, b
    w, h, wt, ht = x2 - x1, y2 - y1, u2 - u1, v2 - v1
    across, down = x2.minimum(u2) - x1.maximum(u1), y2.minimum(v2) - y1.maximum(v1)
    intersection = across.clamp(min=0) * down.clamp(min=0)
    union = w * h + wt * ht - intersection
    iou = intersection / (union + EPS)
    if kind == "iou":
        return iou
    cw, ch = x2.maximum(u2) - x1.minimum(u1), y2.maximum(v2) - y1.minimum(v1)
    if kind == "giou":
        return iou - (cw * ch - union) / (cw * ch + EPS)
    distance = ((x1 + x2 - u1 - u2) ** 2 + (y1 + y2 - v1 - v2) ** 2) / 4
    diou = iou - distance / (cw**2 + ch**2 + EPS)
    if kind == "diou":
        return diou
    if kind == "eiou":
        return diou - (w - wt) ** 2 / (cw**2 + EPS) - (h - ht) ** 2 / (ch**2 + EPS)
    v = 4 / math.pi**2 * (torch.atan(wt / ht) - torch.atan(w / h)) ** 2
    return diou - (v / (1 - iou + v + EPS)).detach() * v


def compute_aligned(
    a: Tensor, b: Tensor, kind: str, fmt: str = "xyxy", transpose: bool = False
) -> Tensor:
    return compute_similarity(split_edges(a, transpose, fmt), split_edges(b, transpose, fmt), kind)


def make_mean_loss(kind: str, transpose: bool = False) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: (1 - compute_aligned(a, b, kind, transpose=transpose)).mean()


def make_pairwise(kind: str) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: compute_aligned(a[..., :, None, :], b[..., None, :, :], kind)


def match_anchors(targets: Tensor, anchors: Tensor, high: float, low: float) -> Tensor:
    """torchvision's matcher with low-quality matches, in a form that compiles whole."""
    matrix = make_pairwise("iou")(targets, anchors)
    iou, best = matrix.max(0)
    kept = (matrix == matrix.amax(1, keepdim=True)).any(0)
    return torch.where(kept | (iou >= high), best, torch.where(iou < low, -1, -2))
