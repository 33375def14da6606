"""Synthetic labels and head outputs for ultralytics models, and a call of its own assigner."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from iou_ext._criteria.distance_head import decode_boxes
from iou_ext.integrations.ultralytics.geometry import (
    Grid,
    get_grid,
    get_level_table,
    prepare_targets,
)
from iou_ext.integrations.ultralytics.verification import make_regression_outputs

STRIDES = (8.0, 16.0, 32.0)
Batch = dict[str, Tensor]


def make_grid(height: int, width: int, device: str = "cpu") -> Grid:
    shapes = tuple((height // int(stride), width // int(stride)) for stride in STRIDES)
    return get_grid(shapes, STRIDES, torch.device(device))


def make_model(name: str, class_count: int = 80) -> Any:
    """An untrained module with the default hyperparameters, as a trainer would set it up."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel, OBBModel

    model_type = OBBModel if "obb" in name else DetectionModel
    model = model_type(f"{name}.yaml", nc=class_count, verbose=False)
    model.args = get_cfg()
    return model


def make_labels(
    target_counts: Sequence[int],
    grid: Grid,
    class_count: int = 80,
    *,
    is_oriented: bool = False,
    side_range: tuple[float, float] = (8, 160),
    max_aspect_ratio: float = 3,
) -> Batch:
    """A data loader's labels. With the defaults, a target covers 1% of a 640 x 640 image."""
    count = sum(target_counts)
    side = torch.empty(count, 1).uniform_(*map(math.log, side_range)).exp()
    stretch = max_aspect_ratio ** (torch.rand(count, 1) - 0.5)
    size = torch.cat([side * stretch / grid.width, side / stretch / grid.height], 1).clamp(max=0.98)
    columns = [size / 2 + torch.rand(count, 2) * (1 - size), size]
    if is_oriented:
        columns.append((torch.rand(count, 1) - 0.25) * math.pi)
    image_index = torch.arange(len(target_counts)).repeat_interleave(torch.tensor(target_counts))
    return {
        "batch_idx": image_index.float(),
        "cls": torch.randint(class_count, (count, 1)).float(),
        "bboxes": torch.cat(columns, 1),
    }


def make_target_counts(batch_size: int, max_count: int) -> list[int]:
    return [max_count, *torch.randint(1, max_count + 1, (batch_size - 1,)).tolist()]


def make_head_outputs(
    labels: Batch,
    batch_size: int,
    grid: Grid,
    bin_count: int,
    class_count: int = 80,
    *,
    is_trained: bool = True,
) -> Batch:
    """One head's outputs. A trained head predicts each anchor's nearest target, with noise."""
    anchor_count, column_count = len(grid.points), labels["bboxes"].shape[1]
    outputs = {
        "boxes": 2 + 0.3 * torch.randn(batch_size, 4 * bin_count, anchor_count),
        "scores": torch.randn(batch_size, class_count, anchor_count) - (4 if is_trained else 8),
        "angle": 0.8 + 0.1 * torch.randn(batch_size, 1, anchor_count),
    }
    targets = torch.nn.functional.pad(labels["bboxes"], (0, 5 - column_count)) * grid.box_scale
    for image in labels["batch_idx"].unique().long() if is_trained else ():
        image_targets = targets[labels["batch_idx"] == image]
        outputs["boxes"][image], outputs["angle"][image] = make_regression_outputs(
            image_targets, grid, bin_count, column_count == 5, torch.default_generator
        )
    if column_count == 4:
        del outputs["angle"]
    return outputs


def make_predictions(heads: Sequence[Batch], grid: Grid) -> dict[str, Any]:
    """What a model in training mode returns, from the outputs of one or two heads."""
    scores = heads[0]["scores"]
    features = [
        scores.new_empty(len(scores), 0, int(grid.height / stride), int(grid.width / stride))
        for stride in STRIDES
    ]
    results = [{**head, "feats": features} for head in heads]
    return results[0] if len(heads) == 1 else {"one2many": results[0], "one2one": results[1]}


def make_assigner_arguments(labels: Batch, head: Batch, grid: Grid) -> dict[str, Any]:
    """Keywords for `assign_task_aligned` under ultralytics' rules, with padded targets."""
    batch_size, is_oriented = len(head["scores"]), "angle" in head
    levels = get_level_table(STRIDES, head["boxes"].shape[1] // 4, grid.points.device)
    flat = prepare_targets(labels, batch_size, grid, levels, is_oriented)

    def pad_rows(values: Tensor) -> Tensor:
        return pad_sequence([values[selected] for selected in flat.mask], batch_first=True)

    return {
        "scores": head["scores"].mT.sigmoid().contiguous(),
        "pred": decode_boxes(head["boxes"], head.get("angle"), grid.points, grid.strides),
        "points": grid.points,
        "targets": pad_rows(flat.boxes),
        "labels": pad_rows(flat.labels),
        "target_mask": pad_rows(flat.mask.any(0)),
        "min_side": pad_rows(flat.min_side),
        "strides": grid.strides,
        "min_stride": pad_rows(flat.min_stride),
        "kind": "probiou" if is_oriented else "ciou",
        "fmt": "cxcywh_rad" if is_oriented else "xyxy",
    }


def make_stock_assigner(
    is_oriented: bool, bin_count: int = 16, top_k: int = 10, max_per_target: int | None = None
) -> Callable[..., tuple[Tensor, ...]]:
    """ultralytics' assigner as a function of the keywords of `make_assigner_arguments`."""
    from ultralytics.utils import tal

    assigner_type = tal.RotatedTaskAlignedAssigner if is_oriented else tal.TaskAlignedAssigner
    assigner = assigner_type(
        top_k, alpha=0.5, beta=6.0, stride=list(STRIDES), topk2=max_per_target, reg_max=bin_count
    )

    def assign(**arguments: Any) -> tuple[Tensor, ...]:
        result: tuple[Tensor, ...] = assigner(
            arguments["scores"],
            arguments["pred"],
            arguments["points"],
            arguments["labels"][..., None],
            arguments["targets"],
            arguments["target_mask"][..., None],
            arguments["strides"],
        )
        return result

    return assign
