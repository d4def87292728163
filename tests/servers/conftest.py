import contextlib
import tempfile

import pytest
from celery import Celery

from celery_gpu import hosting
from celery_gpu.core.settings import read_settings
from celery_gpu.devices import discover
from celery_gpu.models.registry import models
from celery_gpu.units import parse_size

from . import doubles


@pytest.fixture
def own_names():
    """Each test declares its models afresh."""
    before = dict(models)
    models.clear()
    yield
    models.clear()
    models.update(before)


@pytest.fixture
def serve():
    """`serve(Vllm())` runs a double in this process until the end of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(doubles.running(*args, **options))


@pytest.fixture
def load(gpu_cards, own_names, monkeypatch, tmp_path):
    """`with load(model) as resident` does what a runner does, in this process. `load.cards` hold 8 GiB."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("celery_gpu.servers.server_model.RESTART_SECONDS", 0)
    cards = gpu_cards("8GB", "8GB")
    settings, gpus = read_settings(Celery(set_as_current=False)), discover(cards.setting, lanes_named=True)

    @contextlib.contextmanager
    def load(model, size="2GB", on=(gpus[0],)):
        devices = discover("cpu", lanes_named=True) if on == "cpu" else on
        hosting.set_placement(hosting.Placement(tuple(devices), parse_size(size), tuple(gpus[:1]), settings))
        try:
            with model.loaded("cpu") as resident:
                yield resident
        finally:
            hosting.set_placement(None)

    load.cards, load.gpus, load.settings = cards, gpus, settings
    return load
