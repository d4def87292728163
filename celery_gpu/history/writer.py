"""The process that writes one worker's rows, and prunes old ones when it has none to write."""

import contextlib
import json
import marshal
import os
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from ..errors import HistoryUnavailable
from .database import Database
from .rows import Attempts, Load, storable
from .sink import Plan

_PRUNE_EVERY = 600.0
_MOST_SECONDS = 1e11  # also as a moment: dates end soon after


def serve(fd: int, worker: int) -> None:
    threading.Thread(target=_end_with, args=[worker], daemon=True).start()
    channel = Connection(fd)
    with contextlib.suppress(EOFError, OSError):
        plan: Plan = channel.recv()
        database, prune_at = Database(plan.location), time.monotonic() + 1
        while True:
            if channel.poll(max(0.0, prune_at - time.monotonic())):
                channel.send_bytes(json.dumps(_write(database, plan.worker, channel.recv_bytes())).encode())
            if time.monotonic() >= prune_at:  # a step at a time, with new rows in between
                prune_at = time.monotonic() + (0.05 if _prune(database, plan) else _PRUNE_EVERY)


def _end_with(worker: int) -> None:
    """The channel may stay open after a worker is killed, since its pool's processes inherit it."""
    while os.getppid() == worker:
        time.sleep(0.25)
    os._exit(0)


def _prune(database: Database, plan: Plan) -> int:
    try:
        return sum(database.prune_some(time.time() - plan.ttl, plan.most_rows).values())
    except HistoryUnavailable:
        return 0


def _write(database: Database, worker: str, batch: bytes) -> dict[str, Any]:
    source, sequence, chunks = marshal.loads(batch)
    attempts: list[dict[str, Any]] = []
    loads = []
    for is_load, *fields in map(marshal.loads, chunks):
        if is_load:
            loads.append(_load_row(Load(*fields), worker))
        else:
            attempts += _attempt_rows(Attempts(*fields), worker)
    try:
        refused = database.append(source, sequence, attempts, loads)
    except HistoryUnavailable as error:
        return {"done": False, "problem": str(error)}
    problem = (
        f"The history lacks {len(refused)} rows that its database refused: {refused[0]}." if refused else ""
    )
    return {"done": True, "problem": problem}


def _attempt_rows(group: Attempts, worker: str) -> Iterator[dict[str, Any]]:
    shared = _shared(group, worker)
    texts = {text: storable(text) for text in {*group.tasks, *group.projects, *group.errors}}
    for task_id, task, project, error, size, queued, start, end in zip(
        group.task_ids, group.tasks, group.projects, group.errors, group.batch_sizes, group.queued,
        group.starts, group.ends, strict=True,
    ):  # fmt: skip
        size = _within(size, 2**31)
        yield {
            **shared,
            **_times(start, end, group.to_wall, size or 1, group.gpus),
            "task_id": storable(task_id),
            "task": texts[task],
            "project": texts[project],
            "batch_size": size or None,
            "queued_at": _within(queued, _MOST_SECONDS),
            "error": texts[error],
        }


def _load_row(load: Load, worker: str) -> dict[str, Any]:
    return {
        **_shared(load, worker),
        **_times(load.started_at, load.ended_at, 0.0, 1, load.gpus),
        "project": storable(load.project),
        "reserved": _within(load.reserved, 2**63) or 0,
        "error": storable(load.error),
    }


def _times(start: float | None, end: float | None, to_wall: float, size: float, gpus: int) -> dict[str, Any]:
    start, end = _within(start, _MOST_SECONDS), _within(end, _MOST_SECONDS)
    seconds = 0.0 if start is None or end is None else (end - start) / size
    return {
        "started_at": None if start is None else start + to_wall,
        "ended_at": time.time() if end is None else end + to_wall,
        "seconds": seconds,
        "gpu_seconds": seconds * gpus,
    }


def _within(number: float | None, limit: float) -> float | None:
    """None for a number that its column can't hold, or that would spoil every total, such as NaN."""
    return number if number is not None and -limit < number < limit else None


def _shared(rows: Attempts | Load, worker: str) -> dict[str, Any]:
    texts = {"lane": rows.lane, "model": rows.model, "worker": worker, "device": rows.device}
    return {"state": rows.state, **{name: storable(text) for name, text in texts.items()}}
