"""Sigmoid classification losses on sparse targets: no dense `[A, C]` target is built."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from iou_ext._runtime.operator import Backward, bind_kernel, define_operator
from iou_ext._runtime.tensors import get_widest_dtype
from iou_ext._runtime.validation import get_batch_shape

_INPUTS = "logits index labels score class_weight kind alpha gamma channel_first"
_forward_kernel = bind_kernel("class_loss", _INPUTS, "loss")
_backward_kernel = bind_kernel("class_loss", f"{_INPUTS} grad_output", "grad_logits")


def _is_channel_first(logits: Tensor) -> bool:
    return logits.stride(-2) < logits.stride(-1)


def _allocate(
    logits: Tensor, index: Tensor, labels: Tensor, score: Tensor | None, *_: Any
) -> Tensor:
    batch_shape = get_batch_shape((logits, 2), (index, 1), (labels, 1), (score, 1))
    return logits.new_empty(
        size=batch_shape, dtype=torch.promote_types(logits.dtype, torch.float32)
    )


def _allocate_grad(logits: Tensor, batch_shape: Sequence[int] | None = None) -> Tensor:
    """A dense tensor whose last two dimensions are in the memory order of those of `logits`."""
    *own_batch_shape, anchor_count, class_count = logits.shape
    batch_shape = own_batch_shape if batch_shape is None else batch_shape
    if _is_channel_first(logits):
        return logits.new_empty(size=(*batch_shape, class_count, anchor_count)).mT
    return logits.new_empty(size=(*batch_shape, anchor_count, class_count))


def _run_forward(logits: Tensor, *arguments: Any) -> Tensor:
    loss = _allocate(logits, *arguments)
    _forward_kernel(logits, *arguments, _is_channel_first(logits), loss)
    return loss


def _run_backward(
    grad_output: Tensor, _: Sequence[bool], logits: Tensor, *arguments: Any
) -> list[Tensor]:
    grad, channel_first = _allocate_grad(logits, grad_output.shape), _is_channel_first(logits)
    _backward_kernel(
        logits, *arguments, channel_first, grad_output, grad.mT if channel_first else grad
    )
    if grad.shape != logits.shape:
        grad = _allocate_grad(logits).copy_(grad.sum_to_size(logits.shape))
    return [grad]


def _run_reference(
    logits: Tensor,
    index: Tensor,
    labels: Tensor,
    score: Tensor | None,
    class_weight: Tensor | None,
    kind: str,
    alpha: float,
    gamma: float,
) -> Tensor:
    dtype, class_count = get_widest_dtype(logits), logits.shape[-1]
    batch_shape = get_batch_shape((logits, 2), (index, 1), (labels, 1), (score, 1))
    # The first entry serves anchors without a target, and the last an index out of range.
    labels = torch.nn.functional.pad(labels.detach().to(dtype), (1, 1), value=-1)
    position = (index + 1).clamp(0, labels.shape[-1] - 1)
    label = labels.expand(*batch_shape, -1).gather(-1, position.expand(*batch_shape, -1))
    is_invalid = (index >= 0) & ~((label >= 0) & (label < class_count))
    is_positive = label.floor()[..., None] == torch.arange(class_count, device=logits.device)
    is_counted = (index >= -1)[..., None]

    x = torch.where(is_counted, logits.to(dtype), 0)
    t = is_positive.to(dtype)
    if score is not None:
        t = torch.where(is_positive, score.detach().to(dtype)[..., None], 0)
    loss = -t * logsigmoid(x) - (1 - t) * logsigmoid(-x)
    if kind == "focal":
        error = t * (-x).sigmoid() + (1 - t) * x.sigmoid()
        loss = loss * error.clamp(min=torch.finfo(dtype).tiny) ** gamma
        if alpha >= 0:
            loss = loss * (alpha * t + (1 - alpha) * (1 - t))
    elif kind == "varifocal":
        loss = loss * torch.where(is_positive, t, alpha * x.detach().sigmoid() ** gamma)
    if class_weight is not None:
        loss = loss * class_weight.detach().to(dtype)
    loss = torch.where(is_counted, loss, 0).sum((-2, -1))
    loss = torch.where(is_invalid.any(-1), math.nan, loss)
    return loss.to(torch.promote_types(logits.dtype, torch.float32))


def _make_example() -> tuple[Any, ...]:
    index, labels = torch.randint(-2, 4, (3, 11)), torch.randint(5, (3, 4))
    return (
        torch.randn(3, 11, 5),
        index,
        labels,
        torch.rand(3, 11),
        torch.rand(5),
        "focal",
        0.25,
        2.0,
    )


CLASS_LOSS = define_operator(
    "class_loss(Tensor logits, Tensor index, Tensor labels, Tensor? score, Tensor? class_weight,"
    " str kind, float alpha, float gamma) -> Tensor",
    allocate=_allocate,
    run=_run_forward,
    reference=_run_reference,
    core_dims={"logits": 2, "index": 1, "labels": 1, "score": 1},
    backward=Backward(("logits",), _run_backward, allocate=_allocate_grad),
    make_example=_make_example,
)


def compute_class_loss(
    logits: Tensor,
    index: Tensor,
    labels: Tensor,
    *,
    score: Tensor | None = None,
    class_weight: Tensor | None = None,
    kind: str = "bce",
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:
    """The classification loss of each batch entry, summed over anchors and classes.

    With p = sigmoid(logit), t = `score` at an anchor's label and 0 elsewhere, and the binary
    cross-entropy E of p against t, an element's loss is:

        "bce":       E
        "focal":     (alpha t + (1 - alpha)(1 - t)) (t (1 - p) + (1 - t) p)^gamma E; a negative
                     `alpha` removes the first factor
        "varifocal": t E at the label, and alpha p^gamma E elsewhere, with p^gamma detached

    Args:
        logits: `[..., A, C]`, with any strides and any floating dtype. The only input that gets
            a gradient.
        index: int64 `[..., A]`: each anchor's target, -1 for background, or -2 to ignore it.
        labels: `[..., T]`: each target's class, in any dtype.
        score: `[..., A]`: the soft label of a foreground anchor. The default is 1.
        class_weight: `[C]`: multiplies each class's loss.

    Returns:
        `[...]`, float64 if `logits` is, and otherwise float32.
    """
    return CLASS_LOSS(logits, index, labels, score, class_weight, kind, float(alpha), float(gamma))
