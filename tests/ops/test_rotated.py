"""Rotated boxes, checked against Shapely and the textbook form of ProbIoU."""

import math

import numpy as np
import pytest
import shapely
import torch
from torchvision import tv_tensors
from torchvision.models.detection._utils import Matcher

import iou_ext
from iou_ext import reference
from tests.rotated_support import (
    HARD_CASES,
    ROTATED_FORMATS,
    compute_corners,
    convert_angle,
    get_aspect_ratio,
    make_grid_boxes,
    make_hard_pairs,
    make_rotated_boxes,
)
from tests.support import assert_same, assert_within, compute_value_and_grads, make_leaf

KINDS = ("iou", "log_iou", "diou", "probiou")
SIMILARITIES = ("iou", "iof", "diou", "probiou")
VARIANTS = [
    *((kind, {}) for kind in KINDS),
    ("diou", {"power": 2.5, "inner_ratio": 1.25, "focal_gamma": 2}),
    ("probiou", {"focal_gamma": 1}),
]
for_each_format = pytest.mark.parametrize("fmt", ROTATED_FORMATS)
for_each_kind = pytest.mark.parametrize("kind", KINDS)
for_each_variant = pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)


def compute_rows(api, boxes, kind, fmt="cxcywh_rad", **options):
    return compute_value_and_grads(api.iou_loss, *boxes, kind, fmt=fmt, reduction="none", **options)


def compute_hellinger_distance(corners):
    """From covariance matrices, in long double, because the determinants cancel."""
    corners = corners.numpy().astype(np.longdouble)
    mean = corners.mean(-2)
    deviation = corners - mean[..., None, :]
    covariance = np.swapaxes(deviation, -1, -2) @ deviation / 12
    matrices = np.stack([*covariance, covariance.mean(0)])
    xx, xy, yy = matrices[..., 0, 0], matrices[..., 0, 1], matrices[..., 1, 1]
    determinant, (dx, dy) = xx * yy - xy**2, (mean[0] - mean[1]).T
    distance = (yy[2] * dx**2 - 2 * xy[2] * dx * dy + xx[2] * dy**2) / determinant[2] / 8
    distance += np.log(determinant[2] / np.sqrt(determinant[0] * determinant[1])) / 2
    return torch.from_numpy(np.sqrt(-np.expm1(-distance.clip(0))).astype(float))


def compute_expected_similarities(boxes, fmt):
    boxes = boxes.cpu().double().clone()
    boxes[..., :2] -= boxes[1, :, :2].clone()
    corners = compute_corners(boxes, fmt)
    # Snapped to a grid, Shapely's overlay is robust for collinear edges.
    corners = corners / corners.abs().amax((0, 2, 3), keepdim=True)
    a, b = shapely.polygons(corners.numpy())
    intersection = shapely.area(shapely.intersection(a, b, grid_size=2.0**-45))
    iou = torch.from_numpy(intersection / (shapely.area(a) + shapely.area(b) - intersection))
    diagonal = (corners.amax((0, 2)) - corners.amin((0, 2))).square().sum(-1)
    return {
        "iou": iou,
        "iof": torch.from_numpy(intersection / shapely.area(a)),
        "diou": iou - corners[0].mean(-2).square().sum(-1) / diagonal,
        "probiou": 1 - compute_hellinger_distance(corners),
    }


def assert_similarities_accurate(api, boxes, fmt):
    tolerance = (5e-7 * get_aspect_ratio(boxes)).clamp(min=1e-5)
    expected = compute_expected_similarities(boxes, fmt)
    for kind in SIMILARITIES:
        assert_within(api.aligned_iou(*boxes, kind, fmt=fmt), expected[kind], tolerance)
    for kind in KINDS:
        loss = api.iou_loss(*boxes, kind, fmt=fmt, reduction="none").cpu()
        assert (loss >= 0).all()
        if kind == "log_iou":
            assert_within((-loss).exp(), expected["iou"].clamp(min=1e-6), tolerance)
        else:
            assert_within(loss, 1 - expected[kind], tolerance)


@for_each_format
@pytest.mark.parametrize("case", HARD_CASES)
def test_kernel_accuracy(kernel_device, case, fmt):
    boxes = make_hard_pairs(case, 301, fmt).float().to(kernel_device)
    assert_similarities_accurate(iou_ext, boxes, fmt)


@pytest.mark.parametrize("case", HARD_CASES)
def test_float64_accuracy(api, case):
    boxes = make_hard_pairs(case, 200)
    expected = compute_expected_similarities(boxes, "cxcywh_rad")
    tolerance = 1e-10 * get_aspect_ratio(boxes)
    for kind in ("iou", "iof", "diou"):
        assert_within(api.aligned_iou(*boxes, kind, fmt="cxcywh_rad"), expected[kind], tolerance)


def test_exactly_coincident_edges(api):
    assert_similarities_accurate(api, make_grid_boxes(2, 2000, smallest_side=1).float(), "cxcywhr")


def test_pairs_that_other_libraries_get_wrong(api):
    box = [471.45306396, 164.45828247, 15.49629974, 18.66536903, -81.99133301]
    narrower = [*box[:2], box[2] - 1, *box[3:]]
    boxes = [[[0.5, 0.5, 0.002, 0.001, 30], box], [[0.5005, 0.5, 0.002, 0.001, 40], narrower]]
    assert_similarities_accurate(api, torch.tensor(boxes), "cxcywhr")


def test_angle_conventions(api):
    """With y pointing down, the small box lies below and to the right of the long one's centre."""
    small = torch.tensor([3.0, 3, 1, 1, 0])
    for fmt, angle in (("cxcywh_rad", math.pi / 4), ("cxcywhr", -45)):
        long = torch.tensor([[0, 0, 20, 2, angle], [0, 0, 20, 2, -angle]])
        assert api.aligned_iou(small, long, "iof", fmt=fmt).tolist() == pytest.approx([1, 0])


def test_a_square_turned_by_45_degrees(api):
    boxes = torch.tensor([[0, 0, 2, 2, 0], [0, 0, 2, 2, 45]])
    assert api.aligned_iou(*boxes, fmt="cxcywhr").item() == pytest.approx(0.5**0.5)
    assert api.aligned_iou(*boxes, "probiou", fmt="cxcywhr") == 1


@for_each_format
@for_each_variant
def test_identical_boxes_have_no_loss_or_gradient(kernel_device, kind, options, fmt):
    for api, dtype in ((iou_ext, torch.float32), (iou_ext, torch.float64), (reference, torch.half)):
        boxes = make_rotated_boxes(200, fmt=fmt, dtype=dtype, device=kernel_device)
        loss, *grads = compute_rows(api, (boxes, boxes), kind, fmt, **options)
        assert not loss.any()
        assert torch.stack(grads).abs().max() < 1e-7


def test_disjoint_boxes_have_an_iou_and_a_gradient_of_exactly_zero(api, device):
    boxes = make_rotated_boxes(2, 2000, device=device)
    a, b = shapely.polygons(compute_corners(boxes, "cxcywh_rad").numpy())
    is_disjoint = torch.from_numpy(shapely.distance(a, b) > 1e-4)
    assert is_disjoint.sum() > 300
    for result in compute_value_and_grads(api.aligned_iou, *boxes, fmt="cxcywh_rad"):
        assert not result.cpu()[is_disjoint].any()


@for_each_format
@for_each_kind
def test_gradients_match_finite_differences(kernel_device, kind, fmt):
    boxes = make_rotated_boxes(2, 100, fmt=fmt, dtype=torch.float64, device=kernel_device)
    steps = 1e-6 * torch.eye(10, dtype=torch.float64, device=kernel_device).view(10, 2, 1, 5)
    moved = torch.stack([boxes + steps, boxes - steps]).unbind(2)
    after, before = iou_ext.iou_loss(*moved, kind, fmt=fmt, reduction="none")
    expected = ((after - before) / 2e-6).view(2, 5, -1).mT
    actual = torch.stack(compute_rows(iou_ext, boxes, kind, fmt)[1:])
    assert_within(actual, expected, 1e-6 * expected.abs().clamp(min=1).cpu())


@for_each_kind
def test_second_derivatives(kind):
    pred = make_rotated_boxes(2, dtype=torch.float64)
    boxes = make_leaf(pred), make_leaf(pred + torch.rand_like(pred))
    assert torch.autograd.gradgradcheck(
        lambda *boxes: iou_ext.iou_loss(*boxes, kind, fmt="cxcywh_rad"), boxes, fast_mode=True
    )


@pytest.mark.parametrize("kind", ["iou", "iof", "diou"])
def test_gradients_at_coincident_edges_lie_between_the_one_sided_derivatives(api, kind):
    boxes = make_grid_boxes(2, 1500, smallest_side=1)
    boxes[..., 4] *= 2  # multiples of 90 degrees, at which coincidence is exact
    value, *grads = compute_value_and_grads(api.aligned_iou, *boxes, kind, fmt="cxcywhr")
    steps = 1e-7 * torch.eye(10, dtype=torch.float64).view(10, 2, 1, 5)
    moved = torch.stack([boxes + steps, boxes - steps]).unbind(2)
    after, before = iou_ext.aligned_iou(*moved, kind, fmt="cxcywhr")
    slopes = torch.stack([after - value, value - before]).view(2, 2, 5, -1).mT / 1e-7
    assert ((slopes[0] - slopes[1]).abs() > 0.01).any(-1).float().mean() > 0.2
    assert_within(torch.stack(grads), slopes.mean(0), (slopes[0] - slopes[1]).abs() / 2 + 1e-6)


@for_each_kind
def test_gradient_descent_reaches_the_target_from_coincident_edges(device, kind):
    target = torch.tensor([0, 0, 4, 2, 0.0], device=device)
    starts = [[1, 0, 4, 2, 0], [0, 0, 2, 2, 0], [1, 0.5, 2, 1, 0], [0, 0, 4, 4, 0], [2, 1, 4, 2, 0]]
    pred = torch.tensor(starts, device=device)
    for step in range(600):
        _, grad = iou_ext.loss_and_grad(pred, target, kind, fmt="cxcywh_rad", reduction="sum")
        pred -= 0.3 * 0.99**step * grad
    assert iou_ext.aligned_iou(pred, target, fmt="cxcywh_rad").min() > 0.99


def assert_results_close(actual, expected, tolerance):
    """Values absolutely; gradients relative to their row, after a half type's rounding."""
    assert_within(actual[0], expected[0], tolerance * expected[0].abs().clamp(min=1))
    for grad, expected_grad in zip(actual[1:], expected[1:], strict=True):
        bound = tolerance * (100 * expected_grad.abs().amax(-1, keepdim=True) + 0.1)
        assert_within(
            grad, expected_grad, bound + torch.finfo(grad.dtype).eps * expected_grad.abs()
        )


@for_each_variant
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_masks_weights_strides_and_broadcasting(kernel_device, dtype, kind, options):
    target = make_rotated_boxes(3, 1, dtype=dtype)
    noise = torch.randn(5, 3, 90).permute(1, 2, 0) * torch.tensor([1, 1, 0.5, 0.5, 0.5])
    pred = (noise + target).to(dtype)[:, ::2]
    rows = {"weight": torch.rand(3, 45), "mask": torch.rand(3, 45) < 0.8}
    for reduction in ({"reduction": "none"}, {"normalizer": 30}):
        settings = {"fmt": "cxcywh_rad", **options, **reduction}
        on_device = {name: tensor.to(kernel_device) for name, tensor in rows.items()}
        boxes = pred.to(kernel_device), target.to(kernel_device)
        actual = compute_value_and_grads(iou_ext.iou_loss, *boxes, kind, **on_device, **settings)
        boxes = pred.double(), target.double()
        expected = compute_value_and_grads(reference.iou_loss, *boxes, kind, **rows, **settings)
        assert_results_close(actual, expected, 1e-12 if dtype == torch.float64 else 1e-5)


@for_each_variant
def test_inverted_flat_and_flush_boxes_match_the_reference(kernel_device, kind, options):
    boxes = make_grid_boxes(2, 1500)
    boxes[..., 4] *= 2
    actual = compute_rows(iou_ext, boxes.to(kernel_device), kind, "cxcywhr", **options)
    assert_results_close(actual, compute_rows(reference, boxes, kind, "cxcywhr", **options), 1e-9)


def test_inverted_sides(api):
    box, inverted = torch.tensor([[0, 0, 6, 2, 0.3], [0, 0, -2, 2, 0.3]])
    for kind in ("iou", "probiou"):
        assert api.iou_loss(inverted, box, kind, fmt="cxcywh_rad") == 1 + 2 / (2 + 6)
        assert api.aligned_iou(box, inverted, kind, fmt="cxcywh_rad") == 0
        assert api.aligned_iou(inverted, box, kind, fmt="cxcywh_rad") == 0
    assert api.iou_loss(box, inverted, "iou", fmt="cxcywh_rad").item() == pytest.approx(2 / 3)


@for_each_kind
def test_the_unit_does_not_matter(kernel_device, kind):
    boxes = make_rotated_boxes(2, 99, device=kernel_device)
    boxes[:, ::9, 2] *= -1
    expected = compute_rows(iou_ext, boxes, kind)
    for exponent in (-60, -13, 60):
        factor = boxes.new_tensor([2.0**exponent] * 4 + [1])
        loss, *grads = compute_rows(iou_ext, boxes * factor, kind)
        assert_same(loss, expected[0])
        for grad, expected_grad in zip(grads, expected[1:], strict=True):
            assert_within(grad * factor, expected_grad, 1e-18)


@for_each_kind
def test_extreme_boxes_give_finite_losses(kernel_device, kind):
    boxes = torch.randn(2, 5000, 5) * 2.0 ** torch.randint(-140, 125, (2, 5000, 5))
    loss, *grads = compute_rows(iou_ext, boxes.to(kernel_device), kind)
    assert (loss.isfinite() & (loss >= 0)).all()
    assert not torch.stack(grads).isnan().any()


@for_each_kind
def test_non_finite_and_masked_rows(api, device, kind):
    finite_boxes = make_rotated_boxes(2, 45, device=device)
    boxes = finite_boxes.clone()
    for row, value in enumerate([math.nan, math.inf, -math.inf] * 10):
        boxes[row % 2, row, row % 5] = value
    mask = torch.arange(45, device=device) >= 30
    expected, unmasked = (compute_rows(api, b, kind) for b in (finite_boxes, boxes))
    assert unmasked[0][~mask].isnan().all()
    assert not any(grad[~mask].isfinite().all(-1).any() for grad in unmasked[1:])
    masked = compute_rows(api, boxes, kind, mask=mask)
    for with_mask, without_mask, from_clean in zip(masked, unmasked, expected, strict=True):
        assert not with_mask[~mask].any()
        assert_same(with_mask[mask], from_clean[mask])
        assert_same(without_mask[mask], from_clean[mask])


@for_each_variant
def test_return_iou_gives_the_exact_iou(api, device, kind, options):
    boxes = make_rotated_boxes(2, 50, device=device)
    _, iou = api.iou_loss(*boxes, kind, fmt="cxcywh_rad", return_iou=True, **options)
    assert_within(iou, compute_expected_similarities(boxes, "cxcywh_rad")["iou"], 1e-5)


def make_scattered_boxes(*shape, fmt, device):
    boxes = make_rotated_boxes(*shape) * torch.tensor([5, 5, 1, 1, 1])
    return convert_angle(boxes, fmt).to(device)


@pytest.mark.parametrize("kind", SIMILARITIES)
@pytest.mark.parametrize(
    ("n", "m", "fmt"), [(5, 1100, "cxcywh_rad"), (700, 3, "cxcywhr"), (0, 4, "cxcywhr")]
)
def test_pairwise_equals_aligned(kernel_device, kind, n, m, fmt):
    a = make_scattered_boxes(2, n, fmt=fmt, device=kernel_device)
    b = make_scattered_boxes(m, fmt=fmt, device=kernel_device)
    b[1, 2] *= -1
    options = {"fmt": fmt, "grad_output": torch.rand(2, n, m)}
    actual = compute_value_and_grads(iou_ext.pairwise_iou, a, b, kind, **options)
    expected = compute_value_and_grads(iou_ext.aligned_iou, a[:, :, None], b, kind, **options)
    assert_same(actual[0], expected[0])
    for grad, expected_grad in zip(actual[1:], (expected[1][:, :, 0], expected[2]), strict=True):
        assert_within(grad, expected_grad, 1e-5 * expected_grad.abs().cpu().clamp(min=1))


def test_pairwise_keeps_non_finite_boxes_visible(api, device):
    a, b = (make_scattered_boxes(n, fmt="cxcywhr", device=device) for n in (6, 70))
    a[1, 4], a[2, 0], b[3, 2], b[40, 1] = math.nan, math.inf, math.inf, -math.inf
    expected = ~(a.isfinite().all(-1)[:, None] & b.isfinite().all(-1))
    assert torch.equal(api.pairwise_iou(a, b, fmt="cxcywhr").isnan(), expected)


@for_each_format
@pytest.mark.parametrize("keep_best", [False, True])
def test_match_equals_torchvisions_matcher(kernel_device, fmt, keep_best):
    targets, anchors = (make_scattered_boxes(n, fmt=fmt, device=kernel_device) for n in (9, 3000))
    mask = torch.arange(9, device=kernel_device) < 7
    matrix = iou_ext.pairwise_iou(targets[:7], anchors, fmt=fmt)
    settings = {"high": 0.4, "low": 0.2, "keep_best": keep_best, "fmt": fmt, "target_mask": mask}
    actual = iou_ext.match(targets, anchors, **settings)
    assert_same(actual.index, Matcher(0.4, 0.2, keep_best)(matrix))
    assert_same(actual.iou, matrix.amax(0))
    assert_same(reference.match(targets, anchors, **settings).index, actual.index)


@pytest.mark.torch_integration
@pytest.mark.parametrize("name", ["iou_loss", "pairwise_iou"])
def test_compile_and_vmap(device, name):
    boxes = make_rotated_boxes(2, 3, 9, device=device)

    def compute_total(a, b):
        options = {"reduction": "sum"} if name == "iou_loss" else {}
        return getattr(iou_ext, name)(a, b, "diou", fmt="cxcywh_rad", **options).sum()

    expected = compute_value_and_grads(compute_total, *boxes)
    compiled = torch.compile(compute_total, fullgraph=True, backend="aot_eager")
    for actual, part in zip(compute_value_and_grads(compiled, *boxes), expected, strict=True):
        assert_within(actual, part, 1e-6)
    assert_within(torch.func.vmap(torch.func.grad(compute_total))(*boxes), expected[1], 1e-5)


@pytest.mark.parametrize("name", ["iou_loss", "aligned_iou", "pairwise_iou"])
def test_errors(api, name):
    function, boxes = getattr(api, name), make_rotated_boxes(2, 3)
    with pytest.raises(ValueError, match=r"cxcywh_rad.*cxcywhr|cxcywhr.*cxcywh_rad") as error:
        function(*boxes, "iou", fmt="xywhr")
    assert "ultralytics" in str(error.value) and "torchvision" in str(error.value)
    for kind in ("giou", "ciou", "siou", "all"):
        with pytest.raises(ValueError, match="probiou"):
            function(*boxes, kind, fmt="cxcywhr")
    with pytest.raises(ValueError, match=r"5\]"):
        function(*boxes[..., :4], "iou", fmt="cxcywhr")
    with pytest.raises(ValueError, match=r"4\]"):
        function(*boxes, "iou", fmt="cxcywh")


@pytest.mark.parametrize("option", ["power", "inner_ratio", "scale"])
def test_options_that_probiou_does_not_take(option):
    with pytest.raises(ValueError, match=option):
        iou_ext.IoULoss("probiou", fmt="cxcywh_rad", **{option: 2})


def test_bounding_boxes_are_checked_against_fmt():
    plain = make_rotated_boxes(4, fmt="cxcywhr")
    boxes = tv_tensors.BoundingBoxes(plain, format="CXCYWHR", canvas_size=(99, 99))
    expected = iou_ext.pairwise_iou(plain, plain, fmt="cxcywhr")
    assert_same(iou_ext.pairwise_iou(boxes, plain, fmt="cxcywhr"), expected)
    with pytest.raises(ValueError, match="CXCYWHR"):
        iou_ext.pairwise_iou(boxes, plain, fmt="cxcywh_rad")
