"""The task-aligned assigner of TOOD and of YOLOv8 to YOLO26."""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from iou_ext._assigners.targets import select_targets
from iou_ext._losses.formulas import KINDS
from iou_ext._pairwise.pairwise import PAIRWISE
from iou_ext._runtime.operator import define_operator
from iou_ext._runtime.tensors import get_result_dtype, get_widest_dtype
from iou_ext._runtime.torch_internals import register_exportable_tuple
from iou_ext._runtime.validation import (
    ABSOLUTE_FORMATS,
    BOX_SIZES,
    check_batched_input,
    check_bool_tensor,
    check_box_pair,
    check_choice,
    check_flag,
    check_format,
    check_pair_count,
    check_positive,
    get_batch_shape,
)

_ROTATED_KINDS = ("iou", "diou", "probiou")
_MAX_COUNT = 2**30  # no call has this many anchors, so a higher top_k changes nothing
_SCORE_EPSILON = 1e-9


class Assignment(NamedTuple):
    """What `assign_task_aligned` gives each anchor. Both fields have shape `[..., A]`."""

    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    """The int64 index of its target, or -1 for background."""
    score: Tensor
    """Its soft label, or 0 for background."""


register_exportable_tuple(Assignment, "iou_ext.Assignment")

_CORE_DIMS = {
    **dict.fromkeys(("scores", "pred", "points", "targets"), 2),
    **dict.fromkeys(("labels", "target_mask", "min_side_per_target", "strides", "min_stride"), 1),
}


def _check_count(name: str, value: int) -> int:
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return min(int(value), _MAX_COUNT)


def _validate(inputs: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """The operator's arguments."""
    scores, pred, points, targets, labels, target_mask, min_side, strides, min_stride = inputs
    top_k, max_per_target, alpha, beta, from_logits, kind, fmt = options
    fmt = check_format(fmt, ABSOLUTE_FORMATS)
    kind = check_choice("kind", kind, KINDS if BOX_SIZES[fmt] == 4 else _ROTATED_KINDS)
    batch = check_box_pair(("pred", "targets"), pred, targets, fmt, 2)
    anchor_count, target_count = pred.shape[-2], targets.shape[-2]
    batch = check_batched_input("scores", scores, (anchor_count, "C"), batch, pred)
    batch = check_batched_input("points", points, (anchor_count, 2), batch, pred)
    batch = check_batched_input("labels", labels, (target_count,), batch, pred)
    if target_mask is not None:
        check_bool_tensor("target_mask", target_mask)
        batch = check_batched_input("target_mask", target_mask, (target_count,), batch, pred)
    min_side_per_target = None
    if isinstance(min_side, Tensor):
        min_side_per_target = min_side if min_side.ndim else min_side.expand(target_count)
        batch = check_batched_input("min_side", min_side_per_target, (target_count,), batch, pred)
        min_side = 0.0
    check_positive("min_side", min_side, allow_zero=True)
    if (strides is None) != (min_stride is None):
        raise ValueError("strides and min_stride must both be given, or neither; got only one")
    if strides is not None:
        batch = check_batched_input("strides", strides, (anchor_count,), batch, pred)
        batch = check_batched_input("min_stride", min_stride, (target_count,), batch, pred)
    check_pair_count(*batch, target_count, anchor_count)
    check_positive("alpha", alpha, allow_zero=True)
    check_positive("beta", beta)
    check_flag("from_logits", from_logits)
    limit = 0 if max_per_target is None else _check_count("max_per_target", max_per_target)
    return (
        *(
            scores,
            pred,
            points,
            targets,
            labels,
            target_mask,
            min_side_per_target,
            strides,
            min_stride,
        ),
        *(_check_count("top_k", top_k), limit, float(alpha), float(beta), float(min_side)),
        *(from_logits, kind, fmt),
    )


def _allocate(*arguments: Any) -> tuple[Tensor, Tensor]:
    scores, pred, _, targets = arguments[:4]
    shape = (*get_batch_shape(*zip(arguments, _CORE_DIMS.values(), strict=False)), pred.shape[-2])
    dtype = torch.float64 if scores.dtype is torch.float64 else get_result_dtype(pred, targets)
    return pred.new_empty(size=shape, dtype=torch.int64), pred.new_empty(size=shape, dtype=dtype)


def _find_points_inside(points: Tensor, targets: Tensor, min_side: Tensor, fmt: str) -> Tensor:
    """Bool `[..., T, A]`: the points in each target, after its sides are raised to `min_side`."""
    first, second = targets[..., :2], targets[..., 2:4]
    size = second - first if fmt == "xyxy" else second
    center = first + size / 2 if fmt in ("xyxy", "xywh") else first
    size = torch.where(size < min_side[..., None], min_side[..., None], size)
    x, y = (points[..., None, :, :] - center[..., None, :]).unbind(-1)
    half_width, half_height = (size / 2).split(1, -1)
    if targets.shape[-1] == 4:
        return (x.abs() < half_width) & (y.abs() < half_height)
    angle = targets[..., 4:] if fmt == "cxcywh_rad" else -targets[..., 4:].deg2rad()
    x, y = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    return (x.abs() <= half_width) & (y.abs() <= half_height)


def _select_top_k(metric: Tensor, k: int) -> Tensor:
    """Marks each row's `k` highest positive entries, the lowest index first on a tie."""
    rank = metric.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (rank < k) & (metric > 0)


def _run_reference(
    scores: Tensor,
    pred: Tensor,
    points: Tensor,
    targets: Tensor,
    labels: Tensor,
    target_mask: Tensor | None,
    min_side_per_target: Tensor | None,
    strides: Tensor | None,
    min_stride: Tensor | None,
    top_k: int,
    max_per_target: int,
    alpha: float,
    beta: float,
    min_side: float,
    from_logits: bool,
    kind: str,
    fmt: str,
) -> tuple[Tensor, Tensor]:
    is_float64 = torch.float64 in (scores.dtype, pred.dtype, targets.dtype)
    dtype = get_widest_dtype(pred)
    scores, pred, points, targets, labels = (
        tensor.detach().to(dtype) for tensor in (scores, pred, points, targets, labels)
    )
    is_selected, labels = select_targets(targets, labels, target_mask, scores.shape[-1], "scores")

    if min_side_per_target is None:
        min_side_per_target = targets.new_full((), min_side)
    is_candidate = _find_points_inside(points, targets, min_side_per_target.detach().to(dtype), fmt)
    is_candidate = is_candidate & is_selected[..., None]
    if strides is not None and min_stride is not None:
        is_candidate = is_candidate & (
            strides.to(dtype)[..., None, :] >= min_stride.to(dtype)[..., None]
        )

    similarity = PAIRWISE.reference(targets, pred, kind, fmt)
    overlap = torch.where(is_candidate & (similarity > 0), similarity, 0)
    batch = torch.broadcast_shapes(overlap.shape[:-2], scores.shape[:-2], labels.shape[:-1])
    class_scores = pad(scores.mT, (0, 0, 0, 1))  # the extra class keeps C = 0 valid
    class_index = labels[..., None].expand(*batch, *overlap.shape[-2:])
    p = class_scores.expand(*batch, -1, -1).gather(-2, class_index)
    p = p.sigmoid() if from_logits else p
    metric = p**alpha * overlap**beta
    metric = torch.where((metric > 0) & (p >= 0), metric, 0)

    # A first row that stands for the background, and a last column, keep every maximum defined.
    overlap, metric = (pad(tensor, (0, 1, 1, 0)) for tensor in (overlap, metric))
    claims = _select_top_k(metric, top_k)
    row = torch.where(claims.sum(-2) > 1, overlap.argmax(-2), claims.byte().argmax(-2))
    rows = torch.arange(metric.shape[-2], device=row.device)[:, None]
    is_assigned = row[..., None, :] == rows
    if max_per_target:
        is_assigned = _select_top_k(torch.where(is_assigned, metric, 0), max_per_target)
    overlap, metric = (torch.where(is_assigned, tensor, 0) for tensor in (overlap, metric))
    score = metric * overlap.amax(-1, True) / (metric.amax(-1, True) + _SCORE_EPSILON)
    index = torch.where(is_assigned.any(-2), row - 1, -1)
    score = torch.where(is_assigned, score, 0).sum(-2)
    score = score.to(torch.float64 if is_float64 else torch.float32)
    return index[..., :-1].contiguous(), score[..., :-1].contiguous()


def _make_example() -> tuple[Any, ...]:
    points = torch.rand(3, 40, 2)
    pred = torch.cat([points, torch.rand(3, 40, 2) + 0.2], -1)
    inputs = torch.rand(3, 40, 6), pred, points, torch.rand(3, 5, 4) + 0.1, torch.randint(6, (3, 5))
    optional = torch.rand(3, 5) < 0.8, torch.rand(3, 5), torch.rand(3, 40), torch.rand(3, 5) / 4
    return *inputs, *optional, 4, 3, 0.5, 6.0, 0.0, False, "ciou", "cxcywh"


TASK_ALIGNED = define_operator(
    "task_aligned(Tensor scores, Tensor pred, Tensor points, Tensor targets, Tensor labels,"
    " Tensor? target_mask, Tensor? min_side_per_target, Tensor? strides, Tensor? min_stride,"
    " int top_k, int max_per_target, float alpha, float beta, float min_side, bool from_logits,"
    " str kind, str fmt) -> (Tensor, Tensor)",
    outputs="index score",
    allocate=_allocate,
    reference=_run_reference,
    core_dims=_CORE_DIMS,
    make_example=_make_example,
)


def assign_task_aligned_reference(
    scores: Tensor,
    pred: Tensor,
    points: Tensor,
    targets: Tensor,
    labels: Tensor,
    *,
    target_mask: Tensor | None = None,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    kind: str = "ciou",
    max_per_target: int | None = None,
    min_side: float | Tensor = 0.0,
    strides: Tensor | None = None,
    min_stride: Tensor | None = None,
    from_logits: bool = False,
    fmt: str = "xyxy",
) -> Assignment:
    """The reference for `iou_ext.assign_task_aligned`. It builds `[..., T, A]` matrices."""
    arguments = _validate(
        (scores, pred, points, targets, labels, target_mask, min_side, strides, min_stride),
        (top_k, max_per_target, alpha, beta, from_logits, kind, fmt),
    )
    return Assignment(*_run_reference(*arguments))


def assign_task_aligned(
    scores: Tensor,
    pred: Tensor,
    points: Tensor,
    targets: Tensor,
    labels: Tensor,
    *,
    target_mask: Tensor | None = None,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    kind: str = "ciou",
    max_per_target: int | None = None,
    min_side: float | Tensor = 0.0,
    strides: Tensor | None = None,
    min_stride: Tensor | None = None,
    from_logits: bool = False,
    fmt: str = "xyxy",
) -> Assignment:
    """Assigns targets to anchors by class probability and overlap, without a `[T, A]` matrix.

    Each target claims the `top_k` anchors inside it that have the highest positive metric
    `probability ** alpha * overlap ** beta`. An anchor with several claims goes to the target that
    it overlaps most. Leading dimensions broadcast, and any strides are read in place.

    Args:
        scores: Class probabilities `[..., A, C]`, or logits with `from_logits`.
        pred: Predicted boxes `[..., A, 4]`, or `[..., A, 5]` in a rotated format.
        points: Anchor centres `[..., A, 2]` as (x, y), in any order.
        targets: Boxes `[..., T, 4]` or `[..., T, 5]`. Those that are not finite take no part.
        labels: Class indices `[..., T]` in `[0, C)`, of any integer or floating dtype.
        target_mask: Bool `[..., T]`, false for padding. `[B, N]` selects each image's targets
            from a flat list `[N, 4]`.
        top_k: The number of anchors that a target claims.
        alpha: Exponent of the probability, at least 0.
        beta: Exponent of the overlap, above 0.
        kind: The similarity whose positive part is the overlap.
        max_per_target: The number of anchors that a target keeps after conflicts are resolved.
        min_side: A number or `[..., T]`. Shorter sides are raised to it for the test of which
            points lie inside a target.
        strides: `[..., A]`: the stride of each anchor's level. Requires `min_stride`.
        min_stride: `[..., T]`: a target ignores anchors of a lower stride. Requires `strides`.
        from_logits: Applies a sigmoid to the scores that are read.
        fmt: `"xyxy"`, `"xywh"`, `"cxcywh"`, or the rotated `"cxcywh_rad"` and `"cxcywhr"`.

    Returns:
        `Assignment(index, score)`, each `[..., A]`, with no gradient. A score is the anchor's
        metric, scaled so that a target's highest score is its anchors' highest overlap.

    Raises:
        IndexError: On the CPU, a label is outside `[0, C)`. On a GPU every score of that batch
            entry is NaN instead.

    Example:
        >>> pred = torch.tensor([[0.0, 0, 8, 4], [0, 0, 8, 8], [8, 8, 16, 16]])
        >>> points = torch.tensor([[2.0, 2], [6, 6], [12, 12]])
        >>> targets, labels = torch.tensor([[0, 0, 8, 8]]), torch.tensor([1])
        >>> assign_task_aligned(torch.ones(3, 2), pred, points, targets, labels, kind="iou")
        Assignment(index=tensor([ 0,  0, -1]), score=tensor([0.0156, 1.0000, 0.0000]))
    """
    arguments = _validate(
        (scores, pred, points, targets, labels, target_mask, min_side, strides, min_stride),
        (top_k, max_per_target, alpha, beta, from_logits, kind, fmt),
    )
    return Assignment(*TASK_ALIGNED(*arguments))
