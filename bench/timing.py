"""Times implementations interleaved, so that drift in the machine affects all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Implementation = Callable[..., object]
Inputs = Sequence[Tensor]

_ROUNDS = 15
_MIN_ROUNDS = 5
_SECONDS_PER_CASE = 1.5
_SECONDS_PER_CPU_BATCH = 0.004
_CALLS_PER_GPU_BATCH = 16


def _time_on_cpu(implementation: Implementation, inputs: Inputs, calls: int) -> float:
    implementation(*inputs)  # brings the caches and the allocator to their steady state
    start = time.perf_counter()
    for _ in range(calls):
        implementation(*inputs)
    return (time.perf_counter() - start) / calls


def _make_cpu_timer(implementation: Implementation, inputs: Inputs) -> Callable[[], float]:
    calls = max(1, int(_SECONDS_PER_CPU_BATCH / _time_on_cpu(implementation, inputs, 1)))
    return lambda: _time_on_cpu(implementation, inputs, calls)


def _make_gpu_timer(
    implementation: Implementation, copies: Sequence[Inputs], flush_buffer: Tensor
) -> Callable[[], float]:
    def measure_time() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush_buffer.sum()  # a read, which leaves L2 with nothing to write back
        torch.cuda.synchronize()
        implementation(*copies[0])
        start.record()
        for call in range(1, _CALLS_PER_GPU_BATCH + 1):
            implementation(*copies[call % len(copies)])
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _CALLS_PER_GPU_BATCH

    return measure_time


def _copy(tensor: Tensor) -> Tensor:
    """Unlike clone, keeps the offset and the gaps of a slice."""
    storage = tensor.untyped_storage().clone()
    copy = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def time_interleaved(
    implementations: Mapping[str, Implementation], inputs: Inputs
) -> dict[str, float]:
    """Each implementation's median seconds a call. On a GPU no call finds its inputs in L2."""
    if inputs[0].is_cuda:
        cache = torch.cuda.get_device_properties(inputs[0].device).L2_cache_size
        flush_buffer = inputs[0].new_empty(cache, dtype=torch.float32)
        count = min(_CALLS_PER_GPU_BATCH + 1, 4 * cache // sum(t.nbytes for t in inputs) + 1)
        copies = [[_copy(tensor) for tensor in inputs] for _ in range(count)]
        timers = {
            name: _make_gpu_timer(run, copies, flush_buffer)
            for name, run in implementations.items()
        }
    else:
        timers = {name: _make_cpu_timer(run, inputs) for name, run in implementations.items()}

    samples: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + _SECONDS_PER_CASE
    for done in range(_ROUNDS):
        if done >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistics.median(times) for name, times in samples.items()}
