"""A model's copy in RAM: an anonymous file that one process writes, and each runner maps privately.

PyTorch's weights are not copied on the way out of it. A write to them changes only that runner's pages.
"""

import contextlib
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ..compat import transformers
from ..models.model import GpuModel
from ..models.moving import movable_parts
from . import imports, torch_settings
from .faults import describe
from .protocol import Keep, Kept, NotKept, Sized

_ZIP = b"PK"


def read(
    declared: GpuModel[Any], variant: str, send: Callable[[object], None], wait: Callable[[], Keep]
) -> None:
    """Run the loader, say how large its result is, and write that once the worker has made room."""
    try:
        settings, torch_before = imports.import_settings(), torch_settings.current()
        value = declared.read(variant)
    except Exception as error:
        send(
            NotKept(
                f"without a GPU, its loader raised {type(error).__name__}", describe(error), lasting=False
            )
        )
        return
    try:
        if reason := _objection(declared, value, torch_settings.changed_since(torch_before)):
            send(NotKept(reason))
            return
        _save(value, counter := _Counter())
        send(Sized(counter.size, imports.common_imports() if imports.import_settings() == settings else []))
        with open(wait().fd, "wb", buffering=1 << 20) as file:
            _save(value, file)
    except EOFError, ConnectionError:
        raise
    except Exception as error:
        send(NotKept(f"saving it raised {type(error).__name__}", describe(error)))
    else:
        send(Kept())


def restore(fd: int) -> Any:
    # Opened anew, since other runners share this descriptor's position.
    path = f"/proc/self/fd/{fd}"
    if os.pread(fd, len(_ZIP), 0) != _ZIP:
        with open(path, "rb") as file:
            return pickle.load(file)
    with transformers.registering_networks():
        return __import__("torch").load(path, mmap=True, weights_only=False)


def _objection(declared: GpuModel[Any], value: Any, changed_setting: str) -> str:
    if inspect.isgenerator(value) or inspect.isgeneratorfunction(inspect.unwrap(declared.loader)):
        return "its loader yields, and so has something to clean up"
    if not declared.to_device and not any(True for _ in movable_parts(value)):
        return (
            f"its loader gives a {type(value).__name__}, which has no .to(device), and there is no to_device="
        )
    if imports.cuda_has_started():
        return "its loader starts CUDA"
    return changed_setting and f"its loader changes PyTorch's {changed_setting}"


def _save(value: Any, file: Any) -> None:
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(AttributeError):
            torch.serialization.set_crc32_options(False)
        torch.save(value, file, pickle_protocol=4)
    else:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


class _Counter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += (length := memoryview(data).nbytes)
        return length
