"""The private PyTorch APIs still behave as the package assumes, and only one file uses them."""

import re
from pathlib import Path

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import iou_ext
from iou_ext._runtime import torch_internals as internals
from iou_ext._runtime.dispatch import can_call_directly


def test_only_one_file_uses_private_apis():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import [^\n]*\b_[a-z]")
    sources = Path(iou_ext.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "torch_internals.py"
    ]


def test_interception_is_detected():
    observed = []

    def observe(x):
        observed.append((not can_call_directly(), internals.is_transform_active()))
        return x.sum()

    x = torch.ones(2)
    observe(x)
    with FlopCounterMode(display=False):
        observe(x)
    with forward_ad.dual_level():
        observe(x)
    torch.func.grad(observe)(x)
    assert observed == [(False, False), (True, False), (True, True), (True, True)]


def test_batched_tensors_unwrap_and_wrap():
    def double(row):
        transform, level = internals.get_innermost_transform()
        inner, dim = internals.unwrap_batched(row, level)
        assert (transform, dim) == ("Vmap", 1)
        assert inner is matrix is internals.unwrap_all_transforms(row)
        assert not internals.has_storage(row)
        with internals.suspend_innermost_transform():
            assert not internals.is_functorch_active()
            result = 2 * inner
        return internals.wrap_batched(result, dim, level)

    matrix = torch.rand(2, 3)
    assert torch.equal(torch.vmap(double, 1)(matrix), 2 * matrix.T)


def test_grad_wrappers_unwrap():
    def inspect(x):
        transform, level = internals.get_innermost_transform()
        assert transform == "Grad"
        assert internals.unwrap_for_grad(x, level) is original
        return x.sum()

    original = torch.ones(2)
    torch.func.grad(inspect)(original)


def test_autograd_internals():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad_output):
            return 2 * grad_output

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(internals.get_fast_apply(Double)(x), x) == (2,)
    assert internals.any_requires_grad(None, "iou", [1.0], x)
    assert not internals.any_requires_grad(None, x.detach())
    with internals.skip_autograd():
        assert not (x * 2).requires_grad
    assert internals.is_zero_tensor(torch._efficientzerotensor(1))
    assert internals.get_argument_defaults(torch.ops.aten.add.Tensor)["alpha"] == 1


def test_dispatcher_bypass():
    library = torch.library.Library("iou_ext_test", "DEF")
    library.define("echo(int value) -> int")
    library.impl("echo", lambda value: value, "CompositeExplicitAutograd")
    echo = torch.ops.iou_ext_test.echo.default
    internals.add_dispatcher_bypass(echo, lambda value: value > 0, lambda value: 2 * value)
    assert (echo(3), echo(-3), echo(value=3)) == (6, -3, 6)
    assert torch.fx.symbolic_trace(lambda value: echo(value))(3) == 6
