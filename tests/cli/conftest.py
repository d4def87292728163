import sys

import pytest

from ..apps.journal import flag, folder
from ..broker.conftest import rabbitmq  # noqa: F401
from ..support import store
from .support import APP, LANES, steer


@pytest.fixture(autouse=True)
def _keep_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # the `celery` command changes it


@pytest.fixture(scope="module")
def shared(module_launch):
    return module_launch(APP, *LANES, "--gpu-label", "zone=eu")


@pytest.fixture
def setup(shared):
    """One worker for the module, with an empty card at the start of each test."""
    shared.app.set_current()
    yield shared
    for gate in ("go", "load-left"):
        flag(gate).touch()
    for name in ("tiny", "left", "right", "most"):
        steer("unpin", name)
    steer("drain", "--wait")
    with store(shared) as broker:
        broker.purge(broker.find_queues())
    for path in (*folder().glob("flag-*"), folder() / "journal"):
        path.unlink(missing_ok=True)
    steer("budget", "100%")
    steer("resume")
