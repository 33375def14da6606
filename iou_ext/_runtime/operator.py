"""`define_operator`: the one declaration of an operator.

Registered operators are not a public interface: they expect validated arguments.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iou_ext._runtime import extension, torch_internals
from iou_ext._runtime.autograd import make_autograd_rule, make_reference_backward
from iou_ext._runtime.dispatch import Arguments, AutogradRule, Operator, can_call_directly
from iou_ext._runtime.vmap import MappedDims, VmapRule, map_function, move_mapped_dims

OPERATORS: dict[str, Operator] = {}

# Library rather than custom_op, whose wrappers cost more than a small kernel does.
_library = torch.library.Library("iou_ext", "DEF")


class Backward(NamedTuple):
    """The derivative of an operator, which is registered as `<name>_backward`."""

    inputs: tuple[str, ...]
    """The arguments that get a gradient."""
    run: Callable[..., list[Tensor]]
    """`run(*grad_outputs, needs, *arguments)` gives the gradients of the inputs that need one."""
    output_count: int = 1
    """The number of leading outputs that are differentiable."""
    allocate: Callable[[Tensor], Tensor] = lambda tensor: tensor.new_empty(tensor.shape)
    """An empty gradient for an input, with the layout that `run` gives it."""


def bind_kernel(name: str, inputs: str, outputs: str) -> Callable[..., None]:
    """The kernel of `csrc/ops/<name>`, which takes the space-separated fields by position.

    None, like a field that is not named, is absent. Outputs are tensors that the kernel writes.
    """
    return extension.module.bind_kernel(name, inputs.split(), outputs.split())


def _make_default_run(
    kernel: Callable[..., None], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        if isinstance(results, tuple):
            kernel(*arguments, *results)
        else:
            kernel(*arguments, results)
        return results

    return run


def _make_default_vmap_rule(operator: Operator) -> VmapRule:
    def run_batched(mapped_dims: MappedDims, arguments: Sequence[Any]) -> Any:
        moved = move_mapped_dims(operator.core_dims, mapped_dims, arguments)
        if moved is None:
            return map_function(operator.reference, mapped_dims, arguments)
        return operator(*moved)

    return run_batched


def define_backward(operator: Operator, schema: str, backward: Backward) -> Operator:
    """Registers `<name>_backward(*grad_outputs, needs, *arguments)`."""
    name, parameters = schema.split(") ->")[0].split("(", 1)
    count = backward.output_count
    indices = [operator.argument_names.index(argument) for argument in backward.inputs]
    operator.differentiable_inputs = backward.inputs
    reference = make_reference_backward(operator.reference, indices)

    def allocate(*arguments: Any) -> list[Tensor]:
        needs, inputs = arguments[count], [arguments[count + 1 + index] for index in indices]
        return [backward.allocate(x) for x, needed in zip(inputs, needs, strict=True) if needed]

    grad_outputs = "".join(f"Tensor grad_output{index or ''}, " for index in range(count))
    return define_operator(
        f"{name}_backward({grad_outputs}bool[] needs, {parameters}) -> Tensor[]",
        allocate=allocate,
        reference=lambda *arguments: reference(arguments[:count], *arguments[count:]),
        run=backward.run,
        backward="reference",
        make_example=None,
    )


def define_operator(
    schema: str,
    *,
    allocate: Callable[..., Any],
    reference: Callable[..., Any],
    make_example: Callable[[], Arguments] | None,
    outputs: str = "",
    run: Callable[..., Any] | None = None,
    core_dims: Mapping[str, int] | None = None,
    backward: Backward | AutogradRule | str | None = None,
    vmap: VmapRule | None = None,
) -> Operator:
    """Declares `torch.ops.iou_ext.<name>`, and returns the callable that selects its dispatch path.

    The functions take every argument of `schema`, by position.

    Args:
        allocate: Returns the empty results. It is also the fake kernel.
        reference: The operator in plain PyTorch.
        make_example: Valid CPU arguments for the contract test. None only for an operator that
            another one calls.
        outputs: The C++ fields of the results. With these, a call allocates the results and passes
            them, after the arguments, to the kernel of the same name.
        run: Computes the results, in place of that.
        core_dims: For each tensor with batch dimensions, how many trailing dimensions are not
            among them. They give the vmap rule; without them, vmap runs the reference.
        backward: None if the results have no gradient. "reference" differentiates the reference,
            and "transforms" does so only under torch.func and forward-mode AD.
        vmap: Replaces the rule that `core_dims` give.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    registered = getattr(torch.ops.iou_ext, name).default
    if run is None:
        inputs = " ".join(torch_internals.get_argument_defaults(registered))
        run = _make_default_run(bind_kernel(name, inputs, outputs), allocate)
    operator = Operator(registered, run, reference, backward is None, core_dims or {}, make_example)
    operator.vmap = vmap or (_make_default_vmap_rule(operator) if core_dims else None)
    if isinstance(backward, Backward):
        indices = [operator.argument_names.index(argument) for argument in backward.inputs]
        derivative = define_backward(operator, schema, backward)
        operator.autograd = make_autograd_rule(operator, derivative, indices, backward.output_count)
    elif backward == "reference":
        operator.autograd = lambda _, arguments: reference(*arguments)
    elif callable(backward):
        operator.autograd = backward

    def with_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*operator.add_defaults(arguments))

    for key in ("CPU", "CUDA"):
        _library.impl(name, with_defaults(run), key)
    _library.impl(name, operator.run_autograd_kernel, "Autograd")
    _library.impl(name, operator.run_under_transform, torch_internals.TRANSFORM_DISPATCH_KEY)
    torch.library.register_fake(registered, with_defaults(allocate), lib=_library)
    torch_internals.add_dispatcher_bypass(registered, can_call_directly, operator.run_plain)
    OPERATORS[name] = operator
    return operator
