"""The geometry of a pair of rotated boxes, in plain PyTorch."""

import math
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

ROTATED_FORMATS = ("cxcywh_rad", "cxcywhr")


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor


class RotatedPair(NamedTuple):
    """Two rotated boxes with non-negative sides. Lengths are [..., 2]."""

    size: Tensor
    target_size: Tensor
    offset: Tensor  # pred's centre minus target's
    hull: Tensor  # the sides of the axis-aligned box around all eight corners
    intersection: Tensor
    iou: Tensor
    inner_iou: Tensor  # of the boxes scaled by inner_ratio
    rotation: Rotation
    target_rotation: Rotation
    relative_rotation: Rotation  # of pred, in target's frame


def _compute_rotation(angle: Tensor, fmt: str) -> Rotation:
    if fmt == "cxcywh_rad":
        return Rotation(angle.cos(), angle.sin())
    # Quarter turns are split off first, so that multiples of 90 degrees are exact.
    quarter_turns = (angle.detach() / 90).round()
    remainder = (angle - 90 * quarter_turns) * (math.pi / 180)
    quadrant = quarter_turns - 4 * (quarter_turns / 4).round()
    turn_cos, turn_sin = 1 - quadrant.abs(), quadrant * (2 - quadrant.abs())
    cos, sin = remainder.cos(), remainder.sin()
    return Rotation(cos * turn_cos - sin * turn_sin, -(sin * turn_cos + cos * turn_sin))


def _rotate_into_frame(vector: Tensor, frame: Rotation) -> Tensor:
    x, y = vector.unbind(-1)
    return torch.stack([x * frame.cos + y * frame.sin, y * frame.cos - x * frame.sin], -1)


def _compute_extent(size: Tensor, rotation: Rotation) -> Tensor:
    """The sides of the axis-aligned box around a rotated one."""
    w, h = size.unbind(-1)
    cos, sin = rotation.cos.abs(), rotation.sin.abs()
    return torch.stack([w * cos + h * sin, w * sin + h * cos], -1)


def _clamp_symmetric(value: Tensor, bound: Tensor) -> Tensor:
    return torch.where(value > bound, bound, torch.where(value < -bound, -bound, value))


def _integrate_edge(start: list[Tensor], end: list[Tensor], a: Tensor, b: Tensor) -> Tensor:
    """The integral of clamp(x, ±a) d clamp(y, ±b) along the segment from `start` to `end`."""
    (x0, y0), (x1, y1) = start, end
    clipped_y0, clipped_y1 = _clamp_symmetric(y0, b), _clamp_symmetric(y1, b)
    clipped_x0 = x0 + (x1 - x0) * safe_divide(clipped_y0 - y0, y1 - y0)
    clipped_x1 = x1 + (x1 - x0) * safe_divide(clipped_y1 - y1, y1 - y0)
    inner_x0, inner_x1 = _clamp_symmetric(clipped_x0, a), _clamp_symmetric(clipped_x1, a)
    excess = (clipped_x1 - inner_x1) - (inner_x0 - clipped_x0)
    imbalance = (inner_x1 - inner_x0) * safe_divide(excess, clipped_x1 - clipped_x0)
    return (clipped_y1 - clipped_y0) * (inner_x0 + inner_x1 + imbalance) / 2


def _integrate_boundary(corners: tuple[Tensor, Tensor], target_size: Tensor) -> Tensor:
    """The area that a polygon shares with a box centred on the origin, by Green's theorem."""
    ends = [torch.cat([t[..., 1:], t[..., :1]], -1) for t in corners]
    a, b = target_size[..., :1] / 2, target_size[..., 1:] / 2
    return _integrate_edge(list(corners), ends, a, b).sum(-1)


def _compute_intersection(
    size: Tensor, target_size: Tensor, center: Tensor, rotation: Rotation
) -> Tensor:
    """The shared area. `centre` and `rotation` are pred's, in target's frame."""
    w, h = (size / 2).unbind(-1)
    u, v = torch.stack([w, w, -w, -w], -1), torch.stack([-h, h, h, -h], -1)
    cos, sin = rotation.cos[..., None], rotation.sin[..., None]
    x, y = center[..., :1] + (u * cos - v * sin), center[..., 1:] + (u * sin + v * cos)

    # Separating axes: the largest gap between the projections on the four edge normals.
    gaps = (
        2 * center.abs() - (target_size + _compute_extent(size, rotation)),
        2 * _rotate_into_frame(center, rotation).abs()
        - (size + _compute_extent(target_size, rotation)),
    )
    gap = torch.maximum(*gaps).detach().amax(-1)
    area = _integrate_boundary((x.detach(), y.detach()), target_size.detach())
    largest_area = torch.minimum(compute_area(size), compute_area(target_size)).detach()
    area = torch.where(gap >= 0, 0, torch.minimum(clamp_negative(area), largest_area))

    # The gradient is the mean of those for a slightly larger and a slightly smaller target. Where
    # edges coincide it is then the mean of the one-sided derivatives.
    largest_side = torch.maximum(size, target_size).detach().amax(-1, keepdim=True)
    margin = largest_side * torch.finfo(size.dtype).eps ** 0.8
    is_flat = target_size <= margin
    smaller = torch.where(is_flat, target_size + margin, target_size - margin)
    # Moving pred across a flat target changes no area; widening the target does.
    x, y = (torch.where(is_flat.any(-1, keepdim=True), t.detach(), t) for t in (x, y))
    mean = sum(_integrate_boundary((x, y), sides) for sides in (smaller, target_size + margin)) / 2
    mean = torch.where(gap > 2 * margin[..., 0], 0, mean)
    return area + (mean - mean.detach())


def build_rotated_pair(
    size: Tensor,
    target_size: Tensor,
    offset: Tensor,
    angles: tuple[Tensor, Tensor],
    fmt: str,
    inner_ratio: float,
) -> RotatedPair:
    rotation, target_rotation = (_compute_rotation(angle, fmt) for angle in angles)
    relative_rotation = _compute_rotation(angles[0] - angles[1], fmt)
    center = _rotate_into_frame(offset, target_rotation)

    def compute_overlap(size: Tensor, target_size: Tensor) -> tuple[Tensor, Tensor]:
        intersection = _compute_intersection(size, target_size, center, relative_rotation)
        union = compute_area(size) + compute_area(target_size) - intersection
        iou = safe_divide(intersection, union)
        return intersection, torch.where(iou >= 1, 1, iou)  # identical boxes have no gradient

    intersection, iou = compute_overlap(size, target_size)
    inner_iou = iou
    if inner_ratio != 1:
        _, inner_iou = compute_overlap(size * inner_ratio, target_size * inner_ratio)
    half_extent = _compute_extent(size, rotation) / 2
    target_half_extent = _compute_extent(target_size, target_rotation) / 2
    hull = torch.maximum(half_extent + offset, target_half_extent) + torch.maximum(
        half_extent - offset, target_half_extent
    )
    rotations = rotation, target_rotation, relative_rotation
    return RotatedPair(size, target_size, offset, hull, intersection, iou, inner_iou, *rotations)


def compute_hellinger_distance(pair: RotatedPair) -> Tensor:
    """Between the boxes' Gaussians, as sums of squares: the textbook determinants would cancel."""
    (w, h), (wt, ht) = pair.size.unbind(-1), pair.target_size.unbind(-1)
    cos, sin = pair.relative_rotation
    mismatch = (w * h - wt * ht).square()
    mismatch = mismatch + (cos * (w * ht - h * wt)).square() + (sin * (w * wt - h * ht)).square()
    product = 4 * (w * h) * (wt * ht)
    displacement = compute_squared_norm(
        _rotate_into_frame(pair.offset, pair.rotation) * torch.stack([h, w], -1)
    ) + compute_squared_norm(
        _rotate_into_frame(pair.offset, pair.target_rotation) * torch.stack([ht, wt], -1)
    )
    bhattacharyya = 3 * safe_divide(displacement, product + mismatch)
    bhattacharyya = bhattacharyya + safe_divide(mismatch, product).log1p() / 2
    return torch.where(product == 0, 1, safe_power(-torch.expm1(-bhattacharyya), 0.5))
