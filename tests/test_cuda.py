"""Streams, graphs, syncs and launches: what only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

import iou_ext
from tests.support import (
    assert_same,
    check_against_reference,
    compute_value_and_grads,
    forbid_host_sync,
    make_boxes,
    make_mixed_boxes,
)


def make_inputs(rows=70_001):
    pred, target = make_mixed_boxes(2, rows, device="cuda")
    return [pred.clone(), target.clone(), torch.rand(rows, device="cuda")]


def run_every_kernel(pred, target, weight):
    grad_scale = weight[0]
    return [
        *compute_value_and_grads(iou_ext.iou_loss, pred, target, grad_output=grad_scale),
        *compute_value_and_grads(iou_ext.iou_loss, pred.half(), target, "all", mask=weight > 0.5),
        *compute_value_and_grads(
            iou_ext.iou_loss, pred, target, weight=weight, normalizer=weight.sum()
        ),
        *iou_ext.loss_and_grad(pred, target, "ciou", mask=weight > 0.5),
        *compute_value_and_grads(iou_ext.pairwise_iou, pred[:3000], target[:40], "giou"),
        *iou_ext.match(target[:40], pred, high=0.7, low=0.3, keep_best=True),
    ]


def assert_all_same(actual, expected):
    for result, expected_value in zip(actual, expected, strict=True):
        assert_same(result, expected_value)


def test_no_host_sync(gpu):
    inputs = make_inputs()
    expected = run_every_kernel(*inputs)
    with forbid_host_sync():
        torch.cuda._sleep(4 * 10**9)
        actual = run_every_kernel(*inputs)
        # The debug mode sees only torch's syncs. Ours would have waited for the sleep to end.
        assert not torch.cuda.current_stream().query()
    assert_all_same(actual, expected)


def test_two_side_streams_at_once(gpu):
    sources = [make_inputs(), make_inputs()]
    expected = [run_every_kernel(*inputs) for inputs in sources]
    buffers = [[torch.zeros_like(t) for t in inputs] for inputs in sources]
    torch.cuda.synchronize()
    actual = []
    for inputs, empty in zip(sources, buffers, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on any other stream would find zeros
            actual.append(run_every_kernel(*map(torch.Tensor.copy_, empty, inputs)))
    torch.cuda.synchronize()
    for results, expected_value in zip(actual, expected, strict=True):
        assert_all_same(results, expected_value)


def test_graph_replay_follows_its_inputs(gpu):
    static, graph = make_inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = run_every_kernel(*static)
    for grad_scale in (1, 0.5, float("inf")):
        for buffer, new_values in zip(static, make_inputs(), strict=True):
            buffer.copy_(new_values)
        static[2][0] = grad_scale
        graph.replay()
        assert_all_same(actual, run_every_kernel(*static))


@pytest.mark.parametrize(("rows", "launches"), [(256, 2), (10**6, 3)])
@pytest.mark.parametrize("masked", [False, True])
def test_launch_count(gpu, rows, launches, masked):
    pred, target, weight = make_inputs(rows)
    mask = weight > 0.5 if masked else None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
        iou_ext.iou_loss(pred.requires_grad_(), target, mask=mask).backward(weight[0])
        torch.cuda.synchronize()
    names = [e.name for e in run.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(names) == launches
    assert all("iou::cuda" in name for name in names)


def test_more_rows_than_one_grid_holds(gpu):
    pred, target = make_boxes(2, 1031, device=gpu)
    _, expected = iou_ext.loss_and_grad(pred, target, "ciou", reduction="sum")
    big = pred.repeat(20_000, 1), target.repeat(20_000, 1)
    grad_scale = torch.tensor(2.0)
    loss, grad, _ = compute_value_and_grads(
        iou_ext.iou_loss, *big, "ciou", reduction="sum", grad_output=grad_scale
    )
    assert (grad.view(-1, 1031, 4) == 2 * expected).all()
    assert loss.item() / len(grad) == pytest.approx(iou_ext.iou_loss(pred, target, "ciou").item())


def test_a_matrix_of_more_than_two_to_the_31_entries(gpu):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    a, b = make_boxes(2, 47_000, device=gpu)
    assert_same(iou_ext.pairwise_iou(a, b)[-3:], iou_ext.aligned_iou(a[-3:, None], b))


def test_a_gpu_that_is_not_the_current_one(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_against_reference("iou_loss", *make_boxes(2, 5000, device="cuda:1"), "giou")
    assert torch.cuda.current_device() == 0


def test_import_and_cpu_calls_leave_forking_safe(gpu):
    program = """
import os, torch, iou_ext
boxes = torch.tensor([[0.0, 0, 1, 1]])
iou_ext.iou_loss(boxes, boxes), iou_ext.build_info()
if os.fork() == 0:  # fails if the parent has touched the driver
    os._exit(int(iou_ext.iou_loss(boxes.cuda(), boxes.cuda()) != 0))
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True)
