"""match_hungarian against the matchers of transformers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import iou_ext
from bench.case import Case, Suite, Times, require_speedup
from iou_ext.integrations._targets import pad_targets

_STOCK_NAME = "transformers (one layer)"


def make_normalized_boxes(*shape: int, device: str) -> Tensor:
    """cxcywh, inside the unit square."""
    center, size = torch.rand(*shape, 4, device=device).chunk(2, -1)
    return torch.cat([0.2 + 0.6 * center, 0.02 + 0.38 * size], -1)


def list_target_counts(image_count: int, max_target_count: int) -> list[int]:
    """Evenly spread, up to `max_target_count`."""
    return [-(-max_target_count * (image + 1) // image_count) for image in range(image_count)]


def make_labels(image_count: int, max_target_count: int, device: str) -> list[dict[str, Tensor]]:
    return [
        {
            "class_labels": torch.randint(80, (count,), device=device),
            "boxes": make_normalized_boxes(count, device=device),
        }
        for count in list_target_counts(image_count, max_target_count)
    ]


def _make_case(
    shape: tuple[int, int, int], max_target_count: int, class_cost: str, goal: float, device: str
) -> Case:
    from transformers import RTDetrConfig
    from transformers.loss.loss_rt_detr import RTDetrHungarianMatcher

    matcher = RTDetrHungarianMatcher(RTDetrConfig(use_focal_loss=class_cost == "focal"))
    labels = make_labels(shape[1], max_target_count, device)
    targets = pad_targets(*([label[key] for label in labels] for key in ("boxes", "class_labels")))
    inputs = (
        torch.randn(*shape, 80, device=device) - 3,
        make_normalized_boxes(*shape, device=device),
    )

    # transformers makes one call for each layer, which can take seconds. One of them is timed.
    def match_stock(logits: Tensor, pred: Tensor) -> list[Any]:
        return matcher({"logits": logits[-1], "pred_boxes": pred[-1]}, labels)

    def check_speedup(times: Times) -> tuple[bool, str]:
        name = f"{shape[0]} calls of transformers"
        return require_speedup(goal, name)({**times, name: shape[0] * times[_STOCK_NAME]})

    def match_fused(logits: Tensor, pred: Tensor) -> Tensor:
        return iou_ext.match_hungarian(
            logits,
            pred,
            targets.boxes,
            targets.labels,
            target_mask=targets.mask,
            class_cost=class_cost,
        )

    # The stock result has another form, and its conversion is not timed.
    pairs = match_stock(*inputs)
    rows = match_fused(*inputs)[-1].cpu()
    differs = torch.cat([row[t] != q for row, (q, t) in zip(rows, pairs, strict=True)])
    if differs.float().mean() > 1e-3:
        raise AssertionError(f"transformers disagrees with iou_ext in {differs.sum()} targets")
    return Case(inputs, match_fused, {}, [check_speedup], {_STOCK_NAME: match_stock})


def list_cases(device: str) -> Suite:
    """match_hungarian, 80 classes: layers x batch x queries, and the largest target count."""
    goal = 50 if device == "cuda" else 40
    for shape, max_target_count, class_cost, bound in [
        ((7, 16, 300), 40, "focal", goal),
        ((7, 16, 300), 250, "focal", goal),
        ((6, 8, 100), 20, "softmax", 1),
        ((7, 2, 900), 60, "focal", 1),
        ((1, 2, 3900), 300, "focal", 1),
        ((6, 4, 100), 300, "focal", 1),
    ]:
        name = f"{'x'.join(map(str, shape))}, {max_target_count} targets, {class_cost}"
        yield name, partial(_make_case, shape, max_target_count, class_cost, bound, device)


SUITES = {"hungarian": list_cases}
