"""The row-wise operators, and the autograd.Function that computes a gradient with its loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iou_ext._losses import kernels, reference, vmap
from iou_ext._losses.kernels import NO_CACHE, NO_GRADS, BoxGrads, ForwardOutputs
from iou_ext._losses.reduction import apply_weight_and_reduce
from iou_ext._losses.validation import PARAMETERS, LossArguments
from iou_ext._runtime import extension
from iou_ext._runtime.autograd import compute_vjp, expand_grads
from iou_ext._runtime.dispatch import Arguments, Operator, can_call_directly
from iou_ext._runtime.operator import Backward, define_backward, define_operator
from iou_ext._runtime.tensors import get_result_dtype
from iou_ext._runtime.torch_internals import get_fast_apply

_is_direct_cpu_one = extension.module.is_direct_cpu_one


def _drop_none(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _run_forward_reference(cache: Sequence[bool], *arguments: Any) -> list[Tensor]:
    """Differentiable in the cached gradients too, for a graph that was traced with its backward."""
    call, return_iou = LossArguments(*arguments[:-1]), arguments[-1]
    shape, dtype = kernels.get_box_shape(*call[:2]), get_result_dtype(*call[:2])
    outputs = [reference.compute_loss(*call)]
    if return_iou:
        outputs.append(reference.compute_plain_iou(call))
    if call.mask is not None and kernels.needs_row_count(call):
        outputs.append(call.mask.expand(shape[:-1]).sum().double())
    if any(cache):
        boxes = [boxes.to(dtype).expand(shape) for boxes in call[:2]]
        _, grads = compute_vjp(lambda *boxes: (reference.compute_loss(*boxes, *call[2:]),), boxes)
        outputs += [grad for grad, is_cached in zip(grads, cache, strict=True) if is_cached]
    return outputs


def _run_traced_forward(arguments: Arguments, cache: Sequence[bool], return_iou: bool) -> Any:
    present = LOSS_FORWARD.run_without_autograd(False, (cache, *arguments, return_iou))
    return expand_grads(present, (True, return_iou, kernels.needs_row_count(arguments), *cache))


def _scale_cached_grads(cached: BoxGrads, grad_output: Tensor, call: LossArguments) -> list[Tensor]:
    """In PyTorch's operators, which a compiler fuses with whatever takes the gradient next."""
    # A compiled backward pass refuses a second derivative only if it reads a tensor that requires
    # a gradient, and otherwise gives 0. This empty sum reads the boxes, and compiles to nothing.
    for boxes, grad in zip(call[:2], cached, strict=True):
        if grad is not None:
            grad_output = grad_output + (boxes * grad_output)[..., :0].sum()
    # A row of weight 0 ignores an inf or a NaN.
    if call.weight is not None:
        is_ignored = call.weight.to(grad_output.dtype) == 0
        grad_output = torch.where(is_ignored[..., None], 0, grad_output)
    if call.normalizer is not None:
        grad_output = torch.where(call.normalizer == 0, 0, grad_output)
    elif call.constant_normalizer == 0:
        grad_output = torch.zeros_like(grad_output)
    return [grad * grad_output for grad in cached if grad is not None]


class FusedLoss(torch.autograd.Function):
    """Its forward takes `ctx`, because a separate `setup_context` doubles the fixed cost."""

    @staticmethod
    def forward(
        ctx: Any, pred: Tensor, target: Tensor, state: tuple[Arguments, bool, bool]
    ) -> Tensor | tuple[Tensor, Tensor]:
        arguments, is_direct, return_iou = state
        cache = ctx.needs_input_grad[:2] if kernels.can_cache_grads(arguments) else NO_CACHE
        outputs: ForwardOutputs
        if is_direct:
            outputs = kernels.allocate_forward(arguments, cache, return_iou)
            kernels.forward_kernel(*arguments, *outputs)
        else:
            outputs = _run_traced_forward(arguments, cache, return_iou)
        loss, iou, count, grad_pred, grad_target = outputs
        _, _, weight, mask, normalizer, *ctx.constants, scale = arguments
        # Every dispatch path saves the same tensors: a checkpoint may recompute on another one.
        ctx.save_for_backward(
            pred, target, weight, mask, normalizer if count is None else count, scale
        )
        ctx.cached = NO_GRADS if cache is NO_CACHE else (grad_pred, grad_target)
        if iou is None:
            return loss
        ctx.mark_non_differentiable(iou)
        return loss, iou

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # Released, so that autograd need not copy them. A later backward pass recomputes.
        cached, ctx.cached = ctx.cached, NO_GRADS
        # Unpacked even when `cached` has the answer: this is what detects a modified input.
        saved = ctx.saved_tensors
        # Gradient mode is on in a backward pass only for create_graph=True.
        uses_cache = cached is not NO_GRADS and not torch.is_grad_enabled()
        # The kernel tests for 1 too, but on the CPU the call would be all of the cost. Autograd
        # itself sums a broadcast box's gradient and then rounds it.
        if uses_cache and _is_direct_cpu_one(grad_output):
            return *cached, None
        arguments = *saved[:-1], *ctx.constants, saved[-1]
        needs = ctx.needs_input_grad[:2]
        if uses_cache and can_call_directly(grad_output, *cached, *saved):
            grads = kernels.run_backward(grad_output, needs, *arguments, cached=cached)
        elif uses_cache:
            grads = _scale_cached_grads(cached, grad_output, LossArguments(*arguments))
        else:
            grads = LOSS_BACKWARD(grad_output, needs, *arguments)
        return *expand_grads(grads, needs), None


_apply_fused_loss = get_fast_apply(FusedLoss)


def _reduce_in_pytorch(return_iou: bool, *arguments: Any) -> Any:
    """The kernels give each row's loss, and PyTorch's operators weigh and reduce them."""
    call = LossArguments(*arguments)
    rows = call._replace(weight=None, normalizer=None, constant_normalizer=None, reduction="none")
    loss = apply_weight_and_reduce(lambda active: LOSS(*rows._replace(mask=active)), call)
    if not return_iou:
        return loss
    return loss, LOSS_AND_IOU(call.pred.detach(), call.target.detach(), *rows[2:])[1]


def _differentiate(return_iou: bool, is_direct: bool, arguments: Arguments) -> Any:
    pred, target, weight, _, normalizer, _, _, _, _, _, _, _ = arguments
    # The kernels differentiate only the boxes.
    if (weight is not None and weight.requires_grad) or (
        normalizer is not None and normalizer.requires_grad
    ):
        return _reduce_in_pytorch(return_iou, *arguments)
    return _apply_fused_loss(pred, target, (arguments, is_direct, return_iou))


def _make_example() -> Arguments:
    corners = torch.rand(2, 3, 7, 2) * 9
    pred, target = torch.cat([corners, corners + 1 + torch.rand_like(corners) * 9], -1)
    weight, options = torch.rand(3, 7), [2.0, 1.25, 0.5, 0.0, 0.0, 0.0, 0.0]
    return LossArguments(
        pred, target, weight, None, None, "diou", "xyxy", "mean", False, 5.0, options
    )


_CORE_DIMS = {"pred": 1, "target": 1, "weight": 0, "mask": 0}
_SCHEMA = f"loss({PARAMETERS}) -> Tensor"

LOSS: Operator = define_operator(
    _SCHEMA,
    allocate=lambda *arguments: kernels.allocate_forward(arguments)[0],
    run=lambda *arguments: kernels.run_forward(arguments)[0],
    reference=reference.compute_loss,
    core_dims=_CORE_DIMS,
    backward=partial(_differentiate, False),
    vmap=lambda *call: vmap.run_batched_loss(LOSS, partial(_reduce_in_pytorch, False), *call),
    make_example=_make_example,
)
LOSS_AND_IOU: Operator = define_operator(
    f"loss_and_iou({PARAMETERS}) -> (Tensor, Tensor)",
    allocate=lambda *arguments: kernels.allocate_forward(arguments, NO_CACHE, True)[:2],
    run=lambda *arguments: kernels.run_forward(arguments, NO_CACHE, True)[:2],
    reference=reference.compute_loss_and_iou,
    core_dims=_CORE_DIMS,
    backward=partial(_differentiate, True),
    vmap=lambda *call: vmap.run_batched_loss(
        LOSS_AND_IOU, partial(_reduce_in_pytorch, True), *call
    ),
    make_example=_make_example,
)
# What FusedLoss calls under a tracer: the ForwardOutputs that are not None.
LOSS_FORWARD = define_operator(
    f"loss_forward(bool[2] cache, {PARAMETERS}, bool return_iou=False) -> Tensor[]",
    allocate=lambda cache, *rest: _drop_none(kernels.allocate_forward(rest[:-1], cache, rest[-1])),
    run=lambda cache, *rest: _drop_none(kernels.run_forward(rest[:-1], cache, rest[-1])),
    reference=_run_forward_reference,
    backward="reference",
    make_example=None,
)
LOSS_BACKWARD = define_backward(LOSS, _SCHEMA, Backward(("pred", "target"), kernels.run_backward))
LOSS_AND_GRAD: Operator = define_operator(
    f"loss_and_grad({PARAMETERS}) -> (Tensor, Tensor)",
    allocate=kernels.allocate_loss_and_grad,
    run=kernels.run_loss_and_grad,
    reference=reference.compute_loss_and_grad,
    core_dims=_CORE_DIMS,
    vmap=lambda *call: vmap.run_batched_loss_and_grad(LOSS_AND_GRAD, *call),
    backward="transforms",
    make_example=_make_example,
)
