"""The published formulas for one pair of xyxy boxes of positive size, in Python floats."""

import math

import torch


def compute_iou(pred, target, ratio=1.0):
    overlap, pred_area, target_area = 1.0, 1.0, 1.0
    for axis in (0, 1):
        (centre, size), (target_centre, target_size) = (
            ((box[axis] + box[axis + 2]) / 2, (box[axis + 2] - box[axis]) * ratio)
            for box in (pred, target)
        )
        reach = (size + target_size) / 2 - abs(centre - target_centre)
        overlap *= max(0.0, min(reach, size, target_size))
        pred_area, target_area = pred_area * size, target_area * target_size
    return overlap / (pred_area + target_area - overlap)


def compute_hull(pred, target):
    return [max(pred[i + 2], target[i + 2]) - min(pred[i], target[i]) for i in (0, 1)]


def compute_aspect_term(pred, target):
    slopes = [math.atan((box[2] - box[0]) / (box[3] - box[1])) for box in (pred, target)]
    return 4 / math.pi**2 * (slopes[0] - slopes[1]) ** 2


def compute_loss(boxes, frozen, kind, power=1, inner_ratio=1, focal_gamma=0, scale=None):
    """The factors that are constant in the gradient come from the pair `frozen`."""
    pred, target = boxes
    (w, h), (wt, ht) = ((box[2] - box[0], box[3] - box[1]) for box in boxes)
    dx, dy = ((pred[i] + pred[i + 2] - target[i] - target[i + 2]) / 2 for i in (0, 1))
    (cw, ch), rho = compute_hull(*boxes), math.hypot(dx, dy)
    iou = compute_iou(*boxes, inner_ratio)
    distance = (rho / math.hypot(cw, ch)) ** 2
    union = (w * h + wt * ht) / (1 + compute_iou(*boxes))
    frozen_v, frozen_iou = compute_aspect_term(*frozen), compute_iou(*frozen)
    penalties = {
        "iou": [],
        "giou": [max(0.0, 1 - union / (cw * ch))],
        "diou": [distance],
        "ciou": [distance, frozen_v / (1 - frozen_iou + frozen_v) * compute_aspect_term(*boxes)],
        "eiou": [distance, ((w - wt) / cw) ** 2, ((h - ht) / ch) ** 2],
    }
    match kind:
        case "log_iou":
            loss = -math.log(max(iou, 1e-6))
        case "siou":
            gamma = 2 - (1 - 2 * math.sin(math.asin(abs(dy) / rho) - math.pi / 4) ** 2)
            delta = sum(1 - math.exp(-gamma * (d / c) ** 2) for d, c in ((dx, cw), (dy, ch)))
            omega = sum((1 - math.exp(-abs(a - b) / max(a, b))) ** 4 for a, b in ((w, wt), (h, ht)))
            loss = 1 - iou + (delta + omega) / 2
        case "wiou":
            loss = (1 - iou) * math.exp((rho / math.hypot(*compute_hull(*frozen))) ** 2)
        case "mpdiou":
            loss = 1 - iou + (math.dist(pred, target) / scale) ** 2
        case "nwd":
            loss = 1 - math.exp(-math.hypot(dx, dy, (w - wt) / 2, (h - ht) / 2) / scale)
        case _:
            loss = 1 - iou**power + sum(term**power for term in penalties[kind])
    return loss * frozen_iou**focal_gamma


def compute_losses_and_grads(boxes, kind, **options):
    """For `boxes` [2, N, 4]: the losses [N], and their central differences [2, N, 4]."""

    def evaluate(moved):
        rows = zip(moved.transpose(0, 1).tolist(), boxes.transpose(0, 1).tolist(), strict=True)
        return boxes.new_tensor([compute_loss(*row, kind, **options) for row in rows])

    steps = 1e-6 * torch.eye(8, dtype=torch.float64).view(8, 2, 1, 4)
    slopes = torch.stack([(evaluate(boxes + s) - evaluate(boxes - s)) / 2e-6 for s in steps])
    return evaluate(boxes), slopes.view(2, 4, -1).mT
