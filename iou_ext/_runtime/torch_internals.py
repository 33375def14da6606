"""Every private PyTorch API that the package uses. tests/test_torch_internals.py checks each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_pop_interpreter_stack
from torch.autograd import forward_ad
from torch.overrides import has_torch_function
from torch.utils import _pytree

# The dispatch key at which an operator runs before any torch.func transform has processed it.
TRANSFORM_DISPATCH_KEY = "FuncTorchDynamicLayerFrontMode"

is_functorch_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
skip_autograd: Callable[[], AbstractContextManager[Any]] = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = torch._C._any_requires_grad
suspend_innermost_transform = temporarily_pop_interpreter_stack
wrap_batched: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim
unwrap_batched: Callable[[Tensor, int], tuple[Tensor, int | None]] = _functorch._unwrap_batched
unwrap_for_grad: Callable[[Tensor, int], Tensor] = _functorch._unwrap_for_grad

# If one of these is true, or forward-mode AD is active, the dispatcher must see each operator.
INTERCEPTION_TESTS = is_functorch_active, torch._C._len_torch_dispatch_stack, torch._C._is_tracing
FORWARD_AD_LEVEL_NAME = "_current_level"


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_transform_active() -> bool:
    """Inside torch.func or forward-mode AD, where a tensor can have a derivative and not say so."""
    return is_functorch_active() or forward_ad._current_level >= 0


def may_be_checkpointed() -> bool:
    """A reentrant checkpoint turns gradients off, and any other installs saved-tensor hooks."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None or not torch.is_grad_enabled()


def get_innermost_transform() -> tuple[str, int]:
    """Its type ("Vmap", "Grad", "Jvp" or "Functionalize") and its level."""
    interpreter = _functorch.peek_interpreter_stack()
    return interpreter.key().name, interpreter.level()


def unwrap_all_transforms(tensor: Tensor) -> Tensor:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def get_argument_defaults(operator: Any) -> dict[str, Any]:
    """The name and the default value of each argument of a registered overload."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def get_fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrappers, which serve only torch.func."""
    backward_class: Any = function._backward_cls
    backward_class.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def add_dispatcher_bypass(
    operator: Any, can_bypass: Callable[..., bool], run: Callable[..., Any]
) -> None:
    """Makes a call of the registered overload `run(*arguments)` where `can_bypass(*arguments)`.

    Compiled code calls the overload, and boxing its arguments costs more than a small kernel.
    """
    dispatch, names = operator._op, tuple(get_argument_defaults(operator))

    def call(*arguments: Any, **keywords: Any) -> Any:
        # Inductor passes the arguments that have defaults by keyword, in the order of the schema.
        if not keywords or tuple(keywords) == names[len(arguments) :]:
            values = *arguments, *keywords.values()
            if not has_torch_function(values) and can_bypass(*values):
                return run(*values)
        return dispatch(*arguments, **keywords)

    operator._op = call


def register_exportable_tuple(tuple_type: type, public_name: str) -> None:
    """Lets torch.export save a program that returns this NamedTuple."""
    _pytree._register_namedtuple(tuple_type, serialized_type_name=public_name)
