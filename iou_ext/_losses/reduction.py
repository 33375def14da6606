"""Masks, weights and reductions in plain PyTorch, so that they can be differentiated."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from iou_ext._losses.validation import LossArguments
from iou_ext._runtime.tensors import get_result_dtype, get_widest_dtype
from iou_ext._runtime.torch_internals import is_transform_active
from iou_ext._runtime.validation import convert_to_tensor, get_batch_shape


class _MultiplyByWeight(torch.autograd.Function):
    """A product whose first factor gets a gradient of 0 where the second is 0, even from inf."""

    generate_vmap_rule = True

    @staticmethod
    def forward(losses: Tensor, weight: Tensor) -> Tensor:
        return losses * weight

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        losses, weight = ctx.saved_tensors
        # Finite values stay, because the second derivative by weight and boxes needs them.
        passed = torch.where((weight == 0) & ~grad_output.isfinite(), 0, grad_output)
        return passed * weight, grad_output * losses

    @staticmethod
    def jvp(ctx: Any, losses_tangent: Tensor, weight_tangent: Tensor) -> Tensor:
        losses, weight = ctx.saved_tensors
        return losses_tangent * weight + losses * weight_tangent


def _apply_weight(
    compute_rows: Callable[[Tensor], Tensor], call: LossArguments, weight: Tensor, active: Tensor
) -> Tensor:
    if not (weight.requires_grad or is_transform_active()):
        active = active & (weight != 0)
        return compute_rows(active) * torch.where(active, weight, 0)
    # A weight of 0 still has a gradient: its row's loss.
    is_finite = call.pred.isfinite().all(-1) & call.target.isfinite().all(-1)
    active = active & ((weight != 0) | is_finite)
    losses, weight = compute_rows(active).to(weight.dtype), torch.where(active, weight, 0)
    if is_dynamo_compiling():  # which has no second derivatives, and cannot trace a custom jvp
        return torch.where(weight == 0, losses.detach(), losses) * weight
    return _MultiplyByWeight.apply(losses, weight)


def compute_divisor(call: LossArguments) -> Tensor | None:
    """The divisor of a mean, in the device's widest dtype."""
    if call.reduction != "mean":
        return None
    if call.normalizer is not None:
        return call.normalizer.to(get_widest_dtype(call.pred))
    if call.constant_normalizer is not None:
        return convert_to_tensor(call.constant_normalizer, call.pred)
    batch_shape = get_batch_shape((call.pred, 1), (call.target, 1))
    if call.mask is None:
        return convert_to_tensor(math.prod(batch_shape), call.pred)
    return call.mask.expand(batch_shape).sum().to(get_widest_dtype(call.pred))


def apply_weight_and_reduce(
    compute_rows: Callable[[Tensor], Tensor], call: LossArguments
) -> Tensor:
    """`compute_rows(active)` must give a loss and a gradient of 0 wherever `active` is false."""
    pred, dtype = call.pred, get_widest_dtype(call.pred)
    batch_shape = get_batch_shape((pred, 1), (call.target, 1))
    active = pred.new_ones((), dtype=torch.bool) if call.mask is None else call.mask
    active = active.expand(batch_shape)
    divisor = compute_divisor(call)
    if divisor is not None:
        active = active & (divisor != 0)

    if call.weight is None:
        losses = compute_rows(active).to(dtype)
    else:
        losses = _apply_weight(compute_rows, call, call.weight.to(dtype), active)

    if call.reduction != "none" and batch_shape:
        losses = losses.sum(tuple(range(-len(batch_shape), 0)))
    if divisor is not None:
        losses = losses / torch.where(divisor == 0, 1, divisor)
    return losses.to(get_result_dtype(pred, call.target))
