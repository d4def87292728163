"""Workers, networks and brokers that fail. Those with no `lease=` have the default settings."""

import os
import signal
import time

import pytest
from celery.exceptions import WorkerLostError

from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from .support import nothing_is_left, runs, waiting

slow = pytest.mark.slow
# For what concerns only the connection.
one_queue_type = pytest.mark.parametrize("broker", ["redis", "classic"], indirect=True)
TASK = "wait:go"


def begin(setup):
    """A task runs on the first worker, while a second stands by."""
    result = setup.tasks.do.delay(TASK)
    wait_until(lambda: runs(TASK))
    setup.start_worker()
    assert setup.tasks.do.apply_async(["b"], model="b").get(timeout=30) == "b/b"
    return result


def is_loaded_still(setup):
    """The runner that first began the task lives."""
    return notes("run", word=TASK)[0]["pid"] in [process.pid for process in setup.workers[0].descendants()]


def finish(result):
    flag("go").touch()
    assert result.get(timeout=60) == f"a/{TASK}"


@slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_workers_task_runs_elsewhere_within_20_seconds(start, number):
    setup = start()
    result = begin(setup)
    setup.workers[0].signal(number)
    wait_until(lambda: len(runs(TASK)) == 2, timeout=20)
    assert runs(TASK) == ["worker1@test", "worker2@test"]
    finish(result)


@pytest.mark.slow
def test_a_worker_back_from_a_lost_lease_stops_that_work_and_cannot_ack_it(start):
    setup = start(lease=2)
    result = begin(setup)
    first, second = setup.workers
    first.signal(signal.SIGSTOP)
    wait_until(lambda: len(runs(TASK)) == 2)
    first.signal(signal.SIGCONT)
    first.wait_for_log("out of touch for longer than its lease")
    wait_until(lambda: not is_loaded_still(setup))
    # Had the first acked or released the second's claim, the task would not now move exactly once.
    second.kill()
    wait_until(lambda: len(runs(TASK)) == 3)
    finish(result)
    assert [entry["worker"] for entry in notes("done", word=TASK)] == ["worker1@test"]
    assert nothing_is_left(setup)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=slow)], ids=["killed", "frozen"]
)
@pytest.mark.slow
def test_a_task_that_acks_early_fails_once_when_its_worker_is_lost(start, number):
    setup = start(lease=2)
    assert setup.tasks.once.delay().get(timeout=30) == "a/hi"
    result = setup.tasks.once.apply_async([TASK], link_error=setup.tasks.do.si("errback"))
    wait_until(lambda: runs(TASK))
    first, _ = setup.worker, setup.start_worker()
    first.signal(number)
    with pytest.raises(WorkerLostError, match="never runs twice"):
        result.get(timeout=30)
    if number == signal.SIGSTOP:
        first.signal(signal.SIGCONT)
        first.wait_for_log("out of touch for longer than its lease")
    wait_until(lambda: runs("errback"))
    assert nothing_is_left(setup)
    assert [len(runs(word)) for word in ("hi", TASK, "errback")] == [1, 1, 1]
    with setup.store() as store:
        assert [letter.id for letter in store.dead_letters()] == [result.id]


@slow
def test_a_task_that_acks_early_still_runs_if_it_was_only_claimed(start):
    setup = start(workers=0, lease=2)
    result = setup.tasks.once.delay("handler:go")  # in a handler, before its start
    setup.start_worker()
    wait_until(lambda: notes("handler"))
    setup.worker.kill()
    flag("go").touch()
    setup.start_worker()
    assert result.get(timeout=30) == "a/handler:go"


@slow
@pytest.mark.parametrize(
    ("broker", "cut"), [("redis", "reset"), ("classic", "reset"), ("classic", "stall")], indirect=["broker"]
)
def test_a_task_that_acks_early_does_not_start_while_the_broker_cannot_be_told(start, proxy, cut):
    setup = start(workers=0, lease=2)
    first = setup.start_worker(env=proxy.env)
    assert setup.tasks.once.delay().get(timeout=30) == "a/hi"
    result = setup.tasks.once.delay("handler:go")
    wait_until(lambda: notes("handler"))
    getattr(proxy, cut)()
    if cut == "reset":
        first.wait_for_log("Running GPU tasks go on")
    flag("go").touch()
    setup.start_worker()
    assert result.get(timeout=30) == "a/handler:go"
    assert runs("handler:go") == ["worker2@test"]


@slow
@one_queue_type
def test_a_task_that_acks_early_still_runs_if_it_is_taken_back_before_its_start(start):
    setup = start(lease=2)
    assert setup.tasks.once.delay().get(timeout=30) == "a/hi"
    inspect = setup.app.control.inspect(limit=1, timeout=30)
    wait_until(lambda: not any(inspect.active().values()))
    os.kill(runner := notes("run")[0]["pid"], signal.SIGSTOP)
    result = setup.tasks.once.delay("later")
    wait_until(lambda: any(inspect.active().values()))
    os.kill(runner, signal.SIGKILL)
    assert (result.get(timeout=30), len(runs("later"))) == ("a/later", 1)


@slow
def test_a_task_is_given_up_when_it_has_lost_too_many_workers(start):
    setup = start(workers=0, lease=2, env={"CELERY_GPU_MAX_WORKERS_LOST": "3"})
    result = setup.tasks.do.delay(TASK)
    for count in (1, 2, 3):
        worker = setup.start_worker()
        wait_until(lambda count=count: len(runs(TASK)) == count)
        worker.kill()
    setup.start_worker()
    with pytest.raises(WorkerLostError, match="lost 3 times"):
        result.get(timeout=30)
    assert len(runs(TASK)) == 3


@slow
@one_queue_type
def test_a_task_that_lasts_ten_visibility_timeouts_runs_once_beside_a_stock_worker(start):
    setup = start(lease=2, conf={"broker_transport_options": {"visibility_timeout": 1}})
    result = setup.tasks.do.delay("sleep:10")
    wait_until(lambda: runs("sleep:10"))
    setup.wait_until_ready(setup.start_worker(wait=False), setup.start_worker("-Q", "celery", wait=False))
    while not result.ready():
        # What a stock worker does when it starts, and every 100 seconds.
        with setup.app.connection_for_read() as connection:
            if qos := getattr(connection.default_channel, "qos", None):
                qos.restore_visible(interval=1)
        time.sleep(0.5)
    assert runs("sleep:10") == ["worker1@test"]
    assert nothing_is_left(setup)


@slow
@one_queue_type
def test_a_slow_handler_on_a_healthy_worker_costs_it_nothing(start):
    setup = start(workers=2, lease=2)
    assert setup.tasks.do.delay("dawdle:6").get(timeout=30) == "a/dawdle:6"
    assert len(runs("dawdle:6")) == 1
    assert not any("unavailable" in worker.log or "was lost" in worker.log for worker in setup.workers)


@pytest.mark.parametrize("ends_meanwhile", [pytest.param(False, marks=slow), True], ids=["running", "ended"])
@pytest.mark.slow
def test_a_broker_restart_neither_loses_nor_repeats_and_models_stay_loaded(start, broker, ends_meanwhile):
    setup = start()
    result = begin(setup)
    parked = setup.tasks.do.apply_async(["parked"], countdown=2, model="b")
    with setup.store() as store:
        wait_until(lambda: store.delayed() or parked.ready())
    queued = [setup.tasks.do.apply_async([f"q{n}"], lane="batch", model="tuned:later") for n in tune(setup)]
    broker.server.kill()
    for worker in setup.workers:
        worker.wait_for_log("Running GPU tasks go on")
    if ends_meanwhile:
        finish(result)
    broker.server.start()
    for worker in setup.workers:
        worker.wait_for_log("The broker is back")
    assert [each.get(timeout=60) for each in [parked, *queued]]
    finish(result)
    assert setup.tasks.do.delay("after").get(timeout=60) == "a/after"
    assert is_loaded_still(setup)
    assert nothing_is_left(setup)
    assert runs(TASK) == ["worker1@test"]
    assert [len(runs(word)) for word in ("b", "parked", "q0", "q1", "q2")] == [1] * 5


def tune(setup):
    (setup.folder / "tunes").mkdir()
    (setup.folder / "tunes" / "later").touch()
    return range(3)


@slow
def test_a_backlog_survives_a_broker_restart_in_order(start, broker):
    setup = start(workers=0)
    # Too long to be claimed ahead, since tasks that are given back may change places.
    words = [f"sleep:0.02{number:03}" for number in range(200)]
    results = [setup.tasks.do.delay(word) for word in words]
    broker.server.restart()
    wait_until(lambda: waiting(setup) == len(words))
    setup.start_worker(wait=False)
    results[-1].get(timeout=90)
    wait_until(lambda: len(notes("done")) >= len(words))
    assert [entry["word"] for entry in notes("run")] == words


@slow
@pytest.mark.parametrize(
    ("broker", "cut"),
    [("redis", "stall"), ("classic", "stall"), ("redis", "reset"), ("classic", "reset"), ("quorum", "reset")],
    indirect=["broker"],
)
def test_a_short_network_cut_neither_loses_nor_repeats(start, proxy, cut):
    setup = start(workers=0)
    setup.start_worker(env=proxy.env)
    result = begin(setup)
    getattr(proxy, cut)()
    time.sleep(2.5)  # the cut's length
    proxy.mend()
    time.sleep(2.5)  # RabbitMQ's workers would take the task over 4 s after a reset
    finish(result)
    assert is_loaded_still(setup)
    assert nothing_is_left(setup)
    assert runs(TASK) == ["worker1@test"]
