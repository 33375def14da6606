"""Every kind of loss as its paper writes it, in plain PyTorch. Autograd gives the derivatives.

Each formula returns the similarity, 1 - loss, which keeps the digits of a small IoU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from iou_ext._losses.elementary import (
    clamp_negative,
    compute_area,
    compute_squared_norm,
    safe_divide,
    safe_power,
)
from iou_ext._losses.rotated_formulas import (
    ROTATED_FORMATS,
    RotatedPair,
    build_rotated_pair,
    compute_hellinger_distance,
)
from iou_ext._runtime.tensors import get_widest_dtype

LOG_IOU_FLOOR = 1e-6


class LossOptions(NamedTuple):
    """The parameters of a loss. All are floats, so that an operator takes them as one list."""

    power: float = 1.0
    inner_ratio: float = 1.0
    focal_gamma: float = 0.0
    scale: float = 0.0  # for Wise-IoU versions 2 and 3, the mean IoU loss
    wise_version: float = 0.0
    wise_alpha: float = 0.0
    wise_delta: float = 0.0


class Edges(NamedTuple):
    """An axis-aligned box. Each field is [..., 2], for x and y."""

    low: Tensor
    high: Tensor
    size: Tensor  # keeps the proportions of a box too small to separate its computed edges


class Pair(NamedTuple):
    """Two non-inverted axis-aligned boxes. Lengths are [..., 2], for x and y."""

    size: Tensor
    target_size: Tensor
    offset: Tensor  # pred's centre minus target's
    hull: Tensor  # the sides of the smallest enclosing box
    intersection: Tensor
    iou: Tensor
    inner_iou: Tensor  # of the boxes scaled by inner_ratio
    union: Tensor
    pred: Edges
    target: Edges
    scale: Tensor  # the option, in the unit of these lengths: [..., 1]


def compute_iou(pair: Pair | RotatedPair, options: LossOptions) -> Tensor:
    return safe_power(pair.inner_iou, options.power)


def compute_iof(pair: Pair | RotatedPair, options: LossOptions) -> Tensor:
    return safe_divide(pair.intersection, compute_area(pair.size))


def compute_giou(pair: Pair, options: LossOptions) -> Tensor:
    hull_area = compute_area(pair.hull)
    gap = hull_area - pair.union
    gap = gap - gap.detach().clamp(max=0)  # only rounding can make it negative
    return compute_iou(pair, options) - safe_power(safe_divide(gap, hull_area), options.power)


def compute_diou(pair: Pair | RotatedPair, options: LossOptions) -> Tensor:
    distance = safe_divide(compute_squared_norm(pair.offset), compute_squared_norm(pair.hull))
    return compute_iou(pair, options) - safe_power(distance, options.power)


def compute_ciou(pair: Pair, options: LossOptions) -> Tensor:
    (w, h), (wt, ht) = pair.pred.size.unbind(-1), pair.target.size.unbind(-1)
    # atan(wt / ht) - atan(w / h), in a form that needs no division. A point has no aspect ratio.
    is_point = (w + h == 0) | (wt + ht == 0)
    angle = torch.atan2(wt * h - w * ht, torch.where(is_point, 1, w * wt + h * ht))
    v = 4 / math.pi**2 * torch.where(is_point, 0, angle).square()
    alpha = safe_divide(v, 1 - pair.iou + v).detach()
    return compute_diou(pair, options) - safe_power(alpha * v, options.power)


def compute_eiou(pair: Pair, options: LossOptions) -> Tensor:
    mismatch = safe_divide(pair.size - pair.target_size, pair.hull).square()
    return compute_diou(pair, options) - safe_power(mismatch, options.power).sum(-1)


def compute_log_iou(pair: Pair | RotatedPair, options: LossOptions) -> Tensor:
    return 1 + torch.where(pair.inner_iou < LOG_IOU_FLOOR, LOG_IOU_FLOOR, pair.inner_iou).log()


def compute_siou(pair: Pair, options: LossOptions) -> Tensor:
    angle_cost = 2 * safe_divide(compute_area(pair.offset).abs(), compute_squared_norm(pair.offset))
    distance = safe_divide(pair.offset, pair.hull).square()
    distance_cost = -torch.expm1((angle_cost[..., None] - 2) * distance)
    size, target_size = pair.pred.size, pair.target.size
    mismatch = safe_divide((size - target_size).abs(), torch.maximum(size, target_size))
    return pair.inner_iou - (distance_cost + torch.expm1(-mismatch) ** 4).sum(-1) / 2


def compute_wiou(pair: Pair, options: LossOptions) -> Tensor:
    diagonal = compute_squared_norm(pair.hull).detach()
    return 1 - (1 - pair.inner_iou) * safe_divide(compute_squared_norm(pair.offset), diagonal).exp()


def _compute_corner_distance(pair: Pair) -> Tensor:
    """The squared distances between the low corners and between the high ones, over scale²."""
    low, high = pair.pred.low - pair.target.low, pair.pred.high - pair.target.high
    return compute_squared_norm(safe_divide(torch.cat([low, high], -1), pair.scale))


def compute_mpdiou(pair: Pair, options: LossOptions) -> Tensor:
    return pair.inner_iou - _compute_corner_distance(pair)


def compute_nwd(pair: Pair, options: LossOptions) -> Tensor:
    # The squared Wasserstein distance of the boxes' Gaussians is half of the corner distance.
    return (-safe_power(_compute_corner_distance(pair) / 2, 0.5)).exp()


def compute_probiou(pair: RotatedPair, options: LossOptions) -> Tensor:
    return 1 - compute_hellinger_distance(pair)


class Kind(NamedTuple):
    """A row of `KIND_TABLE`. A formula is None where the kind does not take such boxes."""

    axis_aligned: Callable[[Pair, LossOptions], Tensor] | None
    rotated: Callable[[RotatedPair, LossOptions], Tensor] | None
    options: frozenset[str]  # the keywords that apply; "scale" is required where it applies
    is_loss: bool = True


_FOCAL = frozenset({"focal_gamma"})
_INNER = _FOCAL | {"inner_ratio"}
_POWER = _INNER | {"power"}

KIND_TABLE = {
    "iou": Kind(compute_iou, compute_iou, _POWER),
    "giou": Kind(compute_giou, None, _POWER),
    "diou": Kind(compute_diou, compute_diou, _POWER),
    "ciou": Kind(compute_ciou, None, _POWER),
    "eiou": Kind(compute_eiou, None, _POWER),
    "log_iou": Kind(compute_log_iou, compute_log_iou, _INNER),
    "siou": Kind(compute_siou, None, _INNER),
    "wiou": Kind(compute_wiou, None, _INNER),
    "mpdiou": Kind(compute_mpdiou, None, _INNER | {"scale"}),
    "nwd": Kind(compute_nwd, None, _FOCAL | {"scale"}),
    "probiou": Kind(None, compute_probiou, _FOCAL),
    "iof": Kind(compute_iof, compute_iof, frozenset(), is_loss=False),
}
KINDS = ("iou", "giou", "diou", "ciou", "eiou")
LOSS_KINDS = tuple(name for name, kind in KIND_TABLE.items() if kind.is_loss)


def _compute_edges(boxes: Tensor, fmt: str, origin: Tensor) -> Edges:
    """Computed edges are relative to the position of `origin`, to keep their digits."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if fmt in ("xyxy", "ltrb"):
        low = first if fmt == "xyxy" else -first
        return Edges(low, second, second - low)
    position = first - origin[..., :2].detach()
    if fmt == "xywh":
        return Edges(position, position + second, second)
    return Edges(position - second / 2, position + second / 2, second)


def _correct_size(size: Tensor, collapse: bool) -> Tensor:
    return clamp_negative(size) if collapse else torch.where(size < 0, -size, size)


def _correct_inversion(edges: Edges, collapse: bool) -> Edges:
    """An inverted side collapses to its midpoint, or else has its edges sorted."""
    low, high, size = edges
    new_low, new_high = ((low + high) / 2,) * 2 if collapse else (high, low)
    low, high = torch.where(size < 0, new_low, low), torch.where(size < 0, new_high, high)
    return Edges(low, high, _correct_size(size, collapse))


def _scale_about_center(edges: Edges, ratio: float) -> Edges:
    growth = edges.size * ((ratio - 1) / 2)
    return Edges(edges.low - growth, edges.high + growth, edges.size * ratio)


def _compute_intersection_and_union(pred: Edges, target: Edges) -> tuple[Tensor, Tensor]:
    # minimum and maximum give each of two equal edges half of the gradient.
    overlap = torch.minimum(pred.high, target.high) - torch.maximum(pred.low, target.low)
    intersection = compute_area(clamp_negative(overlap))
    areas = compute_area(pred.high - pred.low) + compute_area(target.high - target.low)
    return intersection, areas - intersection


def _build_pair(pred: Edges, target: Edges, inner_ratio: float, scale: Tensor) -> Pair:
    intersection, union = _compute_intersection_and_union(pred, target)
    iou = inner_iou = safe_divide(intersection, union)
    if inner_ratio != 1:
        scaled = (_scale_about_center(edges, inner_ratio) for edges in (pred, target))
        inner_iou = safe_divide(*_compute_intersection_and_union(*scaled))
    return Pair(
        size=pred.high - pred.low,
        target_size=target.high - target.low,
        offset=((pred.low - target.low) + (pred.high - target.high)) / 2,
        hull=torch.maximum(pred.high, target.high) - torch.minimum(pred.low, target.low),
        intersection=intersection,
        iou=iou,
        inner_iou=inner_iou,
        union=union,
        pred=pred,
        target=target,
        scale=scale,
    )


def _compute_unit(pred: Tensor, target: Tensor) -> Tensor:
    """A power of two that keeps every product of lengths in range, or NaN for a non-finite row."""
    magnitudes = torch.maximum(pred.detach().abs(), target.detach().abs())
    largest = magnitudes[..., :4].amax(-1, keepdim=True)
    exponent = largest.clamp(min=4 * torch.finfo(largest.dtype).tiny).log2().floor() - 1
    return torch.where(magnitudes.amax(-1, keepdim=True).isfinite(), exponent.exp2(), math.nan)


def _evaluate_formulas[P: (Pair, RotatedPair)](
    formulas: list[Callable[[P, LossOptions], Tensor] | None], pair: P, options: LossOptions
) -> Tensor:
    values = [formula(pair, options) for formula in formulas if formula is not None]
    return values[0] if len(formulas) == 1 else torch.stack(values)


def _apply_focusing(losses: Tensor, iou: Tensor, options: LossOptions, mean_loss: Tensor) -> Tensor:
    """Multiplies `losses` by the factors that are constant in the gradient."""
    if options.focal_gamma != 0:
        losses = losses * safe_power(iou, options.focal_gamma)
    if options.wise_version < 2:
        return losses
    beta = safe_divide(1 - iou, mean_loss)
    if options.wise_version == 2:
        return losses * beta.sqrt()
    return losses * beta / options.wise_delta * options.wise_alpha ** (options.wise_delta - beta)


def compute_row_values(
    pred: Tensor,
    target: Tensor,
    kind: str,
    fmt: str,
    similarity: bool,
    options: LossOptions = LossOptions(),  # noqa: B008 (immutable)
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss or similarity and its detached plain IoU, in the device's widest dtype.

    A one-element tensor `scale` replaces `options.scale`. It gets no gradient.
    """
    dtype = get_widest_dtype(pred)
    pred, target = torch.broadcast_tensors(pred.to(dtype), target.to(dtype))
    unit = _compute_unit(pred, target)
    one = unit / unit  # NaN in a non-finite row, where it reaches the value and the gradient
    scale = one * (options.scale if scale is None else scale.detach().to(dtype).reshape(()))
    boxes = pred[..., :4] / unit, target[..., :4] / unit
    kinds = [KIND_TABLE[name] for name in (KINDS if kind == "all" else (kind,))]

    if fmt in ROTATED_FORMATS:
        signed_size, target_size = boxes[0][..., 2:], _correct_size(boxes[1][..., 2:], similarity)
        offset = boxes[0][..., :2] - boxes[1][..., :2]
        angles = pred[..., 4] * one[..., 0], target[..., 4] * one[..., 0]
        rotated_pair = build_rotated_pair(
            clamp_negative(signed_size), target_size, offset, angles, fmt, options.inner_ratio
        )
        values = _evaluate_formulas([k.rotated for k in kinds], rotated_pair, options)
        iou = rotated_pair.iou.detach()
    else:
        edges, target_edges = (_compute_edges(box, fmt, boxes[1]) for box in boxes)
        target_edges = _correct_inversion(target_edges, collapse=similarity)
        signed_size, target_size = edges.size, target_edges.size
        edges = _correct_inversion(edges, collapse=True)
        pair = _build_pair(edges, target_edges, options.inner_ratio, scale / unit)
        values = _evaluate_formulas([k.axis_aligned for k in kinds], pair, options)
        iou = pair.iou.detach()

    if similarity:
        return values, iou
    inversion = torch.where(signed_size < 0, -signed_size, 0)
    penalty = safe_divide(inversion, inversion + target_size).sum(-1)
    return _apply_focusing(1 - values, iou, options, scale[..., 0]) + penalty, iou
