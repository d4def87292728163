"""A private Redis, the workers of one run, and the time at which each result appears."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from celery import Celery

from celery_gpu.local import LocalProcess, wait_until
from celery_gpu.testing import Cluster

RESULT_PREFIX = "celery-task-meta-"


class Answer(NamedTuple):
    at: float
    value: Any


class Bed:
    def __init__(self, cluster: Cluster, stack: contextlib.ExitStack) -> None:
        self.folder = cluster.folder
        self._cluster, self._stack = cluster, stack
        self._workers: list[LocalProcess] = []
        self._arrived: dict[bytes, tuple[float, bytes]] = {}

        subscription: Any = cluster.redis.client().pubsub()
        subscription.psubscribe(**{f"{RESULT_PREFIX}*": self._on_result})
        listener = subscription.run_in_thread(sleep_time=0.2, daemon=True)
        stack.callback(listener.join)
        stack.callback(listener.stop)

    def start_worker(self, app: str, options: Sequence[str], env: Mapping[str, str]) -> int:
        """With Celery's default flags, unlike a test's worker, which logs every task. Returns its pid."""
        name = f"worker{len(self._workers)}"
        command = [sys.executable, "-m", "celery", "--workdir", str(self.folder), "-A", app, "worker"]
        command += [f"--hostname={name}@bench", *options]
        worker = LocalProcess(name, command, self.folder / f"{name}.log", self._cluster.environ(env))
        self._workers.append(worker)
        self._stack.callback(worker.close)
        worker.start()
        return worker.pid

    def await_workers(self) -> None:
        count = len(self._workers)
        with Celery(broker=self._cluster.redis.url, set_as_current=False) as app:
            wait_until(
                lambda: (
                    self._all_running() and len(app.control.ping(timeout=0.5, limit=count) or ()) >= count
                ),
                120,
                "the workers to start",
            )

    def await_answers(self, task_ids: Sequence[str], timeout_s: float) -> list[Answer]:
        channels = [f"{RESULT_PREFIX}{task_id}".encode() for task_id in task_ids]
        missing, deadline = list(channels), time.monotonic() + timeout_s
        while missing:
            if missing[-1] in self._arrived:
                missing.pop()
            elif self._all_running() and time.monotonic() < deadline:
                time.sleep(0.05)
            else:
                left = sum(channel not in self._arrived for channel in channels)
                logs = "\n".join(worker.log_tail(20) for worker in self._workers)
                raise TimeoutError(f"{left} tasks had no result after {timeout_s:g} s. The logs end:\n{logs}")
        answers = []
        for at, data in map(self._arrived.__getitem__, channels):
            meta = json.loads(data)
            if meta["status"] != "SUCCESS":
                raise RuntimeError(f"a task failed: {meta['traceback'] or meta['result']}")
            answers.append(Answer(at, meta["result"]))
        return answers

    def events(self, kind: str) -> list[dict[str, Any]]:
        """What the tasks and loaders recorded."""
        events = map(json.loads, (self.folder / "events").read_text().splitlines())
        return [event for event in events if event["event"] == kind]

    def _on_result(self, message: dict[str, bytes]) -> None:
        # Decoding waits until the clock has stopped.
        if b'"SUCCESS"' in message["data"] or b'"FAILURE"' in message["data"]:
            self._arrived.setdefault(message["channel"], (time.time(), message["data"]))

    def _all_running(self) -> bool:
        for worker in self._workers:
            if not worker.running:
                raise RuntimeError(f"{worker.name} exited. Its log ends:\n{worker.log_tail()}")
        return True


@contextlib.contextmanager
def open_bed(spec: Mapping[str, object]) -> Iterator[Bed]:
    """The apps read `spec` when imported, here and in the workers, so a process can open one bed only."""
    with Cluster("benchmarks.apps", cards=()) as cluster, contextlib.ExitStack() as stack:
        (cluster.folder / "spec.json").write_text(json.dumps({**spec, "broker": cluster.redis.url}))
        os.environ["BENCH_DIR"] = str(cluster.folder)
        yield Bed(cluster, stack)
