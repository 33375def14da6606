"""The losses as modules."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.module_tracker import ModuleTracker

from iou_ext._losses.formulas import LossOptions
from iou_ext._losses.functions import iou_loss
from iou_ext._losses.operators import LOSS, LOSS_AND_IOU
from iou_ext._losses.running_mean import RUNNING_MEAN
from iou_ext._losses.validation import check_options, check_settings, validate_loss
from iou_ext._runtime.torch_internals import may_be_checkpointed
from iou_ext._runtime.validation import BOX_SIZES, check_flag, check_format, check_positive

_OPTION_NAMES = ("power", "inner_ratio", "focal_gamma", "scale", "return_iou")
_AXIS_ALIGNED_FORMATS = tuple(fmt for fmt, size in BOX_SIZES.items() if size == 4)
_tracker = ModuleTracker()


class IoULoss(torch.nn.Module):
    """`iou_loss` as a module.

    Example:
        >>> criterion = IoULoss("diou", fmt="cxcywh")
        >>> criterion(torch.tensor([[5.0, 5.0, 2.0, 2.0]]), torch.tensor([[5.0, 5.0, 4.0, 4.0]]))
        tensor(0.7500)
    """

    __module__ = "iou_ext._losses"

    # A module that was pickled without an option has its default.
    power: float = 1.0
    inner_ratio: float = 1.0
    focal_gamma: float = 0.0
    scale: float | None = None
    return_iou: bool = False

    def __init__(
        self,
        kind: str = "giou",
        *,
        fmt: str = "xyxy",
        reduction: str = "mean",
        power: float = 1.0,
        inner_ratio: float = 1.0,
        focal_gamma: float = 0.0,
        scale: float | None = None,
        return_iou: bool = False,
    ) -> None:
        super().__init__()
        self.kind, self.fmt, self.reduction = check_settings(kind, fmt, reduction)
        check_options(self.kind, power, inner_ratio, focal_gamma, scale)
        check_flag("return_iou", return_iou)
        self.power, self.inner_ratio, self.focal_gamma = power, inner_ratio, focal_gamma
        self.scale, self.return_iou = scale, return_iou

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        return_iou: bool | None = None,
    ) -> Any:
        """`return_iou`, if given, overrides the module's."""
        return_iou = self.return_iou if return_iou is None else return_iou
        return _evaluate(
            self, pred, target, self.fmt, weight, mask, self.reduction, normalizer, return_iou
        )

    def extra_repr(self) -> str:
        changed = [name for name in _OPTION_NAMES if getattr(self, name) != getattr(IoULoss, name)]
        names = "kind", "fmt", "reduction", *changed
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _evaluate(
    module: IoULoss,
    pred: Tensor,
    target: Tensor,
    fmt: str,
    weight: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    normalizer: Tensor | float | None,
    return_iou: bool,
) -> Any:
    return iou_loss(
        pred,
        target,
        module.kind,
        fmt=fmt,
        weight=weight,
        mask=mask,
        reduction=reduction,
        normalizer=normalizer,
        power=module.power,
        inner_ratio=module.inner_ratio,
        focal_gamma=module.focal_gamma,
        scale=module.scale,
        return_iou=return_iou,
    )


class WiseIoULoss(torch.nn.Module):
    """Wise-IoU (Tong et al. 2023): `"wiou"`, focused by each row's IoU loss over its running mean.

    Args:
        version: 1 has no focusing factor, 2 a monotonic one, and 3 one that peaks at rows of
            ordinary quality.
        alpha: The base of version 3's factor.
        delta: The ratio to the mean at which version 3's factor is 1.
        momentum: How far each call in training mode moves the buffer `mean_iou_loss`.

    Example:
        >>> criterion = WiseIoULoss(momentum=0.5)
        >>> _ = criterion(torch.tensor([[1.0, 1, 3, 3]]), torch.tensor([[0.0, 0, 4, 4]]))
        >>> criterion.mean_iou_loss
        tensor(0.8750)
    """

    __module__ = "iou_ext._losses"
    mean_iou_loss: Tensor
    _can_recompute = False  # whether a checkpoint may repeat the call that last moved the mean

    def __init__(
        self,
        version: int = 3,
        *,
        fmt: str = "xyxy",
        reduction: str = "mean",
        alpha: float = 1.7,
        delta: float = 2.7,
        momentum: float = 0.01,
    ) -> None:
        super().__init__()
        if isinstance(version, bool) or version not in (1, 2, 3):
            raise ValueError(f"version must be 1, 2 or 3, got {version!r}")
        fmt = check_format(fmt, _AXIS_ALIGNED_FORMATS)
        self.kind, self.fmt, self.reduction = check_settings("wiou", fmt, reduction)
        check_positive("alpha", alpha)
        check_positive("delta", delta)
        check_positive("momentum", momentum, allow_zero=True)
        if momentum > 1:
            raise ValueError(f"momentum must be at most 1, got {momentum}")
        self.version, self.momentum = int(version), float(momentum)
        self.alpha, self.delta = float(alpha), float(delta)
        self.register_buffer("mean_iou_loss", torch.ones((), dtype=torch.float32))

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        return_iou: bool = False,
    ) -> Any:
        return apply_box_loss(
            self,
            pred,
            target,
            fmt=self.fmt,
            weight=weight,
            mask=mask,
            reduction=self.reduction,
            normalizer=normalizer,
            return_iou=return_iou,
            training=self.training,
        )

    def compute_mean(self, arguments: tuple[Any, ...], training: bool) -> Tensor:
        """The mean for a call with these `LossArguments`, after that call has moved it.

        It is a copy, because the next call may move the buffer before this one's backward pass.
        """
        pred, target, weight, mask, _, _, fmt, *_ = arguments
        mean = self.mean_iou_loss
        if mean.device != pred.device and not pred.is_meta:
            with torch.inference_mode(False):  # a later training step updates the buffer in place
                mean = self.mean_iou_loss = mean.to(pred.device)
        if not training or (not is_compiling() and self._check_recomputation()):
            return mean.clone()
        new_mean: Tensor = RUNNING_MEAN(pred, target, weight, mask, mean, fmt, self.momentum)
        mean.copy_(new_mean)
        return new_mean

    def _check_recomputation(self) -> bool:
        """Whether a checkpoint is repeating the last call, which has already moved the mean."""
        is_recomputation: bool = _tracker.is_bw
        if is_recomputation and not self._can_recompute and self.version > 1:
            raise RuntimeError(
                "a checkpoint recomputed WiseIoULoss more than once, or after a later call, but "
                "only the mean of its last call is kept; call the loss outside the checkpoint"
            )
        can_recompute = not is_recomputation and may_be_checkpointed()
        if can_recompute != self._can_recompute:  # Module.__setattr__ is slow
            self._can_recompute = can_recompute
        return is_recomputation

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the buffer out of half precision, in which a step of `momentum` is rounded away."""
        mean = self.mean_iou_loss
        super()._apply(fn, recurse)
        if self.mean_iou_loss.dtype.itemsize < 4:
            self.mean_iou_loss = mean.to(self.mean_iou_loss.device)
        return self

    def extra_repr(self) -> str:
        names = "version", "fmt", "reduction", "alpha", "delta", "momentum"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def apply_box_loss(
    box_loss: IoULoss | WiseIoULoss,
    pred: Tensor,
    target: Tensor,
    *,
    fmt: str,
    weight: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    return_iou: bool = False,
    training: bool = True,
) -> Any:
    """Evaluates the kind and options of `box_loss` with an integration's format and reduction.

    A `WiseIoULoss` moves to `pred`'s device, and updates its mean only if `training`.
    """
    if isinstance(box_loss, IoULoss):
        return _evaluate(
            box_loss, pred, target, fmt, weight, mask, reduction, normalizer, return_iou
        )
    arguments = validate_loss(pred, target, box_loss.kind, fmt, weight, mask, reduction, normalizer)
    check_flag("return_iou", return_iou)
    options = LossOptions(
        wise_version=float(box_loss.version), wise_alpha=box_loss.alpha, wise_delta=box_loss.delta
    )
    mean = box_loss.compute_mean(arguments, training)
    return (LOSS_AND_IOU if return_iou else LOSS)(*arguments[:-2], list(options), mean)
