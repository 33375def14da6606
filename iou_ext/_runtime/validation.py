"""Argument checks that the operators and their references share."""

import enum
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from iou_ext._runtime import extension, torch_internals
from iou_ext._runtime.tensors import get_widest_dtype

BOX_SIZES = {"xyxy": 4, "xywh": 4, "cxcywh": 4, "ltrb": 4, "cxcywh_rad": 5, "cxcywhr": 5}
FORMATS = tuple(BOX_SIZES)
# Boxes in "ltrb" are relative to a point that only a pair shares.
ABSOLUTE_FORMATS = tuple(fmt for fmt in FORMATS if fmt != "ltrb")
MAX_PAIR_COUNT: int = extension.module.max_pair_count
MAX_NEGLIGIBLE_EPS = 1e-5

_DTYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)
# describe_boxes(a, b, core_rank, box_size) accepts the common case in one step: see python.h.
describe_boxes = extension.module.describe_boxes


def check_choice(name: str, value: str, accepted: tuple[str, ...], fmt: str = "") -> str:
    """Returns `value` in lower case. `fmt` is the format on which `accepted` depends."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be one of the strings {accepted}, got {value!r}")
    if value in accepted:
        return value
    if value.lower() not in accepted:
        suffix = f" (fmt is {fmt!r})" if fmt else ""
        raise ValueError(f"{name} must be one of {accepted}, got {value!r}{suffix}")
    return value.lower()


def check_format(fmt: str, accepted: tuple[str, ...] = FORMATS) -> str:
    if isinstance(fmt, str) and fmt not in accepted and fmt.lower() == "xywhr":
        raise ValueError(
            f"fmt {fmt!r} is ambiguous. In ultralytics it is centre, size and radians: pass "
            "'cxcywh_rad'. In torchvision it is a corner, size and degrees: convert the boxes to "
            "'cxcywhr' with torchvision.ops.box_convert."
        )
    return check_choice("fmt", fmt, accepted)


def check_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        actual = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise TypeError(f"{name} must be a dense (strided) tensor, got {actual}")
    if tensor.dtype not in _DTYPES:
        raise TypeError(
            f"{name} must be float64, float32, float16, bfloat16 or an integer, got {tensor.dtype}"
        )


def check_bool_tensor(name: str, mask: Tensor) -> None:
    check_tensor(name, mask)
    if mask.dtype is not torch.bool:
        raise TypeError(f"{name} must have dtype torch.bool, got {mask.dtype}")


def check_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} must be on the same device as {other_name} ({other.device}), "
            f"got {tensor.device}"
        )


def is_number(value: object) -> bool:
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return not isinstance(value, bool)
    # torch.compile presents a NumPy scalar as an array.
    return value.ndim == 0 if isinstance(value, numpy.ndarray) else isinstance(value, numbers.Real)


def check_number(name: str, value: object) -> None:
    if not is_number(value):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def check_eps(eps: float) -> None:
    """For the `eps` of another library's signature, which has no effect here."""
    check_number("eps", eps)
    if not 0 <= eps <= MAX_NEGLIGIBLE_EPS:
        raise ValueError(
            f"eps must be from 0 to {MAX_NEGLIGIBLE_EPS}, got {eps}: iou_ext adds nothing to its "
            "denominators, so it cannot smooth a result as that value would"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def is_symbolic(number: object) -> bool:
    """Whether passing `number` to an operator as a constant would specialise a graph on it."""
    return is_compiling() or isinstance(number, (torch.SymInt, torch.SymFloat))


def convert_to_tensor(number: Any, like: Tensor) -> Tensor:
    """A tensor with no dimensions on `like`'s device, which keeps `number` symbolic."""
    if isinstance(number, numpy.ndarray):
        number = torch.as_tensor(number)
    # A factory function would specialise the graph on the value; arithmetic does not.
    return torch.ones((), dtype=get_widest_dtype(like), device=like.device) * number


def get_box_format(boxes: Any) -> str | None:
    """The format that torchvision's BoundingBoxes carry."""
    box_format = None if type(boxes) is Tensor else getattr(boxes, "format", None)
    return box_format.name if isinstance(box_format, enum.Enum) else None


def unwrap_bounding_boxes(value: Any) -> Any:
    """BoundingBoxes as a plain tensor, whose attributes torch.compile can trace."""
    if not isinstance(value, Tensor) or get_box_format(value) is None:
        return value
    # torch.compile cannot trace as_subclass; any operator gives a plain tensor by default.
    return value.view_as(value) if is_dynamo_compiling() else value.as_subclass(Tensor)


def check_boxes(
    name: str, boxes: Tensor, fmt: str, core_rank: int, box_size: int
) -> tuple[int, ...]:
    """Returns all but the last `core_rank` dimensions."""
    original, boxes = boxes, unwrap_bounding_boxes(boxes)
    check_tensor(name, boxes)
    if boxes.dtype is torch.bool:
        raise TypeError(f"{name} must hold floating-point numbers or integers, got torch.bool")
    if not is_dynamo_compiling():
        original = torch_internals.unwrap_all_transforms(original)
    if (box_format := get_box_format(original)) and box_format.lower() != fmt:
        raise ValueError(f"{name} holds boxes in format {box_format}, but fmt is {fmt!r}")
    shape = tuple(boxes.shape)
    if len(shape) < core_rank or shape[-1] != box_size:
        expected = f"[..., {box_size}]" if core_rank == 1 else f"[..., N, {box_size}]"
        raise ValueError(f"{name} must have shape {expected}, got {list(shape)} (fmt is {fmt!r})")
    return shape[:-core_rank]


def broadcast_shapes(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """The broadcast shape, if there is one. torch.broadcast_shapes takes ten times as long."""
    if len(a) == len(b) and a == b:
        return tuple(a)
    if len(a) < len(b):
        a, b = b, a
    extra = len(a) - len(b)
    sizes = list(a[:extra])
    for first, second in zip(a[extra:], b, strict=True):
        # Equality first: a compiler knows it even of sizes that depend on data.
        if first == second or second == 1:
            sizes.append(first)
        elif first == 1:
            sizes.append(second)
        else:
            return None
    return tuple(sizes)


def get_batch_shape(*inputs: tuple[Tensor | None, int]) -> tuple[int, ...]:
    """The broadcast of the batch dimensions of (tensor or None, core rank) pairs."""
    batch: tuple[int, ...] | None = ()
    for tensor, core_rank in inputs:
        if tensor is not None and batch is not None:
            shape = tuple(tensor.shape)[: tensor.ndim - core_rank]
            batch = broadcast_shapes(batch, shape) if batch else shape
    if batch is None:
        shapes = [list(tensor.shape) for tensor, _ in inputs if tensor is not None]
        raise ValueError(f"the leading dimensions of the inputs must broadcast, got {shapes}")
    return batch


def check_box_pair(
    names: tuple[str, str], a: Tensor, b: Tensor, fmt: str, core_rank: int
) -> tuple[int, ...]:
    """Returns the broadcast of all but the last `core_rank` dimensions."""
    box_size = BOX_SIZES[fmt]
    if not is_dynamo_compiling() and describe_boxes(a, b, core_rank, box_size):
        return tuple(a.shape)[:-core_rank]
    batch = broadcast_shapes(
        check_boxes(names[0], a, fmt, core_rank, box_size),
        check_boxes(names[1], b, fmt, core_rank, box_size),
    )
    if not (a.is_cpu and b.is_cpu):
        check_device(names[1], b, names[0], a)
    if batch is None:
        raise ValueError(
            f"the leading dimensions of {names[0]} and {names[1]} must broadcast, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )
    return batch


def check_core_shape(
    name: str, tensor: Tensor, sizes: tuple[int | str, ...], batch_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Checks the trailing `sizes`, where a name stands for any size. Returns the batch shape."""
    shape, rank = tuple(tensor.shape), len(sizes)
    if len(shape) >= rank:
        for actual, expected in zip(shape[-rank:], sizes, strict=True):
            if not isinstance(expected, str) and actual != expected:
                break
        else:
            if len(shape) == rank:
                return batch_shape
            if (broadcast := broadcast_shapes(batch_shape, shape[:-rank])) is not None:
                return broadcast
    leading = (
        f", whose leading dimensions broadcast with {list(batch_shape)}" if batch_shape else ""
    )
    raise ValueError(
        f"{name} must have shape [..., {', '.join(map(str, sizes))}]{leading}; got {list(shape)}"
    )


def check_batched_input(
    name: str,
    tensor: Tensor,
    sizes: tuple[int | str, ...],
    batch_shape: tuple[int, ...],
    pred: Tensor,
) -> tuple[int, ...]:
    """`check_core_shape` for a tensor that must be on the device of `pred`."""
    check_tensor(name, tensor)
    check_device(name, tensor, "pred", pred)
    return check_core_shape(name, tensor, sizes, batch_shape)


def check_pair_count(*sizes: int) -> None:
    """A compiled call leaves this to its kernel, because a test would constrain symbolic sizes."""
    if is_dynamo_compiling():
        return
    count = math.prod(sizes)
    if type(count) is int and count > MAX_PAIR_COUNT:
        raise ValueError(
            f"the call would evaluate {count} pairs, of shape {list(sizes)}; the limit is 2**40"
        )


def check_positive(name: str, value: float, allow_zero: bool = False) -> None:
    check_number(name, value)
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        bound = "at least 0" if allow_zero else "greater than 0"
        raise ValueError(f"{name} must be finite and {bound}, got {value}")
