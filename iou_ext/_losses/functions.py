"""The public row-wise functions."""

from typing import Any

from torch import Tensor

from iou_ext._losses.operators import LOSS, LOSS_AND_GRAD, LOSS_AND_IOU
from iou_ext._losses.validation import validate_aligned, validate_loss
from iou_ext._runtime.validation import check_flag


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
    """The loss between each predicted box and its target, differentiable in both.

    Args:
        pred: Boxes `[..., 4]`, or `[..., 5]` if rotated, with any strides and any real dtype. An
            inverted side is penalised.
        target: Boxes in the same format. One of the two may broadcast to the other, whose leading
            dimensions are the row shape.
        kind: One of `LOSS_KINDS`; or `"all"` for the five `KINDS`, stacked on a new first
            dimension.
        fmt: `"xyxy"` (corners), `"xywh"` (top-left corner and size), `"cxcywh"` (centre and size),
            `"ltrb"` (distances from a point that both boxes share), or the rotated `"cxcywh_rad"`
            (radians, as in ultralytics) and `"cxcywhr"` (degrees, as in torchvision).
        weight: Multiplies each row's loss, and does not change the divisor. It has the row shape,
            in which any size may be 1, with or without a trailing 1; or no dimensions.
        mask: Bool, shaped like `weight`. Selects rows as indexing would, without the copy.
        reduction: `"mean"` over the selected rows, `"sum"`, or `"none"` for the row shape.
        normalizer: A number or one-element tensor that replaces the divisor of `"mean"`.
        power: Alpha-IoU: raises the IoU and each penalty term of the five `KINDS` to it.
        inner_ratio: Inner-IoU: the IoU term uses both boxes scaled by it about their centres.
        focal_gamma: Multiplies each row by its detached IoU raised to it.
        scale: The length that `"mpdiou"` (the image's diagonal) and `"nwd"` require.
        return_iou: Also returns each row's plain IoU, detached, and 0 where masked.

    Returns:
        The loss, or `(loss, iou)`: float64 if either box tensor is, and otherwise float32. No rows
        give a loss of 0.

    Example:
        >>> pred = torch.tensor([[0.0, 0.0, 2.0, 2.0]], requires_grad=True)
        >>> iou_loss(pred, torch.tensor([[0.0, 0.0, 2.0, 4.0]]), "iou").item()
        0.5
    """
    arguments = validate_loss(
        pred, target, kind, fmt, weight, mask, reduction, normalizer,
        power, inner_ratio, focal_gamma, scale
    )  # fmt: skip
    if return_iou is False:
        return LOSS(*arguments)
    check_flag("return_iou", return_iou)
    return LOSS_AND_IOU(*arguments)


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
    """The loss and its gradient with respect to `pred`, in one pass and outside autograd.

    It takes the arguments of `iou_loss`, but for `return_iou`.

    Returns:
        The loss, and a gradient with `pred`'s shape and the loss's dtype. With `reduction="none"`
        it is the gradient of the sum. With `kind="all"` both have a first dimension of 5.

    Example:
        >>> loss, grad = loss_and_grad(torch.tensor([1, 1, 3, 3]), torch.tensor([0, 0, 4, 4]))
        >>> loss.item(), grad.tolist()
        (0.75, [0.125, 0.125, -0.125, -0.125])
    """
    arguments = validate_loss(
        pred, target, kind, fmt, weight, mask, reduction, normalizer,
        power, inner_ratio, focal_gamma, scale
    )  # fmt: skip
    return LOSS_AND_GRAD(*arguments)


def aligned_iou(a: Tensor, b: Tensor, kind: str = "iou", *, fmt: str = "xyxy") -> Tensor:
    """The similarity, 1 - loss, of each box in `a` to the box at the same index in `b`.

    Args:
        a: Boxes `[..., 4]`, or `[..., 5]` if rotated. An inverted box is empty.
        b: Boxes whose leading dimensions broadcast with `a`'s.
        kind: A kind of loss that needs no `scale`; `"iof"` for the intersection over the area of
            `a`; or `"all"` for the five `KINDS`, stacked on a new first dimension.
        fmt: As for `iou_loss`.

    Returns:
        `[...]`, differentiable in both inputs.

    Example:
        >>> aligned_iou(torch.tensor([[0, 0, 2, 2]]), torch.tensor([[0, 0, 2, 8]]))
        tensor([0.2500])
    """
    return LOSS(*validate_aligned(a, b, kind, fmt))
