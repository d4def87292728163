"""Everyday work, through real workers on each broker."""

import json
import time

import pytest
from celery import Celery, chord
from celery.exceptions import TaskRevokedError, WorkerLostError

import celery_gpu
from celery_gpu.errors import LaneFull
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import devices
from .support import nothing_is_left, runs, waiting


def test_tasks_canvas_retries_and_expiry_work_beside_ordinary_tasks(start):
    setup = start("-Q", "batch,celery", "-E")
    tasks = setup.tasks
    assert tasks.do.delay("hi").get(timeout=30) == "a/hi"
    flow = chord([tasks.do.s("x"), tasks.do.s("y").set(model="b")], tasks.ordinary.s())
    assert flow.delay().get(timeout=30) == ["a/x", "b/y"]
    assert (tasks.do.s("x") | tasks.do.s()).delay().get(timeout=30) == "a/a/x"
    assert tasks.do.delay("retry").get(timeout=30) == "a/retry"
    with pytest.raises(TaskRevokedError):
        tasks.do.apply_async(["stale"], expires=-1).get(timeout=30)

    (setup.folder / "tunes").mkdir()
    (setup.folder / "tunes" / "new").touch()
    assert tasks.do.apply_async(["v"], model="tuned:new").get(timeout=30) == "tuned:new/v"
    assert nothing_is_left(setup)


def test_a_backlog_runs_best_lane_first_and_in_batches(start):
    setup = start(workers=0)
    results = [setup.tasks.many.delay(f"w{number}") for number in range(20)]
    results += [setup.tasks.do.apply_async([lane], lane=lane) for lane in ("interactive", "realtime")]
    setup.start_worker()
    assert [result.get(timeout=30) for result in results][:20] == [f"W{number}" for number in range(20)]
    batches = notes("batch")
    assert [len(batch["words"]) for batch in batches] == [8, 8, 4]
    assert [entry["word"] for entry in notes("run")] == ["realtime", "interactive"]
    assert notes("run")[-1]["at"] < batches[0]["at"]


def test_tasks_go_to_the_worker_that_has_their_model_and_status_shows_both(start):
    setup = start(workers=2, env={"LOAD_SECONDS": "0.5"})
    wait_until(lambda: len(celery_gpu.status(setup.app, 0.3)["workers"]) == 2)
    for number in range(10):
        setup.tasks.do.apply_async([str(number)], model="ab"[number % 2]).get(timeout=30)
        # The run's report follows its result, and until then its worker looks busy.
        wait_until(lambda: all(each["state"] == "idle" for on in devices(setup) for each in on["models"]))
    assert sorted(entry["model"] for entry in notes("loaded")) == ["a", "b"]
    workers = celery_gpu.status(setup.app, 20)["workers"]
    assert [worker["answering"] for worker in workers] == [True, True]


@pytest.mark.slow
def test_a_countdown_waits_in_the_broker_and_outlives_the_worker_that_saw_it(start):
    setup = start(workers=2)
    began = time.time()
    setup.tasks.do.apply_async(["tomorrow"], countdown=86400)
    with setup.store() as store:
        wait_until(lambda: store.delayed() == 1)
    result = setup.tasks.do.apply_async(["soon"], countdown=1.5)
    assert setup.workers[0].stop() == 0
    assert result.get(timeout=30) == "a/soon"
    assert [entry["word"] for entry in notes("run")] == ["soon"]
    assert notes("run")[0]["at"] >= began + 1.5


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["redis", "classic"], indirect=True)
def test_tasks_that_fall_due_while_the_worker_is_busy_run_in_that_order(start):
    setup = start()
    setup.tasks.do.delay().get(timeout=30)
    results = [setup.tasks.do.apply_async([word], countdown=2 + at / 2) for at, word in enumerate("abc")]
    setup.tasks.do.delay("wait:go")
    wait_until(lambda: runs("wait:go"))
    with setup.store() as store:
        wait_until(lambda: not store.delayed())
    flag("go").touch()
    assert [each.get(timeout=30) for each in results] == ["a/a", "a/b", "a/c"]
    assert [each["word"] for each in notes("run") if each["word"] in "abc"] == list("abc")


def test_a_sender_without_the_plugin_reaches_a_bare_lane_or_a_models_queue(start, broker):
    setup = start("-Q", "batch")
    setup.tasks.do.delay().get(timeout=30)
    with Celery("stranger", set_as_current=False) as stranger:
        stranger.conf.update(broker.conf)
        for queue, answer in (("batch", "a/x"), ("batch.a", "a/x"), ("batch.b", "b/x")):
            assert stranger.send_task("brokers.do", ["x"], queue=queue).get(timeout=40) == answer


@pytest.mark.slow
def test_crashing_and_unreadable_tasks_become_dead_letters_that_can_be_retried(start):
    setup = start()
    crash = setup.tasks.do.delay("crash")
    with pytest.raises(WorkerLostError):
        crash.get(timeout=60)
    assert len(runs("crash")) == 3
    with setup.app.producer_or_acquire() as producer:
        producer.publish(
            b"\xff{", content_type="application/json", content_encoding="utf-8", routing_key="batch.a"
        )
    with setup.store() as store:
        wait_until(lambda: store.count_dead_letters() == 2)
    assert setup.worker.stop() == 0
    letters = json.loads(setup.celery("gpu", "dead", "list", "--json").stdout)
    assert {letter["task"] for letter in letters} == {"brokers.do", ""}
    assert setup.celery("gpu", "dead", "retry", crash.id).returncode == 0
    assert waiting(setup) == 1


def test_a_full_lane_refuses_new_work_until_it_has_drained(start):
    setup = start(workers=0, env={"CELERY_GPU_LANES": '{"batch": {"max_depth": 3}}'})
    results = [setup.tasks.do.delay("wait:go") for _ in range(3)]
    for _ in range(3):
        with pytest.raises(LaneFull, match="holds 3 tasks"):
            setup.tasks.do.delay()
        status = celery_gpu.status(setup.app)  # and time passes, so the depth is read anew
        assert [(queue["name"], queue["depth"]) for queue in status["queues"]] == [("batch.a", 3)]
    setup.start_worker()
    wait_until(lambda: runs("wait:go"))
    assert waiting(setup) == 2
    flag("go").touch()
    assert [result.get(timeout=30) for result in results] == ["a/wait:go"] * 3
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"
