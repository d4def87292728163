"""Whether a runner is fit for another model, once it has dropped the last."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from ..core.torch_memory import free_cached_memory
from ..models.moving import movable_parts
from ..models.sets import Several
from . import torch_settings
from .app_state import AppState


class Leftovers:
    """Made once the model is loaded. `settings` are PyTorch's, from before it was put on the device."""

    def __init__(self, model: Any, app: Any, settings: Mapping[str, str]) -> None:
        self._app_state, self._settings = AppState(app), settings
        self._environment, self._folder = dict(os.environ), os.readlink("/proc/self/cwd")
        self._parts = []
        for part in (*(model if type(model) is Several else [model]), *movable_parts(model)):
            with contextlib.suppress(TypeError):  # such as a tuple
                self._parts.append(weakref.ref(part))

    def reset(self) -> None:
        """Undo what can be undone."""
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment.items() - os.environ.items())
        with contextlib.suppress(OSError):  # it may have been deleted
            os.chdir(self._folder)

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
        if setting := torch_settings.changed_since(self._settings):
            return f"PyTorch's {setting} has been changed"
        name = self._app_state.change()
        return name and f"a task has changed {name}, which may now hold something of its model's"
