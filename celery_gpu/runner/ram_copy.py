"""A model's copy in RAM: an anonymous file that one process writes, and each runner maps privately.

PyTorch's weights are not copied on the way out of it. A write to them changes only that runner's pages.
"""

import contextlib
import ctypes
import inspect
import io
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..compat import pytorch, transformers
from ..models.model import GpuModel
from ..models.moving import movable_parts
from . import imports, torch_settings
from .faults import describe
from .protocol import Keep, Kept, NotKept, Sized

_ZIP = b"PK"
_WORTH_MAPPING = 1 << 20
_MADV_POPULATE_READ = 22  # which kernels before 5.14 refuse, harmlessly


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
        with open(wait().fds[0], "wb", buffering=1 << 20) as file:
            _save(value, file)
    except EOFError, ConnectionError:
        raise
    except Exception as error:
        send(NotKept(f"saving it raised {type(error).__name__}", describe(error)))
    else:
        send(Kept())


@contextlib.contextmanager
def restored(fd: int) -> Iterator[Any]:
    """A private copy, for the block to put on a device."""
    # Opened anew, since other runners share this descriptor's position.
    path = f"/proc/self/fd/{fd}"
    if os.pread(fd, len(_ZIP), 0) != _ZIP:
        with open(path, "rb") as file:
            yield pickle.load(file)
        return

    def note(storage: Any, _: str) -> Any:
        if storage.nbytes() >= _WORTH_MAPPING:
            weights.append((storage, pytorch.holders(storage)))
        return storage

    weights, moved = list[tuple[Any, int]](), threading.Event()
    with transformers.registering_networks():
        value, hooks = __import__("torch").load(path, note, mmap=True, weights_only=False)
    pytorch.hooks_made(at_least=hooks)
    threading.Thread(target=_map_ahead, args=[weights, moved], daemon=True).start()
    try:
        yield value
    finally:
        moved.set()


def _map_ahead(weights: list[tuple[Any, int]], moved: threading.Event) -> None:
    """Mapping pages and unmapping them takes almost as long as an upload, so it is done beside that."""
    for storage, _ in weights:
        _advise(storage, _MADV_POPULATE_READ)
    moved.wait()
    for storage, holders_if_unused in weights:
        if pytorch.holders(storage) == holders_if_unused:  # PyTorch would unmap it with the GIL held
            _advise(storage, mmap.MADV_DONTNEED)
    weights.clear()


def _advise(storage: Any, advice: int) -> None:
    """Only of whole pages, since its neighbours share the first and the last."""
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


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
        torch.save((value, pytorch.hooks_made()), file, pickle_protocol=4)
    else:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


class _Counter(io.RawIOBase):
    size = 0

    def write(self, data: Any) -> int:
        self.size += (length := memoryview(data).nbytes)
        return length
