"""The functions of `iou_ext` in plain PyTorch, with the same signatures and rules.

They compute in float64 and round once. The kernels are tested against them, and they serve
wherever no kernel does: `torch.func.grad`, second derivatives, and devices other than CPU and CUDA.
"""

from typing import Any

from torch import Tensor

from iou_ext._assigners.hungarian import match_hungarian_reference as match_hungarian
from iou_ext._assigners.linear_assignment import (
    solve_linear_assignment_reference as solve_linear_assignment,
)
from iou_ext._assigners.match import Match
from iou_ext._assigners.match import match_reference as match
from iou_ext._assigners.task_aligned import assign_task_aligned_reference as assign_task_aligned
from iou_ext._losses.reference import compute_loss, compute_loss_and_grad, compute_loss_and_iou
from iou_ext._losses.validation import validate_aligned, validate_loss
from iou_ext._pairwise.pairwise import PAIRWISE, validate_pairwise
from iou_ext._runtime.validation import check_flag

__all__ = [
    "Match",
    "aligned_iou",
    "assign_task_aligned",
    "iou_loss",
    "loss_and_grad",
    "match",
    "match_hungarian",
    "pairwise_iou",
    "solve_linear_assignment",
]


def iou_loss(
    pred: Tensor,
    target: Tensor,
    kind: str = "giou",
    *,
    fmt: str = "xyxy",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    power: float = 1,
    inner_ratio: float = 1,
    focal_gamma: float = 0,
    scale: float | None = None,
    return_iou: bool = False,
) -> Any:
    """The reference for `iou_ext.iou_loss`."""
    arguments = validate_loss(
        pred, target, kind, fmt, weight, mask, reduction, normalizer,
        power, inner_ratio, focal_gamma, scale
    )  # fmt: skip
    check_flag("return_iou", return_iou)
    return (compute_loss_and_iou if return_iou else compute_loss)(*arguments)


def loss_and_grad(
    pred: Tensor,
    target: Tensor,
    kind: str = "giou",
    *,
    fmt: str = "xyxy",
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    power: float = 1,
    inner_ratio: float = 1,
    focal_gamma: float = 0,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The reference for `iou_ext.loss_and_grad`."""
    arguments = validate_loss(
        pred, target, kind, fmt, weight, mask, reduction, normalizer,
        power, inner_ratio, focal_gamma, scale
    )  # fmt: skip
    return compute_loss_and_grad(*arguments)


def aligned_iou(a: Tensor, b: Tensor, kind: str = "iou", *, fmt: str = "xyxy") -> Tensor:
    """The reference for `iou_ext.aligned_iou`."""
    return compute_loss(*validate_aligned(a, b, kind, fmt))


def pairwise_iou(a: Tensor, b: Tensor, kind: str = "iou", *, fmt: str = "xyxy") -> Tensor:
    """The reference for `iou_ext.pairwise_iou`."""
    return PAIRWISE.reference(*validate_pairwise(a, b, kind, fmt))
