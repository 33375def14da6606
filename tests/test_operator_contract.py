"""What every declared operator promises. A new one is covered through its `make_example`."""

import importlib
import pkgutil
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import iou_ext
from iou_ext._losses.formulas import KIND_TABLE, LossOptions
from iou_ext._losses.validation import REDUCTIONS
from iou_ext._runtime import extension
from iou_ext._runtime.autograd import to_tuple
from iou_ext._runtime.operator import OPERATORS
from iou_ext._runtime.validation import FORMATS
from tests.support import assert_same, assert_within, run_with_thread_counts

# Private operators are declared when their module is imported.
for module in pkgutil.walk_packages(
    [Path(iou_ext.__path__[0]) / "_criteria"], "iou_ext._criteria."
):
    importlib.import_module(module.name)

EXAMPLES = [name for name, operator in OPERATORS.items() if operator.make_example]
slow = pytest.mark.torch_integration


@pytest.fixture(params=EXAMPLES)
def operator(request):
    torch.compiler.reset()
    return OPERATORS[request.param]


def map_tensors(function, arguments):
    return tuple(function(x) if torch.is_tensor(x) else x for x in arguments)


def make_arguments(operator, device):
    return map_tensors(
        lambda x: x.to(device), operator.add_defaults(tuple(operator.make_example()))
    )


def require_grads(operator, arguments):
    """Marks the first tensor, and every other one with a declared gradient."""
    names = operator.differentiable_inputs or operator.argument_names[:1]
    return tuple(
        x.detach().requires_grad_() if name in names and x is not None else x
        for name, x in zip(operator.argument_names, arguments, strict=True)
    )


def run_with_grads(function, operator, arguments):
    """The results, then the gradients of a fixed random projection of them."""
    arguments = require_grads(operator, arguments)
    results = to_tuple(function(*arguments))
    outputs = [result for result in results if result.requires_grad]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(0)
    grad_outputs = [torch.rand(x.shape, generator=generator).to(x) for x in outputs]
    inputs = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return *results, *torch.autograd.grad(outputs, inputs, grad_outputs)


def assert_all_close(actual, expected, tolerance=2e-5):
    for result, expected_result in zip(actual, expected, strict=True):
        assert result.dtype == expected_result.dtype
        is_inexact = result.is_floating_point() and result.numel()
        scale = expected_result.nan_to_num(0, 0, 0).abs().max().item() if is_inexact else 0
        assert_within(result, expected_result, tolerance * scale)


def bind_constants(function, arguments):
    """A function of the tensors alone, and those tensors."""

    def call(*tensors):
        remaining = iter(tensors)
        return function(*(next(remaining) if torch.is_tensor(x) else x for x in arguments))

    return call, tuple(filter(torch.is_tensor, arguments))


def test_every_registered_operator_is_declared():
    registered = {n for n in torch._C._dispatch_get_all_op_names() if n.startswith("iou_ext::")}
    assert registered == {f"iou_ext::{name}" for name in OPERATORS}


def test_cpp_choices_equal_pythons():
    """Field names need no test: binding a kernel to an unknown one fails at import."""
    fields = extension.module.describe_operators()["loss"]
    assert set(fields["kind"]) == {*KIND_TABLE, "all"}
    assert fields["kind"][: len(iou_ext.KINDS)] == list(iou_ext.KINDS)
    assert (fields["fmt"], fields["reduction"]) == (list(FORMATS), list(REDUCTIONS))
    assert fields["options"] == list(LossOptions._fields)
    with pytest.raises(ValueError, match="no operator or field named prediction"):
        extension.module.bind_kernel("loss", ["prediction"], [])


def test_reference(kernel_device, operator):
    arguments = make_arguments(operator, kernel_device)
    actual = run_with_grads(operator, operator, arguments)
    assert_all_close(actual, run_with_grads(operator.reference, operator, arguments))


def test_strides_change_no_input_and_no_result(kernel_device, operator):
    def make_strided(tensor):
        reversed_dims = tuple(reversed(range(tensor.ndim)))
        return torch.stack([tensor.permute(reversed_dims)] * 2, -1)[..., 1].permute(reversed_dims)

    arguments = make_arguments(operator, kernel_device)
    strided = map_tensors(make_strided, arguments)
    expected = run_with_grads(operator, operator, arguments)
    assert_all_close(run_with_grads(operator, operator, strided), expected, 1e-6)
    assert_all_close(*(list(filter(torch.is_tensor, x)) for x in (strided, arguments)), 0)


def test_empty_batch(kernel_device, operator):
    if not any(dims is not None for dims in operator.core_dims):
        pytest.skip("the operator declares no batch dimensions")
    arguments = make_arguments(operator, kernel_device)
    pairs = list(zip(arguments, operator.core_dims, strict=True))
    rank = max(x.ndim - dims for x, dims in pairs if x is not None and dims is not None)
    empty = tuple(
        x if x is None or dims is None else x.expand(0, *[1] * (rank + dims - x.ndim), *x.shape)
        for x, dims in pairs
    )
    results = run_with_grads(operator, operator, empty)
    assert all(result.numel() == 0 or not result.any() for result in results)


def test_thread_count_changes_no_bit(device, operator):
    arguments = make_arguments(operator, device)
    # Repeated along a new batch dimension, so that there is work for several threads.
    arguments = tuple(
        x.expand(200, *x.shape) if dims is not None and x is not None and x.ndim > dims else x
        for x, dims in zip(arguments, operator.core_dims, strict=True)
    )
    results = run_with_thread_counts(lambda: run_with_grads(operator, operator, arguments), (1, 3))
    for first, second in zip(*results, strict=True):
        assert_same(first, second)


def test_freed_storage_is_refused(device, operator):
    first, *rest = make_arguments(operator, device)
    view = torch.stack([first, first])[1]
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed"):
        operator(view, *rest)


@slow
def test_opcheck(device, operator):
    arguments = require_grads(operator, make_arguments(operator, device))
    torch.library.opcheck(operator.registered, arguments)


@slow
def test_compile(device, operator):
    arguments = make_arguments(operator, device)
    compiled = torch.compile(lambda *x: operator(*x), backend="aot_eager", fullgraph=True)
    assert_all_close(*(run_with_grads(f, operator, arguments) for f in (compiled, operator)))


@slow
@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_traced_graph_keeps_its_gradients(device, operator, tracer):
    arguments = make_arguments(operator, device)
    call, tensors = bind_constants(operator, require_grads(operator, arguments))

    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return call(*tensors)

    is_export = tracer == "export"
    graph = (
        torch.export.export(Module(), tensors).module() if is_export else make_fx(call)(*tensors)
    )
    assert any("iou_ext" in str(node.target) for node in graph.graph.nodes)
    actual = run_with_grads(lambda *x: graph(*filter(torch.is_tensor, x)), operator, arguments)
    assert_all_close(actual, run_with_grads(operator, operator, arguments))


@slow
def test_vmap(device, operator):
    arguments = make_arguments(operator, device)
    first = torch.stack([arguments[0], arguments[0].flip(0)], 1)

    def run_mapped(first, *rest):
        return torch.vmap(lambda x: operator(x, *rest), 1)(first)

    def run_loop(first, *rest):
        results = [to_tuple(operator(x, *rest)) for x in first.unbind(1)]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    arguments = first, *arguments[1:]
    if operator.autograd:
        assert_all_close(*(run_with_grads(f, operator, arguments) for f in (run_mapped, run_loop)))
    else:
        assert_all_close(to_tuple(run_mapped(*arguments)), run_loop(*arguments))


@slow
def test_checkpoint_recomputes_on_another_dispatch_path(device, operator):
    if not operator.autograd:
        pytest.skip("the operator has no gradient")

    def square(*arguments):
        return to_tuple(operator(*arguments))[0].square().sum()

    arguments = require_grads(operator, make_arguments(operator, device))
    loss = checkpoint(square, *arguments, use_reentrant=False)
    with FlopCounterMode(display=False):
        loss.backward()
    expected = torch.autograd.grad(square(*arguments), arguments[0])
    assert_all_close([arguments[0].grad], expected)


def test_no_host_sync_and_graph_replay(gpu, operator):
    arguments, graph = make_arguments(operator, gpu), torch.cuda.CUDAGraph()
    arguments = require_grads(operator, arguments)

    def run_step():
        results = to_tuple(operator(*arguments))
        outputs = [result.sum() for result in results if result.requires_grad]
        grads = torch.autograd.grad(outputs, arguments[0]) if outputs else ()
        return [result.detach() for result in (*results, *grads)]

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        run_step()
    with torch.cuda.graph(graph, stream=stream):  # capture fails at any sync
        actual = run_step()
    with torch.no_grad():
        arguments[0].copy_(arguments[0].flip(0))
    graph.replay()
    assert_all_close(actual, run_step(), 0)
