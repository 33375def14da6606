"""vmap rules. Batch dimensions broadcast, so the mapped dimension becomes one more of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from iou_ext._runtime import torch_internals

MappedDims = Sequence[int | None]
# rule(mapped_dims, arguments) takes unwrapped tensors, and returns the operator's results with the
# mapped dimension first.
VmapRule = Callable[[MappedDims, Sequence[Any]], Any]


def apply_vmap_rule(
    operator: Callable[..., Any], rule: VmapRule, level: int, arguments: Sequence[Any]
) -> Any:
    unwrap, wrap = torch_internals.unwrap_batched, torch_internals.wrap_batched
    pairs = [unwrap(x, level) if isinstance(x, Tensor) else (x, None) for x in arguments]
    inner, mapped_dims = zip(*pairs, strict=True)
    with torch_internals.suspend_innermost_transform():
        if mapped_dims.count(None) == len(inner):
            return operator(*inner)
        results = rule(mapped_dims, inner)
    if isinstance(results, Tensor):
        return wrap(results, 0, level)
    return type(results)(wrap(result, 0, level) for result in results)


def map_function(
    function: Callable[..., Any], mapped_dims: MappedDims, arguments: Sequence[Any]
) -> Any:
    """The rule of an operator that `function` expresses in other operators."""
    return torch.vmap(function, tuple(mapped_dims))(*arguments)


def move_mapped_dims(
    core_dims: MappedDims, mapped_dims: MappedDims, arguments: Sequence[Any]
) -> list[Any] | None:
    """The arguments with the mapped dimension as their first batch dimension.

    Returns None if an argument with no batch dimensions is mapped.
    """
    batch_ranks = []
    for value, core, mapped in zip(arguments, core_dims, mapped_dims, strict=True):
        if core is None and mapped is not None:
            return None
        is_batched = core is not None and value is not None
        batch_ranks.append(value.ndim - core - (mapped is not None) if is_batched else 0)
    rank = max(batch_ranks)
    moved = list(arguments)
    for index, mapped in enumerate(mapped_dims):
        if mapped:
            moved[index] = moved[index].movedim(mapped, 0)
        if mapped is not None and batch_ranks[index] < rank:
            moved[index] = moved[index][(slice(None), *[None] * (rank - batch_ranks[index]))]
    return moved
