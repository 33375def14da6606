"""solve_linear_assignment."""

import importlib.util
import sys
from functools import partial

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import iou_ext
from bench.case import Case, Suite, require_speedup
from bench.timing import Implementation

_GOAL_SHAPES = [(100, 300, 30), (8, 256, 256)]
_OTHER_SHAPES = [(1, 100, 100), (2000, 20, 10), (16, 900, 100), (2, 3900, 300), (4, 1000, 1000)]


def _solve_with_scipy(cost: Tensor) -> Tensor:
    """Requires at least as many rows as columns."""
    index = np.empty((cost.shape[0], cost.shape[2]), np.int64)
    for matrix, result in zip(cost.cpu().numpy(), index, strict=True):
        rows, columns = linear_sum_assignment(matrix)
        result[columns] = rows
    return torch.from_numpy(index).to(cost.device)


def _make_case(shape: tuple[int, int, int], device: str) -> Case:
    cost = torch.rand(shape, device=device)
    baselines: dict[str, Implementation] = {"scipy": _solve_with_scipy}
    has_goal = shape in _GOAL_SHAPES
    goals = [require_speedup(4 if has_goal and device == "cpu" else 1, "scipy")]
    if device == "cuda" and has_goal:
        if importlib.util.find_spec("torch_linear_assignment"):
            from torch_linear_assignment import batch_linear_assignment

            # It gives each row's column, so it gets the transposed matrices, with no timed copy.
            transposed = cost.mT.contiguous()
            baselines["torch-linear-assignment"] = lambda _: batch_linear_assignment(transposed)
            goals.append(require_speedup(2, "torch-linear-assignment"))
        else:
            print("torch-linear-assignment is not installed and is skipped.", file=sys.stderr)
    return Case((cost,), iou_ext.solve_linear_assignment, baselines, goals)


def list_cases(device: str) -> Suite:
    """solve_linear_assignment on uniform random costs: batch x rows x columns."""
    for shape in _GOAL_SHAPES + _OTHER_SHAPES:
        yield "x".join(map(str, shape)), partial(_make_case, shape, device)


SUITES = {"linear_assignment": list_cases}
