"""What test apps and tests share through the cluster's folder: a record of events, and gates."""

import json
import os
import time
from pathlib import Path


class AcceleratorError(RuntimeError):
    """Named like PyTorch's, so that it counts as the device's own."""


def folder():
    return Path(os.environ["CELERY_GPU_LEDGER_DIR"]).parent


def note(event, **fields):
    line = json.dumps({"event": event, "pid": os.getpid(), "at": time.time(), **fields})
    with open(folder() / "journal", "a") as file:
        file.write(line + "\n")


def notes(event, **wanted):
    path = folder() / "journal"
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [e for e in entries if e["event"] == event and wanted.items() <= e.items()]


def flag(name):
    return folder() / f"flag-{name}"


def wait_at(gate):
    while not flag(gate).exists():
        time.sleep(0.005)
