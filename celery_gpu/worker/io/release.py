"""Keeping a worker to one release, though each runner imports the code anew.

Symlinks on the import path are resolved once, so switching one changes nothing. Beyond that, every
file that the worker or a runner has imported must keep the content that it had then.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ...runner.release import Imported, Redeclared, is_installed, module_files
from .loop import Loop

logger = logging.getLogger(__name__)

_LOOK_EVERY = 1.0
_THOROUGH_EVERY = 30.0
_SETTLE_SECONDS = 0.5  # a file that is being written again as it was differs for a moment
_AT_ONCE = 20  # files are read in slices, since a load may be waiting for a check
_SCRIPTS = ("__main__", "__mp_main__")
_SHARED = ("celery_gpu", "celery", "kombu", "billiard")  # a worker and its runners must have the same

type _Stamp = tuple[int, ...]


class Interpreter(NamedTuple):
    executable: str
    path: list[str]

    @classmethod
    def pinned(cls) -> Interpreter:
        path = [os.path.realpath(each) if os.path.isabs(each) else each for each in map(str, sys.path)]
        folder, name = os.path.split(sys.executable)  # the last link is what makes it a venv's
        return cls(os.path.join(os.path.realpath(folder), name), path)


@dataclass(slots=True)
class _File:
    module: str
    digest: bytes
    stamp: _Stamp | None  # when it was last compared; None while it is missing


class Release:
    """The imported files, as they were when first seen."""

    def __init__(self) -> None:
        self.interpreter = Interpreter.pinned()
        self.files: dict[str, _File] = {}
        self.differing: dict[str, _File] = {}
        self._modules: set[str] = set()
        self._generated: set[str] = set()  # written while a runner ran, and so free to be cleared away
        # The app's files, and the first of each library, which upgrades rewrite.
        self._telling: list[str] = []
        self._roots: set[str] = set()
        self._real = functools.lru_cache(os.path.realpath)
        self._finds = functools.lru_cache(_finds)

    def add_own(self) -> None:
        for root in (*self.interpreter.path, os.curdir):
            with contextlib.suppress(OSError):  # the working directory may have been deleted
                self._roots.add(self._real(root))
        for module, file in sorted(module_files(list(sys.modules)).items()):
            with contextlib.suppress(OSError):
                if self._belongs(module, file):
                    root = _root_of(module, file) or os.path.dirname(file)
                    self._add(module, self._real(root) + file.removeprefix(root))

    def add(self, module: str, path: str, loading_since: float) -> None:
        """A runner's."""
        with contextlib.suppress(OSError):
            if path in self.files or not self._belongs(module, path):
                return
            in_known_package = module.partition(".")[0] in self._modules
            if is_installed(path) or in_known_package or os.stat(path).st_mtime < loading_since:
                self._add(module, path)
            else:
                self._generated.add(path)

    def _belongs(self, module: str, path: str) -> bool:
        """Generated code, as in PyTorch's and Hugging Face's caches, is no part of a release."""
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or not (root := _root_of(module, path)):
            return module in _SCRIPTS
        return self._real(root) in self._roots or self._finds(package, root)

    def _add(self, module: str, path: str) -> None:
        stamp = _stamp(os.stat(path))
        self.files[path] = _File(module, _digest(path), stamp)
        is_library = is_installed(path) or module.partition(".")[0] in _SHARED  # perhaps an editable one
        if not is_library or module.rpartition(".")[0] not in self._modules:
            self._telling.append(path)
        self._modules.add(module)

    def look(self, *, thorough: bool) -> bool:
        """Brings `differing` up to date. Returns whether any file has been written, even as it was."""
        written = self._compare(self._telling)
        if written or thorough or self.differing:
            written |= self._compare(self.files)
        return written

    def _compare(self, paths: Iterable[str]) -> bool:
        written = False
        for path in paths:
            file = self.files[path]
            try:
                if (stamp := _stamp(os.stat(path))) == file.stamp:
                    continue
                file.stamp, differs = stamp, _digest(path) != file.digest
            except FileNotFoundError, NotADirectoryError:
                if file.stamp is None:
                    continue
                file.stamp, differs = None, path not in self._generated
            except OSError:  # which says nothing of its content
                continue
            written = True
            if differs:
                self.differing[path] = file
            else:
                self.differing.pop(path, None)
        return written

    def shared(self) -> dict[str, bytes]:
        return {it.module: it.digest for it in self.files.values() if it.module.partition(".")[0] in _SHARED}


class ReleaseWatch:
    """Its callbacks run on the loop. `on_change` gets why the worker is outdated, or "" once it is not."""

    def __init__(self, loop: Loop, on_change: Callable[[str], None], on_write: Callable[[], None]) -> None:
        self._loop, self._on_change, self._on_write = loop, on_change, on_write
        self._release = Release()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unread: deque[tuple[str, str, float]] = deque()
        self._told = self._needs_restart = ""

    @property
    def interpreter(self) -> Interpreter:
        return self._release.interpreter

    def start(self) -> None:
        self._release.add_own()
        self._shared = self._release.shared()
        threading.Thread(target=self._run, name="gpu-release", daemon=True).start()

    def close(self) -> None:
        self._orders.put(None)

    def hear(self, notice: Imported | Redeclared) -> None:
        self._orders.put(functools.partial(self._note, notice))

    def check(self, then: Callable[[], None]) -> None:
        """`then` follows `on_change`, if anything has changed by now."""

        def look() -> None:
            try:
                self._look()
            finally:
                self._loop.post(then)

        self._orders.put(look)

    def adopt(self, then: Callable[[], None]) -> None:
        """Take the files as they are now for the release. `then` precedes `on_change`."""

        def start_over() -> None:
            self._release = Release()
            self._release.add_own()
            self._unread.clear()
            now = self._release.shared()
            changed = (name for name, digest in self._shared.items() if now.get(name, digest) != digest)
            package = next(changed, "").partition(".")[0]
            self._needs_restart = package and f"{package} has changed, and a reload can't replace it"
            self._loop.post(then)
            self._tell()

        self._orders.put(start_over)

    # Its thread

    def _run(self) -> None:
        look_at, thorough_at = time.monotonic() + _LOOK_EVERY, time.monotonic() + _THOROUGH_EVERY
        while True:
            try:
                order = self._orders.get(timeout=0 if self._unread else max(0, look_at - time.monotonic()))
            except queue.Empty:
                order = self._read_some
            if not order:
                return
            try:
                order()
                if (now := time.monotonic()) >= look_at:
                    if thorough := now >= thorough_at:
                        thorough_at = now + _THOROUGH_EVERY
                    look_at = now + _LOOK_EVERY
                    self._look(thorough=thorough)
            except Exception:
                logger.exception("Checking whether the worker's files have changed failed.")

    def _note(self, notice: Imported | Redeclared) -> None:
        if isinstance(notice, Redeclared):
            self._needs_restart = f"{notice.what} is now declared otherwise, which a reload can't change"
            self._tell()
            return
        known = self._release.files
        new = sorted((module, path) for module, path in notice.files.items() if path not in known)
        for module, path in new:
            if is_installed(path):
                self._unread.append((module, path, notice.loading_since))
            else:
                self._release.add(module, path, notice.loading_since)

    def _read_some(self) -> None:
        for _ in range(min(_AT_ONCE, len(self._unread))):
            self._release.add(*self._unread.popleft())

    def _look(self, *, thorough: bool = False) -> None:
        release = self._release
        if not release.look(thorough=thorough):
            return
        if release.differing and not self._told:
            time.sleep(_SETTLE_SECONDS)
            release.look(thorough=True)
        self._loop.post(self._on_write)
        self._tell()

    def _tell(self) -> None:
        reason = self._needs_restart or _describe(self._release.differing)
        if reason != self._told:
            self._told = reason
            self._loop.post(functools.partial(self._on_change, reason))


def _describe(differing: dict[str, _File]) -> str:
    if not differing:
        return ""
    path, more = min(differing, key=lambda each: (is_installed(each), len(each))), len(differing) - 1
    others = f", and {more:,} more file{'s differ' if more > 1 else ' differs'}" if more else ""
    return f"{path} has {'changed' if differing[path].stamp else 'gone'} since it was imported{others}"


def _root_of(module: str, path: str) -> str:
    """The folder that it was found from. Empty if its place has nothing to do with its name."""
    folder, name = os.path.split(path)
    stem = name.partition(".")[0]
    place, wanted = folder if stem == "__init__" else f"{folder}/{stem}", "/" + module.replace(".", "/")
    return (place.removesuffix(wanted) or "/") if place.endswith(wanted) else ""


def _finds(package: str, root: str) -> bool:
    """Whether the worker would find it there too, as it does an editable install."""
    with contextlib.suppress(Exception):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            return _root_of(package, spec.origin) == root
    return False


def _stamp(status: os.stat_result) -> _Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
