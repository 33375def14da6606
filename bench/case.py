"""A benchmark case: implementations that must agree, and the goals for their times."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchvision.ops import box_convert

from bench.timing import Implementation, Inputs

Times = Mapping[str, float]
Goal = Callable[[Times], tuple[bool, str]]


@dataclass
class Case:
    inputs: Inputs
    fused: Implementation
    baselines: Mapping[str, Implementation]  # these compute what `fused` does
    goals: Sequence[Goal]
    references: Mapping[str, Implementation] = field(default_factory=dict)  # these need not
    bytes_moved: int = 0
    tolerance: float = 1e-3  # of a result's largest entry

    def get_implementations(self) -> dict[str, Implementation]:
        return {"iou_ext": self.fused, **self.baselines, **self.references}

    def check(self) -> None:
        expected_tensors = _get_tensors(self.fused(*self.inputs))
        for name, baseline in self.baselines.items():
            for actual, expected in zip(
                _get_tensors(baseline(*self.inputs)), expected_tensors, strict=True
            ):
                limit = self.tolerance * expected.abs().max() if expected.is_floating_point() else 0
                wrong = ~((actual.reshape(expected.shape) - expected).abs() <= limit)
                # Baselines round computed edges, and so can cross a non-differentiable point.
                if wrong.sum() > expected.numel() * self.tolerance / 10:
                    raise AssertionError(f"{name} disagrees with iou_ext in {wrong.sum()} elements")


# Each case's name, and the function that makes it.
Suite = Iterator[tuple[str, Callable[[], Case]]]


def _get_tensors(result: object) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    return [tensor.detach() for tensor in results if isinstance(tensor, Tensor)]


def require_speedup(bound: float, *baselines: str) -> Goal:
    """At least `bound` times as fast as the fastest whose name starts with a baseline's."""

    def evaluate(times: Times) -> tuple[bool, str]:
        best = min((name for name in times if name.startswith(baselines)), key=times.__getitem__)
        ratio = times[best] / times["iou_ext"]
        return ratio >= bound, f"{ratio:.2f}x faster than {best} (>= {bound:g})"

    return evaluate


def require_time_ratio(bound: float, reference: str) -> Goal:
    def evaluate(times: Times) -> tuple[bool, str]:
        ratio = times["iou_ext"] / times[reference]
        return ratio <= bound, f"{ratio:.2f}x the time of {reference} (<= {bound:.3g})"

    return evaluate


def require_any(*goals: Goal) -> Goal:
    def evaluate(times: Times) -> tuple[bool, str]:
        results = [goal(times) for goal in goals]
        return any(met for met, _ in results), " or ".join(text for _, text in results)

    return evaluate


def make_training_step(loss: Callable[..., Tensor], loss_scale: float = 1) -> Implementation:
    """Forward and backward. Returns the loss and each input's gradient, and leaves none behind."""

    def step(*inputs: Tensor) -> tuple[Tensor | None, ...]:
        value = loss(*inputs)
        (value if loss_scale == 1 else value * loss_scale).backward()
        results = [value]
        for tensor in inputs:
            if tensor.grad is not None:
                results.append(tensor.grad)
                tensor.grad = None
        return tuple(results)

    return step


def compile_static(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Specialised to the case's sizes, which is the compiler at its best."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def make_boxes(*shape: int, device: str) -> Tensor:
    """xyxy, in an image of 640 pixels."""
    corner = torch.rand(*shape, 2, device=device) * 500
    return torch.cat([corner, corner + torch.rand(*shape, 2, device=device) * 120 + 20], -1)


def convert_format(corners: Tensor, fmt: str) -> Tensor:
    if fmt == "ltrb":
        return corners * corners.new_tensor([-1, -1, 1, 1])
    return box_convert(corners, "xyxy", fmt)


def make_box_pairs(*shape: int, device: str) -> tuple[Tensor, Tensor]:
    """Predictions near their targets."""
    target = make_boxes(*shape, device=device)
    return target + torch.rand_like(target) * 16 - 8, target
