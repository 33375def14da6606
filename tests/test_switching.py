"""The recipes of docs/switching.md, against each framework's own code or recorded values."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import iou_ext
from iou_ext import compat
from tests.integrations import mmdet_cases
from tests.support import assert_within, make_boxes

ops = pytest.importorskip("torchvision.ops")

pytestmark = pytest.mark.torch_integration

PAGE = (Path(__file__).parent.parent / "docs/switching.md").read_text("utf-8")
RECIPES = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.S)
    for section in re.split("^##? (?!Before|After)", PAGE, flags=re.M)[1:]
}
COMPARISONS = [
    pytest.param(heading, code, id=f"{heading} {number}")
    for heading, snippets in RECIPES.items()
    for number, code in enumerate(snippets)
    if "# After" in code
]


def make_variables(heading):
    """The tensors that a criterion of the heading's kind holds."""
    torch.manual_seed(0)
    pred, target = make_boxes(2, 40)
    variables = {"pred": pred, "target": target, "anchors": make_boxes(500)}
    if heading == "FCOS":
        pred, target = torch.rand(2, 500, 4) * 20 + 1
        return variables | {"pred": pred, "target": target, "fg_mask": torch.rand(500) < 0.3}
    if heading == "YOLO":
        pytest.importorskip("ultralytics")
        pred, target = make_boxes(2, 3, 40)
        scores, fg_mask = torch.rand(3, 40, 5), torch.rand(3, 40) < 0.3
        variables = {"pred": pred, "target": target, "scores": scores, "fg_mask": fg_mask}
        return variables | {"scores_sum": torch.tensor(7.0)}
    if heading.startswith("DETR"):
        pytest.importorskip("transformers")
        pred, target = make_boxes(2, 40, fmt="cxcywh") / 100
        target = target[:25] if heading == "DETR's matcher" else target
        variables = {"pred": pred, "target": target, "num_boxes": 30, "logits": torch.randn(40, 6)}
        return variables | {"labels": torch.randint(6, (25,))}
    return variables


def differentiate(result, pred):
    return [result, *torch.autograd.grad(result.sum(), pred)] if result.requires_grad else [result]


def run_recipe(code, variables):
    """The recipe's result, and its gradient for `pred` if it has one."""
    names = {"torch": torch, "iou_ext": iou_ext, **variables}
    if "pred" in names:
        names["pred"] = names["pred"].detach().requires_grad_()
    exec(code, names)
    return differentiate(names["result"], names.get("pred"))


def assert_results_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        tolerance = 1e-5 * expected_tensor.abs().max().item()
        assert_within(actual_tensor.flatten(), expected_tensor.flatten(), tolerance)


def assert_halves_agree(code, variables):
    before, after = code.split("# After\n")
    assert_results_close(run_recipe(after, variables), run_recipe(before, variables))


@pytest.mark.parametrize(("heading", "code"), COMPARISONS)
def test_both_halves_agree(heading, code):
    assert_halves_agree(code, make_variables(heading))


def test_the_first_recipe_patches_the_model():
    names = {}
    exec(RECIPES["Switching"][0], names)
    assert "compute_loss" in vars(names["model"])


def test_the_yolo_recipe_is_the_first_value_of_bbox_loss():
    variables = make_variables("YOLO")
    from ultralytics.utils.loss import BboxLoss

    pred = variables["pred"].clone().requires_grad_()
    expected, _ = BboxLoss(reg_max=16)(
        pred_dist=torch.zeros(3, 40, 64),
        pred_bboxes=pred,
        anchor_points=torch.zeros(40, 2),
        target_bboxes=variables["target"],
        target_scores=variables["scores"],
        target_scores_sum=variables["scores_sum"],
        fg_mask=variables["fg_mask"],
        imgsz=torch.tensor([640, 640]),
        stride=torch.ones(40, 1),
    )
    after = RECIPES["YOLO"][0].split("# After\n")[1]
    assert_results_close(run_recipe(after, variables), differentiate(expected, pred))


@pytest.mark.parametrize("name", ["pred", "logits"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_both_solvers_avoid_a_non_finite_query(name, value):
    variables, code = make_variables("DETR's matcher"), RECIPES["DETR's matcher"][1]
    query = run_recipe(code, variables)[0][0]
    variables[name][query] = value
    assert_halves_agree(code, variables)
    assert query not in run_recipe(code, variables)[0]


def test_the_mmdetection_loss_recipe():
    pred, target = mmdet_cases.make_box_pairs()
    variables = {"pred": pred, "target": target, "weight": mmdet_cases.make_weight((len(pred),))}
    actual = run_recipe(RECIPES["mmdetection's losses"][0], variables)
    assert_results_close(actual, mmdet_cases.load_recorded("GIoULoss, row weights"))


def test_the_mmdetection_assigner_recipe():
    variables = dict(
        zip(("target", "anchors", "crowds"), mmdet_cases.make_assigner_boxes(), strict=True)
    )
    (index,) = run_recipe(RECIPES["mmdetection's assigner"][0], variables)
    assert_within(index + 1, mmdet_cases.load_recorded("assigner crowds")[0], 0)


def test_the_distributed_recipe(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        actual = run_recipe(RECIPES["Distributed training"][0], make_variables(""))
    finally:
        dist.destroy_process_group()
    stock = "result = ops.generalized_box_iou_loss(pred, target, 'mean')"
    assert_results_close(actual, run_recipe(stock, make_variables("") | {"ops": ops}))


def test_the_table_of_differences():
    rows = re.findall(r"\| `(\w+)` \| `(.*?)` \| `(.*?)` \| (\S+) \| (\S+) \|", PAGE)
    assert len(rows) == 6
    for name, a, b, *values in rows:
        boxes = torch.tensor([[json.loads(a)], [json.loads(b)]], dtype=torch.float32)
        for module, value in zip((ops, compat), values, strict=True):
            actual = getattr(module, name)(*boxes).item()
            assert actual == pytest.approx(float(value), abs=1e-3, nan_ok=True)


def test_the_gradient_of_touching_boxes():
    pattern = r"For `([^`]*)` against\s+`([^`]*)`.* by x2 is (\S+), where torchvision's is (\S+)\."
    pred, target, *values = map(
        json.loads, re.search(pattern, PAGE.replace("\N{MINUS SIGN}", "-")).groups()
    )
    for module, value in zip((compat, ops), values, strict=True):
        leaf = torch.tensor(pred, dtype=torch.float32, requires_grad=True)
        module.distance_box_iou_loss(leaf, torch.tensor(target, dtype=torch.float32)).backward()
        assert leaf.grad[2].item() == pytest.approx(value, abs=1e-3)
