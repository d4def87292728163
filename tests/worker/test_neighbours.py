"""One model's trouble, or its need of another, holds nobody up for good."""

import itertools

import pytest

import celery_gpu
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, get, residents, started

_gates = itertools.count()


@pytest.fixture(scope="module")
def setup(module_launch):
    setup = module_launch("neighbours", workers=0)
    setup.start_worker(*LANES, env={"NEIGHBOURS_WORKER": "1"})
    return setup


def ask(setup, model, **options):
    return setup.tasks.on["tiny"].apply_async(model=model, **options)


@pytest.mark.parametrize("lane", ["realtime", "batch"])
@pytest.mark.parametrize("loaded_first", [False, True])
@pytest.mark.parametrize("names", [["b"], ["b", "c", "b"]])
def test_a_direct_call_gets_the_memory_of_a_model_whose_work_waits_behind_it(
    setup, lane, loaded_first, names
):
    gate = f"gate-{next(_gates)}"
    if loaded_first:
        get(ask(setup, "b"))
    outer = setup.tasks.call_directly.apply_async([gate, names], lane=lane)
    started(gate)
    queued = [ask(setup, "b") for _ in range(3)]
    flag(gate).touch()
    assert get(outer) == names
    assert all_of(queued) == ["b"] * 3
    assert setup.cards[0].out_of_memory_count == 0


@pytest.mark.parametrize("how", ["get", "poll", "group"])
def test_a_task_that_waits_for_another_models_task_lets_it_run(setup, how):
    assert get(setup.tasks.wait_for.delay(how)) == "other"


def test_a_hung_loader_holds_up_no_other_load(setup):
    hung = ask(setup, "hung", lane="realtime")
    wait_until(lambda: notes("loading", model="hung"))
    assert get(ask(setup, "tune:old", lane="realtime")) == "old"
    flag("hung").touch()
    assert get(hung) == "hung"


@pytest.mark.parametrize(("what", "model"), [("listing", "tune:new"), ("estimate", "estimated")])
def test_a_slow_lookup_holds_up_only_its_own_model(setup, what, model):
    flag(f"slow-{what}").touch()
    slow = ask(setup, model)
    wait_until(lambda: notes("slow", what=what))
    assert get(ask(setup, "tiny")) == "tiny"
    assert "being looked up" in str(celery_gpu.status(setup.app, 10)["queues"])
    flag(what).touch()
    assert get(slow) == model.rpartition(":")[2]


@pytest.mark.parametrize(
    ("step", "state"),
    [
        ("task_received", "SUCCESS"),
        ("on_success", "SUCCESS"),
        ("task_revoked", "REVOKED"),
        ("task_failure", "FAILURE"),
    ],
)
def test_a_slow_handler_in_the_worker_holds_up_only_its_own_model(setup, step, state):
    flag(f"slow-{step}").touch()
    slow = setup.tasks.handled.apply_async([step], expires=-1 if step == "task_revoked" else None)
    wait_until(lambda: notes("slow", what=step))
    assert get(ask(setup, "tiny")) == "tiny"
    flag(step).touch()
    wait_until(lambda: slow.state == state)


def test_a_task_that_is_revoked_while_a_handler_receives_it_does_not_run(setup):
    get(ask(setup, "other"))
    flag("task_received").unlink(missing_ok=True)
    flag("slow-task_received").touch()
    before = len(notes("slow", what="task_received"))
    result = setup.tasks.handled.delay("task_received")
    wait_until(lambda: len(notes("slow", what="task_received")) > before)
    setup.app.control.revoke(result.id, reply=True, limit=1, timeout=30)
    flag("task_received").touch()
    wait_until(lambda: f"Discarding revoked task: handled[{result.id}]" in setup.worker.log)
    assert f"handled[{result.id}] succeeded" not in setup.worker.log


def test_a_start_that_needs_quiet_fetches_first_lets_the_top_lane_through_and_then_tries_alone(setup):
    beside = setup.tasks.beside
    flag("slow-fetch").touch()
    touchy = ask(setup, "touchy")
    wait_until(lambda: notes("slow", what="fetch"))
    get(beside.delay())
    assert "touchy" not in residents(setup)

    flag("fetch").touch()
    wait_until(lambda: notes("loading", model="touchy"))
    held_up = beside.delay()
    get(beside.apply_async(lane="realtime"))
    assert len(notes("beside")) == 2

    flag("touchy-0").touch()
    wait_until(lambda: len(notes("loading", model="touchy")) == 2)
    urgent = beside.apply_async(lane="realtime")
    wait_until(lambda: "undisturbed" in str(celery_gpu.why(setup.app, urgent.id)))
    flag("touchy-1").touch()
    assert all_of([touchy, held_up, urgent]) == ["touchy", None, None]


def test_a_direct_call_that_a_pinned_model_keeps_out_fails_at_once(setup):
    get(ask(setup, "pinned"))
    flag("at once").touch()
    with pytest.raises(celery_gpu.NoRoom, match="pinned"):
        get(setup.tasks.call_directly.delay("at once", ["b"]))
