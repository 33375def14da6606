"""Allocates the outputs of the row-wise kernel and runs it. Nothing here knows of autograd.

`arguments` are `LossArguments`, as a plain tuple.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iou_ext._losses.formulas import KINDS
from iou_ext._losses.validation import LossArguments
from iou_ext._runtime.dispatch import Arguments
from iou_ext._runtime.operator import bind_kernel
from iou_ext._runtime.tensors import allocate_grad, get_result_dtype, reduce_grad
from iou_ext._runtime.validation import BOX_SIZES, describe_boxes, get_batch_shape

BoxGrads = tuple[Tensor | None, Tensor | None]
# The loss, each row's IoU, the number of selected rows, and the cached gradients of both boxes.
ForwardOutputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
NO_GRADS: BoxGrads = (None, None)
NO_CACHE = (False, False)

_STACK_SHAPE: tuple[int, ...] = (len(KINDS),)
_INPUTS = " ".join(LossArguments._fields)
forward_kernel = bind_kernel("loss", _INPUTS, "loss iou count grad_pred grad_target")
_backward_kernel = bind_kernel(
    "loss", f"{_INPUTS} grad_output", "grad_pred grad_target cached_grad_pred cached_grad_target"
)


def get_box_shape(pred: Tensor, target: Tensor) -> Sequence[int]:
    shape, other = pred.shape, target.shape
    if len(shape) == len(other) and shape == other:
        return shape
    return get_batch_shape((pred, 0), (target, 0))


def _get_stack_shape(kind: str) -> tuple[int, ...]:
    return _STACK_SHAPE if kind == "all" else ()


def needs_row_count(arguments: Arguments) -> bool:
    """Whether the divisor is a count that only a pass over the mask can give."""
    _, _, _, mask, normalizer, _, _, reduction, _, constant_normalizer, _, _ = arguments
    return mask is not None and reduction == "mean" and normalizer is constant_normalizer is None


def can_cache_grads(arguments: Arguments) -> bool:
    """Whether backward would only scale the forward pass's gradients. If not, it recomputes them.

    With a mask, the divisor is not known until the pass ends, and most rows are skipped anyway.
    """
    _, _, _, mask, _, kind, _, reduction, _, _, _, _ = arguments
    return reduction != "none" and kind != "all" and mask is None


def allocate_forward(
    arguments: Arguments, cache: Sequence[bool] = NO_CACHE, return_iou: bool = False
) -> ForwardOutputs:
    pred, target, _, mask, _, kind, fmt, reduction, _, _, _, _ = arguments
    box_size = BOX_SIZES[fmt]
    batch_shape, dtype = describe_boxes(pred, target, 1, box_size) or (
        get_box_shape(pred, target)[:-1],
        get_result_dtype(pred, target),
    )
    shape = _STACK_SHAPE if kind == "all" else ()
    if reduction == "none":
        shape = (*shape, *batch_shape)
    iou = count = grad_pred = grad_target = None
    if return_iou:
        iou = pred.new_empty(size=batch_shape, dtype=dtype)
    if mask is not None and needs_row_count(arguments):
        count = pred.new_empty(size=(), dtype=torch.float64)
    if cache[0]:
        grad_pred = pred.new_empty(size=(*batch_shape, box_size), dtype=dtype)
    if cache[1]:
        grad_target = pred.new_empty(size=(*batch_shape, box_size), dtype=dtype)
    # torch parses the size faster as a keyword.
    return pred.new_empty(size=shape, dtype=dtype), iou, count, grad_pred, grad_target


def run_forward(
    arguments: Arguments, cache: Sequence[bool] = NO_CACHE, return_iou: bool = False
) -> ForwardOutputs:
    outputs = allocate_forward(arguments, cache, return_iou)
    forward_kernel(*arguments, *outputs)
    return outputs


def run_backward(
    grad_output: Tensor, needs: Sequence[bool], *arguments: Any, cached: BoxGrads = NO_GRADS
) -> list[Tensor]:
    """The gradients of the boxes that need one. It may scale `cached` in place."""
    pred, target, _, _, _, kind, *_ = arguments
    if kind == "all":
        grad_output = grad_output.movedim(0, -1)
    grads = list(cached)
    for index, boxes in enumerate((pred, target)):
        if needs[index] and (cached[index] is None or boxes.dtype is not grad_output.dtype):
            grads[index] = allocate_grad(boxes, get_box_shape(pred, target), grad_output.dtype)
    _backward_kernel(*arguments, grad_output, *grads, *cached)
    pairs = zip(grads, (pred, target), strict=True)
    return [reduce_grad(grad, boxes) for grad, boxes in pairs if grad is not None]


def allocate_loss_and_grad(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, loss = LossArguments(*arguments), allocate_forward(arguments)[0]
    return loss, loss.new_empty((*_get_stack_shape(call.kind), *call.pred.shape))


def run_loss_and_grad(*arguments: Any) -> tuple[Tensor, Tensor]:
    pred, target, _, mask, _, kind, *_ = arguments
    box_shape, stack_shape = get_box_shape(pred, target), _get_stack_shape(kind)
    if mask is not None and needs_row_count(arguments):
        count = mask.expand(box_shape[:-1]).count_nonzero()
        arguments = LossArguments(*arguments)._replace(normalizer=count)
    loss = allocate_forward(arguments)[0]
    grad = loss.new_empty(size=(*stack_shape, *box_shape))
    forward_kernel(*arguments, loss, None, None, grad, None)
    if pred.shape != box_shape:
        missing = (1,) * (len(box_shape) - pred.ndim)
        grad = grad.sum_to_size(*stack_shape, *missing, *pred.shape).view(*stack_shape, *pred.shape)
    return loss, grad
