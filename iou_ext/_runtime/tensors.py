"""The dtypes of results, and tensors that the operators and the integrations create."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def get_result_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    return torch.float64 if a.dtype is torch.float64 or b.dtype is torch.float64 else torch.float32


def get_widest_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def promote_to_float32(tensor: Tensor) -> Tensor:
    """Leaves float64 as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def make_constant(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` on `device`. A blocking copy would wait for the stream."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def allocate_grad(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Has `dtype` if `tensor` was broadcast to `shape`: it is summed before it is rounded."""
    return tensor.new_empty(size=shape, dtype=tensor.dtype if tensor.shape == shape else dtype)


def reduce_grad(grad: Tensor, tensor: Tensor) -> Tensor:
    """Sums over the dimensions along which `tensor` was broadcast, then rounds to its dtype."""
    return grad if grad.shape == tensor.shape else grad.sum_to_size(tensor.shape).to(tensor.dtype)
