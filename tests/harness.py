"""pytest-celery's setup and nodes, around the local processes of celery_gpu.testing instead of containers."""

import importlib
import json
import os
import signal as signals
from contextlib import contextmanager

import pytest
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestContainer,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from celery_gpu.models.registry import models

_models_of = {}


def missing(what):
    """Skip a test for lack of a tool, except in CI, where that would hide it for good."""
    if os.environ.get("CI"):
        pytest.fail(f"{what} is missing, and CI must run every test")
    pytest.skip(f"{what} is missing")


class ProcessContainer(CeleryTestContainer):
    def __init__(self, process):
        self.process = process

    @property
    def name(self):
        return self.process.name

    @property
    def id(self):
        return str(self.process.pid)

    @property
    def status(self):
        return "running" if self.process.running else "exited"

    @property
    def celeryconfig(self):
        return {"url": self.process.url, "host_url": self.process.url}

    def ready(self):
        return self.process.running

    def logs(self):
        return self.process.log

    def reload(self):
        """A process has no cached state to refresh."""

    def kill(self, signal="SIGKILL"):
        number = signals.Signals[signal] if isinstance(signal, str) else signal
        self.process.signal(number)
        if number == signals.SIGKILL:
            self.process.wait()

    def restart(self, timeout=60):
        self.process.stop(timeout)
        self.process.start()


class Worker(CeleryTestWorker):
    """Also has what `celery_gpu.testing.Worker` has: pid, log, signal(), stop(), wait(), descendants()."""

    def __getattr__(self, name):
        return getattr(self.container.process, name)

    def hostname(self):
        return self.name()

    def wait_for_log(self, log, message="", timeout=30):
        """Polls faster than pytest-celery's, and gives up when the worker exits."""
        self.container.process.wait_for_log(log, timeout)

    def restart(self, reload_container=True, force=False):
        super().restart(reload_container, force)
        self.wait_until_ready()


class Setup(CeleryTestSetup):
    """Also has all that `celery_gpu.testing.Cluster` has: cards, redis, folder, ledger_dir, celery()."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.workers = []
        redis = ProcessContainer(cluster.redis)
        super().__init__(
            None, CeleryBrokerCluster(CeleryTestBroker(redis)), CeleryBackendCluster(CeleryTestBackend(redis))
        )

    def __getattr__(self, name):
        return getattr(self.cluster, name)

    @property
    def app(self):
        with _own_models(self.cluster.app_name):
            return self.cluster.app

    @property
    def tasks(self):
        """The app's module."""
        self.app.set_current()
        return importlib.import_module(self.cluster.app_name.partition(":")[0])

    def start_worker(self, *flags, wait=True, **options):
        worker = Worker(ProcessContainer(self.cluster.start_worker(*flags, wait=False, **options)), app=None)
        self.workers.append(worker)
        self._worker_cluster = CeleryWorkerCluster(*self.workers)
        if wait:
            self.wait_until_ready(worker)
        return worker

    def wait_until_ready(self, *workers):
        self.app.set_current()
        for worker in workers:
            worker.wait_until_ready()

    def status(self):
        """What `celery gpu status --json` prints."""
        done = self.celery("gpu", "status", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@contextmanager
def _own_models(app):
    """Model names are global to a process, and this one imports many apps: the one in use has its names."""
    others = dict(models)
    models.clear()
    try:
        yield
    finally:
        own = _models_of.setdefault(app, {})
        own.update(models)
        models.update(others | own)


def launcher(open_cluster):
    def launch(app, *flags, workers=1, **options):
        # A worker with a history takes longer to stop, so only the tests that look at it have one.
        options["env"] = {"CELERY_GPU_HISTORY": "off", **options.get("env", {})}
        setup = Setup(open_cluster(app if "." in app else f"tests.apps.{app}", **options))
        if workers:
            setup.wait_until_ready(*[setup.start_worker(*flags, wait=False) for _ in range(workers)])
        return setup

    return launch
