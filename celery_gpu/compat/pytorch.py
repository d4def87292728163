"""Private parts of PyTorch."""

import sys
from typing import Any


def hooks_made(at_least: int = 0) -> int:
    """Hooks are numbered for each process, and a new one would replace another process's of its number."""
    handle = sys.modules["torch"].utils.hooks.RemovableHandle
    handle.next_id = max(handle.next_id, at_least)
    return int(handle.next_id)


def holders(storage: Any) -> int:
    """Grows by one for each tensor that uses `storage`."""
    return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata))
