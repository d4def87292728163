"""Copies in RAM, reused runners, and adapters that share a base."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

import celery_gpu
from celery_gpu import ConfigurationError, gpu_model
from celery_gpu.metrics import collector
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, Together, get, is_alive, residents
from .asking import worker_status


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("kept", *LANES, env={"CELERY_GPU_RAM_BUDGET": "64MiB", "KEPT_PRELOAD": "1"})


def use(setup, model, action=""):
    return get(setup.tasks.use.apply_async([action], model=model))


def ram(setup):
    return worker_status(setup.app)["ram"]


def kept(setup):
    return {each["model"] for each in ram(setup)["copies"] if each["state"] == "kept"}


def test_a_preloaded_model_is_read_at_the_start(setup):
    wait_until(lambda: "early" in kept(setup))


def test_a_loader_runs_once_without_a_gpu_and_one_runner_takes_model_after_model(setup):
    answers = [use(setup, name) for name in ("a", "b", "nested", "custom") * 2]
    assert [each["name"] for each in answers] == ["a", "b", "nested", "custom"] * 2
    assert all(each["on_card"] for each in answers)
    assert len({each["pid"] for each in answers}) == 1
    assert [each["visible"] for each in notes("read", model="a")] == [""]
    assert setup.cards[0].out_of_memory_count == 0


def test_what_a_task_changed_is_gone_after_an_eviction(setup):
    assert use(setup, "a", "change")["changes"] == use(setup, "a")["changes"] == [1]
    use(setup, "b")
    again = use(setup, "a")
    assert (again["changes"], again["environment"]) == ([], None)


@pytest.mark.parametrize(
    ("action", "hidden"),
    [(f"keep {what}", hidden) for what in ("model", "memory") for hidden in (False, True)]
    + [(f"keep {where}", False) for where in ("in a global", "in a cache", "on the task")]
    + [(f"keep {where}", False) for where in ("in a closure", "in a slot", "far down a list")],
)
def test_a_runner_in_which_a_task_left_something_behind_is_not_reused(setup, action, hidden):
    setup.cards[0].hide_processes(hidden)
    first = use(setup, "a", action)["pid"]
    second = use(setup, "b")["pid"]
    assert not is_alive(first)
    assert use(setup, "a")["pid"] == second
    setup.cards[0].hide_processes(False)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("locked", "saving it raised TypeError"),
        ("cuda-at-once", "without a GPU, its loader raised"),
        ("unrestorable", "putting its copy on the device raised ImportError"),
        ("immovable", "its loader gives a str, which has no .to(device)"),
        ("tidy", "its loader yields"),
        ("obese", "there is no room for its 80 MiB"),
    ],
)
def test_what_cannot_be_kept_loads_plainly_and_says_why_once(setup, model, cause):
    for _ in range(2):
        answer = use(setup, model)
        assert (answer["name"], answer["on_card"]) == (model, model != "immovable")
        use(setup, "a")
    assert setup.worker.log.count(f"{model} is not kept in RAM") == 1
    assert cause in ram(setup)["not_kept"][model]
    assert model != "tidy" or len(notes("cleaned")) == 2


def test_copies_stay_within_the_budget(setup):
    for model in ("fat", "stout", "fat"):
        use(setup, model)
        assert kept(setup) & {"fat", "stout"} == {model}
    assert len(notes("read", model="fat")) == 2


def test_a_slow_read_holds_no_memory_and_no_other_model(setup):
    slow = setup.tasks.use.apply_async(model="slow", lane="realtime")
    wait_until(lambda: notes("reading"))
    assert [use(setup, name)["name"] for name in ("a", "plain", "b")] == ["a", "plain", "b"]
    wait_until(lambda: "being read into RAM" in str(celery_gpu.why(setup.app, slow.id)))
    flag("read").touch()
    assert get(slow)["name"] == "slow"


@pytest.mark.slow
def test_the_commands_show_copies_and_unload_drops_one(setup):
    use(setup, "b")
    assert "RAM" in setup.celery("gpu", "status").stdout
    assert "in RAM" in setup.celery("gpu", "models", "b").stdout
    reads = len(notes("read", model="b"))
    setup.celery("gpu", "unload", "b", "--wait")
    use(setup, "b")
    assert len(notes("read", model="b")) == reads + 1


@pytest.mark.slow
def test_unloading_a_model_drops_every_variant(setup):
    for name in ("tune:x", "tune:y"):
        use(setup, name)
    assert kept(setup) >= {"tune:x", "tune:y"}
    assert setup.celery("gpu", "unload", "tune", "--wait").returncode == 0
    assert not {"tune:x", "tune:y"} & {*kept(setup), *residents(setup)}


def test_the_metrics_show_copies(setup):
    use(setup, "a")
    families = collector(lambda: celery_gpu.status(setup.app, 10)).collect()
    samples = {
        (each.name, each.labels.get("model")): each.value for family in families for each in family.samples
    }
    assert samples["celery_gpu_ram_budget_bytes", None] == 64 * 2**20
    assert 0 < samples["celery_gpu_model_ram_bytes", "a"] < 64 * 2**20


def test_variants_share_one_resident_and_fill_batches_of_their_own(setup):
    adapters = setup.tasks.adapters
    sent = Together(setup, [adapters.s(n).set(model=f"base:{'xy'[n % 2]}") for n in range(24)])
    assert sent.values == ["x", "y"] * 12
    batches = [(batch[0][0], len(batch)) for batch in sent.batches]
    assert (batches[:2], sorted(batches[2:])) == ([("x", 8), ("y", 8)], [("x", 4), ("y", 4)])
    assert ([*residents(setup)], len(notes("read", model="base"))) == (["base"], 1)


def test_a_switch_that_fails_costs_its_task_and_its_runner_and_a_new_variant_needs_no_load(setup):
    adapters = setup.tasks.adapters
    get(adapters.apply_async([0], model="base:x"))
    spoilt = residents(setup)["base"]["pid"]
    with pytest.raises(OSError, match="no such adapter"):
        get(adapters.apply_async([0], model="base:broken"))
    assert get(adapters.apply_async([0], model="base:y")) == "y"
    assert (pid := residents(setup)["base"]["pid"]) != spoilt
    flag("new").touch()
    assert [get(adapters.apply_async([0], model=f"base:{each}")) for each in ("x", "new")] == ["x", "new"]
    assert get(setup.tasks.nest.delay()) == ["x", "y", "x", ["yx", "yx"]]
    assert residents(setup)["base"]["pid"] == pid
    for command in ("unload", "load"):
        assert setup.celery("gpu", command, "base", "--wait").returncode == 0
    assert get(adapters.apply_async([0], model="base:y")) == "y"


@pytest.mark.parametrize(
    ("options", "loader", "message"),
    [
        ({"switch": max}, lambda: 0, "Give variants= too"),
        ({"variants": ["x"], "switch": lambda model: 0}, lambda: 0, r"takes \(model, variant\)"),
        ({"variants": ["x"], "switch": max}, lambda variant: 0, "one load serves every variant"),
        ({"variants": ["x"]}, lambda device: 0, r"must take \(variant\) or \(device, variant\)"),
        ({"to_device": max}, lambda device: 0, r"must take \(\)\."),
        ({}, lambda *, device="cuda": 0, r"must take \(\) or \(device\)"),
        ({"variants": ["x"], "switch": lambda model, name: (yield)}, lambda: 0, "would not run"),
        ({"to_device": "cuda"}, lambda: 0, r"takes \(model, device\)"),
    ],
)
def test_a_slip_in_the_declaration_is_named(options, loader, message):
    with pytest.raises(ConfigurationError, match=message):
        gpu_model(name="slip", vram="1GB", **options)(loader)


@pytest.mark.slow
def test_a_new_process_of_celerys_pool_keeps_no_copy_alive(launch):
    def copies(process):
        count = 0
        for each in Path(f"/proc/{process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # closed since it was listed
                count += "memfd:celery_gpu" in os.readlink(each)
        return count

    setup = launch("kept", *LANES)
    use(setup, "a")
    worker = psutil.Process(setup.worker.pid)
    before = set(worker.children())
    setup.app.control.pool_grow(reply=True, limit=1, timeout=30)
    [child] = wait_until(lambda: set(worker.children()) - before)
    wait_until(lambda: not copies(child))
    assert copies(worker)


@pytest.mark.slow
def test_a_load_from_ram_reaches_a_new_runner_behind_settings_that_fill_its_socket(launch):
    setup = launch("kept", *LANES, env={"KEPT_BALLAST": "1000000"})
    setup.app.control.broadcast("pool_restart", reply=True, limit=1, timeout=30)  # so no runner is ready
    assert use(setup, "a")
