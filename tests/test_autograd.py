"""The losses behave under autograd as any PyTorch op does."""

import math
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import iou_ext
from iou_ext import KINDS, reference
from tests.support import (
    FORMATS,
    assert_same,
    assert_within,
    compute_value_and_grads,
    convert_format,
    make_boxes,
    make_leaf,
)


def make_smooth_boxes(fmt, device):
    """Float64 boxes away from any non-differentiable point, some of them inverted."""
    corners = make_boxes(2, 6, dtype=torch.float64)
    corners[0, 0], corners[1, 1] = corners[0, 0, [2, 1, 0, 3]], corners[1, 1, [2, 3, 0, 1]]
    return [make_leaf(boxes) for boxes in convert_format(corners, fmt).to(device)]


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "eiou"])
def test_finite_differences(device, kind, fmt):
    boxes = make_smooth_boxes(fmt, device)
    for function in (iou_ext.iou_loss, iou_ext.aligned_iou):
        assert gradcheck(lambda a, b, f=function: f(a, b, kind, fmt=fmt), boxes)
        assert gradgradcheck(lambda a, b, f=function: f(a, b, kind, fmt=fmt), boxes, fast_mode=True)


def test_finite_differences_of_ciou_at_frozen_alpha(device):
    def compute_aspect_term(a, b):
        angles = [torch.atan((t[:, 2] - t[:, 0]) / (t[:, 3] - t[:, 1])) for t in (a, b)]
        return 4 / math.pi**2 * (angles[0] - angles[1]) ** 2

    pred, target = make_boxes(2, 20, dtype=torch.float64, device=device)
    alpha = compute_aspect_term(pred, target) / (
        1 - iou_ext.aligned_iou(pred, target) + compute_aspect_term(pred, target)
    )
    _, *grads = compute_value_and_grads(iou_ext.iou_loss, pred, target, "ciou", reduction="none")

    def compute_frozen_loss(a, b):
        return iou_ext.iou_loss(a, b, "diou", reduction="none") + alpha * compute_aspect_term(a, b)

    for i, step in enumerate(torch.eye(4, dtype=torch.float64, device=device) * 1e-6):
        by_pred = compute_frozen_loss(pred + step, target) - compute_frozen_loss(
            pred - step, target
        )
        by_target = compute_frozen_loss(pred, target + step) - compute_frozen_loss(
            pred, target - step
        )
        assert_within(grads[0][:, i], by_pred / 2e-6, 1e-8)
        assert_within(grads[1][:, i], by_target / 2e-6, 1e-8)


def test_weight_and_normalizer_are_differentiable(api, device):
    weight = torch.tensor([0.5, 0, 2, 1, -1, 3], dtype=torch.float64, device=device)
    mask = torch.arange(6, device=device) != 3
    inputs = *make_smooth_boxes("xyxy", device), make_leaf(weight), make_leaf(weight[2:3] + 1)

    def loss(pred, target, weight, normalizer):
        return api.iou_loss(pred, target, weight=weight, mask=mask, normalizer=normalizer)

    assert gradcheck(loss, inputs)
    assert gradgradcheck(loss, inputs, fast_mode=True)


def test_weight_gradient_of_rows_that_are_masked_out(api, device):
    pred, target = make_boxes(2, 4, device=device)
    rows = api.iou_loss(pred, target, reduction="none")
    pred[:2] = math.nan
    weight = make_leaf(torch.tensor([math.nan, 0, 0, 2], device=device))
    mask = torch.tensor([False, True, True, True], device=device)
    api.iou_loss(
        pred.requires_grad_(), target, weight=weight, mask=mask, reduction="sum"
    ).backward()
    assert weight.grad.tolist() == [0, 0, *rows[2:].tolist()]
    assert (pred.grad[:3] == 0).all()

    normalizer = make_leaf(torch.zeros((), device=device))
    api.iou_loss(pred, target, normalizer=normalizer).backward()
    assert normalizer.grad == 0


def test_backward_many_times(kernel_device):
    pred, target = make_boxes(2, 1300, device=kernel_device)
    expected = compute_value_and_grads(iou_ext.iou_loss, pred, target)[1]
    loss = iou_ext.iou_loss(pred.requires_grad_(), target)
    grad_scales = (4.0, 1.0, 0.5)
    grads = [
        torch.autograd.grad(loss * grad_scale, pred, retain_graph=True)[0]
        for grad_scale in grad_scales
    ]
    for grad, grad_scale in zip(grads, grad_scales, strict=True):
        assert_same(grad, expected * grad_scale)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_changing_an_input_before_backward_is_noticed(device):
    pred, target = (boxes.clone() for boxes in make_boxes(2, 5, device=device))
    loss = iou_ext.iou_loss(pred.requires_grad_(), target)
    target += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_frees_the_weight():
    weight = torch.rand(5)
    loss = iou_ext.iou_loss(make_leaf(make_boxes(5)), make_boxes(5), weight=weight)
    weight_reference = weakref.ref(weight)
    del weight
    loss.backward()
    assert weight_reference() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(device, mode):
    pred, target = make_boxes(2, 50, device=device)
    expected = iou_ext.iou_loss(pred.requires_grad_(), target)
    with mode():
        actual = iou_ext.iou_loss(pred, target.clone())
    assert not actual.requires_grad
    assert_same(actual, expected)


def test_odd_grad_outputs(device):
    pred, target = make_boxes(2, 6, 7, device=device)
    values = torch.rand(7, 6, device=device).T
    zeros = torch._efficientzerotensor((6, 7), device=device)
    for grad_output in (values, values[:1].expand(6, 7), torch._neg_view(values), zeros):
        actual = compute_value_and_grads(iou_ext.aligned_iou, pred, target, grad_output=grad_output)
        expected = compute_value_and_grads(
            iou_ext.aligned_iou, pred, target, grad_output=grad_output.clone()
        )
        assert_same(actual[1], expected[1])


def test_second_derivative_where_the_target_comes_from_the_prediction(device):
    def compute_second_derivative(api):
        loss = api.iou_loss(pred, pred * 1.1 + 1, "eiou")
        (grad,) = torch.autograd.grad(loss, pred, create_graph=True)
        return torch.stack([grad, *torch.autograd.grad(grad.square().sum(), pred)])

    pred = make_leaf(make_boxes(9, dtype=torch.float64, device=device))
    assert_within(compute_second_derivative(iou_ext), compute_second_derivative(reference), 1e-14)


@pytest.mark.parametrize(("needs", "gradients"), [((True, False), 1), ((True, True), 2), (None, 0)])
def test_memory_is_one_gradient_for_each_box_that_needs_one(needs, gradients):
    pred, target = (boxes.clone() for boxes in make_boxes(2, 10_000))
    pred.requires_grad_(), target.requires_grad_(bool(needs and needs[1]))
    with torch.profiler.profile(profile_memory=True) as run, torch.set_grad_enabled(bool(needs)):
        loss = iou_ext.iou_loss(pred, target) * 2
        if needs:
            loss.backward()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in run.events())
    assert allocated == pytest.approx(gradients * pred.nbytes, abs=100)


@pytest.mark.parametrize("kind", KINDS)
def test_a_linear_head_that_starts_inverted_trains_to_non_inverted_boxes(device, kind):
    features = torch.rand(64, 4, device=device)
    target = features + torch.tensor([0, 0, 3, 3], device=device)
    head = torch.nn.Linear(4, 4).to(device)
    head.bias.data = torch.tensor([3.0, 3, 1, 1], device=device)
    assert (head(features)[:, 2:] < head(features)[:, :2]).all()
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 400)
    for _ in range(400):
        optimizer.zero_grad()
        iou_ext.iou_loss(head(features), target, kind).backward()
        optimizer.step()
        schedule.step()
    assert (head(features)[:, 2:] > head(features)[:, :2]).all()
    assert iou_ext.aligned_iou(head(features), target).mean() > 0.95
