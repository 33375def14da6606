"""The sparse class loss, against dense float64 losses of PyTorch and torchvision."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits

from iou_ext._criteria.class_loss import compute_class_loss
from tests.support import assert_same, assert_within

sigmoid_focal_loss = pytest.importorskip("torchvision.ops").sigmoid_focal_loss

SETTINGS = [
    {"kind": "bce"},
    {"kind": "focal"},
    {"kind": "focal", "alpha": -1, "gamma": 1.5},
    {"kind": "focal", "alpha": 0.6, "gamma": 0},
    {"kind": "varifocal", "alpha": 0.75},
    {"kind": "varifocal", "alpha": 0.5, "gamma": 0.5},
]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channel first": lambda x: x.mT.contiguous().mT,
    "channel slice": lambda x: torch.cat([x, x], -1).mT.contiguous().mT[..., : x.shape[-1]],
    "row slice": lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
}


def make_inputs(shape, device="cpu", dtype=torch.float32, special_fraction=0.3):
    logits = (torch.randn(shape) * 4 - 2).to(dtype)
    index = torch.randint(-2, 6, shape[:-1])
    index[torch.rand(shape[:-1]) > special_fraction] = -1
    labels = torch.randint(max(1, shape[-1]), (*shape[:-2], 6))
    return logits.to(device), index.to(device), labels.to(device)


def compute_dense_loss(logits, index, labels, score=None, class_weight=None, **settings):
    settings = {"kind": "bce", "alpha": 0.25, "gamma": 2} | settings
    kind, alpha, gamma = settings.values()
    index = index.expand(logits.shape[:-1])
    label = labels.long().expand(*index.shape[:-1], -1).gather(-1, index.clamp(min=0))
    one_hot = torch.zeros_like(logits).scatter(-1, label[..., None], 1) * (index >= 0)[..., None]
    target = one_hot if score is None else one_hot * score[..., None]
    if kind == "focal":
        loss = sigmoid_focal_loss(logits, target, alpha, gamma)
    else:
        loss = binary_cross_entropy_with_logits(logits, target, reduction="none")
    if kind == "varifocal":
        loss = loss * (alpha * logits.detach().sigmoid() ** gamma * (1 - one_hot) + target)
    if class_weight is not None:
        loss = loss * class_weight
    return (loss * (index >= -1)[..., None]).sum((-2, -1))


def differentiate(function, logits, *inputs, grad_output, **options):
    logits = logits.detach().requires_grad_()
    loss = function(logits, *inputs, **options)
    return loss.detach(), *torch.autograd.grad(loss, logits, grad_output.to(loss))


def check_against_dense(logits, index, labels, **options):
    grad_output = torch.rand(logits.shape[:-2]) + 0.5
    loss, grad = differentiate(
        compute_class_loss, logits, index, labels, grad_output=grad_output, **options
    )
    options = {k: v.cpu().double() if torch.is_tensor(v) else v for k, v in options.items()}
    inputs = logits.cpu().double(), index.cpu(), labels.cpu()
    expected = differentiate(compute_dense_loss, *inputs, grad_output=grad_output, **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert grad.dtype == logits.dtype
    precision = 1e-12 if logits.dtype == torch.float64 else 3e-6
    assert_within(loss, expected[0], precision * (expected[0].abs() + 0.01))
    rounding = torch.finfo(logits.dtype).eps / 2 if logits.dtype.itemsize == 2 else 0
    assert_within(grad, expected[1], (precision + rounding) * expected[1].abs() + precision / 4)
    return grad


@pytest.mark.parametrize("has_options", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channel first"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_kinds(kernel_device, settings, layout, has_options):
    logits, index, labels = make_inputs((2, 301, 13), kernel_device)
    if has_options:
        score, class_weight = torch.rand(2, 301), torch.rand(13)
        settings = settings | {
            "score": score.to(kernel_device),
            "class_weight": class_weight.to(kernel_device),
        }
    check_against_dense(LAYOUTS[layout](logits), index, labels, **settings)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dtypes(kernel_device, layout, dtype):
    logits, index, labels = make_inputs((2, 2100, 3), kernel_device, dtype, 0.001)
    grad = check_against_dense(LAYOUTS[layout](logits), index, labels.half(), kind="focal")
    assert (grad.mT if layout.startswith("channel") else grad).is_contiguous()


@pytest.mark.parametrize("layout", ["contiguous", "channel first"])
@pytest.mark.parametrize(
    "shape", [(1, 1), (4500, 1), (3, 2500), (2, 3, 17, 5), (700, 91), (2, 0, 4), (0, 5, 4)], ids=str
)
def test_shapes(kernel_device, shape, layout):
    logits, index, labels = make_inputs(shape, kernel_device)
    class_weight = torch.rand(shape[-1], device=kernel_device)
    check_against_dense(LAYOUTS[layout](logits), index, labels)
    check_against_dense(LAYOUTS[layout](logits), index, labels, class_weight=class_weight)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 2600), st.integers(1, 20)),
    layout=st.sampled_from(list(LAYOUTS)),
    settings=st.sampled_from(SETTINGS),
    special_fraction=st.sampled_from([0, 0.002, 1]),
)
def test_random_problems(shape, layout, settings, special_fraction):
    logits, index, labels = make_inputs(shape, special_fraction=special_fraction)
    check_against_dense(LAYOUTS[layout](logits), index, labels, **settings)


def test_targets_broadcast_over_layers(kernel_device):
    logits, index, labels = make_inputs((3, 2, 40, 7), kernel_device)
    check_against_dense(logits, index, labels[0])
    check_against_dense(logits, index[0], labels[0, 0], score=torch.rand(40, device=kernel_device))


@pytest.mark.parametrize("logit", [-18.0, -60.0, 0.0, 90.0])
def test_small_and_large_terms_keep_their_relative_accuracy(kernel_device, logit):
    logits = torch.full((3000, 8), logit, device=kernel_device)
    index = torch.full((3000,), -1, device=kernel_device)
    loss = compute_class_loss(logits, index, index[:0])
    assert loss.item() == pytest.approx(24000 * math.log1p(math.exp(logit)), rel=3e-6, abs=0)


def test_a_confident_positive_does_not_cancel(kernel_device):
    logits = torch.tensor([[-20.0, 20.0]], device=kernel_device)
    index = torch.tensor([0], device=kernel_device)
    loss = compute_class_loss(logits, index, index + 1)
    assert loss.item() == pytest.approx(2 * math.exp(-20), rel=3e-6, abs=0)


@pytest.mark.parametrize("layout", ["contiguous", "channel first"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_nan_counts_unless_its_anchor_is_ignored(kernel_device, settings, layout):
    logits, index, labels = make_inputs((3, 50, 4), kernel_device)
    index[:, 7], labels[:, 0] = torch.tensor([-2, -1, 0]), 2
    options = {"grad_output": torch.ones(3), **settings}
    expected = differentiate(compute_class_loss, LAYOUTS[layout](logits), index, labels, **options)
    logits[:, 7, 2] = expected[0][1:] = expected[1][1:, 7, 2] = math.nan
    actual = differentiate(compute_class_loss, LAYOUTS[layout](logits), index, labels, **options)
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1])


def test_loss_scaling_rescues_a_float16_gradient(kernel_device):
    logits = torch.full((1, 1), -20.0, dtype=torch.float16, device=kernel_device)
    index = torch.tensor([-1], device=kernel_device)
    _, grad = differentiate(
        compute_class_loss, logits, index, index, grad_output=torch.tensor(2.0**20)
    )
    assert grad.item() == pytest.approx(2**20 * math.exp(-20), rel=1e-3)


@pytest.mark.parametrize(
    ("target", "label"), [(0, -1), (0, 4), (0, math.nan), (0, 2.0**40), (6, 0)]
)
def test_a_label_or_index_out_of_range(kernel_device, target, label):
    logits, index, labels = make_inputs((2, 50, 4), kernel_device)
    labels = labels.double()
    index[1, 30], labels[1, 0] = target, label
    try:
        loss = compute_class_loss(logits, index, labels)
    except IndexError as error:
        assert str(error).startswith("index holds 6" if target else "labels holds")
    else:
        assert loss.isnan().tolist() == [False, True]


def test_the_labels_of_unassigned_targets_are_not_read(kernel_device):
    logits, index, labels = make_inputs((2, 50, 4), kernel_device)
    padded = torch.nn.functional.pad(labels, (0, 2), value=-1)
    assert_same(
        compute_class_loss(logits, index, padded), compute_class_loss(logits, index, labels)
    )


@pytest.mark.parametrize("kind", ["bce", "focal"])
def test_second_derivatives(device, kind):
    logits, index, labels = make_inputs((2, 5, 3), device, torch.float64, 0.8)
    assert torch.autograd.gradgradcheck(
        lambda x: compute_class_loss(x, index, labels, kind=kind), logits.requires_grad_()
    )
