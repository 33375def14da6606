"""The row-wise functions as callers use them: one or two changes from dense float32 xyxy."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import iou_ext
from bench import baselines
from bench.case import (
    Case,
    Goal,
    Suite,
    Times,
    compile_static,
    convert_format,
    make_box_pairs,
    require_any,
    require_speedup,
    require_time_ratio,
)
from bench.loss import BASELINES, LOSS_SCALE
from bench.timing import Implementation
from iou_ext._runtime import extension


@dataclass(frozen=True)
class Variant:
    rows: int
    function: str = "iou_loss"
    kind: str = "giou"
    fmt: str = "xyxy"
    pred: str = "float32"
    target: str = "float32"
    layout: str = "dense"
    reduction: str = "mean"
    grads: int = 1  # how many of the two boxes need one
    loss_scale: float = 1
    mask: float = 0  # the share of rows that it selects; 0 for no mask
    weight: bool = False
    padding: bool = False  # a random half of the targets are all zero

    def get_overrides(self) -> dict[str, Any]:
        given = {field: getattr(self, field.name) for field in fields(self)[1:]}
        return {field.name: value for field, value in given.items() if value != field.default}


_BATCH = 4


def _make_inputs(variant: Variant, device: str) -> list[Tensor]:
    """pred, target, grad_output, then the weight and the mask if there are any."""
    batched = variant.layout in ("broadcast", "channel-first")
    rows = (_BATCH, variant.rows // _BATCH) if batched else (variant.rows,)
    pred, target = (convert_format(b, variant.fmt) for b in make_box_pairs(*rows, device=device))
    pred, target = pred.to(getattr(torch, variant.pred)), target.to(getattr(torch, variant.target))
    if variant.layout == "broadcast":
        target = target[:, :1]
    elif variant.layout == "channel-first":
        pred = pred.mT.contiguous().mT
    elif variant.layout == "slice":
        target = torch.nn.functional.pad(target, (1, 0))[..., 1:5]
    if variant.padding:
        target[torch.rand(rows, device=device) < 0.5] = 0
    shape = (len(iou_ext.KINDS),) * (variant.kind == "all") + rows * (variant.reduction == "none")
    dtype = torch.promote_types(pred.dtype, torch.float32)
    return [
        pred.requires_grad_(variant.grads > 0),
        target.requires_grad_(variant.grads > 1),
        torch.full(shape, variant.loss_scale, dtype=dtype, device=device),
        *[torch.rand(rows, device=device)] * variant.weight,
        *[torch.rand(rows, device=device) < variant.mask] * (variant.mask > 0),
    ]


def _make_implementation(
    variant: Variant, function: Callable[..., Any], autograd: bool = True
) -> Implementation:
    names = ["weight"] * variant.weight + ["mask"] * (variant.mask > 0)

    def run(pred: Tensor, target: Tensor, grad_output: Tensor, *extras: Tensor) -> object:
        value = function(pred, target, **dict(zip(names, extras, strict=False)))
        if not (variant.grads and autograd):
            return value
        return value, *torch.autograd.grad(value, (pred, target)[: variant.grads], grad_output)

    return run


def _make_fused(variant: Variant) -> Implementation:
    function = partial(getattr(iou_ext, variant.function), kind=variant.kind, fmt=variant.fmt)
    if variant.function != "aligned_iou":
        function = partial(function, reduction=variant.reduction)
    return _make_implementation(variant, function, autograd=variant.function != "loss_and_grad")


def _make_formula(
    variant: Variant, transpose: bool, indexing: bool = False
) -> Callable[..., Tensor]:
    def loss(
        pred: Tensor, target: Tensor, weight: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if mask is not None and indexing:
            return loss(pred[mask], target[mask], None if weight is None else weight[mask])
        values = baselines.compute_aligned(pred, target, variant.kind, variant.fmt, transpose)
        if variant.function == "aligned_iou":
            return values
        values = 1 - values if weight is None else (1 - values) * weight
        values = values if mask is None else torch.where(mask, values, 0)
        if variant.reduction == "none":
            return values
        total = values.flatten(int(variant.kind == "all")).sum(-1)
        if variant.reduction == "sum":
            return total
        return total / (pred.numel() // 4 if mask is None else mask.sum())

    return loss


def _use_avx2(implementation: Implementation) -> Implementation:
    def run(*inputs: Tensor) -> None:
        extension.set_cpu_backend("avx2")
        implementation(*inputs)
        extension.set_cpu_backend(extension.instruction_set)

    return run


def _check_avx2_time(times: Times) -> tuple[bool, str]:
    ratio = times["avx2"] / times["iou_ext"]
    return ratio <= 1.6, f"AVX2 takes {ratio:.2f}x the time (<= 1.6)"


def _make_case(variant: Variant, device: str) -> Case:
    inputs, fused = _make_inputs(variant, device), _make_fused(variant)
    results: Any = fused(*inputs)
    moved = [*inputs, *(results if isinstance(results, tuple) else [results])]
    source, copy = torch.zeros(2, sum(t.nbytes for t in moved) // 8 + 1, device=device)
    references: dict[str, Implementation] = {"copy": lambda *_: copy.copy_(source)}
    goals: list[Goal] = [
        require_any(require_speedup(2, *BASELINES), require_time_ratio(1.3, "copy"))
    ]

    def add_reference(name: str, other: Variant) -> None:
        run, own = _make_fused(other), _make_inputs(other, device)
        references[name] = lambda *_: run(*own)

    overrides = set(variant.get_overrides()) - {"kind"}
    if overrides and "float64" not in variant.pred:
        if overrides <= {"fmt", "weight"} or overrides <= {"pred", "target"}:
            add_reference("dense", Variant(variant.rows, kind=variant.kind))
            goals.append(require_time_ratio(1.5, "dense"))
        elif overrides == {"layout"}:
            add_reference("dense", Variant(variant.rows, kind=variant.kind))
            goals.append(require_time_ratio(2.5, "dense"))
    if variant.padding:
        add_reference("dense", replace(variant, padding=False))
        goals.append(require_time_ratio(1.3, "dense"))
    if 0 < variant.mask <= 0.01:
        add_reference("unmasked", replace(variant, mask=0))
        references["zeros_like"] = lambda pred, *_: torch.zeros_like(pred)
        goals.append(
            require_any(require_speedup(2, "unmasked"), require_time_ratio(1.3, "zeros_like"))
        )
    if variant.kind == "all" and not variant.grads:
        five = [_make_fused(replace(variant, kind=kind)) for kind in iou_ext.KINDS]
        references["five calls"] = lambda *given: [run(*given) for run in five]
        goals.append(require_time_ratio(0.5, "five calls"))
    if not overrides and device == "cpu" and iou_ext.build_info()["cpu"] == "avx512":
        references["avx2"] = _use_avx2(fused)
        goals.append(_check_avx2_time)

    formulas = {
        "eager": _make_formula(variant, False, indexing=True),
        "compiled": compile_static(_make_formula(variant, False)),
        "compiled-T": compile_static(_make_formula(variant, True)),
    }
    others = {name: _make_implementation(variant, formula) for name, formula in formulas.items()}
    # Boxes in a half type share many edges, where the baselines' gradient is another one.
    tolerance = 0.02 if "16" in variant.pred else 1e-3
    if variant.padding:  # the formula gives NaN for a point
        return Case(inputs, fused, {}, goals, references | others, 2 * source.nbytes)
    return Case(inputs, fused, others, goals, references, 2 * source.nbytes, tolerance)


def _list_variants(rows: int) -> list[Variant]:
    base = partial(Variant, rows)
    return [
        *(base(kind=kind) for kind in ("iou", "giou", "ciou", "eiou", "all")),
        *(base(kind=kind, grads=0) for kind in ("iou", "ciou", "all")),
        *(base(fmt=fmt) for fmt in ("xywh", "cxcywh", "ltrb")),
        *(base(pred=dtype, target=dtype) for dtype in ("float16", "bfloat16", "float64")),
        base(pred="bfloat16", kind="ciou"),
        base(target="int64"),
        *(base(layout=layout) for layout in ("slice", "broadcast", "channel-first")),
        base(layout="channel-first", pred="float16", fmt="ltrb"),
        *(base(reduction=reduction) for reduction in ("sum", "none")),
        base(grads=2),
        base(loss_scale=LOSS_SCALE),
        base(weight=True),
        base(padding=True, kind="ciou"),
        *(base(mask=share) for share in (0.01, 0.3, 0.9)),
        base(function="loss_and_grad", kind="diou"),
        *(base(function="aligned_iou", reduction="none", kind="iou", grads=n) for n in (0, 2)),
    ]


def list_sweep_cases(device: str) -> Suite:
    """Formats, dtypes, strides, masks and weights. Unless named: iou_loss, GIoU, mean, backward."""
    sizes = (1, 37, 1_003, 17_389, 10_000_019)
    large = 3_000_020 if device == "cuda" else 1_300_020
    for variant in [*map(Variant, sizes), *_list_variants(90_004), *_list_variants(large)]:
        name = " ".join(
            [str(variant.rows), *(f"{k}={v}" for k, v in variant.get_overrides().items())]
        )
        yield name, partial(_make_case, variant, device)


def _make_scaling_case(rows: int, device: str) -> Case:
    def check_growth(times: Times) -> tuple[bool, str]:
        ratio = times["iou_ext"] / times["tenth"] / (times["add"] / times["add tenth"])
        return ratio <= 1.2, f"grows {ratio:.2f}x as much as add (<= 1.2)"

    tenth = make_box_pairs(rows // 10, device=device)
    references: dict[str, Implementation] = {
        "tenth": lambda *_: iou_ext.loss_and_grad(*tenth),
        "add": torch.add,
        "add tenth": lambda *_: torch.add(*tenth),
    }
    inputs = make_box_pairs(rows, device=device)
    return Case(inputs, iou_ext.loss_and_grad, {}, [check_growth], references, 48 * rows)


def list_scaling_cases(device: str) -> Suite:
    """loss_and_grad on ten times the pairs."""
    for power in range(3, 8):
        yield str(10**power), partial(_make_scaling_case, 10**power, device)


SUITES = {"sweep": list_sweep_cases, "scaling": list_scaling_cases}
