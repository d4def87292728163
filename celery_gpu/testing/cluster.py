"""A private Redis, simulated cards and real workers around one app."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from celery import Celery, _state
lazy from celery.app.utils import find_app
lazy from celery.utils import nodenames

from ..compat.app import abandon_results
from ..local import LocalProcess, LocalRedis
from .cards import SimulatedCards
from .environment import Env, private_state, redirected, using

# Flags given later win. Mingling alone would add a second to every start.
_WORKER_FLAGS = ("--loglevel=INFO", "--concurrency=1", "--without-mingle", "--without-gossip")


class Worker(LocalProcess):
    """A `celery worker` process. `name` is its node name."""

    def __init__(self, cluster: Cluster, name: str, flags: Sequence[str], env: Env | None) -> None:
        command = cluster.command("worker", f"--hostname={name}", *_WORKER_FLAGS, *flags)
        log_file = cluster.folder / f"worker-{len(cluster.workers)}.log"
        super().__init__(name, command, log_file, cluster.environ(env))
        self._cluster = cluster

    def wait_until_ready(self, timeout: float = 60) -> None:
        ping_from = time.monotonic() + 3

        def ready() -> bool:
            if f"{self.name} ready." in self.log:
                return True
            # An app with its own logging may never print that line.
            return time.monotonic() > ping_from and self._cluster.redis.running and self._answers()

        self.wait_for(ready, "becoming ready", timeout)

    def _answers(self) -> bool:
        # Not the app itself, which may never be imported here. So it lacks the options that Sentinel needs.
        with Celery(set_as_current=False, fixups=[]) as app, suppress(ValueError):
            return bool(app.control.ping([self.name], timeout=0.25))
        return False


class Cluster:
    """Inside its `with` block, this process and all that it starts use the private Redis, cards and ledger.

    `app` is what `celery -A` takes. With `cards=()`, workers use the host's real devices.
    """

    def __init__(
        self,
        app: str,
        *,
        cards: str | Sequence[str] = ("8GB",),
        env: Env | None = None,
        redis_options: Sequence[str] = (),
    ) -> None:
        self.app_name = app
        self.workers: list[Worker] = []
        self.cards: SimulatedCards | tuple[()] = ()
        self._sizes = [cards] if isinstance(cards, str) else cards
        self._extra_env, self._redis_options = env or {}, redis_options

    def __enter__(self) -> Cluster:
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="celery-gpu-")))
            self.ledger_dir = self.folder / "ledger"
            self.redis = stack.enter_context(LocalRedis(*self._redis_options, folder=self.folder / "redis"))
            stack.callback(abandon_results, self.redis.url)
            # These variables outrank the app's own settings, so no test can reach its real broker.
            urls = ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND")
            env: dict[str, str | None] = {f"CELERY_{name}": self.redis.url for name in urls}
            if url := self._extra_env.get("CELERY_BROKER_URL"):
                env |= {"CELERY_BROKER_READ_URL": url, "CELERY_BROKER_WRITE_URL": url}
            env |= private_state(self.folder)
            if self._sizes:
                self.cards = cards = SimulatedCards(self.folder / "cards", *self._sizes)
                env |= using(cards)
            self._env = {**env, **self._extra_env}
            stack.enter_context(redirected(self._env))
            self._stack = stack
            if self.app_name.partition(":")[0] in sys.modules:
                self.app.set_current()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()

    @cached_property
    def app(self) -> Celery:
        """The app, imported in this process, for sending tasks and commands. It becomes the current app."""
        state: Any = _state
        self._stack.callback(state._set_current_app, state._tls.current_app)
        self._stack.callback(state.set_default_app, state.default_app)
        app: Celery = find_app(self.app_name)
        app.set_current()
        app.set_default()
        return app

    def start_worker(self, *flags: str, env: Env | None = None, name: str = "", wait: bool = True) -> Worker:
        """Run `celery worker` with more `flags`, such as "-Q", "batch". Use `wait=False` to see it fail."""
        if given := re.findall(r"\0(?:-n\0?|--hostname[\0=])([^\0]+)", "\0".join(("", *flags))):
            name = nodenames.host_format(nodenames.default_nodename(given[-1]))
        name = name or f"worker{len(self.workers) + 1}"
        worker = Worker(self, name if "@" in name else f"{name}@test", flags, env)
        self.workers.append(worker)
        self._stack.callback(worker.close)
        worker.start()
        if wait:
            worker.wait_until_ready()
        return worker

    def celery(
        self, *arguments: str, env: Env | None = None, timeout: float = 60
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end, such as `celery("gpu", "status", "--json")`."""
        return subprocess.run(
            self.command(*arguments),
            env=self.environ(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    def command(self, *arguments: str) -> list[str]:
        return [sys.executable, "-m", "celery", "-A", self.app_name, *arguments]

    def environ(self, changes: Env | None = None) -> dict[str, str]:
        """The whole environment for a process of this cluster. It imports whatever this process can."""
        python = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1"}
        python["TMPDIR"] = str(self.folder)  # a killed process can't remove its own temporary files
        merged = {**os.environ, **python, **self._env, **(changes or {})}
        return {name: value for name, value in merged.items() if value is not None}
