"""The row-wise operators in plain PyTorch. Each takes `LossArguments` by position."""

from typing import Any

import torch
from torch import Tensor

from iou_ext._losses.formulas import KINDS, LossOptions, compute_row_values
from iou_ext._losses.reduction import apply_weight_and_reduce
from iou_ext._losses.validation import LossArguments
from iou_ext._runtime.autograd import compute_vjp
from iou_ext._runtime.tensors import get_result_dtype, get_widest_dtype
from iou_ext._runtime.torch_internals import is_transform_active


def compute_loss(*arguments: Any) -> Tensor:
    call = LossArguments(*arguments)
    options = LossOptions(*call.options or ())

    def compute_rows(active: Tensor) -> Tensor:
        # Widened first, so that a broadcast box's gradient is summed before it is rounded.
        pred, target = (
            torch.where(active[..., None], boxes.to(get_widest_dtype(boxes)), 0)
            for boxes in (call.pred, call.target)
        )
        values, _ = compute_row_values(
            pred, target, call.kind, call.fmt, call.similarity, options, call.scale
        )
        return torch.where(active, values, 0)

    return apply_weight_and_reduce(compute_rows, call)


def compute_plain_iou(call: LossArguments) -> Tensor:
    _, iou = compute_row_values(call.pred.detach(), call.target.detach(), "iou", call.fmt, False)
    iou = iou if call.mask is None else torch.where(call.mask, iou, 0)
    return iou.to(get_result_dtype(call.pred, call.target))


def compute_loss_and_iou(*arguments: Any) -> tuple[Tensor, Tensor]:
    return compute_loss(*arguments), compute_plain_iou(LossArguments(*arguments))


def compute_loss_and_grad(*arguments: Any) -> tuple[Tensor, Tensor]:
    if torch.is_inference_mode_enabled():  # autograd cannot save inference tensors
        with torch.inference_mode(False):
            return compute_loss_and_grad(
                *(x.clone() if torch.is_tensor(x) else x for x in arguments)
            )
    call = LossArguments(*arguments)
    if call.kind == "all":
        results = [compute_loss_and_grad(*call._replace(kind=kind)) for kind in KINDS]
        losses, grads = zip(*results, strict=True)
        return torch.stack(losses), torch.stack(grads)
    pred = call.pred.to(get_widest_dtype(call.pred))
    (loss,), (grad,) = compute_vjp(lambda pred: (compute_loss(pred, *call[1:]),), [pred])
    dtype = get_result_dtype(call.pred, call.target)
    # A transform may differentiate the results, and must not find them detached.
    if not is_transform_active():
        loss, grad = loss.detach(), grad.detach()
    return loss.to(dtype), grad.to(dtype)
