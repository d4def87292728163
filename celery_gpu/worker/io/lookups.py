"""Whatever about a model may be slow: its list of variants, its files, an estimate, a download."""

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import GpuError
from ...models.model import GpuModel, resolve_model
from .loop import Loop
lazy from ...sizing import locate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    exact_name: str = ""  # as the loader spells it
    error: Exception | None = None  # why it can't be loaded, such as a variant that is not on the list
    has_files: bool = False
    missing: str = ""  # a required path that this host lacks
    estimate: int | None = None  # None if none was asked for, and 0 if there is nothing to go by


def may_be_slow(model: GpuModel[Any]) -> bool:
    return bool(callable(model.variants) or model.files or model.traits.estimate)


def look_up(model: GpuModel[Any], name: str, *, estimate: bool) -> Found:
    variant = name.partition(":")[2]
    has_files, missing = False, ""
    try:
        has_files, missing = _locate(name, model.files_of(variant))
        exact_name = resolve_model(name)
        size = _estimate(model, name, variant) if estimate and not missing else None
    except Exception as error:
        return Found("", error, has_files, missing)
    return Found(exact_name, None, has_files, missing, size)


def fetch(model: GpuModel[Any]) -> None:
    try:
        if model.traits.fetch:
            model.traits.fetch()
    except Exception as error:
        logger.warning("The files of %s could not be fetched ahead of its start: %s", model.name, error)


def _locate(name: str, files: str) -> tuple[bool, str]:
    if not files:
        return False, ""
    try:
        found = locate(files)
    except GpuError as error:
        logger.error("files= of the model %s: %s", name, error)
        return False, ""
    return found.present, files if found.required and not found.present else ""


def _estimate(model: GpuModel[Any], name: str, variant: str) -> int:
    try:
        return model.estimate(variant) or 0
    except GpuError as error:
        logger.error("The size of %s can't be estimated. %s", name, error)
        if model.traits.estimate:
            raise  # a server's word is final
        return 0  # a loader may manage files that can't be estimated, and is measured


class Lookups:
    """A thread for each model that has work, so that one which hangs holds up only its own variants."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._lock = loop, threading.Lock()
        self._waiting: dict[str, deque[tuple[Callable[[], Any], Callable[[Any], None]]]] = {}

    def submit[T](self, model: str, work: Callable[[], T], done: Callable[[T], None]) -> None:
        """`done` is called on the loop's thread. `work` must not raise."""
        with self._lock:
            if model not in self._waiting:
                self._waiting[model] = deque()
                threading.Thread(target=self._run, args=[model], name="gpu-lookups", daemon=True).start()
            self._waiting[model].append((work, done))

    def _run(self, model: str) -> None:
        while True:
            with self._lock:
                if not self._waiting[model]:
                    del self._waiting[model]
                    return
                work, done = self._waiting[model].popleft()
            self._loop.post(functools.partial(done, work()))
