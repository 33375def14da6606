"""Sends every kernel call to tests/native/driver.cpp, so that the tests run on an emulated CPU.

`IOU_EXT_DRIVER` is `<expected instruction set>=<command>`. Integers are 64-bit, and byte strings
follow their length. A call is the operator's name, the storages, and the named arguments; the reply
is an error message or an empty one, and the storages again.
"""

import builtins
import shlex
import struct
import subprocess

import torch

# In the order of DType in csrc/common/tensor_view.h.
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (64, 32, 16, 8)]
DTYPES += [torch.bool]
TENSOR, NUMBER, STRING, NUMBERS = range(4)


def pack_integers(*values):
    return struct.pack(f"{len(values)}q", *values)


def pack_bytes(data):
    return pack_integers(len(data)) + data


def pack_argument(value, storage_indices):
    if isinstance(value, str):
        return pack_integers(STRING) + pack_bytes(value.encode())
    if torch.is_tensor(value):
        storage = storage_indices.index(value.untyped_storage().data_ptr())
        header = TENSOR, value.ndim, DTYPES.index(value.dtype), storage
        offset = value.storage_offset() * value.itemsize
        return pack_integers(*header, offset, *value.shape, *value.stride())
    kind, numbers = (NUMBERS, value) if isinstance(value, (list, tuple)) else (NUMBER, [value])
    return pack_integers(kind, len(numbers)) + struct.pack(f"{len(numbers)}d", *numbers)


def install_driver(module, setting):
    """Call it before iou_ext is imported, which binds the kernels."""
    expected_backend, command = setting.split("=", 1)
    process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def read_bytes():
        return process.stdout.read(*struct.unpack("q", process.stdout.read(8)))

    def run_kernel(name, field_names, values):
        fields = {key: x for key, x in zip(field_names, values, strict=True) if x is not None}
        storages = [x.untyped_storage() for x in fields.values() if torch.is_tensor(x)]
        buffers = {
            storage.data_ptr(): torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
            for storage in storages
        }
        parts = [pack_bytes(name.encode()), pack_integers(len(buffers))]
        parts += [pack_bytes(buffer.tobytes()) for buffer in buffers.values()]
        parts.append(pack_integers(len(fields)))
        parts += [
            pack_bytes(k.encode()) + pack_argument(x, list(buffers)) for k, x in fields.items()
        ]
        process.stdin.write(b"".join(parts))
        process.stdin.flush()
        error_type, _, message = read_bytes().decode().partition(" ")
        for buffer in buffers.values():
            buffer[:] = memoryview(read_bytes())
        if error_type:
            raise getattr(builtins, error_type)(message)

    assert read_bytes().decode() == expected_backend
    module.bind_kernel = lambda name, inputs, outputs: (
        lambda *values: run_kernel(name, inputs + outputs, values)
    )
