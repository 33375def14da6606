"""Synthetic batches on which torchvision's methods are compared with their replacements."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from iou_ext.integrations._verification import verify_criterion
from iou_ext.integrations.torchvision_criteria import NamedTensors, Targets

type Method = Callable[..., Any]

TESTED_VERSION = "0.29.2"

_IMAGE_SIZE = 256
_STRIDES = (8, 16, 32)
_LEVEL_SIZES = [(_IMAGE_SIZE // stride) ** 2 for stride in _STRIDES]
_CLASS_COUNT = 3
_SPECIAL_BOXES = (
    (33.1, 41.2, 38.3, 46.9),  # tiny
    (10.3, 201.4, 240.6, 207.7),  # long and thin
    (100.2, 100.7, 141.3, 139.1),  # these three overlap, and the smallest is in the middle
    (103.9, 104.1, 136.2, 135.6),
    (98.4, 97.3, 143.8, 142.2),
    (5.6, 8.3, 250.1, 247.4),  # beyond the size range of every level but the last
)


class _SyntheticBatch:
    """Three images, one of them without targets. The anchors are jittered, so no IoUs tie."""

    def __init__(self, anchor_scale: int) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.targets: Targets = []
        for boxes in (
            torch.cat([torch.tensor(_SPECIAL_BOXES, dtype=torch.float32), self._draw_boxes(10)]),
            self._draw_boxes(0),
            self._draw_boxes(24),
        ):
            labels = torch.arange(len(boxes)) % (_CLASS_COUNT - 1) + 1
            self.targets.append({"boxes": boxes, "labels": labels})
        levels = []
        for stride in _STRIDES:
            steps = torch.arange(0, _IMAGE_SIZE, stride, dtype=torch.float32)
            centers = torch.cartesian_prod(steps, steps)
            half_size = stride * anchor_scale * (0.45 + 0.1 * self.draw_uniform(len(centers), 2))
            levels.append(torch.cat([centers - half_size, centers + half_size], 1))
        self.anchors = [torch.cat(levels)] * len(self.targets)

    def draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def _draw_boxes(self, count: int) -> Tensor:
        corner = self.draw_uniform(count, 2) * 140
        return torch.cat([corner, corner + 12 + self.draw_uniform(count, 2) * 100], 1)

    def draw_head_output(self, channels: int, low: float, high: float) -> Tensor:
        uniform = self.draw_uniform(len(self.targets), sum(_LEVEL_SIZES), channels)
        return low + (high - low) * uniform


def _compare_methods(
    stock: Method,
    fused: Method,
    inputs: NamedTensors,
    evaluate: Callable[[Method, NamedTensors], NamedTensors],
) -> None:
    verify_criterion(
        lambda leaves: evaluate(stock, leaves),
        lambda leaves: evaluate(fused, leaves),
        inputs,
        framework="torchvision",
        tested_version=TESTED_VERSION,
    )


def _name_results(results: tuple[list[Tensor], ...], *names: str) -> NamedTensors:
    return {name: torch.cat(result) for name, result in zip(names, results, strict=True)}


def verify_retinanet_loss(stock: Method, fused: Method) -> None:
    batch = _SyntheticBatch(anchor_scale=4)
    outputs = {
        "cls_logits": batch.draw_head_output(_CLASS_COUNT, -5, 1),
        "bbox_regression": batch.draw_head_output(4, -1.2, 1.2),
    }
    _compare_methods(
        stock, fused, outputs, lambda method, leaves: method(batch.targets, leaves, batch.anchors)
    )


def verify_fcos_loss(stock: Method, fused: Method) -> None:
    batch = _SyntheticBatch(anchor_scale=1)
    outputs = {
        "cls_logits": batch.draw_head_output(_CLASS_COUNT, -5, 1),
        "bbox_regression": batch.draw_head_output(4, 0.2, 4),
        "bbox_ctrness": batch.draw_head_output(1, -2, 2),
    }
    _compare_methods(
        stock,
        fused,
        outputs,
        lambda method, leaves: method(batch.targets, leaves, batch.anchors, _LEVEL_SIZES),
    )


def verify_anchor_assignment(stock: Method, fused: Method) -> None:
    batch = _SyntheticBatch(anchor_scale=4)

    def evaluate(method: Method, _: NamedTensors) -> NamedTensors:
        results = method(batch.anchors, batch.targets)
        return _name_results(results, "anchor labels", "anchor target boxes")

    _compare_methods(stock, fused, {"anchors": batch.anchors[0]}, evaluate)


def verify_proposal_assignment(stock: Method, fused: Method) -> None:
    batch = _SyntheticBatch(anchor_scale=4)
    boxes, labels = ([target[key] for target in batch.targets] for key in ("boxes", "labels"))
    proposals = [torch.cat(pair) for pair in zip(batch.anchors, boxes, strict=True)]

    def evaluate(method: Method, _: NamedTensors) -> NamedTensors:
        results = method(proposals, boxes, labels)
        return _name_results(results, "proposal target indices", "proposal labels")

    _compare_methods(stock, fused, {"proposals": proposals[0]}, evaluate)
