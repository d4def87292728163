"""Whether a runner is fit for another model, once it has dropped the last."""

import contextlib
import gc
import sys
import weakref
from typing import Any

from ..core.torch_memory import free_cached_memory
from ..models.moving import movable_parts
from .ram_copy import has_changed_torch


class Leftovers:
    def __init__(self, model: Any) -> None:
        self._parts = []
        for part in (model, *movable_parts(model)):
            with contextlib.suppress(TypeError):  # such as a tuple
                self._parts.append(weakref.ref(part))

    def describe(self) -> str:
        """Called once nothing of the runner's own refers to the model. Empty if nothing is left."""
        cuda = sys.modules.get("torch.cuda")
        if cuda and cuda.is_initialized():
            sys.modules["torch"]._C._cuda_clearCublasWorkspaces()  # which count as allocated
        free_cached_memory()
        gc.freeze()  # so that the next collection looks only at the next model
        if any(part() is not None for part in self._parts):
            return "something still refers to its model"
        if cuda and cuda.is_initialized() and cuda.memory_allocated():
            return "a task has left tensors behind"
        return "a task has changed PyTorch's grad mode or default dtype" if has_changed_torch() else ""
