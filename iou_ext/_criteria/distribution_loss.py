"""D-FINE's two losses on the distributions that it predicts for the four edges of a box."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from iou_ext._runtime.operator import Backward, bind_kernel, define_operator
from iou_ext._runtime.tensors import allocate_grad, reduce_grad
from iou_ext._runtime.validation import get_batch_shape

_backward_kernel = bind_kernel(
    "distribution_loss", "grad_output logits teacher offset weight bin_values temperature", "result"
)


def compute_distribution_losses_reference(
    logits: Tensor,
    teacher: Tensor,
    offset: Tensor,
    weight: Tensor,
    bin_values: Tensor,
    temperature: float,
) -> Tensor:
    dtype = torch.promote_types(logits.dtype, torch.float32)
    teacher, offset, weight, bin_values = (
        tensor.detach().to(dtype) for tensor in (teacher, offset, weight, bin_values)
    )
    logits, teacher = (
        t.unflatten(-1, (4, bin_values.shape[0])) for t in (logits.to(dtype), teacher)
    )
    # The share of the target's mass that lies above each bin.
    above = ((offset[..., None] - bin_values[:-1]) / bin_values.diff()).clamp(0, 1)
    target = pad(above, (1, 0), value=1.0) - pad(above, (0, 1))
    cross_entropy = -(target * logits.log_softmax(-1)).sum((-2, -1))
    log_student, log_teacher = ((t / temperature).log_softmax(-1) for t in (logits, teacher))
    divergence = (log_teacher.exp() * (log_teacher - log_student)).sum((-2, -1))
    return torch.stack(torch.broadcast_tensors(cross_entropy, divergence), -1) * weight


def _allocate(logits: Tensor, teacher: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> Tensor:
    batch_shape = get_batch_shape((logits, 2), (teacher, 2), (offset, 2), (weight, 2))
    dtype = torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(size=(*batch_shape, logits.shape[-2], 2), dtype=dtype)


def _run_backward(
    grad_output: Tensor, _: Sequence[bool], logits: Tensor, *others: Any
) -> list[Tensor]:
    grad = allocate_grad(logits, grad_output.shape[:-2] + logits.shape[-2:], grad_output.dtype)
    _backward_kernel(grad_output, logits, *others, grad)
    return [reduce_grad(grad, logits)]


def _make_example() -> tuple[Any, ...]:
    logits, teacher = torch.randn(3, 11, 20), torch.randn(3, 11, 20)
    return (
        logits,
        teacher,
        torch.randn(3, 11, 4),
        torch.rand(3, 11, 2),
        torch.linspace(-2, 2, 5),
        5.0,
    )


DISTRIBUTION_LOSS = define_operator(
    "distribution_loss(Tensor logits, Tensor teacher, Tensor offset, Tensor weight,"
    " Tensor bin_values, float temperature) -> Tensor",
    outputs="result",
    allocate=_allocate,
    reference=compute_distribution_losses_reference,
    core_dims={"logits": 2, "teacher": 2, "offset": 2, "weight": 2},
    backward=Backward(("logits",), _run_backward),
    make_example=_make_example,
)


def compute_distribution_losses(
    logits: Tensor,
    teacher: Tensor,
    offset: Tensor,
    weight: Tensor,
    bin_values: Tensor,
    *,
    temperature: float,
) -> Tensor:
    """Each query's localization and distillation losses, summed over its four edges.

    The first is the cross-entropy against the two bins around `offset`, interpolated linearly. The
    second is KL(softmax(teacher / temperature) || softmax(logits / temperature)).

    Args:
        logits: `[..., Q, 4 N]`: N bins for each edge. The only input that gets a gradient.
        teacher: `[..., Q, 4 N]`.
        offset: `[..., Q, 4]`: the target of each edge. It is clamped to the range of `bin_values`.
        weight: `[..., Q, 2]`: multiplies the two losses.
        bin_values: `[N]`, increasing.
        temperature: Positive.

    Returns:
        `[..., Q, 2]`, float64 if `logits` is, and otherwise float32.
    """
    return DISTRIBUTION_LOSS(logits, teacher, offset, weight, bin_values, temperature)
