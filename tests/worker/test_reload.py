"""`celery gpu reload`."""

import importlib.util
import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import celery_gpu
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..harness import missing
from ..support import LANES, all_of, get, residents
from .asking import worker_status

_versions = itertools.count()


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("studio", *LANES)


def reloads(setup):
    return worker_status(setup.app)["reloads"]


def reload(setup, model):
    """As the command does, without the start of a process."""
    setup.app.control.broadcast(
        "gpu_reload", {"model": model, "ticket": model}, reply=True, limit=1, timeout=10
    )
    wait_until(lambda: reloads(setup)[-1]["state"] != "running")
    return reloads(setup)[-1]


def publish(model, version=""):
    flag(model).write_text(version := version or f"version {next(_versions)}")
    return version


def version_of(setup, model):
    return get(setup.tasks.one.apply_async(model=model))["versions"][0]


@contextmanager
def traffic(setup, model):
    """Gives a list of the versions that tasks have met, one task after another. None may fail."""

    def send():
        while not stop.is_set():
            seen.append(version_of(setup, model))

    seen, stop = [version_of(setup, model)], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield seen
        finally:
            stop.set()
        sending.result()
    seen.append(version_of(setup, model))


@pytest.mark.parametrize("model", ["speech", "faces", "video", "writer:y"])
def test_new_weights_arrive_under_traffic_and_outlast_an_eviction(setup, model):
    family = model.partition(":")[0]
    with traffic(setup, model) as seen:
        new = publish(family)
        assert reload(setup, family)["detail"] == f"{family} is reloaded on GPU 0"
    assert [version for version, _ in itertools.groupby(seen)] == [seen[0], new] != [new, new]
    version_of(setup, "speech" if model == "video" else "video")
    assert version_of(setup, model) == new
    assert len(notes("read", model=family, version=new)) == 1
    assert setup.cards[0].out_of_memory_count == 0


@pytest.mark.parametrize(
    ("model", "version", "cause"),
    [
        ("speech", "corrupt", "the weights are corrupt"),
        ("faces", "corrupt", "OSError: the weights are corrupt"),
        ("speech", "immovable", "ValueError: the weights can't be moved"),
        ("video", "immovable", "ValueError: the weights can't be moved"),
    ],
)
def test_if_the_new_weights_fail_the_old_ones_stay(setup, model, version, cause):
    with traffic(setup, model) as seen:
        publish(model, version)
        ended = reload(setup, model)
    assert (ended["state"], len(set(seen))) == ("failed", 1)
    assert f"{cause}. The old weights stay" in ended["detail"]
    publish(model, seen[0])


def test_the_old_copy_serves_while_the_new_one_loads_and_status_shows_both(setup):
    old = version_of(setup, "faces")
    publish("faces", "slow faces")
    setup.app.control.broadcast("gpu_reload", {"model": "faces"})
    wait_until(lambda: notes("read", version="slow faces"))
    assert version_of(setup, "faces") == old
    assert (residents(setup)["faces (new)"]["state"], reloads(setup)[-1]["state"]) == ("loading", "running")
    flag("slow faces").touch()
    wait_until(lambda: reloads(setup)[-1]["state"] == "done")
    assert version_of(setup, "faces") == "slow faces"


def test_a_model_is_reloaded_inside_its_set_and_the_others_are_not_read_again(setup):
    before, reads = get(setup.tasks.both.delay())["versions"], len(notes("read", model="speech"))
    new = publish("speakers")
    assert reload(setup, "speakers")["state"] == "done"
    assert get(setup.tasks.both.delay())["versions"] == [before[0], new]
    assert len(notes("read", model="speech")) == reads


def test_a_models_name_covers_its_variants_whether_they_are_loaded_or_only_in_ram(setup):
    for name in ("grammar:en", "video", "grammar:de"):
        version_of(setup, name)
    new = publish("grammar")
    assert reload(setup, "grammar")["state"] == "done"
    assert len(notes("read", version=new)) == 2
    assert [version_of(setup, name) for name in ("grammar:en", "grammar:de")] == [new, new]
    assert len(notes("read", version=new)) == 2


@pytest.mark.slow
def test_the_command_takes_one_worker_at_a_time_and_stops_at_a_failure(launch):
    setup = launch("studio", *LANES, workers=2)
    assert setup.celery("gpu", "load", "faces", "--wait").returncode == 0
    publish("faces", "corrupt")
    done = setup.celery("gpu", "reload", "faces")
    said = " ".join(done.stdout.split())
    assert (done.returncode, len(notes("read", version="corrupt"))) == (1, 1)
    assert "the weights are corrupt" in said
    assert "worker2@test It was left as it is" in said
    assert "faces could not be reloaded" in setup.celery("gpu", "status").stdout

    publish("faces", "slow")
    command = setup.command("gpu", "reload", " Faces", "--wait")
    with subprocess.Popen(command, env=setup.environ(), stdout=subprocess.PIPE, text=True) as running:
        wait_until(lambda: notes("read", version="slow"), 30)
        assert not celery_gpu.status(setup.app, 10)["workers"][1]["reloads"]
        flag("slow").touch()
        assert running.communicate(timeout=60)[0].count("faces is reloaded on GPU 0") == 2
    assert (running.returncode, version_of(setup, "faces")) == (0, "slow")

    done = setup.celery("gpu", "reload", "fases")
    assert (done.returncode, "Did you mean 'faces'" in " ".join(done.stdout.split())) == (1, True)


@pytest.mark.slow
def test_a_set_of_pytorch_networks_answers_as_they_do_here_before_and_after_a_reload(launch):
    def save(name):
        torch.save((network := torch.nn.Linear(4, 4)).state_dict(), setup.folder / f"{name}.pt")
        return network

    def check(encoder, decoder):
        rows = torch.rand(6, 4)
        answers = all_of([setup.tasks.translate.delay(row) for row in rows.tolist()])
        torch.testing.assert_close(torch.tensor(answers), decoder(encoder(rows)))
        torch.testing.assert_close(
            torch.tensor(get(setup.tasks.encode.delay(rows[0].tolist()))), encoder(rows[0])
        )
        assert [*residents(setup)] == ["encoder+decoder"]

    if not importlib.util.find_spec("torch"):
        missing("PyTorch")
    import torch

    torch.manual_seed(0)
    setup = launch("networks", *LANES)
    old, decoder = save("encoder"), save("decoder")
    check(old, decoder)
    (setup.folder / "encoder.pt").write_bytes(b"half a file")
    assert "The old weights stay" in reload(setup, "encoder")["detail"]
    new = save("encoder")
    check(old, decoder)
    assert reload(setup, "encoder")["state"] == "done"
    check(new, decoder)


def test_a_reload_reaches_the_copy_that_another_models_task_calls_directly(setup):
    get(setup.tasks.calls_faces.delay())
    version = publish("faces")
    assert reload(setup, "faces")["state"] == "done"
    assert get(setup.tasks.calls_faces.delay())["versions"] == [version]
