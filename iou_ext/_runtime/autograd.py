"""The autograd wiring of an operator with a backward kernel, and derivatives of references."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from iou_ext._runtime import torch_internals
from iou_ext._runtime.dispatch import Arguments, AutogradRule, Operator


def to_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def compute_vjp(
    function: Callable[..., tuple[Tensor, ...]],
    inputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor] | None = None,
) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """The outputs of a PyTorch function, and its gradients, which are differentiable in grad mode.

    `grad_outputs` default to ones. `function` must not hold inference tensors.
    """
    # torch.func cannot run under saved-tensor hooks, and torch.autograd not under transforms.
    if torch_internals.is_transform_active():
        outputs, backward = torch.func.vjp(function, *inputs)[:2]
        return outputs, list(backward(tuple(grad_outputs or map(torch.ones_like, outputs))))
    create_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # view_as creates distinct autograd nodes, so the gradients stay separate when inputs alias.
        inputs = [x.view_as(x) if x.requires_grad else x.clone().requires_grad_() for x in inputs]
        outputs = function(*inputs)
        grad_outputs = grad_outputs or [torch.ones_like(output) for output in outputs]
        grads = torch.autograd.grad(
            outputs, inputs, grad_outputs, create_graph=create_graph, materialize_grads=True
        )
    return outputs, list(grads)


def make_reference_backward(
    reference: Callable[..., Any], input_indices: Sequence[int]
) -> Callable[..., list[Tensor]]:
    def run_reference_backward(
        grad_outputs: Sequence[Tensor], needs: Sequence[bool], *arguments: Any
    ) -> list[Tensor]:
        indices = [index for index, needed in zip(input_indices, needs, strict=True) if needed]

        def evaluate(*inputs: Tensor) -> tuple[Tensor, ...]:
            replacements = dict(zip(indices, inputs, strict=True))
            results = reference(*(replacements.get(i, x) for i, x in enumerate(arguments)))
            return to_tuple(results)[: len(grad_outputs)]

        return compute_vjp(evaluate, [arguments[index] for index in indices], grad_outputs)[1]

    return run_reference_backward


def expand_grads(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """One entry for each of `needs`, from the gradients of those that are true."""
    remaining = iter(grads)
    return [next(remaining) if needed else None for needed in needs]


def make_autograd_rule(
    forward: Operator, backward: Operator, input_indices: Sequence[int], output_count: int
) -> AutogradRule:
    """Saves every tensor argument, on every dispatch path, and calls `backward` with them."""

    class FusedFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, is_direct: bool, arguments: Arguments, *inputs: Tensor) -> Any:
            ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in arguments])
            ctx.constants = [None if isinstance(x, Tensor) else x for x in arguments]
            results = forward.run_without_autograd(is_direct, arguments)
            if isinstance(results, tuple):
                ctx.mark_non_differentiable(*results[output_count:])
            return results

        @staticmethod
        def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
            pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
            arguments = [constant if tensor is None else tensor for tensor, constant in pairs]
            needs = ctx.needs_input_grad[2:]
            grads = backward(*grad_outputs[:output_count], needs, *arguments)
            return None, None, *expand_grads(grads, needs)

    apply = torch_internals.get_fast_apply(FusedFunction)
    return lambda is_direct, arguments: apply(
        is_direct, arguments, *[arguments[index] for index in input_indices]
    )
