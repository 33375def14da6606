"""Each call site in the form that its trainer has, against one call of iou_ext."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchvision import ops

import iou_ext
from bench import baselines
from bench.case import (
    Case,
    Suite,
    convert_format,
    make_box_pairs,
    make_boxes,
    make_training_step,
    require_speedup,
)
from bench.loss import LOSS_SCALE

_TENFOLD = [require_speedup(10, "eager")]
_corners = partial(ops.box_convert, in_fmt="cxcywh", out_fmt="xyxy")


def _make_yolo_case(device: str) -> Case:
    def compute_eager_loss(
        pred: Tensor, target: Tensor, scores: Tensor, mask: Tensor, total: Tensor
    ) -> Tensor:
        ciou = baselines.compute_aligned(pred[mask], target[mask], "ciou")[:, None]
        return ((1 - ciou) * scores[mask]).sum() / total

    def fused(pred: Tensor, target: Tensor, scores: Tensor, mask: Tensor, total: Tensor) -> Tensor:
        return iou_ext.iou_loss(pred, target, "ciou", weight=scores, mask=mask, normalizer=total)

    pred, target = make_box_pairs(16, 8400, device=device)
    mask = torch.rand(16, 8400, device=device) < 0.06
    scores = torch.rand(16, 8400, 1, device=device) * mask[..., None]
    inputs = pred.bfloat16().requires_grad_(), target, scores, mask, scores.sum()
    others = {"eager": make_training_step(compute_eager_loss, LOSS_SCALE)}
    return Case(inputs, make_training_step(fused, LOSS_SCALE), others, _TENFOLD, tolerance=0.02)


def _make_detr_loss_case(pairs: int, device: str) -> Case:
    def compute_eager_loss(pred: Tensor, target: Tensor) -> Tensor:
        return (1 - ops.generalized_box_iou(_corners(pred), _corners(target)).diag()).sum() / pairs

    pred, target = (convert_format(b / 640, "cxcywh") for b in make_box_pairs(pairs, device=device))
    fused = make_training_step(partial(iou_ext.iou_loss, fmt="cxcywh", normalizer=pairs), 2)
    return Case(
        (pred.requires_grad_(), target),
        fused,
        {"eager": make_training_step(compute_eager_loss, 2)},
        _TENFOLD,
    )


def _make_detr_matcher_case(device: str) -> Case:
    # Denoising queries and class labels are sliced off.
    queries = convert_format(make_boxes(16, 500, device=device) / 640, "cxcywh")[:, 200:]
    targets = convert_format(make_boxes(16, 23, device=device) / 640, "cxcywh")
    return Case(
        (queries, torch.nn.functional.pad(targets, (1, 0))[..., 1:5]),
        partial(iou_ext.pairwise_iou, kind="giou", fmt="cxcywh"),
        {"eager": lambda a, b: ops.generalized_box_iou(_corners(a), _corners(b))},
        _TENFOLD,
    )


def _make_fcos_case(device: str) -> Case:
    def compute_eager_loss(pred: Tensor, target: Tensor, mask: Tensor, centres: Tensor) -> Tensor:
        boxes = [
            torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], -1)[mask]
            for sides in (pred, target)
        ]
        return ops.generalized_box_iou_loss(*boxes, reduction="sum") / max(1, mask.sum().item())

    def fused(pred: Tensor, target: Tensor, mask: Tensor, _: Tensor) -> Tensor:
        return iou_ext.iou_loss(pred, target, fmt="ltrb", mask=mask)

    pred, target = torch.rand(2, 8, 13343, 4, device=device) * 60 + 4
    mask = torch.rand(8, 13343, device=device) < 0.02
    inputs = pred.requires_grad_(), target, mask, torch.rand(13343, 2, device=device) * 800
    return Case(
        inputs,
        make_training_step(fused),
        {"eager": make_training_step(compute_eager_loss)},
        _TENFOLD,
    )


def list_cases(device: str) -> Suite:
    """Call sites in detectors, against the eager code that they replace."""
    cases: dict[str, Callable[[str], Case]] = {
        "YOLOv8 box loss": _make_yolo_case,
        "DETR box loss, 50 pairs": partial(_make_detr_loss_case, 50),
        "DETR box loss, 512 pairs": partial(_make_detr_loss_case, 512),
        "DETR matcher": _make_detr_matcher_case,
        "FCOS box loss": _make_fcos_case,
    }
    for name, build in cases.items():
        yield name, partial(build, device)


SUITES = {"sites": list_cases}
