"""`match`: each anchor's best target by IoU."""

import math
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from iou_ext._pairwise.pairwise import PAIRWISE
from iou_ext._runtime.operator import define_operator
from iou_ext._runtime.tensors import get_result_dtype
from iou_ext._runtime.torch_internals import register_exportable_tuple
from iou_ext._runtime.validation import (
    ABSOLUTE_FORMATS,
    broadcast_shapes,
    check_bool_tensor,
    check_box_pair,
    check_device,
    check_flag,
    check_format,
    check_number,
    check_pair_count,
    convert_to_tensor,
    get_batch_shape,
    is_symbolic,
    unwrap_bounding_boxes,
)


class Match(NamedTuple):
    """What `match` gives each anchor. Both fields have shape `[..., M]`."""

    index: Tensor  # type: ignore[assignment]  # hides tuple.index
    """The int64 index of its target; -1 below `low`; -2 from `low` up to `high`."""
    iou: Tensor
    """Its highest IoU with any target."""


register_exportable_tuple(Match, "iou_ext.Match")


def _validate(
    targets: Tensor,
    anchors: Tensor,
    high: float,
    low: float,
    keep_best: bool,
    fmt: str,
    target_mask: Tensor | None,
    min_best_iou: float,
    reassign_best: bool,
) -> tuple[Any, ...]:
    fmt = check_format(fmt, ABSOLUTE_FORMATS)
    batch_shape = check_box_pair(("targets", "anchors"), targets, anchors, fmt, 2)
    targets, anchors = unwrap_bounding_boxes(targets), unwrap_bounding_boxes(anchors)
    check_pair_count(*batch_shape, targets.shape[-2], anchors.shape[-2])
    check_number("high", high)
    check_number("low", low)
    # Under torch.compile a NumPy scalar is an array, whose value is not known while tracing.
    if not (isinstance(low, numpy.ndarray) or isinstance(high, numpy.ndarray) or low <= high):
        raise ValueError(f"low must be at most high, got low={low} and high={high}")
    check_number("min_best_iou", min_best_iou)
    if not (isinstance(min_best_iou, numpy.ndarray) or 0 <= min_best_iou <= 1):
        raise ValueError(f"min_best_iou must be from 0 to 1, got {min_best_iou}")
    check_flag("keep_best", keep_best)
    check_flag("reassign_best", reassign_best)
    if target_mask is not None:
        check_bool_tensor("target_mask", target_mask)
        check_device("target_mask", target_mask, "targets", targets)
        shape = (*batch_shape, targets.shape[-2])
        if (
            broadcast_shapes(target_mask.shape, shape) != shape
            or target_mask.shape[-1:] != shape[-1:]
        ):
            raise ValueError(
                f"target_mask must have shape {list(shape)}, where leading dimensions may "
                f"broadcast; got {list(target_mask.shape)}"
            )
    thresholds = None
    if is_symbolic(high) or is_symbolic(low) or is_symbolic(min_best_iou):
        values = (high, low, min_best_iou)
        thresholds = torch.stack([convert_to_tensor(value, anchors) for value in values])
        high = low = min_best_iou = 0.0
    options = keep_best, fmt, thresholds, float(min_best_iou), reassign_best
    return targets, anchors, target_mask, float(high), float(low), *options


def _allocate(
    targets: Tensor, anchors: Tensor, target_mask: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = (*get_batch_shape((targets, 2), (anchors, 2), (target_mask, 1)), anchors.shape[-2])
    return (
        anchors.new_empty(size=shape, dtype=torch.int64),
        anchors.new_empty(size=shape, dtype=get_result_dtype(targets, anchors)),
    )


def _run_reference(
    targets: Tensor,
    anchors: Tensor,
    target_mask: Tensor | None,
    high: Tensor | float,
    low: Tensor | float,
    keep_best: bool,
    fmt: str,
    thresholds: Tensor | None,
    min_best_iou: Tensor | float,
    reassign_best: bool,
) -> tuple[Tensor, Tensor]:
    if math.prod(get_batch_shape((targets, 2), (anchors, 2))) * anchors.shape[-2] == 0:
        return _allocate(targets, anchors, target_mask)
    matrix = PAIRWISE.reference(targets.detach(), anchors.detach(), "iou", fmt).nan_to_num(-1)
    if thresholds is not None:
        high, low, min_best_iou = thresholds.to(matrix.dtype)
    if target_mask is not None:
        matrix = torch.where(target_mask[..., None], matrix, -1)
    # A first row stands for "no target", and keeps every maximum defined.
    matrix = torch.nn.functional.pad(matrix, (0, 0, 1, 0), value=-1)
    iou, best = matrix.max(-2)
    best = best - 1

    index = torch.where((iou < low) | (best < 0), -1, torch.where(iou < high, -2, best))
    if keep_best:
        max_iou = matrix.amax(-1, keepdim=True)
        is_best_anchor = (matrix == max_iou) & (max_iou > 0) & (max_iou >= min_best_iou)
        if reassign_best:
            target_index = torch.arange(-1, targets.shape[-2], device=matrix.device)
            best = torch.where(is_best_anchor, target_index[:, None], -1).amax(-2)
        index = torch.where(is_best_anchor.any(-2), best, index)
    return index, torch.where(anchors.isfinite().all(-1), iou.clamp(min=0), math.nan)


def _make_example() -> tuple[Any, ...]:
    targets, anchors = torch.rand(3, 5, 4) + 0.1, torch.rand(3, 40, 4) + 0.1
    return targets, anchors, torch.rand(3, 5) < 0.8, 0.5, 0.25, True, "xywh", None, 0.1, True


MATCH = define_operator(
    "match(Tensor targets, Tensor anchors, Tensor? target_mask, float high, float low,"
    " bool keep_best, str fmt, Tensor? thresholds=None, float min_best_iou=0.0,"
    " bool reassign_best=False) -> (Tensor, Tensor)",
    outputs="index iou",
    allocate=_allocate,
    reference=_run_reference,
    core_dims={"targets": 2, "anchors": 2, "target_mask": 1},
    make_example=_make_example,
)


def match(
    targets: Tensor,
    anchors: Tensor,
    *,
    high: float,
    low: float,
    keep_best: bool = False,
    min_best_iou: float = 0.0,
    reassign_best: bool = False,
    fmt: str = "xyxy",
    target_mask: Tensor | None = None,
) -> Match:
    """Gives each anchor the target that it overlaps most, without building the IoU matrix.

    Args:
        targets: Boxes `[..., N, 4]`. Those that are not finite take no part.
        anchors: Boxes `[..., M, 4]`, whose leading dimensions broadcast with those of `targets`.
        high: An anchor whose IoU is at least this gets its target's index, the lowest on a tie.
        low: One below this gets -1, and one from `low` up to `high` gets -2.
        keep_best: Anchors that tie for some target's highest IoU, if that is above 0, keep their
            own best target whatever the thresholds.
        min_best_iou: With `keep_best`, a target whose highest IoU is below this keeps nothing.
        reassign_best: With `keep_best`, an anchor that ties for a target's highest IoU goes to
            that target, the highest index if several, as in mmdetection's `MaxIoUAssigner`.
        fmt: As for `iou_loss`, but not `"ltrb"`. Rotated boxes have five numbers.
        target_mask: Bool `[..., N]`, false for the padding of a batch.

    Returns:
        `Match(index, iou)`, each `[..., M]`, with no gradient. An anchor with no target gets -1
        and 0; one that is not finite gets -1 and NaN.

    Example:
        >>> anchors = torch.tensor([[0, 0, 4, 4], [0, 0, 4, 8], [9, 9, 10, 10]])
        >>> match(torch.tensor([[0, 0, 4, 4]]), anchors, high=0.7, low=0.3).index
        tensor([ 0, -2, -1])
    """
    return Match(
        *MATCH(
            *_validate(
                targets,
                anchors,
                high,
                low,
                keep_best,
                fmt,
                target_mask,
                min_best_iou,
                reassign_best,
            )
        )
    )


def match_reference(
    targets: Tensor,
    anchors: Tensor,
    *,
    high: float,
    low: float,
    keep_best: bool = False,
    min_best_iou: float = 0.0,
    reassign_best: bool = False,
    fmt: str = "xyxy",
    target_mask: Tensor | None = None,
) -> Match:
    """The reference for `iou_ext.match`. Unlike it, this builds the whole matrix."""
    return Match(
        *_run_reference(
            *_validate(
                targets,
                anchors,
                high,
                low,
                keep_best,
                fmt,
                target_mask,
                min_best_iou,
                reassign_best,
            )
        )
    )
