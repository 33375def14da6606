"""Compares a model's stock criterion with the fused one on synthetic head outputs."""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import DEFAULT_CFG_DICT

from iou_ext.integrations._verification import verify_criterion
from iou_ext.integrations.ultralytics.criterion import FusedCriterion, get_hyperparameters
from iou_ext.integrations.ultralytics.geometry import Grid, get_grid, get_max_side

TESTED_VERSION = "8.4.277"


def _make_targets(strides: Sequence[float], bin_count: int) -> list[list[tuple[float, ...]]]:
    """Each image's targets as (cx, cy, w, h, angle), in pixels. They exercise every rule."""
    fine, coarse = strides[0], strides[-1]
    overlapping = [
        (2.13 * coarse, 2.41 * coarse, 3.1 * coarse, 2.7 * coarse, 0.31),
        (2.27 * coarse, 2.58 * coarse, 2.9 * coarse, 3.2 * coarse, 0.47),
        (2.61 * coarse, 2.19 * coarse, 2.3 * coarse, 3.4 * coarse, -0.23),
    ]
    tiny = [
        (7 * coarse + 0.37 * fine, coarse + 0.71 * fine, 0.83 * fine, 0.67 * fine, 0.9),
        (7 * coarse + 0.81 * fine, 3 * coarse + 0.23 * fine, 1.41 * fine, 3.3 * fine, 0.2),
        (7 * coarse + 0.47 * fine, 5 * coarse + 0.53 * fine, 1.7, 0.9 * fine, 0.1),
    ]
    images: list[list[tuple[float, ...]]] = [[*overlapping, *tiny], []]
    for finer, coarser in itertools.pairwise(strides):
        limit = get_max_side(bin_count) * finer
        # Beyond both thresholds of the coarser level, too thin for it, and too short for it.
        sizes = ((1.05, 0.37), (1.05, 0.3), (0.95, 0.37))
        images.append(
            [
                (0.531 * limit, (2 * row + 1.11) * coarse, long * limit, short * coarser, 0.013)
                for row, (long, short) in enumerate(sizes)
            ]
        )
    return images


def make_regression_outputs(
    targets: Tensor, grid: Grid, bin_count: int, is_oriented: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Logits `[4 * R, A]` and angles `[1, A]` that approximate each anchor's nearest target.

    `targets` is `[T, 5]` as (cx, cy, w, h, angle) in pixels, on the CPU, and is not empty.
    """
    anchor_count = len(grid.points)
    center, size, angle = targets[:, None].split(2, -1)
    offset = torch.view_as_complex(grid.points - center) * torch.exp(-1j * angle[..., 0])
    offset = torch.view_as_real(offset)
    nearest = (offset.abs() / size.clamp(min=grid.strides[-1])).amax(-1).argmin(0)
    offset, size = offset[nearest, torch.arange(anchor_count)], size[nearest, 0]
    distances = torch.cat([size / 2 + offset, size / 2 - offset], -1).T / grid.strides
    distances *= 0.75 + 0.5 * torch.rand(4, anchor_count, generator=generator)
    distances = distances.clamp(0.05, get_max_side(bin_count) / 2)
    angle = angle[nearest, 0].T + 0.1 * torch.randn(1, anchor_count, generator=generator)
    if is_oriented:  # every other anchor describes its box after a quarter turn
        distances[:, ::2] = distances[:, ::2].roll(-1, 0)
        angle[:, ::2] += math.pi / 2
    if bin_count == 1:
        return distances, angle
    bins = torch.arange(bin_count)[:, None]
    return (-2 * (bins - distances[:, None]).square()).clamp(min=-20).flatten(0, 1), angle


def _make_batch(
    head: Any, head_names: Sequence[str], is_oriented: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Tensor]]:
    """The heads' outputs, the labels and empty feature maps, all on the CPU."""
    strides = tuple(head.stride.tolist())
    images = _make_targets(strides, head.reg_max)
    right_edge = max(box[0] + box[2] / 2 for boxes in images for box in boxes)
    height, width = 6 * strides[-1], (right_edge // strides[-1] + 1) * strides[-1]
    shapes = tuple((int(height / stride), int(width / stride)) for stride in strides)
    grid = get_grid(shapes, strides, torch.device("cpu"))
    angle_scale = torch.tensor([1.0, 1, 1, 1, is_oriented])
    targets = [torch.tensor(boxes).view(-1, 5) * angle_scale for boxes in images]

    # Predictions have a wrong aspect ratio, or the CIoU loss would pass for the DIoU loss.
    distortion = torch.tensor([1, 1, 1.3, 0.8, 1])
    predicted = [(boxes if len(boxes) else targets[0]) * distortion for boxes in targets]
    generator = torch.Generator().manual_seed(0)
    outputs = {}
    for name in head_names:
        regressions = [
            make_regression_outputs(boxes, grid, head.reg_max, is_oriented, generator)
            for boxes in predicted
        ]
        logits, angles = zip(*regressions, strict=True)
        outputs[f"{name}.boxes"] = torch.stack(logits)
        if is_oriented:
            outputs[f"{name}.angle"] = torch.stack(angles)
        # An anchor's rank is the same for every class, so no class count can introduce a tie.
        scores = torch.randn(len(images), 1, len(grid.points), generator=generator)
        outputs[f"{name}.scores"] = scores - torch.linspace(5, 7, head.nc)[:, None]

    boxes = (torch.cat(targets) / grid.box_scale)[:, : 4 + is_oriented]
    labels = {
        "batch_idx": torch.tensor([float(i) for i, image in enumerate(images) for _ in image]),
        "cls": (torch.arange(len(boxes)) * 7 % head.nc).float()[:, None],
        "bboxes": boxes,
    }
    return outputs, labels, [torch.empty(len(images), 0, *shape) for shape in shapes]


@torch.inference_mode(False)
def verify_model(model: Any, is_oriented: bool) -> None:
    """Raises a `RuntimeError` unless the model's own criterion agrees with the fused one."""
    head, device = model.model[-1], next(model.parameters()).device
    has_two_heads = getattr(head, "one2one_cv2", None) is not None
    head_names = ("one2many", "one2one") if has_two_heads else ("preds",)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        outputs, labels, features = _make_batch(head, head_names, is_oriented)
    features = [level.to(device) for level in features]

    # Outside a trainer a model may have no hyperparameters yet. The shallow copy gets them.
    settings = DEFAULT_CFG_DICT | dict(get_hyperparameters(model) if hasattr(model, "args") else {})
    model_copy = copy.copy(model)
    model_copy.args = SimpleNamespace(**settings)

    def make_stock_criterion() -> Any:
        current = getattr(model, "criterion", None)
        if current is None or isinstance(current, FusedCriterion):
            return model_copy.init_criterion()
        return copy.copy(current)

    def compute_terms(make_criterion: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        criterion = make_criterion()
        preds: dict[str, Any] = {name: {"feats": features} for name in head_names}
        for key, tensor in inputs.items():
            name, _, field = key.partition(".")
            preds[name][field] = tensor.float()
        if has_two_heads:  # a point inside the schedule
            criterion.updates = settings["epochs"] // 3
            criterion.update()
        loss, logged = criterion(preds.get("preds", preds), labels)
        terms = dict(zip(logged, loss.unbind(), strict=True))
        return terms | {f"{name} (logged)": value for name, value in logged.items()}

    verify_criterion(
        functools.partial(compute_terms, make_stock_criterion),
        functools.partial(compute_terms, lambda: FusedCriterion(model_copy, is_oriented)),
        {key: tensor.to(device) for key, tensor in outputs.items()},
        framework="ultralytics",
        tested_version=TESTED_VERSION,
    )
