import os
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from celery_gpu.core.settings import parse_setting
from celery_gpu.devices import discover
from celery_gpu.ledger import Ledger, files
from celery_gpu.testing import SimulatedCards, wait_until
from tests.devices.stand_in import behind_driver

PRELUDE = """
import os, signal, subprocess, sys, time
from pathlib import Path
import celery_gpu
from celery_gpu.devices import discover
from celery_gpu.ledger import Ledger, Waiter
from celery_gpu.testing import allocate
from celery_gpu.units import GIB

def ledgers():
    devices = discover(os.environ["CELERY_GPU_DEVICES"], lanes_named=False)
    return [Ledger(Path(os.environ["CELERY_GPU_LEDGER_DIR"]), device, None) for device in devices]

def stay(word="ready"):
    print(word, flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def host(gpu_cards):
    """`host("8GB", "8GB")` gives simulated cards and their ledgers."""

    def create(*sizes):
        cards = gpu_cards(*sizes)
        folder = parse_setting("gpu_ledger_dir", os.environ["CELERY_GPU_LEDGER_DIR"], "gpu_ledger_dir")
        return cards, [Ledger(folder, each, None) for each in discover(cards.setting, lanes_named=False)]

    before = set(files._slots)
    yield create
    for slot in files._slots - before:
        slot.close()


@pytest.fixture
def behind_nvml(nvidia_driver, tmp_path):
    """`behind_nvml("8GB")` gives cards, and the environment in which a process finds them through pynvml."""

    def create(*sizes):
        cards = SimulatedCards(tmp_path / "cards", *sizes)
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        env |= {"CELERY_GPU_DEVICES": "auto", "CELERY_GPU_LEDGER_DIR": str(tmp_path / "ledger")}
        return cards, env | behind_driver(nvidia_driver, cards)

    return create


@pytest.fixture
def clock(monkeypatch):
    """The ledger's wall clock, which moves a millisecond whenever it is read."""
    clock = SimpleNamespace(now=time.time())

    def read():
        clock.now += 0.001
        return clock.now

    monkeypatch.setattr("celery_gpu.ledger.files.DeviceFolder.now", lambda _: read())
    return clock


def python(code):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]


@pytest.fixture
def spawn():
    """Start a command, or Python code after PRELUDE. Closing its input ends `stay()`."""
    started = []

    def start(command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = python(command) if isinstance(command, str) else command
        started.append(subprocess.Popen(command, text=True, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()
        process.wait()


def said(process):
    return process.stdout.readline().strip() or pytest.fail(process.stderr.read())


def labels(items):
    return [each.label for each in items]


def wait_for_line(ledger, *expected):
    wait_until(lambda: labels(ledger.usage().waiters) == list(expected))
