"""solve_linear_assignment against SciPy and against exhaustive search."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from scipy.optimize import linear_sum_assignment

import iou_ext

SHAPES = [(1, 1), (1, 9), (9, 1), (7, 7), (16, 16), (33, 32), (17, 50), (70, 21)]

COSTS = {
    "uniform": torch.rand,
    "negative": lambda *shape: -100 * torch.rand(shape),
    "ties": lambda *shape: torch.randint(3, shape).float(),
    "constant": lambda *shape: torch.full(shape, 2.5),
    "rank one": lambda b, n, m: torch.rand(b, n, 1) * torch.rand(b, 1, m),
    "additive": lambda b, n, m: torch.rand(b, n, 1) + torch.rand(b, 1, m),
    "wide range": lambda *shape: 10 ** (60 * torch.rand(shape) - 30),
    "near duplicates": lambda b, n, m: torch.rand(b, 1, m) + 1e-6 * torch.rand(b, n, m),
}


def get_matched_costs(matrix, index, is_selected=None):
    """Checks that `index` is a complete assignment of the selected columns. Returns its costs."""
    matrix, index = matrix.cpu().double(), index.cpu()
    is_selected = torch.ones(len(index), dtype=torch.bool) if is_selected is None else is_selected
    columns = (index >= 0).nonzero()[:, 0]
    assert index.dtype == torch.int64
    assert (index >= -1).all()
    assert is_selected[columns].all()
    assert len(index[columns].unique()) == len(columns) == min(len(matrix), is_selected.sum())
    return matrix[index[columns], columns].tolist()


def assert_optimal(matrix, index, is_selected=None, tolerance=0.0):
    actual = get_matched_costs(matrix, index, is_selected)
    selected = matrix.cpu().double()[:, slice(None) if is_selected is None else is_selected].numpy()
    expected = selected[linear_sum_assignment(selected)]
    assert abs(math.fsum(actual) - math.fsum(expected)) <= tolerance + 1e-13 * abs(expected).sum()


@pytest.mark.parametrize("distribution", COSTS)
def test_total_cost_equals_scipy(distribution, kernel_device):
    for shape in SHAPES:
        cost = COSTS[distribution](3, *shape)
        mask = torch.rand(3, shape[1]) < torch.tensor([[2.0], [0.7], [0.2]])
        index = iou_ext.solve_linear_assignment(
            cost.to(kernel_device), column_mask=mask.to(kernel_device)
        )
        for problem in zip(cost, index, mask, strict=True):
            assert_optimal(*problem)


@pytest.mark.parametrize("shape", [(3900, 300), (40, 2500), (70, 70)])
def test_large_problem_equals_scipy(shape, kernel_device):
    cost = torch.rand(1, *shape)
    for problem in zip(cost, iou_ext.solve_linear_assignment(cost.to(kernel_device)), strict=True):
        assert_optimal(*problem)


def rank_costs(costs):
    """Exact, and ordered as the solver must order assignments."""
    finite = [Fraction(cost) for cost in costs if math.isfinite(cost)]
    return len(costs) - len(finite), sum(finite)


def check_non_finite_entries(solve, scale, dtype, device):
    for shape in [(4, 4), (5, 3), (3, 5)]:
        cost = torch.randint(-7, 8, (24, *shape)).to(dtype) * scale
        non_finite = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, cost.shape)]
        cost = torch.where(torch.rand(cost.shape) < torch.rand(24, 1, 1), non_finite, cost)
        cost[0] = math.nan
        for matrix, index in zip(cost, solve(cost.to(device)), strict=True):
            lines = (matrix if shape[0] < shape[1] else matrix.T).tolist()
            expected = min(
                rank_costs([line[i] for line, i in zip(lines, choice, strict=True)])
                for choice in itertools.permutations(range(max(shape)), min(shape))
            )
            assert rank_costs(get_matched_costs(matrix, index)) == expected


SCALES = [
    (1.0, torch.float32),
    (0.0, torch.float32),
    (2.0**125, torch.float32),
    (2.0**-120, torch.float32),
    (2.0**1021, torch.float64),
    (2.0**-1015, torch.float64),
]


@pytest.mark.parametrize(("scale", "dtype"), SCALES)
def test_fewest_non_finite_entries_are_used(scale, dtype, kernel_device):
    check_non_finite_entries(iou_ext.solve_linear_assignment, scale, dtype, kernel_device)


@pytest.mark.parametrize(("scale", "dtype"), SCALES)
def test_reference_uses_fewest_non_finite_entries(scale, dtype):
    check_non_finite_entries(iou_ext.reference.solve_linear_assignment, scale, dtype, "cpu")


def test_random_bits_give_a_complete_assignment(kernel_device):
    for dtype, shape in itertools.product((torch.float32, torch.float64), [(30, 30), (45, 20)]):
        bits = torch.randint(256, (4, shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8)
        cost = bits.view(dtype)
        for problem in zip(
            cost, iou_ext.solve_linear_assignment(cost.to(kernel_device)), strict=True
        ):
            get_matched_costs(*problem)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float16,
        torch.bfloat16,
        torch.int64,
        torch.int32,
        torch.uint8,
        torch.bool,
    ],
)
def test_dtypes_and_strides(dtype, kernel_device):
    cost = torch.randint(200, (2, 40, 40))
    if dtype.itemsize >= 4:
        cost += 2**30  # float32 would round these
    cost = cost.to(dtype).to(kernel_device)
    for view in (cost, cost.mT, cost[:, ::2, 3:], cost[:, 5:, ::3], cost[:, :1].expand(-1, 6, -1)):
        for problem in zip(view, iou_ext.solve_linear_assignment(view), strict=True):
            assert_optimal(*problem)


def test_mask_and_cost_broadcast(device):
    cost, mask = (
        torch.rand(3, 1, 8, 6, device=device),
        torch.rand(4, 12, device=device)[:, ::2] < 0.6,
    )
    actual = iou_ext.solve_linear_assignment(cost, column_mask=mask)
    assert actual.shape == (3, 4, 6)
    assert torch.equal(actual, iou_ext.reference.solve_linear_assignment(cost, column_mask=mask))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (0, 3, 3), (2, 0, 3), (2**40, 0)])
def test_empty_problem(shape, api, device):
    index = api.solve_linear_assignment(torch.empty(shape, device=device))
    assert torch.equal(index.cpu(), torch.full((*shape[:-2], shape[-1]), -1))


def test_ties_do_not_depend_on_the_batch(kernel_device):
    cost = COSTS["ties"](9, 60, 40).to(kernel_device)
    separate = torch.stack([iou_ext.solve_linear_assignment(matrix) for matrix in cost])
    assert torch.equal(iou_ext.solve_linear_assignment(cost), separate)


@pytest.mark.parametrize(
    ("cost", "mask", "error", "message"),
    [
        ([[1.0]], None, TypeError, "cost must be a torch.Tensor"),
        (torch.ones(3), None, ValueError, r"cost must have shape \[\.\.\., N, M\]"),
        (torch.ones(3, 3, dtype=torch.complex64), None, TypeError, "cost"),
        (torch.ones(3, 2), torch.ones(2), TypeError, "column_mask must have dtype torch.bool"),
        (torch.ones(3, 2), torch.ones(3).bool(), ValueError, "column_mask"),
        (torch.ones(4, 3, 2), torch.ones(5, 2).bool(), ValueError, "column_mask"),
    ],
)
def test_bad_argument_raises(cost, mask, error, message, api):
    with pytest.raises(error, match=message):
        api.solve_linear_assignment(cost, column_mask=mask)


@pytest.mark.parametrize(
    ("shape", "message"), [((2**21, 2**20), r"2\*\*40"), ((2**31, 1), r"2\^30")]
)
def test_oversized_problem_raises(shape, message):
    with pytest.raises(ValueError, match=message):
        iou_ext.solve_linear_assignment(torch.ones(()).expand(shape))
