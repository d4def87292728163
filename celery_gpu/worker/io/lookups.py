"""Whatever about a model may be slow: its list of variants, its files, an estimate, a download."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from ...errors import GpuError
from ...models.model import GpuModel
from ...models.registry import resolve_model
from ..core.entry import Found
from ..core.events import Answer, Reporter
from ..core.instructions import Fetch, LookUp
from ..driver import Handlers
from .threads import Threads
lazy from ...sizing import locate

logger = logging.getLogger(__name__)


class Lookups:
    def __init__(self, threads: Threads, report: Reporter) -> None:
        self.handlers: Handlers = {LookUp: self._look_up, Fetch: self._fetch}
        self._threads, self._report, self._at_once = threads, report, False

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """For the worker's start, when no task is held up by them."""
        self._at_once = True
        yield
        self._at_once = False

    def _look_up(self, question: LookUp) -> None:
        entry = question.entry
        work = functools.partial(_find, entry.model, entry.name, estimate=question.estimate)
        if entry.slow_to_look_up and not self._at_once:
            self._threads.submit(entry.name, work, lambda found: self._report(Answer(question, found)))
        else:
            self._report(Answer(question, work()))

    def _fetch(self, question: Fetch) -> None:
        work = functools.partial(_download, question.entry.model)
        self._threads.submit(question.entry.name, work, lambda _: self._report(Answer(question)))


def _find(model: GpuModel[Any], name: str, *, estimate: bool) -> Found:
    variant, parts = name.partition(":")[2], model.parts(name).items()
    has_files, missing = False, ""
    try:
        located = [_locate(part, each.files_of(part.partition(":")[2])) for part, each in parts]
        has_files, missing = all(has for has, _ in located), max(lacks for _, lacks in located)
        # With `switch`, its runner checks each variant.
        exact_name = model.joined([each.name if each.switch else resolve_model(part) for part, each in parts])
        size = _estimate(model, name, variant) if estimate and not missing else None
    except Exception as error:
        return Found("", error, has_files, missing)
    return Found(exact_name, None, has_files, missing, size)


def _download(model: GpuModel[Any]) -> None:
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
