"""assign_task_aligned against its reference, a loop over the rules, and hand-worked cases."""

import math
import random

import pytest
import torch

import iou_ext
from iou_ext import reference
from tests.support import assert_same, convert_format, run_with_thread_counts

ROTATED_KINDS = ("iou", "diou", "probiou")


def make_arguments(batch=(2,), anchor_count=300, target_count=9, fmt="xyxy", device="cpu"):
    """Scattered points, predictions around them, and targets that overlap each other."""

    def make_boxes(centres):
        size = torch.rand(*centres.shape) * 35 + 5
        if fmt in ("cxcywh_rad", "cxcywhr"):
            angle = torch.randn(*centres.shape[:-1], 1) * (2 if fmt == "cxcywh_rad" else 100)
            return torch.cat([centres, size, angle], -1)
        return convert_format(torch.cat([centres - size / 2, centres + size / 2], -1), fmt)

    points = torch.rand(anchor_count, 2) * 60
    points = points[points[:, 1].argsort()]  # lets a target skip runs of points
    arguments = {
        "scores": torch.rand(*batch, anchor_count, 3),
        "pred": make_boxes(points + torch.randn(*batch, anchor_count, 2) * 4),
        "points": points,
        "targets": make_boxes(torch.rand(*batch, target_count, 2) * 60),
        "labels": torch.randint(3, (*batch, target_count)),
    }
    return {name: tensor.to(device) for name, tensor in arguments.items()} | {"fmt": fmt}


def check_against_reference(**arguments):
    actual = iou_ext.assign_task_aligned(**arguments)
    expected = reference.assign_task_aligned(**arguments)
    assert torch.equal(actual.index, expected.index)
    tolerance = 1e-11 if expected.score.dtype == torch.float64 else 1e-4
    torch.testing.assert_close(actual.score, expected.score, rtol=tolerance, atol=tolerance / 10)
    return actual


def assert_same_assignment(actual, expected):
    assert torch.equal(actual.index, expected.index)
    assert_same(actual.score, expected.score)


def assign_by_loops(scores, pred, points, targets, labels, top_k, max_per_target, min_side):
    """The six steps in plain Python, for one image of xyxy boxes and the default exponents."""
    similarity = reference.pairwise_iou(targets.double(), pred.double(), "ciou").tolist()
    overlap, metric = {}, {}
    for target, (left, top, right, bottom) in enumerate(targets.tolist()):
        for anchor, (x, y) in enumerate(points.tolist()):
            inside_x = abs(2 * x - left - right) < max(right - left, min_side)
            inside_y = abs(2 * y - top - bottom) < max(bottom - top, min_side)
            u = max(similarity[target][anchor], 0) if inside_x and inside_y else 0
            overlap[target, anchor] = u
            metric[target, anchor] = scores[anchor, labels[target]].item() ** 0.5 * u**6

    def select_best(target, anchors, count):
        positive = [anchor for anchor in anchors if metric[target, anchor] > 0]
        return sorted(positive, key=lambda anchor: -metric[target, anchor])[:count]

    all_targets, all_anchors = range(len(targets)), range(len(points))
    claims = [select_best(target, all_anchors, top_k) for target in all_targets]
    target_of_anchor = {}
    for anchor in all_anchors:
        claimants = [target for target in all_targets if anchor in claims[target]]
        if claimants:
            competing_targets = claimants if len(claimants) == 1 else all_targets
            target_of_anchor[anchor] = max(
                competing_targets, key=lambda target: overlap[target, anchor]
            )
    index, score = [-1] * len(points), [0.0] * len(points)
    for target in all_targets:
        anchors = [anchor for anchor in target_of_anchor if target_of_anchor[anchor] == target]
        if max_per_target:
            anchors = select_best(target, anchors, max_per_target)
        for anchor in anchors:
            max_overlap = max(overlap[target, other] for other in anchors)
            max_metric = max(metric[target, other] for other in anchors)
            index[anchor] = target
            score[anchor] = metric[target, anchor] * max_overlap / (max_metric + 1e-9)
    return index, score


@pytest.mark.parametrize("seed", range(12))
def test_both_implementations_follow_the_rules(seed, api):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    arguments = make_arguments((), 70, 7)
    del arguments["fmt"]
    arguments["scores"] *= torch.rand(70, 3) > 0.2
    arguments |= {
        "top_k": choose([1, 3, 10, 100]),
        "max_per_target": choose([None, 1, 4]),
        "min_side": choose([0.0, 25.0]),
    }
    index, score = assign_by_loops(**arguments)
    actual = api.assign_task_aligned(**arguments)
    assert actual.index.tolist() == index
    assert actual.score.tolist() == pytest.approx(score, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("fmt", "kind"),
    [
        *(("xyxy", kind) for kind in iou_ext.KINDS),
        ("xywh", "ciou"),
        ("cxcywh", "giou"),
        *((fmt, kind) for fmt in ("cxcywh_rad", "cxcywhr") for kind in ROTATED_KINDS),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_format_and_kind(fmt, kind, dtype, kernel_device):
    arguments = make_arguments(fmt=fmt, device=kernel_device)
    arguments["pred"] = arguments["pred"].to(dtype)
    result = check_against_reference(**arguments, kind=kind, min_side=12)
    assert result.score.dtype == dtype
    assert (result.index >= 0).sum() > 40


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 1},
        {"top_k": 32, "max_per_target": 5},
        {"top_k": 33, "kind": "iou"},
        {"top_k": 70, "kind": "iou", "max_per_target": 40},
        {"top_k": 10**12, "max_per_target": 10**12},
        {"top_k": 7, "max_per_target": 1},
        {"alpha": 0, "beta": 1},
        {"alpha": 1.5, "beta": 0.25},
        {"from_logits": True},
    ],
    ids=str,
)
def test_options(options, kernel_device):
    check_against_reference(**make_arguments((2,), 700, 5, device=kernel_device), **options)


@pytest.mark.parametrize(
    ("anchor_count", "target_count"),
    [(0, 3), (5, 0), (1, 1), (3, 40), (16, 2), (33, 270), (257, 3), (8300, 2)],
)
def test_sizes(anchor_count, target_count, kernel_device):
    check_against_reference(
        **make_arguments((2,), anchor_count, target_count, device=kernel_device)
    )


def test_an_empty_batch(api, device):
    result = api.assign_task_aligned(**make_arguments((0, 2), device=device))
    assert result.index.shape == result.score.shape == (0, 2, 300)


def test_per_target_sides_and_strides(kernel_device):
    arguments = make_arguments(device=kernel_device)
    plain = iou_ext.assign_task_aligned(**arguments)
    arguments["min_side"] = torch.rand(2, 9, device=kernel_device) * 40
    arguments["strides"] = 8 << torch.randint(3, (300,), device=kernel_device)
    arguments["min_stride"] = 16.0 * torch.randint(3, (9,), device=kernel_device)
    result = check_against_reference(**arguments)
    assert not torch.equal(result.index, plain.index)


def test_a_flat_list_equals_padded_targets(kernel_device):
    arguments = make_arguments((3,), device=kernel_device)
    mask = torch.rand(3, 9, device=kernel_device) < 0.7
    arguments["targets"][~mask], arguments["labels"][~mask] = 1e30, -7
    padded = check_against_reference(**arguments, target_mask=mask)

    image, _ = mask.nonzero(as_tuple=True)
    arguments |= {"targets": arguments["targets"][mask], "labels": arguments["labels"][mask]}
    images = torch.arange(3, device=kernel_device)[:, None]
    flat = check_against_reference(**arguments, target_mask=image == images)
    flat_index = mask.flatten().cumsum(0).view(3, 9) - 1
    expected = torch.where(padded.index < 0, -1, flat_index.gather(1, padded.index.clamp(min=0)))
    assert_same_assignment(flat, iou_ext.Assignment(expected, padded.score))


def test_every_input_may_supply_a_batch_dimension(kernel_device):
    arguments = make_arguments((), 40, 3, device=kernel_device)
    arguments["scores"] = torch.rand(2, 1, 40, 3, device=kernel_device)
    arguments["points"] = arguments["points"] + torch.randn(3, 40, 2, device=kernel_device) * 5
    arguments["labels"] = torch.randint(3, (2, 1, 1, 3), device=kernel_device)
    assert check_against_reference(**arguments).index.shape == (2, 2, 3, 40)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.uint8, torch.int32])
def test_strided_and_narrow_inputs_equal_float32(dtype, kernel_device):
    arguments = make_arguments(device=kernel_device)
    narrow, wide = {}, {}
    for name in ("scores", "pred", "points", "targets", "labels"):
        values = (arguments[name] * (4 if name == "scores" else 1)).clamp(min=0).to(dtype)
        narrow[name], wide[name] = values.mT.contiguous().mT, values.float()
    actual = iou_ext.assign_task_aligned(**narrow)
    expected = check_against_reference(**wide)
    assert torch.equal(actual.index, expected.index)
    torch.testing.assert_close(actual.score, expected.score, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("top_k", [1, 10, 40])
def test_ties_go_to_the_lowest_anchor_and_target(top_k, api, kernel_device):
    box = torch.tensor([0.0, 0, 4, 4], device=kernel_device)
    scores, points = box.new_ones(600, 1), box.new_ones(600, 2)
    scores[:100] = 0.5
    inputs = scores, box.expand(600, 4), points, box.expand(3, 4), box.new_zeros(3)
    expected = [-1] * 100 + [0] * top_k + [-1] * (500 - top_k)
    assert api.assign_task_aligned(*inputs, top_k=top_k).index.tolist() == expected
    limited = api.assign_task_aligned(*inputs, top_k=top_k, max_per_target=1)
    assert (limited.index == 0).nonzero().tolist() == [[100]]


def test_a_conflict_may_go_to_a_target_that_did_not_claim(api, device):
    # Targets 0 and 1 claim anchor 0. Target 2 overlaps it most, but claims anchor 1.
    targets = torch.tensor([[0.0, 0, 4, 8], [0, 0, 8, 4], [0, 0, 4, 5]], device=device)
    pred = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]], device=device)
    scores = torch.tensor([[1.0, 1], [0, 1]], device=device)
    labels = torch.tensor([0, 0, 1], device=device)
    result = api.assign_task_aligned(
        scores, pred, pred.new_ones(2, 2), targets, labels, top_k=1, kind="iou"
    )
    assert result.index.tolist() == [2, 2]
    assert result.score.tolist() == pytest.approx([(16 / 20) ** 6, 1])


@pytest.mark.parametrize(("fmt", "expected"), [("cxcywh", [-1, 0, -1]), ("cxcywhr", [0, 0, -1])])
def test_a_point_on_an_edge_is_inside_rotated_targets_only(fmt, expected, api, kernel_device):
    box = torch.tensor([[0.0, 0, 4, 2, 0]], device=kernel_device)[:, : 5 if fmt == "cxcywhr" else 4]
    points = box.new_tensor([[2, 0], [1.5, 0.5], [2.5, 0]])
    inputs = box.new_ones(3, 1), box.expand(3, -1), points, box, box.new_zeros(1)
    assert api.assign_task_aligned(*inputs, kind="iou", fmt=fmt).index.tolist() == expected


@pytest.mark.parametrize("fmt", ["xyxy", "cxcywh", "cxcywh_rad"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e4])
def test_non_finite_and_inverted_inputs(fmt, value, kernel_device):
    arguments = make_arguments(fmt=fmt, device=kernel_device)
    arguments["pred"][:, ::3, 2] = arguments["targets"][:, ::4, 3] = value
    arguments["points"][::5, 0] = value
    arguments["scores"][:, ::7] = -1 if value < 0 else math.nan
    result = check_against_reference(**arguments, kind="iou")
    assert result.score.isfinite().all()
    assert (result.index[:, ::3] == -1).all()
    assert (result.index >= 0).any()


@pytest.mark.parametrize("label", [-1, -0.5, 3, 1e30, math.nan])
def test_a_label_out_of_range_is_never_silent(label, kernel_device):
    arguments = make_arguments(device=kernel_device)
    arguments["labels"] = arguments["labels"].float()
    arguments["labels"][1, 4] = label
    with pytest.raises(IndexError, match="labels"):
        reference.assign_task_aligned(**arguments)
    try:
        score = iou_ext.assign_task_aligned(**arguments).score
    except IndexError:
        assert kernel_device == "cpu"
    else:  # the CUDA kernels, real or emulated
        assert score.isnan().all(-1).tolist() == [False, True]


def test_results_do_not_depend_on_the_thread_count():
    arguments = make_arguments((7,), 500, 20)
    results = run_with_thread_counts(lambda: iou_ext.assign_task_aligned(**arguments), (1, 3))
    assert_same_assignment(*results)


def test_results_have_no_gradient(api):
    arguments = make_arguments()
    arguments["scores"].requires_grad_()
    arguments["min_side"] = torch.ones(9, requires_grad=True)
    assert not api.assign_task_aligned(**arguments).score.requires_grad


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"scores": [[0.5]]}, TypeError, "scores"),
        ({"scores": torch.rand(300)}, ValueError, "scores"),
        ({"scores": torch.rand(2, 299, 3)}, ValueError, "scores"),
        ({"points": torch.rand(300, 3)}, ValueError, "points"),
        ({"labels": torch.zeros(2, 9, 1)}, ValueError, "labels"),
        ({"labels": torch.zeros(3, 9)}, ValueError, "labels"),
        ({"labels": torch.zeros(2, 9, device="meta")}, ValueError, "labels"),
        ({"targets": torch.rand(2, 9, 5)}, ValueError, "targets"),
        ({"target_mask": torch.ones(2, 9)}, TypeError, "target_mask"),
        ({"min_side": torch.ones(8)}, ValueError, "min_side"),
        ({"min_side": "8"}, TypeError, "min_side"),
        ({"min_side": math.nan}, ValueError, "min_side"),
        ({"strides": torch.ones(300)}, ValueError, "min_stride"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 2.0}, TypeError, "top_k"),
        ({"max_per_target": 0}, ValueError, "max_per_target"),
        ({"alpha": -1}, ValueError, "alpha"),
        ({"beta": 0}, ValueError, "beta"),
        ({"from_logits": 1}, TypeError, "from_logits"),
        ({"kind": "probiou"}, ValueError, "kind"),
        ({"fmt": "ltrb"}, ValueError, "fmt"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_errors_name_the_argument(changes, error, message, api):
    with pytest.raises(error, match=message):
        api.assign_task_aligned(**make_arguments() | changes)
