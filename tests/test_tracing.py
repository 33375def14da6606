"""No tracer, compiler or mode gives a silently wrong gradient, or compiles more than it must."""

import io
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import iou_ext
from iou_ext import compat, reference
from iou_ext._runtime.operator import OPERATORS
from tests.support import assert_same, assert_within, compute_value_and_grads, make_boxes, make_leaf

pytestmark = pytest.mark.torch_integration


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_masked", [False, True])
def test_checkpoint_with_a_mode_around_backward_alone(device, dtype, is_masked):
    pred, target = make_boxes(2, 8, dtype=dtype, device=device)
    options = {"mask": pred[:, 0] > 9} if is_masked else {"normalizer": 8.0}
    expected = compute_value_and_grads(
        lambda p, t: reference.iou_loss(p, t, **options).square(), pred, target
    )
    pred = make_leaf(pred)
    loss = checkpoint(
        lambda p: iou_ext.iou_loss(p, target, **options).square(), pred, use_reentrant=False
    )
    with FlopCounterMode(display=False):
        loss.backward()
    assert_within(pred.grad, expected[1], 1e-7)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_graph_traced_with_its_backward_has_second_derivatives(device, reduction):
    def compute_penalty(api, pred, create_graph=True):
        loss = api.iou_loss(pred, target, "eiou", reduction=reduction).sum()
        return torch.autograd.grad(loss, pred, create_graph=create_graph)[0].square().sum()

    pred, target = make_boxes(2, 6, dtype=torch.float64, device=device)
    pred = make_leaf(pred)
    graph = make_fx(lambda pred: compute_penalty(iou_ext, pred, False))(pred)
    results = graph(pred), compute_penalty(reference, pred)
    assert_within(*(torch.autograd.grad(result, pred)[0] for result in results), 1e-15)


def test_an_exported_loss_and_grad_under_func_grad(device):
    pred, target = (make_boxes(6, device=device) for _ in range(2))
    module = torch.export.export(Call(iou_ext.loss_and_grad), (pred, target)).module()
    actual = torch.func.grad(lambda p: module(p, target)[0])(pred)
    assert_within(actual, iou_ext.loss_and_grad(pred, target)[1], 1e-7)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="torch 2.11 gives 0 for its own sin too")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_hessian_of_a_compiled_loss_is_refused(device, backend):
    pred, target = (make_boxes(3, device=device) for _ in range(2))
    compiled = torch.compile(iou_ext.iou_loss, backend=backend, fullgraph=True)
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        torch.autograd.functional.hessian(lambda p: compiled(p, target), pred)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("grad_scale", [math.inf, math.nan])
def test_a_learned_weight_of_zero_ignores_a_non_finite_grad_output(
    api, device, grad_scale, is_compiled
):
    pred, target = make_boxes(2, 4, device=device)
    weight = make_leaf(torch.tensor([0.0, 1, 0, 2], device=device))
    loss = torch.compile(api.iou_loss, backend="aot_eager") if is_compiled else api.iou_loss
    _, *grads = compute_value_and_grads(
        loss, pred, target, weight=weight, grad_output=torch.tensor(grad_scale)
    )
    for grad in grads:
        assert (grad[::2] == 0).all()
        assert not grad[1::2].isfinite().all()


def test_match_compiles_once_for_any_thresholds(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(iou_ext.match, backend=counter, fullgraph=True, dynamic=True)
    targets, anchors = make_boxes(5, device=device), make_boxes(300, device=device)
    for step in range(12):
        thresholds = {"high": 0.3 + step / 30, "low": 0.1 + step / 50}
        expected = iou_ext.match(targets, anchors, **thresholds)
        assert_same(compiled(targets, anchors, **thresholds).index, expected.index)
    assert counter.frame_count == 1


def test_a_changing_scale_does_not_exhaust_the_compiler(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(iou_ext.iou_loss, backend=counter, fullgraph=True)
    pred, target = (make_boxes(9, device=device) for _ in range(2))
    for scale in range(100, 112):
        expected = iou_ext.iou_loss(pred, target, "mpdiou", scale=scale + 0.5)
        assert_same(compiled(pred, target, "mpdiou", scale=scale + 0.5), expected)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("number_type", [numpy.float32, numpy.float64, numpy.int64])
def test_numpy_scalars_compile_whole(device, number_type):
    def run(a, b, number):
        matched = iou_ext.match(a, b, high=number / 8, low=number / 16)
        return iou_ext.iou_loss(a, b, normalizer=number), matched.index

    arguments = make_boxes(9, device=device), make_boxes(9, device=device), number_type(4)
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for actual, expected in zip(compiled(*arguments), run(*arguments), strict=True):
        assert_same(actual, expected)


def test_a_program_that_returns_match_can_be_saved():
    inputs, file = (make_boxes(3), make_boxes(9)), io.BytesIO()
    module = Call(lambda a, b: iou_ext.match(a, b, high=0.5, low=0.2))
    torch.export.save(torch.export.export(module, inputs), file)
    loaded = torch.export.load(file).module()(*inputs)
    assert_same(loaded.index, module(*inputs).index)


def test_another_release_is_not_served_from_the_compile_cache(tmp_path):
    """The second copy differs only in its derivative, which no traced forward graph shows."""
    program = (
        "import torch, iou_ext; pred = torch.tensor([1.0, 1, 3, 3], requires_grad=True)\n"
        "torch.compile(iou_ext.iou_loss)(pred, torch.tensor([0.0, 0, 4, 4])).backward()\n"
        "print(pred.grad[0].item())"
    )
    shutil.copytree(Path(iou_ext.__file__).parent, tmp_path / "iou_ext")
    source = tmp_path / "iou_ext/_losses/operators.py"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    def run_program():
        command = [sys.executable, "-B", "-c", program]
        return float(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert run_program() == 0.125
    source.write_text(source.read_text().replace("[grad * grad_output", "[2 * grad * grad_output"))
    assert run_program() == 0.25


def test_dtensor_runs_the_reference(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, boxes = init_device_mesh("cpu", (1,)), make_boxes(2, 8)
        a, b = (distribute_tensor(x, mesh, [Shard(0)]) for x in boxes)
        for function in (
            iou_ext.iou_loss,
            iou_ext.aligned_iou,
            iou_ext.pairwise_iou,
            lambda a, b: iou_ext.iou_loss(a, b, mask=b[:, 0] > 9, weight=b[:, 1], normalizer=3),
        ):
            results = (
                compute_value_and_grads(function, a, b),
                compute_value_and_grads(function, *boxes),
            )
            for actual, expected in zip(*results, strict=True):
                assert_within(actual.full_tensor(), expected, 1e-5 * expected.abs().max())
        for function in (
            iou_ext.loss_and_grad,
            lambda a, b: iou_ext.match(a, b, high=0.5, low=0.2),
        ):
            for actual, expected in zip(function(a, b), function(*boxes), strict=True):
                assert_within(actual.full_tensor(), expected, 1e-6)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "make_context",
    [lambda: torch.autograd.graph.save_on_cpu(), torch.inference_mode, torch.no_grad],
    ids=["hooks", "inference", "no_grad"],
)
def test_loss_and_grad_on_the_reference_path(device, make_context):
    pred, target = make_boxes(2, 5, device=device)
    with make_context():
        _, grad = iou_ext.loss_and_grad(pred[(None,) * 9], target)
    assert_within(grad.view(5, 4), iou_ext.loss_and_grad(pred, target)[1], 1e-7)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_vmap_runs_the_kernels(device, monkeypatch, is_compiled):
    def run(a, b):
        return (
            compat.generalized_box_iou(a, b),
            iou_ext.iou_loss(a, b, "all", mask=b[:, 0] > 9),
            iou_ext.iou_loss(targets[0], targets[1], weight=a[:, 0], reduction="none"),
            iou_ext.match(a, b, high=0.5, low=0.2).index,
            *iou_ext.loss_and_grad(a, b, "ciou"),
        )

    pred, targets = make_boxes(3, 7, device=device), make_boxes(3, 7, device=device)
    expected = list(map(torch.stack, zip(*map(run, pred, targets), strict=True)))
    for operator in OPERATORS.values():
        monkeypatch.setattr(operator, "reference", None)
    mapped = torch.vmap(run)
    if is_compiled:
        mapped = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    for actual, expected_result in zip(mapped(pred, targets), expected, strict=True):
        assert_within(actual, expected_result, 1e-6 * expected_result.abs().max().item())
