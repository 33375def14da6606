"""Loads the compiled module and chooses its CPU back end."""

import os
from pathlib import Path
from typing import Any, NoReturn

# First, so that the compiled module finds the OpenMP runtime that torch loads.
import torch
import torch.compiler.config

from iou_ext._runtime import cuda_errors, torch_internals
from iou_ext._runtime.source_hash import compute_source_hash

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = _PACKAGE.parent

try:
    import _iou_ext
except ImportError as error:
    raise ImportError(
        f"iou_ext's compiled module cannot be loaded ({error}). "
        "Run `pip install .` in the iou_ext checkout, with this Python's pip."
    ) from error

module: Any = _iou_ext

if (_CHECKOUT / "csrc/ops/loss").exists() and (
    compute_source_hash(_CHECKOUT / "csrc") != module.source_hash
):
    _is_editable = Path(module.__file__).resolve().parent == _CHECKOUT
    raise ImportError(
        f"iou_ext's compiled module, {module.__file__}, was built from other sources than those in "
        f"{_CHECKOUT}. Run `pip install {'-e ' if _is_editable else ''}.` there."
    )

# The compiler's disk caches know an operator only by its name, and would replay the decomposition
# and the derivative of another release.
torch.compiler.config.cache_key_tag += f" iou_ext-{compute_source_hash(_PACKAGE)}"


def _raise_cuda_error(error: str | None, device: int) -> NoReturn:
    if error is None:
        raise RuntimeError(cuda_errors.NOT_BUILT)
    built, driver = module.get_cuda_versions()
    capability = torch.cuda.get_device_capability(device)
    architectures = build_info()["cuda"]
    raise RuntimeError(
        cuda_errors.format_cuda_error(error, built, driver, architectures, capability)
    )


def _select_instruction_set() -> str:
    supported = list(module.cpu_backends)
    requested = os.environ.get("IOU_EXT_CPU", "").strip().lower() or supported[-1]
    if requested == "baseline" and "neon" in supported:
        return "neon"
    if requested not in supported:
        raise RuntimeError(
            f"IOU_EXT_CPU is {os.environ['IOU_EXT_CPU']!r}, but this processor can run only "
            f"{', '.join(supported)}."
        )
    return requested


def set_cpu_backend(name: str) -> None:
    module.set_cpu_backend(module.cpu_backends[name])


module.initialize(
    exchange_api=torch.Tensor.__dlpack_c_exchange_api__,
    tensor_type=torch.Tensor,
    parameter_type=torch.nn.Parameter,
    is_neg=torch.Tensor.is_neg,
    get_storage=torch.Tensor.untyped_storage,
    get_storage_size=torch.UntypedStorage.nbytes,
    get_storage_offset=torch.Tensor.storage_offset,
    interception_tests=torch_internals.INTERCEPTION_TESTS,
    forward_ad_globals=vars(torch.autograd.forward_ad),
    forward_ad_level_name=torch_internals.FORWARD_AD_LEVEL_NAME,
    is_functorch_active=torch_internals.is_functorch_active,
    float32=torch.float32,
    float64=torch.float64,
    get_thread_count=torch.get_num_threads,
    device_guard=torch.cuda.device,
    raise_cuda_error=_raise_cuda_error,
)
instruction_set = _select_instruction_set()
set_cpu_backend(instruction_set)


def build_info() -> dict[str, Any]:
    """Describes the compiled module.

    Returns:
        A dict. `"cpu"` is the instruction set in use, and `"cpu_available"` lists those that this
        processor can run. `"cuda"` lists the GPU architectures built in, such as `"sm_90"` for
        machine code and `"compute_90"` for PTX; it is empty in a build without CUDA.

    Example:
        >>> build_info()["cpu"] in build_info()["cpu_available"]
        True
    """
    return {
        "cpu": instruction_set,
        "cpu_available": list(module.cpu_backends),
        "cuda": module.cuda_architectures.split(),
    }
