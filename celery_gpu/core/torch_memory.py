"""PyTorch's allocator, if this process uses it."""

import gc
import sys
from typing import Any, NamedTuple


class Memory(NamedTuple):
    """PyTorch's own figures, which containers hide from the driver's. Zero without PyTorch."""

    held: int = 0
    peak: int = 0


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None


def torch_memory() -> Memory:
    if not (cuda := _cuda()):
        return Memory()
    reserved = cuda.memory_stats_as_nested_dict().get("reserved_bytes", {}).get("all", {})
    return Memory(reserved.get("current", 0), reserved.get("peak", 0))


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
