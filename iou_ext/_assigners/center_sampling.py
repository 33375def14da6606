"""FCOS's assignment rule, batched. It is private to the torchvision integration."""

import math
from typing import Any

import torch
from torch import Tensor

from iou_ext._runtime.operator import define_operator
from iou_ext._runtime.tensors import get_result_dtype
from iou_ext._runtime.validation import get_batch_shape


def _allocate(
    targets: Tensor, anchors: Tensor, target_mask: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*get_batch_shape((targets, 2), (anchors, 2), (target_mask, 1)), anchors.shape[-2])
    dtype = get_result_dtype(targets, anchors)
    return (
        anchors.new_empty(size=shape, dtype=torch.int64),
        anchors.new_empty(size=(*shape, 4), dtype=dtype),
        anchors.new_empty(size=shape, dtype=dtype),
    )


def _run_reference(
    targets: Tensor,
    anchors: Tensor,
    target_mask: Tensor,
    radius: float,
    first_level_size: int,
    last_level_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = get_result_dtype(targets, anchors)
    targets, anchors = targets.detach().to(dtype), anchors.detach().to(dtype)
    low, high = targets[..., None, :, :].split(2, -1)
    point = (anchors[..., None, :2] + anchors[..., None, 2:]) / 2
    stride = (anchors[..., 2] - anchors[..., 0])[..., None]
    position = torch.arange(anchors.shape[-2], device=anchors.device)[:, None]
    distances = torch.cat([point - low, high - point], -1)
    extent = distances.amax(-1)
    is_candidate = (
        target_mask[..., None, :]
        & ((point - (low + high) / 2).abs().amax(-1) < radius * stride)
        & (distances.amin(-1) > 0)
        & ((position < first_level_size) | (extent > 4 * stride))
        & ((position >= len(position) - last_level_size) | (extent < 8 * stride))
    )
    priority = torch.where(is_candidate, 1e8 - (high - low).prod(-1), -math.inf)
    # Column 0 stands for the background, which also wins over a priority of 0 or less.
    index = torch.nn.functional.pad(priority, (1, 0)).argmax(-1)
    distances = torch.nn.functional.pad(distances.expand(*priority.shape, 4), (0, 0, 1, 0))
    distances = distances.take_along_dim(index[..., None, None], -2).squeeze(-2)
    before, after = distances.split(2, -1)
    centerness = (before.minimum(after) / before.maximum(after)).prod(-1).sqrt()
    return index - 1, distances, torch.where(index > 0, centerness, 0)


def _make_example() -> tuple[Any, ...]:
    corner, center = torch.rand(3, 5, 2) * 10, torch.rand(3, 40, 2) * 20
    targets = torch.cat([corner, corner + 4 + torch.rand(3, 5, 2) * 30], -1)
    return targets, torch.cat([center - 2, center + 2], -1), torch.rand(3, 5) < 0.8, 1.5, 20, 10


CENTER_SAMPLING = define_operator(
    "center_sampling(Tensor targets, Tensor anchors, Tensor target_mask, float radius,"
    " SymInt first_level_size, SymInt last_level_size) -> (Tensor, Tensor, Tensor)",
    outputs="index distances centerness",
    allocate=_allocate,
    reference=_run_reference,
    core_dims={"targets": 2, "anchors": 2, "target_mask": 1},
    make_example=_make_example,
)


def assign_center_sampling(
    targets: Tensor,
    anchors: Tensor,
    target_mask: Tensor,
    radius: float,
    first_level_size: int,
    last_level_size: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each anchor the smallest target that accepts it.

    An anchor's width is its stride. A target accepts it if the anchor's centre is inside the
    target and within `radius` strides of its centre, and the farthest edge is 4 to 8 strides away.
    The first level has no lower bound on that distance, and the last level no upper bound.

    Args:
        targets: xyxy `[..., T, 4]`.
        anchors: xyxy `[..., A, 4]`, level by level.
        target_mask: Bool `[..., T]`.
        first_level_size: The number of anchors of the first level.
        last_level_size: The number of anchors of the last level.

    Returns:
        Each anchor's target index `[..., A]`, its ltrb distances to that target's edges
        `[..., A, 4]`, and its centerness `[..., A]`. The background has -1, 0 and 0.
    """
    return CENTER_SAMPLING(
        targets, anchors, target_mask, float(radius), first_level_size, last_level_size
    )
