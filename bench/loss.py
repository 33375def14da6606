"""Each loss on dense float32 xyxy boxes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import iou_ext
from bench import baselines
from bench.case import (
    Case,
    Suite,
    compile_static,
    make_box_pairs,
    make_training_step,
    require_speedup,
    require_time_ratio,
)

LOSS_SCALE = 7.5
EAGER = "torchvision", "eager"
BASELINES = *EAGER, "compiled"


def make_step_case(kind: str, rows: int, loss_scale: float, device: str) -> Case:
    pred, target = make_box_pairs(rows, device=device)
    losses: dict[str, Callable[..., Tensor]] = {}
    if kind in baselines.TORCHVISION_LOSSES:
        losses["torchvision"] = partial(baselines.TORCHVISION_LOSSES[kind], reduction="mean")
    else:
        losses["eager"] = baselines.make_mean_loss(kind)
    losses["compiled"] = compile_static(baselines.make_mean_loss(kind))
    losses["compiled-T"] = compile_static(baselines.make_mean_loss(kind, transpose=True))
    references = {}
    if device == "cuda":
        bound = 2 if rows <= 2**20 else 1.4 if loss_scale == 1 else 1
        goals = [require_speedup(10, *EAGER), require_speedup(bound, "compiled")]
    else:
        goals = [
            require_speedup(
                3 if rows <= 256 else 4 if rows <= 4096 or loss_scale != 1 else 6, *BASELINES
            )
        ]
    if rows <= 256:
        references["sum"] = make_training_step(lambda pred, _: pred.sum())
        goals += [require_time_ratio(1.3 if device == "cpu" else 1.25, "sum")]
    return Case(
        (pred.requires_grad_(), target),
        make_training_step(lambda pred, target: iou_ext.iou_loss(pred, target, kind), loss_scale),
        {name: make_training_step(loss, loss_scale) for name, loss in losses.items()},
        goals,
        references,
        bytes_moved=rows * (48 if loss_scale == 1 else 80),
    )


def list_step_cases(device: str) -> Suite:
    """Forward, mean and backward through autograd."""
    sizes = [64, 256, 4096, 2**16, 2**20] + [2**24] * (device == "cuda")
    for kind in iou_ext.KINDS:
        for rows in sizes:
            yield f"{kind} {rows}", partial(make_step_case, kind, rows, 1, device)
            if rows >= (2**24 if device == "cuda" else 2**16):
                yield (
                    f"{kind} {rows} loss_scale",
                    partial(make_step_case, kind, rows, LOSS_SCALE, device),
                )


def _make_bandwidth_case(kind: str, rows: int, device: str) -> Case:
    references: dict[str, Callable[..., object]] = {"add": torch.add}
    goal = require_time_ratio(1.3, "add")
    if device == "cuda":
        source, copy = torch.rand(2, rows * 6, device=device)  # 24 bytes read and 24 written a pair
        references["copy"] = lambda *_: copy.copy_(source)
        goal = require_time_ratio(1 / 0.85, "copy")
    inputs = make_box_pairs(rows, device=device)
    eager = make_training_step(baselines.make_mean_loss(kind))
    sample = [boxes[:100_000].clone() for boxes in inputs]
    fused = partial(iou_ext.loss_and_grad, kind=kind)
    Case([sample[0].requires_grad_(), sample[1]], fused, {"eager": eager}, []).check()
    return Case(inputs, fused, {}, [goal], references, bytes_moved=48 * rows)


def list_bandwidth_cases(device: str) -> Suite:
    """loss_and_grad against an op that moves the same bytes."""
    for kind in iou_ext.KINDS:
        for rows in [2**24] if device == "cuda" else [2**20, 2**24]:
            yield f"{kind} {rows}", partial(_make_bandwidth_case, kind, rows, device)


def _make_compiled_case(kind: str, rows: int, device: str) -> Case:
    def make_compiled_step(loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., object]:
        def decode_and_score(deltas: Tensor, anchors: Tensor, target: Tensor) -> Tensor:
            return LOSS_SCALE * loss(anchors + 4 * deltas, target)

        return make_training_step(compile_static(decode_and_score))

    deltas = torch.rand(rows, 4, device=device).requires_grad_()
    return Case(
        (deltas, *make_box_pairs(rows, device=device)),
        make_compiled_step(lambda pred, target: iou_ext.iou_loss(pred, target, kind)),
        {
            "compiled": make_compiled_step(baselines.make_mean_loss(kind)),
            "compiled-T": make_compiled_step(baselines.make_mean_loss(kind, transpose=True)),
        },
        [require_speedup(1.2, "compiled")],
    )


def list_compile_cases(device: str) -> Suite:
    """A compiled step that calls iou_loss, against the same step with the formula inlined."""
    for kind in ("iou", "giou", "ciou"):
        for rows in (4096, 2**16, 2**20):
            yield f"{kind} {rows}", partial(_make_compiled_case, kind, rows, device)


SUITES = {
    "step": list_step_cases,
    "bandwidth": list_bandwidth_cases,
    "compile": list_compile_cases,
}
