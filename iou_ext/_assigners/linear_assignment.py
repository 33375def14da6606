"""`solve_linear_assignment`: the rectangular linear assignment problem, batched."""

import math

import torch
from torch import Tensor

from iou_ext._runtime.operator import define_operator
from iou_ext._runtime.validation import (
    check_bool_tensor,
    check_core_shape,
    check_device,
    check_pair_count,
    check_tensor,
    get_batch_shape,
)


def _validate(cost: Tensor, column_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    check_tensor("cost", cost)
    batch_shape = check_core_shape("cost", cost, ("N", "M"), ())
    if column_mask is not None:
        check_bool_tensor("column_mask", column_mask)
        check_device("column_mask", column_mask, "cost", cost)
        batch_shape = check_core_shape("column_mask", column_mask, (cost.shape[-1],), batch_shape)
    check_pair_count(*batch_shape, *cost.shape[-2:])
    return cost, column_mask


def _allocate(cost: Tensor, column_mask: Tensor | None) -> Tensor:
    shape = (*get_batch_shape((cost, 2), (column_mask, 1)), cost.shape[-1])
    return cost.new_empty(size=shape, dtype=torch.int64)


def _replace_non_finite(matrix: Tensor) -> Tensor:
    """Gives non-finite entries a cost above any difference between sums of finite entries."""
    is_finite = matrix.isfinite()
    largest = float(matrix[is_finite].abs().max()) if is_finite.any() else 0.0
    # Scaling by a power of two is exact, and keeps the penalty and the sums finite.
    scale = math.ldexp(1, -max(math.frexp(largest)[1], -1000))
    return torch.where(is_finite, matrix * scale, 2 * min(matrix.shape) + 1)


def _run_reference(cost: Tensor, column_mask: Tensor | None) -> Tensor:
    from scipy.optimize import linear_sum_assignment

    index = _allocate(cost, column_mask).fill_(-1)
    row_count, column_count = cost.shape[-2:]
    if index.numel() == 0 or row_count == 0:
        return index
    index = index.cpu()
    matrices = cost.detach().cpu().double().expand(*index.shape[:-1], -1, -1)
    mask = torch.ones_like(index, dtype=torch.bool) if column_mask is None else column_mask.cpu()
    for matrix, is_selected, result in zip(
        matrices.reshape(-1, row_count, column_count),
        mask.expand(index.shape).reshape(-1, column_count),
        index.view(-1, column_count),
        strict=True,
    ):
        selected = is_selected.nonzero()[:, 0]
        rows, columns = linear_sum_assignment(_replace_non_finite(matrix[:, selected]).numpy())
        result[selected[columns]] = torch.from_numpy(rows)
    return index.to(cost.device)


LINEAR_ASSIGNMENT = define_operator(
    "linear_assignment(Tensor cost, Tensor? column_mask) -> Tensor",
    outputs="index",
    allocate=_allocate,
    reference=_run_reference,
    core_dims={"cost": 2, "column_mask": 1},
    make_example=lambda: (torch.rand(3, 9, 5), torch.rand(3, 5) < 0.8),
)


def solve_linear_assignment(cost: Tensor, *, column_mask: Tensor | None = None) -> Tensor:
    """Gives each column a distinct row so that the total cost is minimal.

    Args:
        cost: `[..., N, M]`, with any strides and any real dtype. A NaN or infinite entry is worse
            than any finite one, and as few of them as possible are used.
        column_mask: Bool `[..., M]`, false for columns that take no part, such as padding. Its
            leading dimensions broadcast with those of `cost`.

    Returns:
        The int64 row of each column, `[..., M]`. It is -1 for a masked column, and for the columns
        left over when they outnumber the rows. Ties are broken the same way on every run.

    Example:
        >>> solve_linear_assignment(torch.tensor([[1.0, 2.0], [2.0, 9.0], [8.0, 8.0]]))
        tensor([1, 0])
    """
    return LINEAR_ASSIGNMENT(*_validate(cost, column_mask))


def solve_linear_assignment_reference(cost: Tensor, *, column_mask: Tensor | None = None) -> Tensor:
    """The reference for `iou_ext.solve_linear_assignment`. It calls SciPy on the host."""
    return _run_reference(*_validate(cost, column_mask))
