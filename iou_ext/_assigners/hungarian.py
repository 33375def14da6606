"""`match_hungarian`: the matching cost of the DETR family and its optimal assignment."""

import math
from typing import Any

import torch
from torch import Tensor

from iou_ext._assigners.linear_assignment import LINEAR_ASSIGNMENT
from iou_ext._assigners.targets import select_targets
from iou_ext._losses.formulas import KINDS, compute_row_values
from iou_ext._runtime.operator import define_operator
from iou_ext._runtime.validation import (
    check_batched_input,
    check_bool_tensor,
    check_box_pair,
    check_choice,
    check_number,
    check_pair_count,
    get_batch_shape,
)

_CLASS_COSTS = ("focal", "softmax")
_FORMATS = ("xyxy", "xywh", "cxcywh")
_WEIGHT_NAMES = ("class_weight", "l1_weight", "iou_weight", "alpha", "gamma")


def _validate(
    logits: Tensor,
    pred: Tensor,
    targets: Tensor,
    labels: Tensor,
    target_mask: Tensor | None,
    class_cost: str,
    kind: str,
    fmt: str,
    weights: tuple[float, ...],
) -> tuple[Any, ...]:
    class_cost = check_choice("class_cost", class_cost, _CLASS_COSTS)
    kind, fmt = check_choice("kind", kind, KINDS), check_choice("fmt", fmt, _FORMATS)
    batch = check_box_pair(("pred", "targets"), pred, targets, fmt, 2)
    query_count, target_count = pred.shape[-2], targets.shape[-2]
    batch = check_batched_input("logits", logits, (query_count, "C"), batch, pred)
    batch = check_batched_input("labels", labels, (target_count,), batch, pred)
    if target_mask is not None:
        check_bool_tensor("target_mask", target_mask)
        batch = check_batched_input("target_mask", target_mask, (target_count,), batch, pred)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one class, got shape {list(logits.shape)}")
    check_pair_count(*batch, query_count, target_count)
    for name, value in zip(_WEIGHT_NAMES, weights, strict=True):
        check_number(name, value)
        if not -math.inf < value < math.inf:
            raise ValueError(f"{name} must be finite, got {value}")
    if weights[-1] < 0:
        raise ValueError(f"gamma must be at least 0, got {weights[-1]}")
    return logits, pred, targets, labels, target_mask, class_cost, kind, fmt, *map(float, weights)


def _allocate(
    logits: Tensor,
    pred: Tensor,
    targets: Tensor,
    labels: Tensor,
    target_mask: Tensor | None,
    *_: Any,
) -> Tensor:
    batch_shape = get_batch_shape(
        (logits, 2), (pred, 2), (targets, 2), (labels, 1), (target_mask, 1)
    )
    return logits.new_empty(size=(*batch_shape, targets.shape[-2]), dtype=torch.int64)


def _run_reference(
    logits: Tensor,
    pred: Tensor,
    targets: Tensor,
    labels: Tensor,
    target_mask: Tensor | None,
    class_cost: str,
    kind: str,
    fmt: str,
    class_weight: float,
    l1_weight: float,
    iou_weight: float,
    alpha: float,
    gamma: float,
) -> Tensor:
    device = pred.device
    logits, pred, targets, labels = (
        tensor.detach().cpu().double() for tensor in (logits, pred, targets, labels)
    )
    is_selected, labels = select_targets(targets, labels, target_mask, logits.shape[-1], "logits")

    batch_shape = torch.broadcast_shapes(logits.shape[:-2], labels.shape[:-1])
    class_index = labels[..., None, :].expand(*batch_shape, logits.shape[-2], -1)
    probabilities = logits.softmax(-1) if class_cost == "softmax" else logits.sigmoid()
    p = probabilities.expand(*batch_shape, -1, -1).gather(-1, class_index)
    if class_cost == "softmax":
        class_term = -p
    else:
        class_term = (1 - alpha) * p**gamma * (1 - p + 1e-8).log()
        class_term -= alpha * (1 - p) ** gamma * (p + 1e-8).log()

    pred, targets = pred[..., :, None, :], targets[..., None, :, :]
    cost = (
        class_weight * class_term
        + l1_weight * (pred - targets).abs().sum(-1)
        - iou_weight * compute_row_values(pred, targets, kind, fmt, similarity=True)[0]
    )
    return LINEAR_ASSIGNMENT.reference(cost, is_selected).to(device)


def _make_example() -> tuple[Any, ...]:
    logits, pred, targets = torch.randn(3, 20, 6), torch.rand(3, 20, 4), torch.rand(3, 5, 4)
    labels, target_mask = torch.randint(6, (3, 5)), torch.rand(3, 5) < 0.8
    weights = 2.0, 5.0, 2.0, 0.25, 2.0
    return logits, pred, targets, labels, target_mask, "focal", "giou", "cxcywh", *weights


HUNGARIAN = define_operator(
    "hungarian(Tensor logits, Tensor pred, Tensor targets, Tensor labels, Tensor? target_mask,"
    " str class_cost, str kind, str fmt, float class_weight, float l1_weight, float iou_weight,"
    " float alpha, float gamma) -> Tensor",
    outputs="index",
    allocate=_allocate,
    reference=_run_reference,
    core_dims={"logits": 2, "pred": 2, "targets": 2, "labels": 1, "target_mask": 1},
    make_example=_make_example,
)


def match_hungarian(
    logits: Tensor,
    pred: Tensor,
    targets: Tensor,
    labels: Tensor,
    *,
    target_mask: Tensor | None = None,
    class_cost: str = "focal",
    class_weight: float = 2.0,
    l1_weight: float = 5.0,
    iou_weight: float = 2.0,
    kind: str = "giou",
    alpha: float = 0.25,
    gamma: float = 2.0,
    fmt: str = "cxcywh",
) -> Tensor:
    """Gives each target a distinct query so that the total matching cost is minimal.

    The cost of a pair is `class_weight * class + l1_weight * L1 - iou_weight * similarity`. Leading
    dimensions broadcast, so one call serves every decoder layer and query group of a step.

    Args:
        logits: Class logits `[..., Q, C]`, with any strides.
        pred: Predicted boxes `[..., Q, 4]`. A query whose cost is not finite is used last.
        targets: Boxes `[..., T, 4]`. Those that are not finite take no part.
        labels: Class indices `[..., T]` in `[0, C)`, of any integer or floating dtype.
        target_mask: Bool `[..., T]`, false for the padding of a batch.
        class_cost: `"focal"`, for sigmoid heads, or `"softmax"`: minus the label's probability.
        class_weight: Weight of the class term.
        l1_weight: Weight of the L1 distance between the four coordinates as given.
        iou_weight: Weight of the similarity.
        kind: The similarity: `"iou"`, `"giou"`, `"diou"`, `"ciou"` or `"eiou"`.
        alpha: Weight of the positive part of the focal cost.
        gamma: Exponent of the focal cost.
        fmt: `"cxcywh"`, `"xyxy"` (corners) or `"xywh"` (top-left corner and size).

    Returns:
        The int64 query of each target, `[..., T]`, with no gradient. It is -1 for a target that
        takes no part, and for the targets left over when they outnumber the queries.

    Example:
        >>> pred = torch.tensor([[0.2, 0.2, 0.1, 0.1], [0.7, 0.7, 0.2, 0.2]])
        >>> targets = torch.tensor([[0.7, 0.6, 0.2, 0.2]])
        >>> match_hungarian(torch.zeros(2, 3), pred, targets, torch.tensor([2]))
        tensor([1])
    """
    weights = class_weight, l1_weight, iou_weight, alpha, gamma
    arguments = _validate(
        logits, pred, targets, labels, target_mask, class_cost, kind, fmt, weights
    )
    return HUNGARIAN(*arguments)


def match_hungarian_reference(
    logits: Tensor,
    pred: Tensor,
    targets: Tensor,
    labels: Tensor,
    *,
    target_mask: Tensor | None = None,
    class_cost: str = "focal",
    class_weight: float = 2.0,
    l1_weight: float = 5.0,
    iou_weight: float = 2.0,
    kind: str = "giou",
    alpha: float = 0.25,
    gamma: float = 2.0,
    fmt: str = "cxcywh",
) -> Tensor:
    """The reference for `iou_ext.match_hungarian`. It runs on the host and calls SciPy."""
    weights = class_weight, l1_weight, iou_weight, alpha, gamma
    arguments = _validate(
        logits, pred, targets, labels, target_mask, class_cost, kind, fmt, weights
    )
    return _run_reference(*arguments)
