"""Private parts of PyTorch."""

import sys
from typing import Any


def holders(storage: Any) -> int:
    """Grows by one for each tensor that uses `storage`."""
    return int(sys.modules["torch"]._C._storage_Use_Count(storage._cdata))
