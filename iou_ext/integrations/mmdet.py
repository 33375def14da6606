"""mmdetection 3's IoU losses and `bbox_overlaps`, with its signatures, defaults and values.

This module does not import mmdetection. Results are float32, or float64 for float64 boxes, and
inverted and empty boxes follow this library's numerical rules.
"""

from typing import Any

import torch
from torch import Tensor, nn

from iou_ext import aligned_iou, iou_loss, pairwise_iou
from iou_ext._losses.formulas import LOG_IOU_FLOOR
from iou_ext._runtime.validation import MAX_NEGLIGIBLE_EPS, check_eps

__all__ = ["CIoULoss", "DIoULoss", "GIoULoss", "IoULoss", "bbox_overlaps"]

_AVG_FACTOR_EPS = torch.finfo(torch.float32).eps


class _ArgumentError(ValueError, AssertionError):
    """A `ValueError` as elsewhere in this library, where mmdetection fails an assertion."""


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise _ArgumentError(f"{name} is {value!r}; expected one of {choices}")


def _reduce_rows(
    losses: Tensor, *, weight: Tensor | None, reduction: str, normalizer: Tensor | float | None
) -> Tensor:
    """The weighting and reduction of `iou_loss`, for the losses that it does not fuse."""
    if weight is not None:
        losses = losses * weight
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (max(1, losses.numel()) if normalizer is None else normalizer)


class _Loss(nn.Module):
    """The arguments and the forward method that mmdetection's IoU losses share."""

    _kind: str

    def __init__(
        self, eps: float = 1e-6, reduction: str = "mean", loss_weight: float = 1.0
    ) -> None:
        super().__init__()
        check_eps(eps)
        self.eps, self.reduction, self.loss_weight = eps, reduction, loss_weight

    def _compute_loss(self, pred: Tensor, target: Tensor, **options: Any) -> Tensor:
        return iou_loss(pred, target, self._kind, **options)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: Tensor | float | None = None,
        reduction_override: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The loss of xyxy boxes `pred` and `target`, each `[N, 4]`.

        Args:
            weight: `[N]`, or `[N, 4]`, which is averaged over the coordinates.
            avg_factor: Replaces the divisor of `"mean"`. It is ignored under `"none"`.
            reduction_override: Replaces the module's `reduction` for this call.
            kwargs: Must be empty, as in mmdetection.
        """
        if kwargs:
            raise TypeError(f"{type(self).__name__} got unexpected arguments {sorted(kwargs)}")
        _check_choice("reduction_override", reduction_override, (None, "none", "mean", "sum"))
        reduction = reduction_override or self.reduction
        _check_choice("reduction", reduction, ("none", "mean", "sum"))
        if avg_factor is not None and reduction == "sum":
            raise ValueError("avg_factor is given with reduction='sum'; expected 'mean' or 'none'")
        normalizer = None
        if avg_factor is not None and reduction == "mean":
            normalizer = avg_factor + _AVG_FACTOR_EPS
        if weight is not None and weight.ndim == pred.ndim:
            weight = weight.mean(-1, dtype=torch.promote_types(weight.dtype, torch.float32))
        loss = self._compute_loss(
            pred, target, weight=weight, reduction=reduction, normalizer=normalizer
        )
        return loss if self.loss_weight == 1 else self.loss_weight * loss


class IoULoss(_Loss):
    """-ln J (`mode="log"`), 1 - J (`"linear"`) or 1 - J^2 (`"square"`), for J = max(IoU, `eps`).

    `linear=True` is an older spelling of `mode="linear"`.
    """

    def __init__(
        self,
        linear: bool = False,
        eps: float = 1e-6,
        reduction: str = "mean",
        loss_weight: float = 1.0,
        mode: str = "log",
    ) -> None:
        super().__init__(reduction=reduction, loss_weight=loss_weight)
        _check_choice("mode", mode, ("linear", "square", "log"))
        self.linear, self.eps, self.mode = linear, eps, "linear" if linear else mode

    def _compute_loss(self, pred: Tensor, target: Tensor, **options: Any) -> Tensor:
        power = 2.0 if self.mode == "square" else 1.0
        if self.mode == "log" and self.eps == LOG_IOU_FLOOR:
            return iou_loss(pred, target, "log_iou", **options)
        if self.mode != "log" and self.eps <= MAX_NEGLIGIBLE_EPS:
            return iou_loss(pred, target, "iou", power=power, **options)
        iou = aligned_iou(pred, target).clamp(min=self.eps)
        return _reduce_rows(-iou.log() if self.mode == "log" else 1 - iou**power, **options)


class GIoULoss(_Loss):
    """The generalized IoU loss."""

    _kind = "giou"


class DIoULoss(_Loss):
    """The distance IoU loss."""

    _kind = "diou"


class CIoULoss(_Loss):
    """The complete IoU loss where IoU > 0.5 and the distance IoU loss elsewhere, capped at 2."""

    def _compute_loss(self, pred: Tensor, target: Tensor, **options: Any) -> Tensor:
        # A weight of 0 or 1 excludes the rows of weight 0, even if they hold NaN.
        is_weighted = None if options["weight"] is None else options["weight"] != 0
        diou, iou = iou_loss(
            pred, target, "diou", weight=is_weighted, reduction="none", return_iou=True
        )
        has_aspect_term = iou > 0.5
        ciou = iou_loss(pred, target, "ciou", mask=has_aspect_term, reduction="none")
        return _reduce_rows(torch.where(has_aspect_term, ciou, diou).clamp(max=2), **options)


def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", is_aligned: bool = False, eps: float = 1e-6
) -> Tensor:
    """The `"iou"`, `"iof"` or `"giou"` of xyxy boxes `[..., M, 4]` and `[..., N, 4]`.

    Returns:
        `[..., M, N]`, or `[..., M]` with `is_aligned`.
    """
    _check_choice("mode", mode, ("iou", "iof", "giou"))
    check_eps(eps)
    rows_end = -1 if is_aligned else -2
    if bboxes1.shape[:rows_end] != bboxes2.shape[:rows_end]:
        raise _ArgumentError(
            f"bboxes1 has shape {list(bboxes1.shape)} and bboxes2 {list(bboxes2.shape)}; expected "
            f"the same {'number of boxes and ' if is_aligned else ''}batch dimensions"
        )
    # mmdetection accepts any last dimension in a tensor that has no boxes.
    a, b = (t if t.shape[0] else t.reshape(*t.shape[:-1], 4) for t in (bboxes1, bboxes2))
    return aligned_iou(a, b, mode) if is_aligned else pairwise_iou(a, b, mode)
