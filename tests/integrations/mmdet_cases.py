"""The calls whose results in mmdetection are recorded. They run on its classes and iou_ext's."""

import json
import random
from pathlib import Path

import torch

VALUES_PATH = Path(__file__).with_name("mmdet_values.json")
ROW_COUNT = 10

_LOSSES = {
    "IoULoss": ("IoULoss", {}),
    "IoULoss linear": ("IoULoss", {"mode": "linear"}),
    "IoULoss square": ("IoULoss", {"mode": "square", "eps": 1e-16}),
    "IoULoss log eps": ("IoULoss", {"eps": 1e-16}),
    "IoULoss linear eps": ("IoULoss", {"linear": True, "eps": 0.3}),
    "GIoULoss": ("GIoULoss", {"loss_weight": 2.0}),
    "DIoULoss": ("DIoULoss", {}),
    "CIoULoss": ("CIoULoss", {"loss_weight": 0.5}),
}
# The weight's shape, and the other arguments of forward.
_CALLS = {
    "mean": (None, {}),
    "row weights": ((ROW_COUNT,), {"avg_factor": 3.5}),
    "coordinate weights": ((ROW_COUNT, 4), {"reduction_override": "sum"}),
    "none": ((ROW_COUNT,), {"avg_factor": 3.5, "reduction_override": "none"}),
}
LOSS_CASES = {
    f"{loss}, {call}": (*_LOSSES[loss], *_CALLS[call]) for loss in _LOSSES for call in _CALLS
}
OVERLAP_CASES = {
    f"{mode}, is_aligned={is_aligned}": (mode, is_aligned)
    for mode in ("iou", "iof", "giou")
    for is_aligned in (False, True)
}
_THRESHOLDS = {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4}
ASSIGNER_CASES = {
    "assigner": _THRESHOLDS,
    "assigner min_pos_iou": _THRESHOLDS | {"min_pos_iou": 0.3},
    "assigner no low quality": _THRESHOLDS | {"match_low_quality": False},
    "assigner crowds": _THRESHOLDS | {"min_pos_iou": 0.3, "ignore_iof_thr": 0.5},
}


def draw_uniform(seed, *shape):
    """Python's generator gives the same numbers in every release, which torch's need not."""
    generator = random.Random(seed)
    values = [generator.random() for _ in range(torch.Size(shape).numel())]
    return torch.tensor(values, dtype=torch.float64).view(shape)


def make_box_pairs():
    """Pairs that range from nearly identical to disjoint."""
    corner, size = draw_uniform(0, 2, ROW_COUNT, 2) * 40 + 10
    spread = torch.linspace(0, 1, ROW_COUNT, dtype=torch.float64)[:, None] ** 2 + 0.05
    moved = corner + size * 1.4 * spread
    resized = size * (0.75 + 0.5 * draw_uniform(1, ROW_COUNT, 2))
    return torch.cat([moved, moved + resized], 1), torch.cat([corner, corner + size], 1)


def make_weight(shape):
    """Weights of which about a third are 0."""
    return (draw_uniform(4, *shape) - 0.3).clamp(min=0)


def make_assigner_boxes():
    """Targets, a grid of anchors on which IoUs tie, and two crowd regions."""
    corner = (draw_uniform(2, 30, 2) * 70).round()
    targets = torch.cat([corner, corner + (draw_uniform(3, 30, 2) * 26 + 4).round()], 1)
    steps = torch.arange(0, 96, 12, dtype=torch.float64)
    centers = torch.cartesian_prod(steps, steps)
    anchors = torch.cat([torch.cat([centers - r, centers + r], 1) for r in (8, 14)])
    return targets.float(), anchors.float(), torch.tensor([[0.0, 0, 40, 30], [60, 50, 99, 99]])


def evaluate_loss(module, name, device="cpu", dtype=torch.float64):
    """The loss and the gradient for `pred`."""
    class_name, options, weight_shape, arguments = LOSS_CASES[name]
    pred, target = (boxes.to(device, dtype) for boxes in make_box_pairs())
    weight = None if weight_shape is None else make_weight(weight_shape).to(device, dtype)
    loss = getattr(module, class_name)(**options)(
        pred.requires_grad_(), target, weight, **arguments
    )
    return [loss.detach(), *torch.autograd.grad(loss.sum(), pred)]


def evaluate_overlaps(bbox_overlaps, name, device="cpu", dtype=torch.float64):
    """The overlaps of a batch of two, and the gradients of their sum."""
    boxes = [b.view(2, -1, 4).to(device, dtype).requires_grad_() for b in make_box_pairs()]
    overlaps = bbox_overlaps(*boxes, *OVERLAP_CASES[name])
    return [overlaps.detach(), *torch.autograd.grad(overlaps.sum(), boxes)]


def load_recorded(name):
    """mmdetection's results of a case, flattened."""
    records = json.loads(VALUES_PATH.read_text("utf-8"))[name]
    return [torch.tensor(values, dtype=torch.float64) for values in records]
