"""Rotated boxes, against torchvision's IoU and ultralytics' ProbIoU."""

import math
from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_iou

import iou_ext
from bench.case import Case, Suite, compile_static, make_training_step, require_speedup


def _make_boxes(count: int, centre_range: float, half_turn: float, device: str) -> Tensor:
    span = torch.tensor([centre_range, centre_range, 80, 80, half_turn], device=device)
    return torch.rand(count, 5, device=device) * span + span.new_tensor([0, 0, 20, 20, 0])


def _make_matrix_case(n: int, m: int, is_scattered: bool, device: str) -> Case:
    bound = 5 if device == "cuda" else 50 if is_scattered else 20
    return Case(
        [_make_boxes(count, 1024 if is_scattered else 14, 180, device) for count in (n, m)],
        partial(iou_ext.pairwise_iou, fmt="cxcywhr"),
        {"torchvision": partial(box_iou, fmt="cxcywhr")},
        [require_speedup(bound, "torchvision")],
    )


def _make_loss_case(kind: str, row_count: int, device: str) -> Case:
    from ultralytics.utils.metrics import probiou  # only this case needs ultralytics

    target = _make_boxes(row_count, 1024, math.pi, device)
    pred = target + (torch.rand_like(target) - 0.5) * target.new_tensor([16, 16, 16, 16, 0.6])
    baseline = {
        "compiled": make_training_step(compile_static(lambda a, b: (1 - probiou(a, b)).mean()))
    }
    is_same_loss = kind == "probiou"
    return Case(
        (pred.requires_grad_(), target),
        make_training_step(partial(iou_ext.iou_loss, kind=kind, fmt="cxcywh_rad")),
        baseline if is_same_loss else {},
        [require_speedup(4 if is_same_loss and device == "cpu" else 2, "compiled")],
        {} if is_same_loss else baseline,
    )


def make_rotated_cases(device: str) -> Suite:
    """Rotated boxes: pairwise_iou, and the losses against compiled ProbIoU."""
    for n, m in ((100, 20_000), (5000, 37)):
        for layout in ("scattered", "overlapping"):
            build = partial(_make_matrix_case, n, m, layout == "scattered", device)
            yield f"pairwise {n}x{m} {layout}", build
    for kind in ("probiou", "iou"):
        for row_count in (20_000, 300_000):
            yield f"{kind} loss {row_count}", partial(_make_loss_case, kind, row_count, device)


SUITES = {"rotated": make_rotated_cases}
