"""Elementary functions for the reference formulas, with the gradients that the rules give at 0."""

import torch
from torch import Tensor


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """0, with a gradient of 0, where `denominator` is 0."""
    is_zero = denominator == 0
    return torch.where(is_zero, 0, numerator / torch.where(is_zero, 1, denominator))


def safe_power(base: Tensor, exponent: float) -> Tensor:
    """0, with a gradient of 0, where `base` is 0. An `exponent` of 1 is the identity."""
    if exponent == 1:
        return base
    is_zero = base <= 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, base) ** exponent)


def clamp_negative(value: Tensor) -> Tensor:
    """Unlike `clamp(min=0)`, this passes the gradient at 0."""
    return torch.where(value < 0, 0, value)


def compute_area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def compute_squared_norm(vector: Tensor) -> Tensor:
    return vector.square().sum(-1)
