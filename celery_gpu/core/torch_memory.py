"""PyTorch's allocator, if this process uses it."""

import gc
import math
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple
lazy import ctypes

_WORTH_TRIMMING = 64 << 20
_NOT_INITIALIZED = 3
_CAPTURING = range(900, 909)  # CUDA's errors for a call made while a graph is being captured


class Memory(NamedTuple):
    """PyTorch's own figures, which containers hide from the driver's. Zero without PyTorch."""

    held: int = 0  # with its cache of freed blocks
    peak: int = 0  # the most that was allocated since the last figures
    allocated: int = 0


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def torch_memory(room: float = math.inf) -> Memory:
    """If it holds much more than `room`, its cache is first given back."""
    if not (cuda := _cuda()):
        return Memory()
    stats = cuda.memory_stats_as_nested_dict()
    held, allocated = (stats.get(name, {}).get("all", {}) for name in ("reserved_bytes", "allocated_bytes"))
    memory = Memory(held.get("current", 0), allocated.get("peak", 0), allocated.get("current", 0))
    with suppress(RuntimeError):  # a spoilt context is reported by the task that spoilt it
        cuda.reset_peak_memory_stats()
        if memory.held > max(1.1 * room, memory.allocated) + _WORTH_TRIMMING:
            cuda.empty_cache()
            return memory._replace(held=torch_memory().held)
    return memory


def context_works() -> bool | None:
    """Whether this process can still use its device. None if it has no context that can be asked."""
    if not (cuda := _cuda()):
        return _driver_works()
    try:
        cuda.synchronize()
    except RuntimeError as error:
        return getattr(error, "error_code", None) in _CAPTURING
    return True


def _driver_works() -> bool | None:
    """For other libraries, which share each device's primary context. This loads and starts nothing."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None
    count, device, flags, active = (ctypes.c_int() for _ in range(4))
    context, to, answers = ctypes.c_void_p(), ctypes.byref, []
    if driver.cuDeviceGetCount(to(count)) == _NOT_INITIALIZED:
        return None
    for index in range(count.value):
        if driver.cuDeviceGet(to(device), index):
            continue
        if driver.cuDevicePrimaryCtxGetState(device, to(flags), to(active)) or not active.value:
            continue
        if not (status := driver.cuDevicePrimaryCtxRetain(to(context), device)):
            if not (status := driver.cuCtxPushCurrent_v2(context)):  # the library may use other threads
                status = driver.cuCtxSynchronize()
                driver.cuCtxPopCurrent_v2(to(context))
            driver.cuDevicePrimaryCtxRelease_v2(device)
        answers.append(not status or status in _CAPTURING)
    return all(answers) if answers else None


def free_cached_memory() -> None:
    gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
