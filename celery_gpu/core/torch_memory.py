"""PyTorch's allocator, if this process uses it."""

import gc
import math
import sys
from contextlib import suppress
from typing import Any, NamedTuple

_WORTH_TRIMMING = 64 << 20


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


def context_works() -> bool:
    try:
        if cuda := _cuda():
            cuda.synchronize()
    except RuntimeError:
        return False
    return True


def free_cached_memory() -> None:
    gc.collect()
    if cuda := _cuda():
        cuda.empty_cache()
        cuda.reset_peak_memory_stats()
