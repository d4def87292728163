"""Point this process, and the apps that it has imported already, at a test's own broker and cards."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..client.plugin import Plugin, installed
from ..compat.app import disconnect_apps
from ..devices import selection, simulated
from .cards import SimulatedCards

type Env = Mapping[str, str | None]  # None unsets a variable


def using(cards: SimulatedCards) -> Env:
    return {simulated.SETTING: cards.setting, selection.VISIBLE: None}


def private_state(folder: Path) -> Env:
    """Keeps a test's reservations and records away from those of the host's real workers."""
    return {
        "CELERY_GPU_LEDGER_DIR": str(folder / "ledger"),
        "CELERY_GPU_DATABASE_URL": f"sqlite:///{folder}/history.db",
    }


@contextmanager
def redirected(changes: Env) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    _switch_to(changes)
    try:
        yield
    finally:
        _switch_to(before)


def _switch_to(values: Env) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if direct := sys.modules.get("celery_gpu.client.direct"):
        direct.unload_all()
    installed.update({app: Plugin(app) for app in installed})  # settings are read once per plugin
    disconnect_apps()
