"""pairwise_iou."""

import math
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
    make_boxes,
    require_any,
    require_speedup,
    require_time_ratio,
)
from bench.loss import BASELINES


def _compile_transposed(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Transposes outside the compiled code. Inside, the compiler would remove the copy."""
    inner = compile_static(function)
    return lambda a, b: inner(a, b.mT.contiguous().mT)


def _make_baselines(kind: str) -> dict[str, Callable[..., Tensor]]:
    return {
        "torchvision": baselines.TORCHVISION_PAIRWISE[kind],
        "compiled": compile_static(baselines.make_pairwise(kind)),
        "compiled-T": _compile_transposed(baselines.make_pairwise(kind)),
    }


def _make_matrix_case(kind: str, shape: tuple[int, ...], device: str) -> Case:
    *batch, n, m = shape
    near_memory_limit = require_time_ratio(1 / 0.8 if device == "cuda" else 1.3, "fill")
    alone = device == "cuda" and kind == "iou" and n * m > 10**8
    return Case(
        (make_boxes(*batch, n, device=device), make_boxes(*batch, m, device=device)),
        lambda a, b: iou_ext.pairwise_iou(a, b, kind),
        _make_baselines(kind),
        [
            near_memory_limit
            if alone
            else require_any(require_speedup(3 if batch else 2, *BASELINES), near_memory_limit)
        ],
        {"fill": lambda *_: torch.full(shape, 1.0, device=device)},
        bytes_moved=4 * math.prod(shape),
    )


def _make_backward_case(kind: str, device: str) -> Case:
    grad_output = torch.rand(100, 8400, device=device)

    def step(matrix: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., object]:
        return lambda *boxes: torch.autograd.grad(matrix(*boxes), boxes, grad_output)

    return Case(
        [make_boxes(count, device=device).requires_grad_() for count in grad_output.shape],
        step(lambda a, b: iou_ext.pairwise_iou(a, b, kind)),
        {name: step(matrix) for name, matrix in _make_baselines(kind).items()},
        [require_speedup(4, *BASELINES)],
    )


def list_cases(device: str) -> Suite:
    """pairwise_iou: forward, and forward with backward to both sets."""
    wide = [(20, 300), (100, 8400), (300, 120_000)]
    shapes = [*wide, *(shape[::-1] for shape in wide), (16, 300, 20)]
    for kind in baselines.TORCHVISION_PAIRWISE:
        for shape in (
            [(1000, 120_000), (120_000, 300), (16, 300, 20)] if device == "cuda" else shapes
        ):
            name = "x".join(map(str, shape))
            yield f"{kind} {name}", partial(_make_matrix_case, kind, shape, device)
        yield f"{kind} 100x8400 backward", partial(_make_backward_case, kind, device)


SUITES = {"pairwise": list_cases}
