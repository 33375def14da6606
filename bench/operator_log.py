"""Counts the operators that a function dispatches, and those that would synchronize with a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default)


def _is_synchronizing(operator: Any, args: Any, kwargs: Any, result: Any) -> bool:
    if operator in _INDEXING:  # the shape depends on data only for a mask
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is torch.ops.aten._to_copy.default and not kwargs.get("non_blocking"):
        return args[0].device != result.device
    return not _DATA_DEPENDENT_TAGS.isdisjoint(operator.tags)


class OperatorLog(TorchDispatchMode):
    """Records every operator, views and the backward pass included."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.synchronizing: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.operators.append(func)
        if _is_synchronizing(func, args, kwargs, result):
            self.synchronizing.append(func)
        return result


def log_operators(function: Callable[[], object]) -> OperatorLog:
    with OperatorLog() as log:
        function()
    return log
