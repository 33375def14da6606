"""Turns the arguments of the row-wise functions into those of their operators."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from iou_ext._losses.formulas import KIND_TABLE, LossOptions
from iou_ext._runtime.validation import (
    BOX_SIZES,
    FORMATS,
    broadcast_shapes,
    check_bool_tensor,
    check_box_pair,
    check_choice,
    check_device,
    check_format,
    check_pair_count,
    check_positive,
    check_tensor,
    convert_to_tensor,
    describe_boxes,
    is_number,
    is_symbolic,
    unwrap_bounding_boxes,
)

REDUCTIONS = ("mean", "sum", "none")
PARAMETERS = (
    "Tensor pred, Tensor target, Tensor? weight, Tensor? mask, Tensor? normalizer, str kind, "
    "str fmt, str reduction, bool similarity, float? constant_normalizer=None, "
    "float[]? options=None, Tensor? scale=None"
)


class LossArguments(NamedTuple):
    """`PARAMETERS` by name. The eager path passes a plain tuple, which is quicker to build."""

    pred: Tensor
    target: Tensor
    weight: Tensor | None  # broadcasts to the row shape, as does `mask`
    mask: Tensor | None
    normalizer: Tensor | None  # has no dimensions
    kind: str
    fmt: str
    reduction: str
    similarity: bool
    constant_normalizer: float | None = None
    options: Sequence[float] | None = None  # LossOptions
    scale: Tensor | None = None  # has no dimensions, and replaces `options.scale`


def _list_kinds(fmt: str, similarity: bool) -> tuple[str, ...]:
    return tuple(
        name
        for name, kind in KIND_TABLE.items()
        if (kind.rotated if BOX_SIZES[fmt] == 5 else kind.axis_aligned)
        and ("scale" not in kind.options if similarity else kind.is_loss)
    )


SIMILARITY_KINDS = {fmt: _list_kinds(fmt, True) for fmt in FORMATS}
_STACKED = {fmt: ("all",) * (size == 4) for fmt, size in BOX_SIZES.items()}
_ALIGNED_KINDS = {fmt: SIMILARITY_KINDS[fmt] + _STACKED[fmt] for fmt in FORMATS}
_LOSS_KINDS = {fmt: _list_kinds(fmt, False) + _STACKED[fmt] for fmt in FORMATS}
_SCALED_KINDS = tuple(name for name, kind in KIND_TABLE.items() if "scale" in kind.options)
# The box size of each valid (kind, fmt, reduction).
_VALID_SETTINGS = {
    (kind, fmt, reduction): BOX_SIZES[fmt]
    for fmt in FORMATS
    for kind in _LOSS_KINDS[fmt]
    for reduction in REDUCTIONS
}
_PLAIN_TYPES = frozenset({str, int, float, type(None)})


def check_settings(kind: str, fmt: str, reduction: str) -> tuple[str, str, str]:
    """Returns them in lower case."""
    fmt = check_format(fmt)
    kind = check_choice("kind", kind, _LOSS_KINDS[fmt], fmt)
    return kind, fmt, check_choice("reduction", reduction, REDUCTIONS)


def check_options(
    kind: str, power: float, inner_ratio: float, focal_gamma: float, scale: float | None
) -> LossOptions | None:
    """Returns None if all have their defaults.

    Signatures give those as integers: under `dynamic=True`, a float costs a second compilation.
    """
    is_default = power == 1 and inner_ratio == 1 and focal_gamma == 0 and scale is None
    if is_default and kind not in _SCALED_KINDS:
        return None
    accepted = KIND_TABLE[kind].options if kind in KIND_TABLE else frozenset()
    if scale is None and "scale" in accepted:
        raise ValueError(f"kind {kind!r} needs scale, a length in the unit of the boxes")
    for name, value, default in (
        ("power", power, 1),
        ("inner_ratio", inner_ratio, 1),
        ("focal_gamma", focal_gamma, 0),
        ("scale", scale, None),
    ):
        if value is None and default is None:
            continue
        check_positive(name, value, allow_zero=default == 0)  # type: ignore[arg-type]
        if name not in accepted and value != default:
            kinds = tuple(other for other, entry in KIND_TABLE.items() if name in entry.options)
            raise ValueError(
                f"{name}={value} does not apply to kind {kind!r}; it applies to {kinds}"
            )
    return LossOptions(float(power), float(inner_ratio), float(focal_gamma), scale or 0.0)


_check_cached_options = functools.lru_cache(check_options)


def _check_row_values(
    name: str, values: Tensor, batch_shape: tuple[int, ...], pred: Tensor
) -> Tensor:
    check_device(name, values, "pred", pred)
    shape = values.shape
    if values.ndim == len(batch_shape) + 1 and shape[-1] == 1:
        values = values.squeeze(-1)
    if values.ndim != 0 and (
        values.ndim != len(batch_shape)
        or broadcast_shapes(values.shape, batch_shape) != batch_shape
    ):
        raise ValueError(
            f"{name} must have shape {list(batch_shape)} or {[*batch_shape, 1]}, where any size "
            f"may be 1, or no dimensions; got {list(shape)}"
        )
    return values


def _check_normalizer(
    normalizer: Tensor | float, reduction: str, pred: Tensor
) -> tuple[Tensor | None, float | None]:
    """Returns it as a tensor or as a constant."""
    if reduction != "mean":
        raise ValueError(f"normalizer needs reduction='mean', got reduction={reduction!r}")
    if not isinstance(normalizer, Tensor):
        if not is_number(normalizer):
            raise TypeError(
                "normalizer must be a number or a one-element tensor, "
                f"got {type(normalizer).__name__}"
            )
        if is_symbolic(normalizer):
            return convert_to_tensor(normalizer, pred), None
        return None, float(normalizer)
    check_tensor("normalizer", normalizer)
    if normalizer.numel() != 1:
        raise ValueError(f"normalizer must have one element, got shape {list(normalizer.shape)}")
    if normalizer.is_cpu and not pred.is_cpu:  # as torch's own operators take a CPU scalar
        normalizer = normalizer.to(pred.device, non_blocking=True)
    check_device("normalizer", normalizer, "pred", pred)
    return normalizer.reshape(()) if normalizer.ndim else normalizer, None


def validate_loss(
    pred: Tensor,
    target: Tensor,
    kind: str,
    fmt: str,
    weight: Tensor | None,
    mask: Tensor | None,
    reduction: str,
    normalizer: Tensor | float | None,
    power: float = 1,
    inner_ratio: float = 1,
    focal_gamma: float = 0,
    scale: float | None = None,
    names: tuple[str, str] = ("pred", "target"),
) -> tuple[Any, ...]:
    """Returns `LossArguments` as a plain tuple."""
    # The most common call is accepted in one step: a small one is nearly all interpreter time.
    if (
        not is_dynamo_compiling()
        and weight is mask is normalizer is None
        and _PLAIN_TYPES.issuperset(
            map(type, (kind, fmt, reduction, power, inner_ratio, focal_gamma, scale))
        )
        and describe_boxes(pred, target, 1, _VALID_SETTINGS.get((kind, fmt, reduction), -1))
    ):
        options = _check_cached_options(kind, power, inner_ratio, focal_gamma, scale)
        return pred, target, None, None, None, kind, fmt, reduction, False, None, options, None
    kind, fmt, reduction = check_settings(kind, fmt, reduction)
    batch_shape = check_box_pair(names, pred, target, fmt, 1)
    pred, target = unwrap_bounding_boxes(pred), unwrap_bounding_boxes(target)
    shape = (*batch_shape, BOX_SIZES[fmt])
    if not (
        (pred.ndim == len(shape) and pred.shape == shape)
        or (target.ndim == len(shape) and target.shape == shape)
    ):
        raise ValueError(
            f"{names[0]} or {names[1]} must have the shape that they broadcast to, {list(shape)}; "
            f"got {list(pred.shape)} and {list(target.shape)}. Expand one if you mean every pair."
        )
    check_pair_count(*batch_shape)
    if weight is not None:
        check_tensor("weight", weight)
        weight = _check_row_values("weight", weight, batch_shape, pred)
    if mask is not None:
        check_bool_tensor("mask", mask)
        mask = _check_row_values("mask", mask, batch_shape, pred)
    constant = scale_tensor = None
    if normalizer is not None:
        normalizer, constant = _check_normalizer(normalizer, reduction, pred)
    options = check_options(kind, power, inner_ratio, focal_gamma, scale)
    if options is not None and scale is not None and is_symbolic(scale):
        options, scale_tensor = LossOptions(*options[:3]), convert_to_tensor(scale, pred)
    values = None if options is None else list(options)
    return (
        pred,
        target,
        weight,
        mask,
        normalizer,
        kind,
        fmt,
        reduction,
        False,
        constant,
        values,
        scale_tensor,
    )


def validate_aligned(a: Tensor, b: Tensor, kind: str, fmt: str) -> tuple[Any, ...]:
    """Returns `LossArguments` as a plain tuple."""
    fmt = check_format(fmt)
    kind = check_choice("kind", kind, _ALIGNED_KINDS[fmt], fmt)
    check_pair_count(*check_box_pair(("a", "b"), a, b, fmt, 1))
    return a, b, None, None, None, kind, fmt, "none", True, None, None, None
