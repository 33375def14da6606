"""ultralytics' criterion and whole training step, stock and patched.

`python -m bench.ultralytics` prints the operator counts, host syncs and assigner memory.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import iou_ext
from bench import yolo_inputs
from bench.case import Case, Suite, make_training_step, require_speedup
from bench.operator_log import log_operators

# Model, batch size, most targets an image, and the speedup goals on the CPU and on a GPU.
_WORKLOADS = (
    ("yolo11n", 16, 60, 10, 6),
    ("yolo26n", 16, 60, 10, 6),
    ("yolo11n", 8, 800, 20, 10),
    ("yolo26n", 8, 800, 20, 10),
    ("yolo11n-obb", 8, 300, 15, 10),
)


def _make_workload(name: str, batch_size: int, max_count: int, device: str) -> tuple[Any, ...]:
    """The stock model, its patched copy, and the labels."""
    stock = yolo_inputs.make_model(name).to(device)
    counts = yolo_inputs.make_target_counts(batch_size, max_count)
    labels = yolo_inputs.make_labels(
        counts, yolo_inputs.make_grid(640, 640), is_oriented="obb" in name
    )
    return stock, iou_ext.patch_model(copy.deepcopy(stock)), labels


def _make_criterion_case(
    name: str, batch_size: int, max_count: int, min_speedup: float, device: str, *, compiles: bool
) -> Case:
    stock, patched, labels = _make_workload(name, batch_size, max_count, device)
    grid, bin_count = yolo_inputs.make_grid(640, 640), stock.model[-1].reg_max
    heads = [
        yolo_inputs.make_head_outputs(labels, batch_size, grid, bin_count)
        for _ in range(2 if "26" in name else 1)
    ]
    labels = {key: tensor.to(device) for key, tensor in labels.items()}
    inputs = [tensor.to(device).requires_grad_() for head in heads for tensor in head.values()]
    features = yolo_inputs.make_predictions([{"scores": inputs[1].detach()}], grid)["feats"]

    def make_step(criterion: Callable[..., Any]) -> Callable[..., object]:
        def compute_loss(*tensors: Tensor) -> Tensor:
            remaining = iter(tensors)
            outputs = [
                {key: next(remaining) for key in head} | {"feats": features} for head in heads
            ]
            preds = (
                outputs[0]
                if len(heads) == 1
                else dict(zip(("one2many", "one2one"), outputs, strict=True))
            )
            loss: Tensor = criterion(preds, labels)[0]
            return loss.sum()

        return make_training_step(compute_loss)

    criterion = stock.init_criterion()
    baseline = "compiled" if compiles else "ultralytics"
    return Case(
        inputs,
        make_step(patched.criterion),
        {baseline: make_step(torch.compile(criterion, dynamic=False) if compiles else criterion)},
        [require_speedup(min_speedup, baseline)],
    )


def _make_step_case(name: str, batch_size: int, max_count: int, device: str) -> Case:
    stock, patched, labels = _make_workload(name, batch_size, max_count, device)
    labels = {key: tensor.to(device) for key, tensor in labels.items()}

    def make_step(model: Any) -> Callable[..., object]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

        def run_step(images: Tensor) -> None:
            with torch.autocast(device, enabled=device == "cuda"):
                loss = model({**labels, "img": images})[0].sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run_step

    images = torch.rand(batch_size, 3, 640, 640, device=device)
    goals = [require_speedup(1, "ultralytics")]
    return Case([images], make_step(patched), {}, goals, {"ultralytics": make_step(stock)})


def list_criterion_cases(device: str) -> Suite:
    """YOLO's criterion, forward and backward, 640 x 640 with 80 classes: batch x most targets."""
    for name, batch_size, max_count, *goals in _WORKLOADS:
        arguments = name, batch_size, max_count, goals[device == "cuda"], device
        yield (
            f"{name} {batch_size}x{max_count}",
            partial(_make_criterion_case, *arguments, compiles=False),
        )


def list_compiled_cases(device: str) -> Suite:
    """The same, against torch.compile of the stock criterion on one fixed batch."""
    for name, batch_size, max_count, *_ in _WORKLOADS:
        arguments = name, batch_size, max_count, 1, device
        yield (
            f"{name} {batch_size}x{max_count}",
            partial(_make_criterion_case, *arguments, compiles=True),
        )


def list_step_cases(device: str) -> Suite:
    """A whole YOLO training step with SGD, 640 x 640; under autocast on a GPU."""
    for name, batch_size, max_count, *_ in _WORKLOADS:
        size = batch_size if device == "cuda" else 2
        yield f"{name} {size}x{max_count}", partial(_make_step_case, name, size, max_count, device)


SUITES = {
    "yolo_criterion": list_criterion_cases,
    "yolo_compiled": list_compiled_cases,
    "yolo_step": list_step_cases,
}


def measure_assigner_memory(batch_size: int, target_count: int, device: str) -> int:
    """The peak bytes that one call takes from torch's allocator, its results included."""
    grid = yolo_inputs.make_grid(640, 640, device)
    corners = torch.rand(batch_size, target_count, 2, device=device) * 600
    inputs = (
        torch.rand(len(grid.points), 80, device=device),
        torch.cat([grid.points - 16, grid.points + 16], -1),
        grid.points,
        torch.cat([corners, corners + 40], -1),
        torch.randint(80, corners.shape[:2], device=device),
    )
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        iou_ext.assign_task_aligned(*inputs)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        iou_ext.assign_task_aligned(*inputs)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.ultralytics", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    print("| criterion | operators | stock | host syncs | stock |\n|---|---|---|---|---|")
    for name, make_case in list_criterion_cases(device):
        torch.manual_seed(0)
        case = make_case()
        logs = []
        for step in (case.fused, case.baselines["ultralytics"]):
            step(*case.inputs)  # fills the caches of anchors and constants
            logs.append(log_operators(partial(step, *case.inputs)))
        cells = [len(log.operators) for log in logs] + [len(log.synchronizing) for log in logs]
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
    megabytes = measure_assigner_memory(128, 5000, device) / 1e6
    print(f"\nThe assigner allocates {megabytes:.1f} MB for 128 images of 5,000 targets (< 100).")


if __name__ == "__main__":
    main()
