"""How a call of an operator runs: directly, through PyTorch's dispatcher, or as its reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from iou_ext._runtime import extension, torch_internals
from iou_ext._runtime.torch_internals import any_requires_grad
from iou_ext._runtime.validation import unwrap_bounding_boxes
from iou_ext._runtime.vmap import VmapRule, apply_vmap_rule

Arguments = tuple[Any, ...]
# autograd(is_direct, arguments) runs a call that needs a gradient.
AutogradRule = Callable[[bool, Arguments], Any]

_MAX_NDIM = extension.module.max_rank + 1
_KERNEL_DEVICES = ("cpu", "meta") if torch.version.hip else ("cpu", "cuda", "meta")
_is_grad_enabled = torch.is_grad_enabled
# Whether a kernel can take the arguments as they are, unseen by PyTorch's dispatcher.
can_call_directly: Callable[..., bool] = extension.module.can_call_directly


def _has_no_kernel(tensor: Tensor) -> bool:
    # The batched gradient of is_grads_batched has no storage, and DTensor no sharding rule.
    return (
        tensor.device.type not in _KERNEL_DEVICES
        or tensor.ndim > _MAX_NDIM
        or hasattr(tensor, "device_mesh")
        or (
            type(tensor) is Tensor
            and not torch_internals.has_storage(tensor)
            and not torch_internals.is_zero_tensor(tensor)
        )
    )


class Operator:
    """A callable operator. `define_operator` makes and registers it."""

    def __init__(
        self,
        registered: Any,
        run: Callable[..., Any],
        reference: Callable[..., Any],
        is_constant: bool,
        core_dims: Mapping[str, int],
        make_example: Callable[[], Arguments] | None,
    ) -> None:
        self.registered, self.run, self.reference = registered, run, reference
        self.is_constant, self.make_example = is_constant, make_example
        defaults = torch_internals.get_argument_defaults(registered)
        self.argument_names, self._defaults = tuple(defaults), tuple(defaults.values())
        self.core_dims = tuple(core_dims.get(name) for name in defaults)
        self.autograd: AutogradRule | None = None
        self.differentiable_inputs: tuple[str, ...] = ()
        self.vmap: VmapRule | None = None

    def __call__(self, *arguments: Any) -> Any:
        """Takes every argument of the schema, by position."""
        if is_dynamo_compiling():
            return self.registered(*[unwrap_bounding_boxes(value) for value in arguments])
        if can_call_directly(*arguments):
            if self.autograd and _is_grad_enabled() and any_requires_grad(*arguments):
                return self.autograd(True, arguments)
            return self.run(*arguments)
        if torch_internals.is_functorch_active():
            return self.run_under_transform(*arguments)
        arguments = tuple(map(unwrap_bounding_boxes, arguments))
        if self._needs_reference(arguments):
            return self.reference(*arguments)
        return self.registered(*arguments)

    def add_defaults(self, arguments: Arguments) -> Arguments:
        """The dispatcher omits trailing arguments that have their default values."""
        return arguments + self._defaults[len(arguments) :]

    def run_without_autograd(self, is_direct: bool, arguments: Sequence[Any]) -> Any:
        if is_direct:
            return self.run(*arguments)
        with torch_internals.skip_autograd():
            return self.registered(*arguments)

    def run_autograd_kernel(self, *arguments: Any) -> Any:
        """A compiled or exported graph calls the registered operator, in whatever mode it finds."""
        arguments = self.add_defaults(arguments)
        is_direct = can_call_directly(*arguments)
        if not is_direct and self._needs_reference(arguments):
            return self.reference(*arguments)
        if self.autograd and _is_grad_enabled() and any_requires_grad(*arguments):
            return self.autograd(is_direct, arguments)
        return self.run_without_autograd(is_direct, arguments)

    def run_plain(self, *arguments: Any) -> Any:
        """For arguments that `can_call_directly` has accepted."""
        arguments = self.add_defaults(arguments)
        if self.autograd and _is_grad_enabled() and any_requires_grad(*arguments):
            return self.autograd(True, arguments)
        return self.run(*arguments)

    def run_under_transform(self, *arguments: Any) -> Any:
        arguments = self.add_defaults(arguments)
        transform, level = torch_internals.get_innermost_transform()
        if transform == "Vmap" and self.vmap:
            return apply_vmap_rule(self, self.vmap, level, arguments)
        if transform in ("Grad", "Jvp") and self.is_constant:
            unwrap = torch_internals.unwrap_for_grad
            inner = [unwrap(x, level) if isinstance(x, Tensor) else x for x in arguments]
            with torch_internals.suspend_innermost_transform():
                return self(*inner)
        return self.reference(*arguments)

    def _needs_reference(self, arguments: Arguments) -> bool:
        if torch_internals.is_forward_ad_active() and not self.is_constant:
            return True
        return any(isinstance(value, Tensor) and _has_no_kernel(value) for value in arguments)
