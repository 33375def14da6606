"""match_hungarian against its reference and against the matchers of transformers."""

import math
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch._dynamo.testing

import iou_ext
from iou_ext import reference
from tests.support import make_boxes, make_mixed_boxes

CLASS_COUNT = 11


def make_inputs(query_count=37, target_count=9, fmt="cxcywh", device="cpu", make=make_boxes):
    """Two layers of three images."""
    return {
        "logits": (3 * torch.randn(2, 3, query_count, CLASS_COUNT)).to(device),
        "pred": make(2, 3, query_count, fmt=fmt, device=device) / 64,
        "targets": make_boxes(3, target_count, fmt=fmt, device=device) / 64,
        "labels": torch.randint(CLASS_COUNT, (3, target_count)).to(device),
        "target_mask": (torch.rand(3, target_count) < torch.tensor([[2], [0.6], [0]])).to(device),
    }


def check_against_reference(inputs, **options):
    actual = iou_ext.match_hungarian(**inputs, **options)
    assert actual.device == inputs["pred"].device
    assert torch.equal(actual, reference.match_hungarian(**inputs, **options))
    return actual


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
@pytest.mark.parametrize("sizes", [(1, 1), (37, 9), (32, 32), (6, 40), (530, 21)])
def test_equals_reference(sizes, class_cost, kernel_device):
    check_against_reference(make_inputs(*sizes, device=kernel_device), class_cost=class_cost)


@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
@pytest.mark.parametrize("kind", iou_ext.KINDS)
def test_kinds_and_formats(kind, fmt, kernel_device):
    inputs = make_inputs(fmt=fmt, device=kernel_device, make=make_mixed_boxes)
    check_against_reference(inputs, kind=kind, fmt=fmt, class_weight=0.3, l1_weight=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": 0},
        {"l1_weight": 0},
        {"iou_weight": 0},
        {"alpha": 0.9},
        {"gamma": 0.5, "class_weight": 0.2},
        {"gamma": 0, "class_weight": 0.2},
        {"class_cost": "SoftMax", "kind": "CIoU", "fmt": "CXCYWH"},
    ],
    ids=str,
)
def test_options(options, kernel_device):
    inputs = make_inputs(device=kernel_device)
    actual = check_against_reference(inputs, **options)
    assert not torch.equal(actual, iou_ext.match_hungarian(**inputs))


def test_many_queries_and_targets(device):
    inputs = make_inputs(3900, 300, device=device)
    check_against_reference({name: t[0, 0] if t.ndim == 4 else t[0] for name, t in inputs.items()})


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
@pytest.mark.parametrize(
    "dtypes",
    [
        {"logits": torch.bfloat16, "pred": torch.bfloat16, "labels": torch.float32},
        {"logits": torch.float16, "targets": torch.float16, "labels": torch.uint8},
        {"logits": torch.float64, "labels": torch.int32},
        {"targets": torch.float64, "labels": torch.bfloat16},
    ],
)
def test_dtypes_and_strides(dtypes, class_cost, kernel_device):
    inputs = make_inputs(device=kernel_device)
    inputs = {name: t.to(dtypes.get(name, t.dtype)) for name, t in inputs.items()}
    expected = check_against_reference(inputs, class_cost=class_cost)
    channel_first = {name: t.mT.contiguous().mT for name, t in inputs.items()}
    spaced = {name: t.repeat_interleave(2, -1)[..., ::2] for name, t in inputs.items()}
    for views in (channel_first, spaced):
        assert torch.equal(iou_ext.match_hungarian(**views, class_cost=class_cost), expected)


def test_integer_boxes(kernel_device):
    inputs = make_inputs(fmt="xyxy", device=kernel_device)
    inputs |= {name: (inputs[name] * 1000).long() + 2**40 for name in ("pred", "targets")}
    check_against_reference(inputs, fmt="xyxy", l1_weight=0.002)


def test_flat_target_list(device):
    inputs = make_inputs(device=device)
    inputs |= {name: inputs[name][0] for name in ("targets", "labels")}
    check_against_reference(inputs)


@pytest.mark.parametrize("class_cost", ["focal", "softmax"])
def test_non_finite_inputs(class_cost, kernel_device):
    inputs = make_inputs(device=kernel_device)
    inputs["pred"][..., 0:9, 1] = math.nan
    inputs["pred"][..., 9:15, 2] = math.inf
    inputs["logits"][..., 15:20, :] = math.nan
    inputs["logits"][..., 20, 3] = math.inf
    inputs["logits"][..., 21, 4] = -math.inf
    inputs["targets"][:, 2, 0] = math.nan
    inputs["targets"][:, 3, 3] = -math.inf
    inputs["labels"][:, 2:4] = 99  # ignored, as are the labels of masked targets
    inputs["labels"][~inputs["target_mask"]] = -1
    index = check_against_reference(inputs, class_cost=class_cost)
    assert (index[..., 2:4] == -1).all()
    assert (index[:, 0, 4:] >= 20).all()


def test_diverged_model_gets_a_complete_assignment(kernel_device):
    inputs = make_inputs(device=kernel_device)
    inputs["pred"][:] = math.nan
    index = iou_ext.match_hungarian(**inputs)[0, 0]
    assert len(index[index >= 0].unique()) == len(index)


@pytest.mark.parametrize("sizes", [(0, 4), (4, 0)])
def test_empty_problem(sizes, api, device):
    index = api.match_hungarian(**make_inputs(*sizes, device=device))
    assert torch.equal(index.cpu(), torch.full((2, 3, sizes[1]), -1))


@pytest.mark.parametrize("label", [-1, CLASS_COUNT, 2.0**70, math.nan])
def test_label_out_of_range_raises(label, api):
    inputs = make_inputs()
    inputs["labels"] = inputs["labels"].double()
    inputs["labels"][0, 4] = label
    with pytest.raises(IndexError, match=rf"labels must be in \[0, {CLASS_COUNT}\)"):
        api.match_hungarian(**inputs)


def test_label_out_of_range_asserts_on_the_device(gpu):
    """In its own process, because a device-side assertion invalidates the CUDA context."""
    code = (
        "import torch, iou_ext; x = torch.ones(2, 4, device='cuda');"
        "iou_ext.match_hungarian(x, x, x, 4 * x[:, 0]); torch.cuda.synchronize()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "labels must be in" in process.stdout + process.stderr
    assert process.returncode != 0


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"logits": torch.ones(5)}, ValueError),
        ({"logits": torch.ones(2, 3, 36, CLASS_COUNT)}, ValueError),
        ({"logits": torch.ones(5, 37, CLASS_COUNT)}, ValueError),
        ({"pred": torch.ones(2, 3, 37, 5)}, ValueError),
        ({"targets": [[0, 0, 1, 1]]}, TypeError),
        ({"labels": torch.ones(3, 8)}, ValueError),
        ({"labels": None}, TypeError),
        ({"labels": torch.ones(3, 9, device="meta")}, ValueError),
        ({"target_mask": torch.ones(3, 9)}, TypeError),
        ({"class_cost": "bce"}, ValueError),
        ({"kind": "all"}, ValueError),
        ({"fmt": "ltrb"}, ValueError),
        ({"l1_weight": "5"}, TypeError),
        ({"iou_weight": math.nan}, ValueError),
        ({"gamma": -1}, ValueError),
    ],
)
def test_bad_argument_raises(change, error, api):
    with pytest.raises(error, match=next(iter(change))):
        api.match_hungarian(**make_inputs() | change)


def test_query_groups_equal_the_matcher_of_rf_detr():
    pytest.importorskip("transformers")
    from transformers.loss.loss_lw_detr import LwDetrHungarianMatcher

    group_count, group_size = 3, 14
    logits, pred, targets, labels, mask = make_inputs(group_count * group_size).values()
    expected = LwDetrHungarianMatcher(2, 5, 2)(
        {"logits": logits[0], "pred_boxes": pred[0]},
        [
            {"boxes": b[m], "class_labels": c[m]}
            for b, c, m in zip(targets, labels, mask, strict=True)
        ],
        group_count,
    )
    grouped = (t[0].unflatten(1, (group_count, -1)).transpose(0, 1) for t in (logits, pred))
    index = iou_ext.match_hungarian(*grouped, targets, labels, target_mask=mask)
    for image, (queries, target_index) in enumerate(expected):
        actual = index[:, image, mask[image]][queries // group_size, target_index]
        assert torch.equal(actual, queries % group_size)


@pytest.mark.torch_integration
def test_new_sizes_are_not_recompiled(device):
    counter = torch._dynamo.testing.CompileCounter()
    compiled = torch.compile(iou_ext.match_hungarian, backend=counter, fullgraph=True, dynamic=True)
    for sizes in [(37, 9), (50, 13), (7, 20)]:
        inputs = make_inputs(*sizes, device=device)
        assert torch.equal(compiled(**inputs), iou_ext.match_hungarian(**inputs))
    assert counter.frame_count == 1


def test_batch_whose_costs_exceed_the_scratch_limit(gpu):
    logits, pred, targets, labels, mask = make_inputs(3900, 300, device=gpu).values()
    pred = pred[0] + 0.01 * torch.rand(21, 3, 3900, 4, device=gpu)  # 281 MiB of costs
    match = partial(iou_ext.match_hungarian, logits[0], targets=targets, labels=labels)
    expected = torch.stack([match(layer, target_mask=mask) for layer in pred])
    assert torch.equal(match(pred, target_mask=mask), expected)
