"""The kinds beyond the original five, and the options of every kind."""

import itertools
import math
import pickle

import pytest
import torch

import iou_ext
from iou_ext import KINDS, LOSS_KINDS, reference
from tests import loss_oracle
from tests.support import (
    FORMATS,
    assert_grad_close,
    assert_same,
    assert_within,
    compute_value_and_grads,
    get_shorter_hull_side,
    make_boxes,
    make_degenerate_boxes,
    make_leaf,
    make_mixed_boxes,
)

SCALES = {"mpdiou": {"scale": 140.0}, "nwd": {"scale": 12.8}}
AXIS_ALIGNED_KINDS = [kind for kind in LOSS_KINDS if kind != "probiou"]


def make_variant(kind, **options):
    name = "-".join([kind, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(kind, SCALES.get(kind, {}) | options, id=name)


NEW_KINDS = [make_variant(kind) for kind in AXIS_ALIGNED_KINDS if kind not in KINDS]
VARIANTS = [
    *NEW_KINDS,
    make_variant("iou", power=2),
    make_variant("giou", power=3),
    make_variant("diou", power=0.5),
    make_variant("eiou", focal_gamma=0.5),
    make_variant("nwd", focal_gamma=2),
    make_variant("iou", inner_ratio=0.75),
    *(make_variant(kind, power=1.7, inner_ratio=1.25, focal_gamma=0.8) for kind in KINDS),
    *(
        make_variant(kind, inner_ratio=0.75, focal_gamma=1)
        for kind in ("log_iou", "siou", "wiou", "mpdiou")
    ),
]
for_each_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS)


def compute_rows(api, boxes, kind, **options):
    return compute_value_and_grads(api.iou_loss, *boxes, kind, reduction="none", **options)


def assert_matches_reference(boxes, kind, fmt, options):
    actual = compute_rows(iou_ext, boxes, kind, fmt=fmt, **options)
    # A gradient for pred alone comes from other loops.
    loss, grad = iou_ext.loss_and_grad(*boxes, kind, fmt=fmt, reduction="none", **options)
    assert_same(loss, actual[0])
    assert_same(grad.to(boxes.dtype), actual[1])
    boxes = boxes.cpu().double()
    expected = compute_rows(reference, boxes, kind, fmt=fmt, **options)
    precision = 1e-7 if actual[0].dtype == torch.float64 else 1
    # Logarithms and roots amplify the rounding of an IoU near 0.
    inner_ratio = options.get("inner_ratio", 1) if kind != "nwd" else 1
    is_bounded = torch.ones(boxes.shape[1:-1], dtype=torch.bool)
    for ratio in (1, inner_ratio):
        iou = 1 - reference.iou_loss(*boxes, "iou", fmt=fmt, reduction="none", inner_ratio=ratio)
        is_bounded &= (iou <= 0) | (iou >= 0.01)
    assert is_bounded.float().mean() > 0.8
    tolerance = precision * 1e-5 * expected[0].clamp(min=1)
    assert_within(actual[0].cpu()[is_bounded], expected[0][is_bounded], tolerance[is_bounded])
    floor = 1 / get_shorter_hull_side(*boxes, fmt)[is_bounded]
    for grad, expected_grad in zip(actual[1:], expected[1:], strict=True):
        assert grad.isfinite().all()
        assert_grad_close(grad.cpu()[is_bounded], expected_grad[is_bounded], floor, precision)


def test_loss_kinds_begin_with_the_original_five():
    assert (*KINDS, "log_iou", "siou", "wiou", "mpdiou", "nwd", "probiou") == LOSS_KINDS


# The boxes are 4 x 2 and 2 x 2, and share a 1 x 2 strip: IoU 1/5, dx = 2, dy = 0, hull 5 x 2.
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("log_iou", {}, math.log(5)),
        ("siou", {}, 0.8 + (1 - math.exp(-2 * 4 / 25) + (1 - math.exp(-1 / 2)) ** 4) / 2),
        ("wiou", {}, 0.8 * math.exp(4 / 29)),
        ("mpdiou", {"scale": 10}, 0.8 + (9 + 1) / 100),
        ("nwd", {"scale": 10}, 1 - math.exp(-math.sqrt(4 + 4 / 4) / 10)),
        ("iou", {"power": 2}, 1 - 1 / 25),
        ("eiou", {"power": 3}, 1 - 1 / 125 + (4 / 29) ** 3 + (4 / 25) ** 3),
        ("eiou", {"focal_gamma": 0.5}, math.sqrt(0.2) * (0.8 + 4 / 29 + 4 / 25)),
        ("diou", {"inner_ratio": 2}, 1 - 16 / 32 + 4 / 29),
        ("diou", {"inner_ratio": 0.5}, 1 + 4 / 29),
    ],
)
def test_worked_values(api, device, kind, options, expected):
    boxes = torch.tensor([[0, 0, 4, 2], [3, 0, 5, 2]], device=device)
    assert api.iou_loss(*boxes, kind, **options).item() == pytest.approx(expected, abs=1e-6)


def test_disjoint_boxes(api):
    boxes = torch.tensor([[0.0, 0, 10, 10], [100, 0, 110, 10]])
    expected = 1 + (1 - math.exp(-2 * (100 / 110) ** 2)) / 2
    assert api.iou_loss(*boxes, "siou").item() == pytest.approx(expected)
    boxes[1] = torch.tensor([9.995, 9.995, 20, 20])  # an IoU of 1.25e-7
    loss, *grads = compute_rows(api, boxes, "log_iou")
    assert loss.item() == pytest.approx(-math.log(1e-6))
    assert not any(grad.any() for grad in grads)


@for_each_variant
def test_published_formula_with_frozen_factors(api, kind, options):
    boxes = make_boxes(2, 40, dtype=torch.float64)
    losses, slopes = loss_oracle.compute_losses_and_grads(boxes, kind, **options)
    actual = compute_rows(api, boxes, kind, **options)
    assert_within(actual[0], losses, 1e-11)
    assert_within(torch.stack(actual[1:]), slopes, 1e-7 * slopes.abs().clamp(min=1))


@pytest.mark.parametrize(
    ("kind", "options"),
    [v for v in VARIANTS if v.values[0] not in ("ciou", "wiou") and "focal" not in v.id],
)
def test_gradcheck(device, kind, options):
    boxes = [*map(make_leaf, make_boxes(2, 2, dtype=torch.float64, device=device) / 20)]

    def compute_loss(pred, target):
        return iou_ext.iou_loss(pred, target, kind, fmt="xywh", **options)

    assert torch.autograd.gradcheck(compute_loss, boxes)
    assert torch.autograd.gradgradcheck(compute_loss, boxes, fast_mode=True)


@for_each_variant
def test_every_format_and_dtype(kernel_device, kind, options):
    for fmt, dtype in itertools.product(FORMATS, (torch.float32, torch.float64)):
        boxes = make_mixed_boxes(2, 147, fmt=fmt, dtype=dtype, device=kernel_device)
        assert_matches_reference(boxes, kind, fmt, options)
    for fmt, dtype in (("xyxy", torch.float16), ("cxcywh", torch.bfloat16)):
        boxes = make_boxes(2, 3, 41, fmt=fmt, dtype=dtype, device=kernel_device)[:, :, ::2]
        assert_matches_reference(boxes, kind, fmt, options)


@for_each_variant
def test_every_pair_of_small_integer_boxes(kernel_device, kind, options):
    grid = torch.cartesian_prod(*[torch.arange(3.0, device=kernel_device)] * 4)
    boxes = torch.stack(torch.broadcast_tensors(grid[:, None], grid)).flatten(1, 2)
    assert_matches_reference(boxes, kind, "xyxy", options)
    losses = iou_ext.iou_loss(*boxes, kind, reduction="none", **options)
    assert ((losses >= 0) & losses.isfinite()).all()


@for_each_variant
def test_scale_and_origin_do_not_matter(kernel_device, kind, options):
    boxes = make_mixed_boxes(2, 99, device=kernel_device).mul(8).round()
    expected = compute_rows(iou_ext, boxes, kind, **options)
    for factor, origin in ((2.0**-60, 0), (2.0**60, 0), (1, 2**22)):
        scaled = {k: v * factor if k == "scale" else v for k, v in options.items()}
        loss, *grads = compute_rows(iou_ext, boxes * factor + origin, kind, **scaled)
        assert_same(loss, expected[0])
        floor = 1 / get_shorter_hull_side(*boxes, "xyxy")
        for grad, expected_grad in zip(grads, expected[1:], strict=True):
            assert_grad_close(grad * factor, expected_grad.cpu(), floor)


@for_each_variant
def test_identical_boxes_have_no_loss_or_gradient(api, device, kind, options):
    for fmt in FORMATS:
        boxes = make_boxes(50, fmt=fmt, device=device)
        loss, *grads = compute_rows(api, (boxes, boxes), kind, fmt=fmt, **options)
        assert not loss.any()
        assert torch.stack(grads).abs().max() < 1e-6


@for_each_variant
def test_non_finite_and_masked_rows(api, device, kind, options):
    finite_boxes = make_boxes(2, 40, device=device)
    boxes = finite_boxes.clone()
    for row, value in enumerate([math.nan, math.inf, -math.inf] * 8):
        boxes[row % 2, row, row // 2 % 4] = value
    is_clean = torch.arange(40, device=device) >= 24
    expected = compute_rows(api, finite_boxes, kind, **options)
    unmasked = compute_rows(api, boxes, kind, **options)
    assert unmasked[0][~is_clean].isnan().all()
    assert not any(grad[~is_clean].isfinite().all(-1).any() for grad in unmasked[1:])
    for selection in ({"mask": is_clean}, {"weight": is_clean.float()}):
        masked = compute_rows(api, boxes, kind, **selection, **options)
        for with_mask, without_mask, from_clean in zip(masked, unmasked, expected, strict=True):
            assert not with_mask[~is_clean].any()
            assert_same(with_mask[is_clean], from_clean[is_clean])
            assert_same(without_mask[is_clean], from_clean[is_clean])


@for_each_variant
def test_inversion_penalty_is_outside_every_factor(api, kind, options):
    target = torch.tensor([0.0, 0, 6, 4])
    inverted, collapsed = torch.tensor([[4.0, 1, 2, 3], [3, 1, 3, 3]])
    losses = [api.iou_loss(pred, target, kind, **options) for pred in (inverted, collapsed)]
    assert (losses[0] - losses[1]).item() == pytest.approx(2 / (2 + 6), abs=2e-6)


@for_each_variant
def test_entry_points_agree(device, kind, options):
    pred, target = make_mixed_boxes(2, 3, 30, device=device)
    rows = {"weight": torch.rand(3, 30, device=device), "mask": pred[..., 0] > 10, "normalizer": 7}
    loss, grad, _ = compute_value_and_grads(iou_ext.iou_loss, pred, target, kind, **rows, **options)
    assert_within(
        loss, reference.iou_loss(pred, target, kind, **rows, **options), 1e-5 * loss.cpu()
    )
    module = pickle.loads(pickle.dumps(iou_ext.IoULoss(kind.upper(), **options)))
    assert_same(module(pred, target, **rows), loss)
    assert_same(module(pred, target, **rows, return_iou=True)[0], loss)
    one_pass = iou_ext.loss_and_grad(pred, target, kind, **rows, **options)
    assert_same(one_pass[0], loss)
    assert_within(one_pass[1], grad, 1e-6 * grad.abs().cpu())


@pytest.mark.parametrize(("kind", "options"), [*VARIANTS, make_variant("ciou")])
def test_return_iou_gives_the_plain_iou(api, device, kind, options):
    pred, target = make_boxes(2, 3, 30, fmt="cxcywh", device=device)
    mask = torch.rand(3, 30, device=device) < 0.7
    options = {"fmt": "cxcywh", "mask": mask, **options}
    loss, iou = api.iou_loss(make_leaf(pred), target, kind, return_iou=True, **options)
    assert loss.requires_grad and not iou.requires_grad
    assert_within(loss, api.iou_loss(pred, target, kind, **options), 1e-6)
    assert iou.dtype == torch.float32
    assert_within(iou, reference.aligned_iou(pred, target, fmt="cxcywh") * mask, 1e-6)


@for_each_variant
def test_rows_do_not_depend_on_their_neighbours(kernel_device, kind, options):
    boxes = make_boxes(2, 64, device=kernel_device)
    mixed = boxes.clone()
    mixed[:, ::4] = make_degenerate_boxes(2, 16, device=kernel_device)
    results = (compute_rows(iou_ext, b, kind, **options) for b in (mixed, boxes))
    for actual, expected in zip(*results, strict=True):
        assert_same(actual[1::4], expected[1::4])


@pytest.mark.torch_integration
@pytest.mark.parametrize(("kind", "options"), [VARIANTS[3], VARIANTS[-5]])
def test_compile_and_vmap(device, kind, options):
    boxes = make_boxes(2, 3, 9, device=device)

    def compute_loss(pred, target):
        return iou_ext.iou_loss(pred, target, kind, reduction="sum", **options)

    expected = compute_value_and_grads(compute_loss, *boxes)
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    for actual, expected_part in zip(
        compute_value_and_grads(compiled, *boxes), expected, strict=True
    ):
        assert_within(actual, expected_part, 1e-6)
    assert_within(torch.func.vmap(torch.func.grad(compute_loss))(*boxes), expected[1], 1e-5)


def iterate_entry_points():
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 1, 3, 3]])
    for function in (iou_ext.iou_loss, iou_ext.loss_and_grad, reference.iou_loss):
        yield lambda kind, function=function, **options: function(*boxes, kind, **options)
    yield iou_ext.IoULoss


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *((kind, "power") for kind in AXIS_ALIGNED_KINDS if kind not in KINDS),
        *((kind, "scale") for kind in AXIS_ALIGNED_KINDS if kind not in SCALES),
        ("nwd", "inner_ratio"),
    ],
)
def test_option_that_does_not_apply(kind, option):
    for call in iterate_entry_points():
        with pytest.raises(ValueError, match=f"{option}.*{kind}|{kind}.*{option}"):
            call(kind, **SCALES.get(kind, {}), **{option: 2.0})


@pytest.mark.parametrize("option", ["power", "inner_ratio", "focal_gamma", "scale"])
def test_option_out_of_range(option):
    kind = "mpdiou" if option == "scale" else "iou"
    for call in iterate_entry_points():
        for value in (-1, math.nan, math.inf, *[0] * (option != "focal_gamma")):
            with pytest.raises(ValueError, match=option):
                call(kind, **{option: value})
        with pytest.raises(TypeError, match=option):
            call(kind, **{option: "2"})


@pytest.mark.parametrize("kind", SCALES)
def test_scale_is_required(kind):
    for call in iterate_entry_points():
        with pytest.raises(ValueError, match="scale"):
            call(kind)


@pytest.mark.parametrize("kind", ["iof", "probiou"])
def test_kinds_that_are_no_axis_aligned_loss(kind):
    for call in iterate_entry_points():
        with pytest.raises(ValueError, match=f"kind.*{kind}"):
            call(kind)
