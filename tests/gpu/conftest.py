"""Checks that need a real NVIDIA card, which nothing else should be using, and PyTorch with CUDA.

GPU_TESTS_REHEARSAL=1 runs them on a simulated card and the CPU. That checks the tests, not the card.
"""

import importlib.util
import os
import subprocess
import sys

import pytest

from celery_gpu.devices import discover
from celery_gpu.testing import SimulatedCards, wait_until
from celery_gpu.units import MIB

from ..support import LANES
from .report import KEY, Report

REHEARSAL = bool(os.environ.get("GPU_TESTS_REHEARSAL"))
NOISE_MIB = 64  # less than any context


def pytest_addoption(parser):
    parser.addoption("--gpu-report", default="gpu-report.md", help="the file to write the report to")


def pytest_configure(config):
    config.stash[KEY] = Report(config.getoption("gpu_report"))
    config.pluginmanager.register(config.stash[KEY])


class Card:
    """The first card, as its driver reports it."""

    def __init__(self, setting):
        self.device = discover(setting, lanes_named=False)[0]
        self.setting = setting
        reading = self.device.read()
        self.mib, self._used_before = reading.free // MIB, reading.used

    @property
    def used_mib(self):
        return (self.device.read().used - self._used_before) // MIB

    @property
    def empty(self):
        return self.used_mib < (1 if REHEARSAL else NOISE_MIB)

    @property
    def env(self):
        """For a worker that has the whole card."""
        if REHEARSAL:
            return {**self.device.env, "CELERY_GPU_DEVICES": self.setting}
        return {"CELERY_GPU_DEVICES": self.device.uuid}  # the worker, not the test, has to pin its runners

    def wait_until_empty(self):
        wait_until(lambda: self.empty, 20, "the driver to report the memory free")


@pytest.fixture(scope="session")
def card(tmp_path_factory, pytestconfig):
    if not REHEARSAL and not discover("auto", lanes_named=False):
        pytest.skip("needs an NVIDIA GPU, and this machine shows none")
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch: pip install torch")
    # In a child, since this process must hold no context.
    has_cuda = [sys.executable, "-c", "import torch; exit(not torch.version.cuda)"]
    if not REHEARSAL and subprocess.run(has_cuda).returncode:
        pytest.skip("needs a build of PyTorch with CUDA")
    found = Card(SimulatedCards(tmp_path_factory.mktemp("cards"), "8GiB").setting if REHEARSAL else "auto")
    pytestconfig.stash[KEY].device = f"{found.device.name} ({found.mib} MiB free)"
    return found


@pytest.fixture(scope="module")
def host(card):
    card.wait_until_empty()
    return {"cards": (), "env": card.env}


@pytest.fixture
def errors(tmp_path):
    """A file with a line for each error that PyTorch raised in a loader or task."""
    path = tmp_path / "errors"
    path.touch()
    return path


@pytest.fixture
def start(launch, card, errors):
    """Starts a worker that has the whole card."""

    def start_worker(preload="torch"):
        card.wait_until_empty()
        env = {"CELERY_GPU_PRELOAD_IMPORTS": preload, "GPU_TESTS_ERRORS": str(errors)}
        return launch(f"{__package__}.app", *LANES, cards=(), env=card.env | env)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPU_TESTS_CARD_MIB", str(card.mib))
        yield start_worker


@pytest.fixture
def report(pytestconfig):
    return pytestconfig.stash[KEY].add_figures
