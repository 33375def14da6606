"""`pairwise_iou` and its operator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from iou_ext._losses.formulas import compute_row_values
from iou_ext._losses.validation import SIMILARITY_KINDS
from iou_ext._runtime.operator import Backward, bind_kernel, define_operator
from iou_ext._runtime.tensors import allocate_grad, get_result_dtype, reduce_grad
from iou_ext._runtime.validation import (
    ABSOLUTE_FORMATS,
    BOX_SIZES,
    check_box_pair,
    check_choice,
    check_format,
    check_pair_count,
    describe_boxes,
    get_batch_shape,
)

_backward_kernel = bind_kernel("pairwise", "a b kind fmt grad_output", "grad_a grad_b")


def validate_pairwise(
    a: Tensor, b: Tensor, kind: str, fmt: str, names: tuple[str, str] = ("a", "b")
) -> tuple[Tensor, Tensor, str, str]:
    fmt = check_format(fmt, ABSOLUTE_FORMATS)
    kind = check_choice("kind", kind, SIMILARITY_KINDS[fmt], fmt)
    if is_dynamo_compiling() or not describe_boxes(a, b, 2, BOX_SIZES[fmt]):
        check_pair_count(*check_box_pair(names, a, b, fmt, 2), a.size(-2), b.size(-2))
    return a, b, kind, fmt


def _allocate(a: Tensor, b: Tensor, kind: str, fmt: str) -> Tensor:
    shape, dtype = describe_boxes(a, b, 2, BOX_SIZES[fmt]) or (
        (*get_batch_shape((a, 2), (b, 2)), a.size(-2), b.size(-2)),
        get_result_dtype(a, b),
    )
    return a.new_empty(size=shape, dtype=dtype)


def _run_reference(a: Tensor, b: Tensor, kind: str, fmt: str) -> Tensor:
    if a.shape[-2] == 0 or b.shape[-2] == 0:
        # Attached to the graph, with no work for a box that has no pair.
        return (a[..., :, None, :0] * b[..., None, :, :0]).sum(-1, dtype=get_result_dtype(a, b))
    values, _ = compute_row_values(a[..., :, None, :], b[..., None, :, :], kind, fmt, True)
    return values.to(get_result_dtype(a, b))


def _run_backward(
    grad_output: Tensor, needs: Sequence[bool], a: Tensor, b: Tensor, kind: str, fmt: str
) -> list[Tensor]:
    inputs = [boxes if needed else None for boxes, needed in zip((a, b), needs, strict=True)]
    if grad_output.numel() == 0:
        return [boxes.new_zeros(boxes.shape) for boxes in inputs if boxes is not None]
    batch_shape, dtype = grad_output.shape[:-2], grad_output.dtype
    grads = [
        None if boxes is None else allocate_grad(boxes, batch_shape + boxes.shape[-2:], dtype)
        for boxes in inputs
    ]
    _backward_kernel(a, b, kind, fmt, grad_output, *grads)
    pairs = zip(grads, (a, b), strict=True)
    return [reduce_grad(grad, boxes) for grad, boxes in pairs if grad is not None]


PAIRWISE = define_operator(
    "pairwise(Tensor a, Tensor b, str kind, str fmt) -> Tensor",
    outputs="values",
    allocate=_allocate,
    reference=_run_reference,
    core_dims={"a": 2, "b": 2},
    backward=Backward(("a", "b"), _run_backward),
    make_example=lambda: (torch.rand(3, 5, 4) + 0.1, torch.rand(3, 9, 4) + 0.1, "giou", "xywh"),
)


def pairwise_iou(a: Tensor, b: Tensor, kind: str = "iou", *, fmt: str = "xyxy") -> Tensor:
    """The similarity of every box in `a` to every box in `b`.

    Args:
        a: Boxes `[..., N, 4]`, or `[..., N, 5]` if rotated, with any strides and any real dtype.
            An inverted box is empty.
        b: Boxes `[..., M, 4]`, whose leading dimensions broadcast with `a`'s.
        kind: As for `aligned_iou`, but not `"all"`.
        fmt: As for `iou_loss`, but not `"ltrb"`.

    Returns:
        `[..., N, M]`, differentiable in both inputs. Each entry has the bits that `aligned_iou`
        gives for its two boxes.

    Example:
        >>> pairwise_iou(torch.tensor([[0, 0, 2, 2]]), torch.tensor([[0, 0, 2, 4], [5, 5, 6, 6]]))
        tensor([[0.5000, 0.0000]])
    """
    return PAIRWISE(*validate_pairwise(a, b, kind, fmt))
