"""Crashes, lack of memory, circuit breakers and dead letters."""

import json

import pytest
import redis
from celery import chord
from celery.exceptions import ChordError, NotRegistered, WorkerLostError

import celery_gpu
from celery_gpu import OutOfMemory
from celery_gpu.core.breaker import Breaker
from celery_gpu.testing import wait_until

from ..apps.journal import AcceleratorError, flag, notes
from ..support import LANES, all_of, dead_letters, devices, get, residents, started

GIB = 2**30


@pytest.fixture
def setup(launch):
    return launch("lab", *LANES)


def test_a_task_whose_runner_crashes_is_tried_three_times_in_all(setup):
    assert get(setup.tasks.do.delay("crash:2")) == "small/crash:2"
    header = setup.tasks.do.s("crash:99")
    with pytest.raises(ChordError, match="WorkerLostError"):
        get(setup.app.AsyncResult(chord([header])(setup.tasks.ordinary.s()).id))
    assert len(notes("run", word="crash:99")) == 3
    [letter] = dead_letters(setup, 1)
    assert (letter.task, letter.queue) == ("do", "batch.small")
    assert "signal 9" in letter.reason


@pytest.mark.slow
def test_batch_mates_of_a_crash_run_one_by_one_and_are_not_charged(launch):
    setup = launch("lab", workers=0)
    results = [setup.tasks.many.delay(word) for word in ("x", "crash:99", "y")]
    setup.start_worker(*LANES)
    assert [type(result) for result in all_of(results)] == [str, WorkerLostError, str]
    assert [batch["words"] for batch in notes("batch")] == [
        ["x", "crash:99", "y"],
        ["x"],
        ["crash:99"],
        ["crash:99"],
        ["y"],
    ]


def test_a_task_with_early_acks_never_runs_twice(setup):
    with pytest.raises(WorkerLostError):
        get(setup.tasks.early_ack.delay("crash:1"))
    assert len(notes("run")) == 1


def test_a_runner_that_dies_loading_costs_its_task_one_try(setup):
    flag("deadly-a").touch()
    with pytest.raises(WorkerLostError, match="while loading"):
        get(setup.tasks.do.apply_async(model="a"))
    assert len(notes("loading", model="a")) == 3


@pytest.mark.slow
def test_a_spoilt_context_fails_its_task_and_replaces_the_runner(launch):
    setup = launch("lab", workers=0)
    results = [setup.tasks.many.delay(word) for word in ("x", "spoil", "y")]
    setup.start_worker(*LANES)
    assert [type(result) for result in all_of(results)] == [str, AcceleratorError, str]
    get(setup.tasks.do.delay("after"))
    assert started("after")["pid"] not in {run["pid"] for run in notes("run", word="spoil")}


@pytest.mark.slow
def test_a_lost_worker_has_its_own_higher_limit(launch):
    env = {"CELERY_GPU_LEASE": "1s", "CELERY_GPU_MAX_CRASHES": "1", "CELERY_GPU_MAX_WORKERS_LOST": "2"}
    setup = launch("lab", *LANES, env=env)
    result = setup.tasks.do.delay("wait:never")
    for attempt in (1, 2):
        started("wait:never", attempt)
        setup.workers[-1].kill()
        setup.start_worker(*LANES)
    with pytest.raises(WorkerLostError, match="lost 2 times"):
        get(result)


def test_a_batch_that_runs_out_of_memory_is_halved_once(launch):
    setup = launch("lab", workers=0)
    results = [setup.tasks.many.delay("each:1.5GB") for _ in range(16)]
    setup.start_worker(*LANES)
    assert set(all_of(results)) == {"small/each:1.5GB"}
    assert [len(batch["words"]) for batch in notes("batch")] == [8, 4, 4, 4, 4]


@pytest.mark.parametrize("hidden", [False, True], ids=["per-process figures", "totals only"])
def test_a_task_that_runs_out_of_memory_gets_the_card_to_itself_and_its_size_is_remembered(setup, hidden):
    setup.cards[0].hide_processes(hidden)
    do = setup.tasks.do
    for _ in range(2):
        all_of([do.apply_async(model="a"), do.apply_async(model="b")])
        assert get(do.delay("use:4GB")) == "small/use:4GB"
    assert setup.cards[0].out_of_memory_count == 1
    assert residents(setup)["small"]["reserved"] == 4.25 * GIB
    assert "small declares 256 MiB but needs 4.2 GiB" in setup.worker.log


def test_a_load_that_runs_out_of_memory_is_measured_too(setup):
    for model in ("a", "liar", "a", "liar"):
        assert get(setup.tasks.do.apply_async(model=model)) == f"{model}/hi"
    assert setup.cards[0].out_of_memory_count == 1


def test_what_cannot_fit_on_an_empty_card_fails_with_the_figures(setup):
    with pytest.raises(
        OutOfMemory, match="do on small ran out of memory with GPU 0 to itself: 8 GiB of 8 GiB"
    ):
        get(setup.tasks.do.delay("use:9GB"))
    with pytest.raises(OutOfMemory, match=r"Loading impossible .* Tried to allocate 9 GiB"):
        get(setup.tasks.do.apply_async(model="impossible"))
    get(setup.tasks.do.delay())
    assert residents(setup)["small"]["reserved"] == GIB / 4
    assert len(dead_letters(setup, 2)) == 2


def test_a_runaway_task_does_not_become_its_models_size(setup):
    with pytest.raises(OutOfMemory):
        get(setup.tasks.do.apply_async(["hog"], model="a"))
    get(setup.tasks.do.apply_async(model="a"))
    assert residents(setup)["a"]["reserved"] == 3 * GIB


@pytest.mark.slow
def test_a_model_that_fails_to_load_on_one_worker_leaves_its_tasks_to_a_healthy_one(launch):
    setup = launch("lab", cards=["8GB", "8GB"], workers=0)
    setup.start_worker(*LANES, env={"CUDA_VISIBLE_DEVICES": "1"})
    blocker = setup.tasks.do.apply_async(["wait:go"], model="big")
    started("wait:go")
    setup.start_worker("-Q", "batch.a", env={"CUDA_VISIBLE_DEVICES": "0", "LAB_BROKEN": "a"})
    results = [setup.tasks.do.apply_async([n], model="a") for n in range(5)]
    wait_until(lambda: any(f["failures"] >= 3 for device in devices(setup) for f in device["failing"]))
    flag("go").touch()
    assert all_of([blocker, *results])[1:] == [f"a/{n}" for n in range(5)]


@pytest.mark.slow
def test_when_a_model_loads_nowhere_its_whole_backlog_gets_the_loaders_error(setup):
    flag("broken-a").touch()
    results = [setup.tasks.do.apply_async([n], model="a") for n in range(60)]
    assert get(setup.tasks.do.delay()) == "small/hi"
    assert {type(error) for error in all_of(results)} == {FileNotFoundError}
    assert len(notes("loading", model="a")) < 10
    assert len(dead_letters(setup, 60)) == 60


def test_three_faults_in_a_row_rest_a_device_until_a_probe_works(setup):
    all_of([setup.tasks.do.delay(f"spoil:{n}") for n in range(3)])
    assert get(setup.tasks.do.delay("probe")) == "small/probe"
    assert started("probe")["at"] - started("spoil:2")["at"] >= 1
    assert "GPU 0 rests for 1 s" in setup.worker.log
    wait_until(lambda: [device["breaker"] for device in devices(setup)] == ["closed"])


def test_a_breaker_backs_off_up_to_a_minute():
    breaker, pauses = Breaker(), []
    for _ in range(10):
        breaker.fail("no", now=0)
        pauses.append(breaker.pause)
    assert pauses == [0, 0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert [breaker.state(59), breaker.state(60)] == ["open", "half-open"]
    breaker.succeed()
    assert breaker.state(0) == "closed"


def test_messages_that_cannot_be_run_are_dead_lettered_and_the_worker_goes_on(launch):
    setup = launch("lab", workers=0, env={"CELERY_GPU_UNKNOWN_TASK_WAIT": "1s", "CELERY_GPU_LEASE": "3s"})
    garbled, pickled = setup.tasks.do.delay(), setup.tasks.do.apply_async(serializer="pickle")
    with redis.Redis.from_url(setup.redis.url) as client:
        envelope = json.loads(client.rpop("batch.small"))
        client.lpush("batch.small", json.dumps(envelope | {"body": "e3sK"}), b"\xff\x00", "[]", "{}")
    unknown = setup.app.send_task("nobody", queue="batch.small")
    setup.start_worker(*LANES)
    assert get(setup.tasks.do.delay()) == "small/hi"
    errors = [type(error).__name__ for error in all_of([garbled, pickled, unknown])]
    assert errors == ["DecodeError", "ContentDisallowed", NotRegistered.__name__]
    assert len(dead_letters(setup, 6)) == 6


def test_a_retried_dead_letter_finishes_its_chain(setup):
    flag("broken-a").touch()
    last = (setup.tasks.do.s("x").set(model="a") | setup.tasks.ordinary.s())()
    dead_letters(setup, 1)
    assert setup.app.AsyncResult(last.id).state == "FAILURE"
    flag("broken-a").unlink(), flag("slow-a").touch()
    assert setup.celery("gpu", "dead", "retry", "--all").returncode == 0
    assert setup.app.AsyncResult(last.id).state == "PENDING"
    flag("load-a").touch()
    assert get(setup.app.AsyncResult(last.id)) == ["ordinary", "a/x"]


@pytest.mark.slow
def test_a_task_far_slower_than_usual_is_flagged(launch):
    setup = launch("lab", *LANES, env={"CELERY_GPU_LEASE": "3s"})
    result = setup.tasks.quick.delay("wait:never")
    setup.worker.wait_for_log(f"quick[{result.id}] is slow")
    assert residents(setup)["small"]["tasks"][0]["slow"]


@pytest.mark.slow
def test_a_card_that_takes_one_process_holds_one_runner_at_a_time(launch):
    setup = launch("lab", workers=0)
    setup.cards[0].set_exclusive_process()
    with setup.cards[0].allocate(1):
        for _ in range(2):
            setup.start_worker(*LANES)
        results = [setup.tasks.do.apply_async(model=model) for model in ("small", "a", "b") * 2]
        wait_until(lambda: "other processes hold" in str(celery_gpu.why(setup.app, results[0].id)))
    assert all_of(results) == ["small/hi", "a/hi", "b/hi"] * 2
    assert len(notes("loading")) == len(notes("loaded"))
