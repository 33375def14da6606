"""Oracles that share no code with the kernels or the reference."""

import json
import math
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torchvision import ops

import iou_ext
from iou_ext import KINDS
from tests.support import (
    FORMATS,
    assert_grad_close,
    assert_within,
    compute_value_and_grads,
    get_shorter_hull_side,
    make_boxes,
)

CASES = json.loads((Path(__file__).parent / "cases.json").read_text())


def test_unit_squares_offset_by_a_half(api, kernel_device):
    a, b = torch.tensor(
        [[0, 0, 1, 1], [0.5, 0.5, 1.5, 1.5]], dtype=torch.float64, device=kernel_device
    )
    expected = torch.tensor([1 / 7, -5 / 63, 2 / 63, 2 / 63, 2 / 63], dtype=torch.float64)
    assert_within(api.aligned_iou(a, b, "all"), expected, 1e-15)
    assert_within(api.iou_loss(a, b, "all"), 1 - expected, 1e-15)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_stored_cases(api, kernel_device, case):
    dtype, fmt = getattr(torch, case["dtype"]), case["fmt"]
    pred, target = (
        torch.tensor(case[k], dtype=dtype, device=kernel_device) for k in ("pred", "target")
    )
    floor = 1 / get_shorter_hull_side(pred, target, fmt)
    for kind in KINDS:
        expected = torch.tensor(case["grad_pred"][kind], dtype=torch.float64)
        loss, grad, _ = compute_value_and_grads(api.iou_loss, pred.float(), target, kind, fmt=fmt)
        for actual in ((loss, grad), iou_ext.loss_and_grad(pred, target, kind, fmt=fmt)):
            assert actual[0].item() == pytest.approx(case["loss"][kind], abs=5e-6)
            assert_grad_close(actual[1], expected, floor)


@pytest.mark.parametrize(
    ("kind", "baseline"),
    [
        ("giou", ops.generalized_box_iou_loss),
        ("diou", ops.distance_box_iou_loss),
        ("ciou", ops.complete_box_iou_loss),
    ],
)
def test_torchvision_agrees_on_ordinary_boxes(api, kernel_device, kind, baseline):
    pred, target = make_boxes(2, 500, device=kernel_device)
    actual = compute_value_and_grads(api.iou_loss, pred, target, kind, reduction="none")
    expected = compute_value_and_grads(baseline, pred.cpu().double(), target.cpu().double(), eps=0)
    assert_within(actual[0], expected[0], 5e-6)
    for grad, expected_grad in zip(actual[1:], expected[1:], strict=True):
        assert_grad_close(grad, expected_grad, 1 / get_shorter_hull_side(pred, target, "xyxy"))


def compute_exact_losses(pred, target, fmt):
    """The definitions in rational arithmetic, for boxes with no side of 0."""

    def get_spans(box):
        for first, second in ((box[0], box[2]), (box[1], box[3])):
            a, b = Fraction(first), Fraction(second)
            formats = {"xywh": (a, a + b), "cxcywh": (a - b / 2, a + b / 2), "ltrb": (-a, b)}
            yield formats.get(fmt, (a, b))

    axes, inversion = [], 0
    for (p1, p2), span in zip(get_spans(pred), get_spans(target), strict=True):
        t1, t2 = sorted(span)
        if p1 > p2:
            inversion += (p1 - p2) / (p1 - p2 + t2 - t1)
            p1 = p2 = (p1 + p2) / 2
        overlap, hull = max(min(p2, t2) - max(p1, t1), 0), max(p2, t2) - min(p1, t1)
        axes.append((p2 - p1, t2 - t1, overlap, hull, (p1 + p2 - t1 - t2) / 2))
    (w, wt, iw, cw, dx), (h, ht, ih, ch, dy) = axes
    union = w * h + wt * ht - iw * ih
    iou = 1 - iw * ih / union
    diou = iou + (dx**2 + dy**2) / (cw**2 + ch**2)
    v = 4 / math.pi**2 * (math.atan2(wt, ht) - math.atan2(w, h)) ** 2 if w + h else 0
    ciou = diou + (v * v / (iou + v) if v else 0)
    eiou = diou + (w - wt) ** 2 / cw**2 + (h - ht) ** 2 / ch**2
    return [float(x + inversion) for x in (iou, iou + 1 - union / (cw * ch), diou, ciou, eiou)]


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("distance", [0, 1e3, 1e5])
def test_rational_arithmetic_agrees_far_from_the_origin(api, kernel_device, fmt, distance):
    boxes = make_boxes(2, 100, fmt=fmt, dtype=torch.float64)
    if fmt in ("xywh", "cxcywh"):  # sizes far below the spacing of the positions
        boxes = boxes * 1e-3
        boxes[..., 2:] *= torch.where(torch.rand(2, 100, 2) < 0.2, -1, 1)
    shift = {"xyxy": [1, 1, 1, 1], "ltrb": [-1, -1, 1, 1]}.get(fmt, [1, 1, 0, 0])
    pred, target = (boxes + distance * torch.tensor(shift)).float()
    expected = [
        compute_exact_losses(p, t, fmt) for p, t in zip(pred.tolist(), target.tolist(), strict=True)
    ]
    actual = api.iou_loss(
        pred.to(kernel_device), target.to(kernel_device), "all", fmt=fmt, reduction="none"
    )
    assert_within(actual, torch.tensor(expected, dtype=torch.float64).T, 5e-6)
