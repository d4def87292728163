"""The process that writes one worker's rows, and prunes old ones when it has none to write."""

import contextlib
import json
import marshal
import os
import re
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from sqlalchemy import exc

from ..errors import HistoryUnavailable
from .database import Database
from .rows import LONGEST_TEXT, Attempts, Load
from .sink import Plan

_PRUNE_EVERY = 600.0
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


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
        database.append(source, sequence, attempts, loads)
    except HistoryUnavailable as error:
        if isinstance(error.__cause__, exc.DataError | UnicodeError):  # no later try would do better
            return {"done": True, "problem": f"{error} {len(attempts) + len(loads)} rows are left out."}
        return {"done": False, "problem": str(error)}
    return {"done": True, "problem": ""}


def _attempt_rows(group: Attempts, worker: str) -> Iterator[dict[str, Any]]:
    shared = _shared(group, worker)
    texts = {text: _storable(text) for text in {*group.tasks, *group.projects, *group.errors}}
    for task_id, task, project, error, size, queued, start, end in zip(
        group.task_ids, group.tasks, group.projects, group.errors, group.batch_sizes, group.queued,
        group.starts, group.ends, strict=True,
    ):  # fmt: skip
        seconds = 0.0 if start is None else (end - start) / size
        yield {
            **shared,
            "task_id": _storable(task_id),
            "task": texts[task],
            "project": texts[project],
            "batch_size": size or None,
            "queued_at": queued,
            "started_at": None if start is None else start + group.to_wall,
            "ended_at": end + group.to_wall,
            "seconds": seconds,
            "gpu_seconds": seconds * group.gpus,
            "error": texts[error],
        }


def _load_row(load: Load, worker: str) -> dict[str, Any]:
    seconds = load.ended_at - load.started_at
    return {
        **_shared(load, worker),
        "project": _storable(load.project),
        "reserved": load.reserved,
        "started_at": load.started_at,
        "ended_at": load.ended_at,
        "seconds": seconds,
        "gpu_seconds": seconds * load.gpus,
        "error": _storable(load.error),
    }


def _shared(rows: Attempts | Load, worker: str) -> dict[str, Any]:
    texts = {"lane": rows.lane, "model": rows.model, "worker": worker, "device": rows.device}
    return {"state": rows.state, **{name: _storable(text) for name, text in texts.items()}}


def _storable(text: str | None) -> str | None:
    """One NUL or half of a surrogate pair would make the database refuse the whole batch."""
    return _UNSTORABLE.sub("\ufffd", text[:LONGEST_TEXT]) if text else None
