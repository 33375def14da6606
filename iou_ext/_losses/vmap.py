"""The vmap rules of the row-wise operators. A reduction must keep the mapped dimension."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from iou_ext._losses.kernels import get_box_shape
from iou_ext._losses.reduction import compute_divisor
from iou_ext._losses.validation import LossArguments
from iou_ext._runtime.autograd import to_tuple
from iou_ext._runtime.dispatch import Operator
from iou_ext._runtime.vmap import MappedDims, map_function, move_mapped_dims


def _remove_reduction(call: LossArguments) -> LossArguments:
    return call._replace(normalizer=None, constant_normalizer=None, reduction="none")


def _reduce_rows(losses: Tensor, call: LossArguments) -> Tensor:
    """`losses` are [kinds if "all", mapped, rows...], as are the tensors of `call`."""
    row_shape = losses.shape[1 + (call.kind == "all") :]

    def sum_rows(values: Tensor) -> Tensor:
        return values.sum(tuple(range(-len(row_shape), 0))) if row_shape else values

    if call.reduction == "sum":
        return sum_rows(losses)
    if call.constant_normalizer is not None or call.mask is None:
        return sum_rows(losses) / (call.constant_normalizer or max(math.prod(row_shape), 1))
    return sum_rows(losses) / sum_rows(call.mask.expand(losses.shape)).clamp(min=1)


def run_batched_loss(
    operator: Operator,
    reduce_in_pytorch: Callable[..., Any],
    mapped_dims: MappedDims,
    arguments: Sequence[Any],
) -> Any:
    call = LossArguments(*arguments)
    if call.normalizer is not None or call.constant_normalizer == 0:  # a divisor of 0 masks rows
        return map_function(reduce_in_pytorch, mapped_dims, arguments)
    moved = move_mapped_dims(operator.core_dims, mapped_dims, arguments)
    if moved is None:
        return map_function(operator.reference, mapped_dims, arguments)
    # The boxes alone set the row shape, so they take the dimension where only a weight is mapped.
    if mapped_dims[0] is mapped_dims[1] is None:
        mapped = moved[2 if mapped_dims[2] is not None else 3]
        moved[0] = moved[0].expand(len(mapped), *get_box_shape(*moved[:2]))
    call = LossArguments(*moved)
    loss, *iou = to_tuple(operator(*_remove_reduction(call)))
    if call.reduction != "none":
        loss = _reduce_rows(loss, call)
    if call.kind == "all":
        loss = loss.movedim(1, 0)
    return (loss, *iou) if iou else loss


def run_batched_loss_and_grad(
    operator: Operator, mapped_dims: MappedDims, arguments: Sequence[Any]
) -> Any:
    call = LossArguments(*arguments)
    is_stacked = call.kind == "all"
    if mapped_dims[0] is None or mapped_dims[-1] is not None:
        return map_function(operator.reference, mapped_dims, arguments)
    if call.reduction == "none":
        loss, grad = operator(*move_mapped_dims(operator.core_dims, mapped_dims, arguments) or ())
        if is_stacked:
            loss, grad = loss.movedim(1, 0), grad.movedim(1, 0)
        return loss, grad.view(*grad.shape[: 1 + is_stacked], *grad.shape[1 - call.pred.ndim :])

    def run_weighted_rows(*arguments: Any) -> tuple[Tensor, Tensor]:
        """The divisor becomes a weight, so that one pass serves every mapped call."""
        call = LossArguments(*arguments)
        rows, divisor = _remove_reduction(call), compute_divisor(call)
        if divisor is not None:
            weight = 1 if call.weight is None else call.weight.to(divisor.dtype)
            rows = rows._replace(weight=torch.where(divisor == 0, 0, weight / divisor))
        losses, grad = operator(*rows)
        return losses.reshape(*losses.shape[:is_stacked], -1).sum(-1), grad

    return map_function(run_weighted_rows, mapped_dims, arguments)
