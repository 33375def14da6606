"""The operator that computes Wise-IoU's next running mean."""

import torch
from torch import Tensor

from iou_ext._losses.formulas import compute_row_values
from iou_ext._runtime.dispatch import Arguments
from iou_ext._runtime.operator import define_operator


def _run_reference(
    pred: Tensor,
    target: Tensor,
    weight: Tensor | None,
    mask: Tensor | None,
    mean: Tensor,
    fmt: str,
    momentum: float,
) -> Tensor:
    _, iou = compute_row_values(pred.detach(), target.detach(), "iou", fmt, False)
    is_counted = ~iou.isnan() if mask is None else ~iou.isnan() & mask
    if weight is not None:
        is_counted = is_counted & (weight != 0)
    step = torch.where(is_counted, 1 - iou - mean, 0).sum() / is_counted.sum().clamp(min=1)
    return (mean + momentum * step).to(mean.dtype).detach()


def _make_example() -> Arguments:
    pred, target = torch.rand(2, 3, 7, 4) + 0.5
    return pred, target, torch.rand(3, 7), torch.rand(3, 7) < 0.7, torch.ones(()), "xywh", 0.25


RUNNING_MEAN = define_operator(
    "running_mean(Tensor pred, Tensor target, Tensor? weight, Tensor? mask, Tensor mean, str fmt, "
    "float momentum) -> Tensor",
    outputs="new_mean",
    allocate=lambda pred, target, weight, mask, mean, fmt, momentum: torch.empty_like(mean),
    reference=_run_reference,
    make_example=_make_example,
)
