"""What libraries have no hook for in a forked process: their caches, its exit handlers and its children."""

import _posixsubprocess
import atexit
import functools
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import redis.utils
from celery.utils import imports

_finalize: Any = weakref.finalize
_SPAWNERS = (
    (os, "fork"), (os, "forkpty"), (os, "posix_spawn"), (os, "posix_spawnp"),
    (_posixsubprocess, "fork_exec"), (subprocess, "_fork_exec"),
)  # fmt: skip


def read_package_metadata() -> None:
    """Before a fork. Celery and redis-py cache these, which would take half of each runner's start."""
    imports.load_extension_class_names("celery.result_backends")
    redis.utils.get_lib_version()


def forget_exit_handlers() -> None:
    """Those from before a fork are the parent's, and may delete what its other children use."""
    atexit._clear()
    for info in _finalize._registry.values():
        info.atexit = False
    _finalize._registered_with_atexit = False


def run_exit_handlers() -> None:
    # PyTorch would unregister its operators one by one.
    for info in list(_finalize._registry.values()):
        info.atexit &= getattr(info.func, "__module__", "") != "torch.library"
    if pools := sys.modules.get("concurrent.futures.process"):  # or multiprocessing waits for their workers
        pools._python_exit()
    atexit._run_exitfuncs()
    # It removes leaked shared memory once nobody holds its pipe, which a stray child may do for ever.
    if (tracking := sys.modules.get("multiprocessing.resource_tracker")) and tracking._resource_tracker._pid:
        stopping = threading.Thread(target=tracking._resource_tracker._stop, daemon=True)
        stopping.start()
        stopping.join(1.0)


def note_children(note: Callable[[int], None]) -> None:
    """`note` gets the pid of each process that Python starts from now on."""

    def noting(spawn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(spawn)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = spawn(*args, **kwargs)
            if pid := result[0] if isinstance(result, tuple) else result:
                note(pid)
            return result

        return noted

    for module, name in _SPAWNERS:
        setattr(module, name, noting(getattr(module, name)))
