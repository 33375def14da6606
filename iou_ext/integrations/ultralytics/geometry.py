"""ultralytics' anchor grid and targets, in pixels and in the form that the assigner takes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iou_ext._runtime.tensors import make_constant

_MIN_ORIENTED_SIDE = 2.0  # pixels; an oriented target with a shorter side is dropped


class Grid(NamedTuple):
    """The anchors of one input size."""

    points: Tensor
    strides: Tensor
    width: float
    height: float
    box_scale: Tensor  # converts a normalised rotated box to pixels


class LevelTable(NamedTuple):
    """A target's level is the coarsest whose thresholds both of its sides exceed."""

    long_side_thresholds: Tensor
    short_side_thresholds: Tensor
    strides: Tensor
    min_sides: Tensor


class Targets(NamedTuple):
    """A batch's flat target list. `mask`, `[B, N]`, selects each image's targets."""

    boxes: Tensor
    labels: Tensor
    mask: Tensor
    min_side: Tensor
    min_stride: Tensor


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)  # a constant first made during validation is reused in training
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """A cached float32 tensor, which saves a copy to the device in every step."""
    return make_constant(values, torch.float32, device)


@functools.lru_cache(maxsize=64)  # multi-scale training and rectangular batches vary the size
@torch.inference_mode(False)
def get_grid(
    level_shapes: tuple[tuple[int, ...], ...],
    level_strides: tuple[float, ...],
    device: torch.device,
) -> Grid:
    """The cell centres of feature maps whose (height, width) are `level_shapes`, row by row."""
    points, strides = [], []
    for shape, stride in zip(level_shapes, level_strides, strict=True):
        axes = (torch.arange(size, dtype=torch.float32, device=device) for size in shape)
        points.append((torch.cartesian_prod(*axes).flip(-1) + 0.5) * stride)
        strides.append(torch.full_like(points[-1][:, 0], stride))
    height, width = (size * level_strides[0] for size in level_shapes[0])
    box_scale = get_constant((width, height, width, height, 1), device)
    return Grid(torch.cat(points), torch.cat(strides), width, height, box_scale)


def get_max_side(bin_count: int) -> int:
    """The longest side that a level is expected to regress, in strides."""
    return 2 * (bin_count - 1) if bin_count > 1 else 30


@functools.cache
def get_level_table(strides: tuple[float, ...], bin_count: int, device: torch.device) -> LevelTable:
    second_stride = strides[:2][-1]
    columns = (
        tuple(get_max_side(bin_count) * stride for stride in strides[:-1]),
        tuple(stride / 3 for stride in strides[1:]),
        strides,
        tuple(max(1.001 * stride, second_stride) for stride in strides),
    )
    return LevelTable(*(get_constant(column, device) for column in columns))


def prepare_targets(
    batch: Mapping[str, Tensor], batch_size: int, grid: Grid, levels: LevelTable, is_oriented: bool
) -> Targets:
    """Converts the normalised labels of a data loader's batch, with no host sync."""
    device = grid.points.device
    boxes, labels, image_index = (
        batch[key].to(device, torch.float32, non_blocking=True)
        for key in ("bboxes", "cls", "batch_idx")
    )
    column_count = 5 if is_oriented else 4
    if boxes.numel() == 0:  # the data loader gives an empty oriented batch 4 columns
        boxes = boxes.reshape(0, column_count)
    if boxes.shape[1:] != (column_count,):
        raise ValueError(
            f"batch['bboxes'] has shape {list(boxes.shape)}; expected [N, {column_count}] for "
            f"{'an oriented' if is_oriented else 'a detection'} model. Check the data set's task."
        )
    boxes = boxes * grid.box_scale[:column_count]
    mask = image_index.view(-1) == get_constant(tuple(zip(range(batch_size))), device)

    size = boxes[:, 2:4]
    short_side, long_side = size.aminmax(dim=1)
    level = torch.minimum(
        torch.bucketize(long_side, levels.long_side_thresholds),
        torch.bucketize(short_side, levels.short_side_thresholds),
    )
    min_side = levels.min_sides[level]
    min_stride = levels.strides[level] * (short_side < min_side)
    if is_oriented:
        mask &= short_side >= _MIN_ORIENTED_SIDE
    else:
        center = boxes[:, :2]
        boxes = torch.cat([center.sub(size, alpha=0.5), center.add(size, alpha=0.5)], 1)
    return Targets(boxes, labels.view(-1), mask, min_side, min_stride)
