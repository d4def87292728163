import pytest

from celery_gpu.testing import wait_until
from celery_gpu.units import GIB

from ..apps.journal import flag, notes
from ..support import get, started
from .support import APP, LANES, gpu_json, resident, steer, why, worker_status


def test_a_model_is_loaded_and_unloaded_by_its_name_as_typed(setup):
    assert "left is loaded on GPU 0" in steer("load", " LEFT ", "--wait")
    assert setup.cards[0].used >= 3 * GIB
    assert gpu_json("load", "left", "-t", "20") == {"worker1@test": {"ok": "left is loaded already"}}
    steer("unload", "Left", "--wait")
    assert (resident(setup), setup.cards[0].used) == ({}, 0)
    assert "left is not loaded" in steer("unload", "left")


def test_a_load_evicts_idle_models_and_is_not_lost_behind_an_unload(setup):
    steer("load", "left", "--wait")
    steer("load", "most", "--wait")
    [before] = resident(setup).values()
    control = setup.app.control
    control.broadcast("gpu_unload", {"model": "most"})
    control.broadcast("gpu_load", {"model": "most"})
    wait_until(lambda: resident(setup).get("most", before)["pid"] not in (None, before["pid"]))


def test_an_unload_lets_the_running_task_finish(setup):
    result = setup.tasks.work.apply_async(["go"], model="left")
    started("go")
    assert "once its running tasks have ended" in steer("unload", "left")
    flag("go").touch()
    assert get(result) == "go"
    wait_until(lambda: not resident(setup))
    assert len(notes("run", word="go")) == 1


def test_status_waits_for_a_busy_gpu_thread_as_long_as_its_timeout_allows(setup):
    assert setup.app.control.broadcast("hold_up_gpu_thread", reply=True, limit=1, timeout=20)
    assert worker_status(setup)["answering"]


def test_an_unload_fails_if_any_worker_has_the_model_pinned(setup):
    other = setup.start_worker(*LANES)
    try:
        steer("pin", "tiny", "--wait", "-d", "worker1")
        said = steer("unload", "tiny", status=1)
        assert ("Unpin it first" in said, "tiny is not loaded" in said) == (True, True)
    finally:
        other.stop()


def test_a_pinned_model_stays_until_it_is_unpinned(setup):
    steer("pin", "left", "--wait")
    assert resident(setup)["left"]["pinned"]
    assert "Unpin it first" in steer("unload", "left", status=1)
    assert "the pinned models on GPU 0 (left) leave 5 GiB" in steer("load", "most", status=1)
    result = setup.tasks.work.apply_async(model="most")
    wait_until(lambda: "left (3 GiB) is pinned" in str(why(setup, result)["workers"]))
    assert why(setup, result)["expected_start"] is None
    steer("unpin", "left")
    get(result)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["load", "lefft"], "Did you mean 'left'?"),
        (["pin", "vast"], "it needs 100 GiB"),
        (["pin", "fleeting"], "is not cached"),
        (["budget", "4"], "4"),
        (["budget", "4GB", "--device", "3"], "Choose from: GPU 0"),
        (["drain", "--device", "3"], "There is no device '3' here. Choose from: GPU 0"),
        (["drain", "-d", "worker9"], "No GPU worker is named 'worker9'"),
        (["drain", "-d", ""], "No GPU worker is named ''"),
    ],
)
def test_what_cannot_be_done_is_refused_and_changes_nothing(shared, words, message):
    assert message in steer(*words, status=1)
    worker = worker_status(shared)
    [device] = worker["devices"]
    assert (worker["drained"], device["models"], device["budget"]) == (False, [], 8 * GIB)


def test_waiting_for_a_load_that_fails_gives_its_error_as_text(setup):
    flag("broken-right").touch()
    text = steer("load", "right", "--wait", status=1)
    assert "right failed to load" in text
    assert "[bold]<b>" in text
    for shown in (text, steer("status"), steer("models")):
        assert "no weights" in shown
        assert "\x07" not in shown
    flag("broken-right").unlink()
    steer("load", "right", "--wait")


def test_a_drain_finishes_tasks_frees_the_card_and_a_resume_brings_back_pins(setup):
    steer("pin", "right", "--wait")
    running = setup.tasks.work.apply_async(["go"], model="left")
    started("go")
    assert "running tasks will finish first" in steer("drain")
    later = setup.tasks.work.delay()
    flag("go").touch()
    steer("drain", "--wait")
    assert (get(running), later.state, setup.cards[0].used) == ("go", "PENDING", 0)
    assert "Drained" in steer("status")
    assert why(setup, later)["workers"][0]["reason"] == "The worker is drained."
    for text in (steer("status"), why(setup, later)["summary"]):
        assert (
            "A drain keeps worker1@test from this work" in " ".join(text.split()) and "Start one" not in text
        )
    steer("resume")
    get(later)
    wait_until(lambda: resident(setup).get("right", {}).get("state") == "idle")


def test_an_empty_device_is_not_taken_for_all_of_them(shared):
    assert "It is empty" in steer("drain", "--device", " ", status=2)
    assert not worker_status(shared)["drained"]


@pytest.mark.slow
def test_one_device_is_drained_while_the_other_works(launch):
    setup = launch(APP, "-Q", "batch", cards=["8GB", "8GB"])
    running = setup.tasks.work.apply_async(["go"], model="left")
    started("go")
    [busy] = [index for index, card in enumerate(setup.cards) if card.used >= 3 * GIB]
    assert f"GPU {busy} is draining: running tasks will finish first" in steer(
        "drain", "--device", f"gpu{busy}"
    )
    get(setup.tasks.work.apply_async(model="left"))
    flag("go").touch()
    assert f"GPU {busy} is drained" in steer("drain", "--device", str(busy), "--wait")
    assert (get(running), setup.cards[busy].used, worker_status(setup)["drained"]) == ("go", 0, False)
    assert steer("status").count("Drained: it takes no tasks") == 1
    assert f"GPU {busy} is taking work again" in steer("resume", "--device", str(busy))
    assert "Drained" not in steer("status")
    assert (
        "is drained"
        in setup.celery("control", "gpu_drain", str(busy), "-d", "worker1@test", "-t", "20").stdout
    )
    assert (
        "it was not drained"
        not in setup.celery("control", "gpu_resume", "-d", "worker1@test", "-t", "20").stdout
    )
    assert "Drained" not in steer("status")


def test_a_lower_budget_evicts_and_a_higher_one_lets_tasks_start(setup):
    steer("load", "left", "--wait")
    steer("load", "right", "--wait")
    assert "GPU 0 has a budget of 4 GiB" in steer("budget", "4", "gb", "--device", "gpu0")
    wait_until(lambda: len(resident(setup)) == 1)
    result = setup.tasks.work.apply_async(model="most")
    assert why(setup, result)["never"]
    steer("budget", "100%")
    get(result)


def test_celerys_own_control_command_steers_too(setup):
    done = setup.celery("control", "gpu_load", "left", "-d", "worker1@test", "-t", "20")
    assert "loading left" in done.stdout, done.stderr
    wait_until(lambda: "left" in resident(setup))


@pytest.mark.slow
def test_only_the_destination_is_steered_and_a_preloaded_model_stays_unloaded(launch):
    setup = launch(APP, "-Q", "batch", workers=2, env={"COMMANDS_PRELOAD": "1"})
    wait_until(lambda: sum(len(row["copies"]) for row in gpu_json("models", "warm", "-t", "20")) == 2)
    assert list(gpu_json("drain", "-d", " Worker2", "--wait", "-t", "20")) == ["worker2@test"]
    steer("unload", "warm", "--wait")
    get(setup.tasks.work.delay())
    first, second = gpu_json("status", "-t", "20")["workers"]
    assert (first["drained"], second["drained"]) == (False, True)
    assert [each["name"] for each in first["devices"][0]["models"]] == ["tiny"]
