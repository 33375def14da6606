"""The further kinds and the options of the losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import iou_ext
from bench import baselines
from bench.baselines import EPS
from bench.case import (
    Case,
    Suite,
    compile_static,
    make_box_pairs,
    make_training_step,
    require_speedup,
    require_time_ratio,
)

VARIANTS: dict[str, dict[str, Any]] = {
    "log_iou": {"kind": "log_iou"},
    "siou": {"kind": "siou"},
    "wiou": {"kind": "wiou"},
    "mpdiou": {"kind": "mpdiou", "scale": 905.0},
    "nwd": {"kind": "nwd", "scale": 12.8},
    "iou power=2": {"kind": "iou", "power": 2},
    "diou power=3": {"kind": "diou", "power": 3},
    "diou power=1.5": {"kind": "diou", "power": 1.5},
    "ciou inner_ratio=0.8": {"kind": "ciou", "inner_ratio": 0.8},
    "eiou focal_gamma=0.5": {"kind": "eiou", "focal_gamma": 0.5},
    "ciou return_iou": {"kind": "ciou", "return_iou": True},
}


def _scale_about_center(box: Sequence[Tensor], ratio: float) -> Sequence[Tensor]:
    x1, y1, x2, y2 = box
    grow_x, grow_y = (x2 - x1) * (ratio - 1) / 2, (y2 - y1) * (ratio - 1) / 2
    return x1 - grow_x, y1 - grow_y, x2 + grow_x, y2 + grow_y


def _compute_losses(
    a: Sequence[Tensor], b: Sequence[Tensor], kind: str, power: float = 1, scale: float = 0
) -> Tensor:
    """Each row's loss in plain PyTorch. The compiler removes the terms that `kind` leaves out."""
    (x1, y1, x2, y2), (u1, v1, u2, v2) = a, b
    w, h, wt, ht = x2 - x1, y2 - y1, u2 - u1, v2 - v1
    dx, dy = (x1 + x2 - u1 - u2) / 2, (y1 + y2 - v1 - v2) / 2
    cw, ch = x2.maximum(u2) - x1.minimum(u1), y2.maximum(v2) - y1.minimum(v1)
    iou, distance = baselines.compute_similarity(a, b, "iou"), dx**2 + dy**2
    match kind:
        case "log_iou":
            return -iou.clamp(min=1e-6).log()
        case "siou":
            gamma = 2 * (dx * dy).abs() / (distance + EPS) - 2
            delta = 2 - (gamma * (dx / cw) ** 2).exp() - (gamma * (dy / ch) ** 2).exp()
            omega = [
                (1 - (-(s - t).abs() / s.maximum(t)).exp()) ** 4 for s, t in ((w, wt), (h, ht))
            ]
            return 1 - iou + (delta + omega[0] + omega[1]) / 2
        case "wiou":
            return (1 - iou) * (distance / (cw**2 + ch**2 + EPS).detach()).exp()
        case "mpdiou":
            return 1 - iou + sum((s - t) ** 2 for s, t in zip(a, b, strict=True)) / scale**2
        case "nwd":
            return (
                1 - (-(distance + ((w - wt) ** 2 + (h - ht) ** 2) / 4 + EPS).sqrt() / scale).exp()
            )
        case "iou":
            return 1 - iou**power
        case "diou":
            return 1 - iou**power + (distance / (cw**2 + ch**2 + EPS)) ** power
    return 1 - baselines.compute_similarity(a, b, kind)


def _make_formula(
    transpose: bool,
    inner_ratio: float = 1,
    focal_gamma: float = 0,
    return_iou: bool = False,
    **options: Any,
) -> Callable[..., Any]:
    def compute_loss(pred: Tensor, target: Tensor) -> Any:
        a, b = (baselines.split_edges(boxes, transpose) for boxes in (pred, target))
        losses, iou = _compute_losses(a, b, **options), baselines.compute_similarity(a, b, "iou")
        if inner_ratio != 1:
            inner = _scale_about_center(a, inner_ratio), _scale_about_center(b, inner_ratio)
            losses = losses + iou - baselines.compute_similarity(*inner, "iou")
        if focal_gamma:
            losses = losses * iou.detach() ** focal_gamma
        return (losses.mean(), iou.detach()) if return_iou else losses.mean()

    return compute_loss


def _make_wise_formula(transpose: bool, device: str) -> Callable[..., Tensor]:
    mean = torch.ones((), device=device)

    def compute_loss(pred: Tensor, target: Tensor) -> Tensor:
        a, b = (baselines.split_edges(boxes, transpose) for boxes in (pred, target))
        iou_losses = 1 - baselines.compute_similarity(a, b, "iou").detach()
        beta = iou_losses / mean.lerp_(iou_losses.mean(), 0.01)
        return (_compute_losses(a, b, "wiou") * beta / (2.7 * 1.7 ** (beta - 2.7))).mean()

    return compute_loss


def _make_case(name: str, row_count: int, device: str) -> Case:
    def make_step(loss: Callable[..., Any]) -> Callable[..., object]:
        return make_training_step((lambda *b: loss(*b)[0]) if "return_iou" in name else loss)

    fused: Callable[..., Any]
    if name in VARIANTS:
        fused = partial(iou_ext.iou_loss, **VARIANTS[name])
        formulas = [_make_formula(transpose, **VARIANTS[name]) for transpose in (False, True)]
    else:
        fused = iou_ext.WiseIoULoss().to(device)
        formulas = [_make_wise_formula(transpose, device) for transpose in (False, True)]
    goals = [require_speedup(3 if row_count < 2**16 else 6, "compiled")]
    if row_count == (2**24 if device == "cuda" else 2**16):
        goals.append(require_time_ratio(1.2 if device == "cuda" else 2, "ciou"))
    pred, target = make_box_pairs(row_count, device=device)
    return Case(
        (pred.requires_grad_(), target),
        make_step(fused),
        {
            "compiled": make_step(compile_static(formulas[0])),
            "compiled-T": make_step(compile_static(formulas[1])),
        },
        goals,
        {"ciou": make_training_step(partial(iou_ext.iou_loss, kind="ciou"))},
    )


def make_variant_cases(device: str) -> Suite:
    """The further kinds and options: forward, mean and backward."""
    for name in (*VARIANTS, "WiseIoULoss"):
        for row_count in (256, 2**16, 2**24 if device == "cuda" else 10**6):
            yield f"{name} {row_count}", partial(_make_case, name, row_count, device)


SUITES = {"variants": make_variant_cases}
