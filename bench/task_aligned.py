"""assign_task_aligned against ultralytics' assigner."""

from functools import partial
from typing import Any

from torch import Tensor

import iou_ext
from bench import yolo_inputs
from bench.case import Case, Suite, require_speedup


def _make_case(
    batch_size: int,
    max_count: int,
    min_speedup: float | None,
    device: str,
    *,
    image_size: int = 640,
    is_trained: bool = True,
    **label_options: Any,
) -> Case:
    grid = yolo_inputs.make_grid(image_size, image_size)
    counts = yolo_inputs.make_target_counts(batch_size, max_count)
    labels = yolo_inputs.make_labels(counts, grid, **label_options)
    head = yolo_inputs.make_head_outputs(labels, batch_size, grid, 16, is_trained=is_trained)
    arguments = yolo_inputs.make_assigner_arguments(labels, head, grid)
    options = {name: arguments.pop(name) for name in ("kind", "fmt")}
    assign_stock = yolo_inputs.make_stock_assigner("angle" in head)

    def assign(*tensors: Any) -> iou_ext.Assignment:
        return iou_ext.assign_task_aligned(**dict(zip(arguments, tensors, strict=True)), **options)

    def run_stock(*tensors: Tensor) -> tuple[Tensor, ...]:
        return assign_stock(**dict(zip(arguments, tensors, strict=True)))

    # The stock result is dense, and reducing it is no part of its time.
    inputs = [tensor.to(device) for tensor in arguments.values()]
    error = (run_stock(*inputs)[2].sum(-1) - assign(*inputs).score).abs()
    if (error > 1e-3).float().mean() > 1e-4:
        raise AssertionError("ultralytics' scores disagree with iou_ext's")
    goals = [require_speedup(min_speedup or 1, "ultralytics")]
    return Case(inputs, assign, {}, goals, {"ultralytics": run_stock})


def list_cases(device: str) -> Suite:
    """assign_task_aligned, 640 x 640 with 80 classes: batch size x most targets an image."""
    sparse, crowded = (15, 30) if device == "cuda" else (40, 100)
    yield "16x60", partial(_make_case, 16, 60, sparse, device)
    yield "16x60 untrained", partial(_make_case, 16, 60, sparse, device, is_trained=False)
    yield "8x800", partial(_make_case, 8, 800, crowded, device)
    yield "8x300 oriented", partial(_make_case, 8, 300, None, device, is_oriented=True)
    yield "16x20 large targets", partial(_make_case, 16, 20, None, device, side_range=(60, 500))
    yield "2x150 at 1280 x 1280", partial(_make_case, 2, 150, None, device, image_size=1280)


SUITES = {"task_aligned": list_cases}
