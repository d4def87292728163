"""What Celery users rely on works for GPU tasks."""

import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import ChordError, SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, events, get, is_alive, residents, started


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("lab", *LANES)


@pytest.fixture
def lab(setup):
    return setup.tasks


def test_a_task_gets_its_model_and_returns_its_result(lab):
    assert get(lab.do.delay("hi")) == "small/hi"


def test_a_failure_reaches_the_caller_with_its_traceback(lab):
    result = lab.do.delay("raise:no good")
    with pytest.raises(ValueError, match="no good"):
        get(result)
    assert "in act" in result.traceback


def test_lane_model_and_project_default_to_the_tasks_own(lab):
    assert get(lab.describe.delay()) == ["small", "interactive", "lab", "interactive.small"]


@pytest.mark.parametrize(("lane", "model"), [("realtime", "a"), (" RealTime ", " A ")])
def test_lane_model_and_project_can_be_chosen_per_call(lab, lane, model):
    result = lab.describe.apply_async(lane=lane, model=model, project="search")
    assert get(result) == ["a", "realtime", "search", "realtime.a"]


def test_a_later_step_of_a_chain_keeps_its_own_choices(lab):
    steps = lab.do.s("x") | lab.describe.si().set(lane="batch", model=lab.a) | lab.ordinary.s()
    assert get(steps()) == ["ordinary", ["a", "batch", "lab", "batch.a"]]


def test_chains_mix_gpu_batched_and_ordinary_tasks(lab):
    assert get(chain(lab.do.s("x"), lab.many.s(), lab.ordinary.s())()) == ["ordinary", "small/small/x"]


def test_a_group_takes_a_lane_for_all_its_members(lab):
    result = group(lab.describe.s(), lab.ordinary.s(1)).apply_async(lane="realtime")
    assert get(result) == [["small", "realtime", "lab", "realtime.small"], ["ordinary", 1]]


def test_a_chord_collects_results_in_order(lab):
    header = [task.s(str(n)) for n in range(10) for task in (lab.do, lab.many)]
    assert get(chord(header)(lab.whatever.s())) == [f"small/{n}" for n in range(10) for _ in "ab"]


def test_a_failure_in_a_chord_fails_its_body(lab):
    with pytest.raises(ChordError, match="boom"):
        get(lab.app.AsyncResult(chord([lab.do.s("x"), lab.do.s("raise:boom")])(lab.ordinary.s()).id))


def test_links_and_error_links_are_called(lab):
    lab.do.apply_async(["linked"], link=lab.do.s())
    failing = lab.do.apply_async(["raise:for the link"], link_error=lab.on_error.s())
    started("small/linked")
    wait_until(lambda: notes("errback", id=failing.id, error="ValueError('for the link')"))


@pytest.mark.parametrize("word", ["retry:once", "flaky:network"])
def test_a_retry_keeps_the_calls_model(lab, word):
    assert get(lab.do.apply_async([word], model="a", lane="realtime")) == f"a/{word}"
    assert [run["model"] for run in notes("run", word=word)] == ["a", "a"]


def test_a_countdown_waits_in_the_broker_and_holds_nothing_up(setup, lab):
    sent = time.time()
    later = lab.do.apply_async(["later"], countdown=1.5)
    at_eta = lab.do.apply_async(
        ["eta"], eta=datetime.now(timezone(timedelta(hours=5))) + timedelta(seconds=1.5)
    )
    never = lab.do.apply_async(["never"], countdown=3600)
    assert get(lab.do.delay("now")) == "small/now"
    assert all_of([later, at_eta]) == ["small/later", "small/eta"]
    assert min(started("later")["at"], started("eta")["at"]) >= sent + 1.5
    assert (setup.status()["scheduled"], never.state) == (1, "PENDING")


def test_an_expired_task_is_revoked_and_loads_nothing(lab):
    result = lab.do.apply_async(["stale"], model="c", expires=datetime.now(UTC) - timedelta(seconds=1))
    with pytest.raises(TaskRevokedError):
        get(result)
    assert not notes("loading", model="c")


def test_a_rate_limit_spaces_its_own_tasks_only(lab):
    get(lab.do.delay())  # so that no load counts as spacing
    sent = time.time()
    slow = [lab.limited.delay(f"limited {n}") for n in range(8)]
    get(lab.do.delay("passing"))
    all_of(slow)
    times = sorted(started(f"limited {n}")["at"] for n in range(8))
    assert times[-1] - sent >= 7 * 0.2
    assert started("passing")["at"] < times[-1]


def test_a_revoked_task_never_starts(setup, lab):
    blocker = lab.do.delay("wait:revoke")
    started("wait:revoke")
    doomed = lab.do.delay("revoked")
    doomed.revoke(wait=True, timeout=1)
    wait_until(lambda: doomed.state == "REVOKED")  # the worker may hear of it after that timeout
    flag("revoke").touch()
    all_of([blocker, lab.do.delay("after")])
    assert doomed.state == "REVOKED"
    assert not notes("run", word="revoked")


def test_terminate_ends_a_running_task_and_the_next_one_works(lab):
    result = lab.do.delay("wait:terminate")
    pid = started("wait:terminate")["pid"]
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        get(result)
    assert not is_alive(pid)
    assert get(lab.do.delay("next")) == "small/next"
    assert len(notes("run", word="wait:terminate")) == 1


def test_a_soft_time_limit_raises_in_the_task_and_keeps_the_model(setup, lab):
    assert get(lab.graceful.delay()) == "stopped in time"
    pid = residents(setup)["small"]["pid"]
    with pytest.raises(SoftTimeLimitExceeded):
        get(lab.do.apply_async(["wait:soft"], soft_time_limit=0.1))
    assert residents(setup)["small"]["pid"] == pid


def test_a_hard_time_limit_ends_the_runner_and_the_task_is_not_repeated(lab):
    with pytest.raises(TimeLimitExceeded):
        get(lab.do.apply_async(["wait:hard"], time_limit=0.5))
    assert get(lab.do.delay("next")) == "small/next"
    assert len(notes("run", word="wait:hard")) == 1


def test_time_limits_do_not_count_the_load(lab):
    flag("slow-b").touch()
    result = lab.do.apply_async(["x"], model="b", time_limit=1)
    wait_until(lambda: (loading := notes("loading", model="b")) and time.time() - loading[0]["at"] > 1.1)
    flag("load-b").touch()
    assert get(result) == "b/x"


@pytest.mark.parametrize("task", ["do", "many"])
def test_update_state_reaches_the_caller(lab, task):
    result = getattr(lab, task).delay(f"progress:{task}")
    wait_until(lambda: result.state == "PROGRESS")
    assert result.info == {"gate": task}
    flag(task).touch()
    assert get(result) == f"small/progress:{task}"


def test_numpy_values_come_back_plain_also_down_a_chain(lab):
    expected = {"vector": [0.0, 1.0, 2.0], "7": [True, [0.5]]}
    assert get(lab.arrays.delay()) == expected
    assert get((lab.arrays.s() | lab.ordinary.s())()) == ["ordinary", expected]


def test_ten_megabytes_go_both_ways(lab):
    text = "x" * 10_000_000
    assert get(lab.whatever.delay(text)) == text


def test_calls_inside_a_runner_reuse_its_model(lab):
    *results, pid = get(lab.nested.delay())
    assert results == ["small/inner", "small/inner", "small/eager"]
    assert len([load for load in notes("loaded", model="small") if load["pid"] == pid]) == 1


def test_logging_and_prints_reach_the_workers_log(setup, lab):
    result = lab.talk.delay()
    for line in (
        f"talk[{result.id}]: logged from a task",
        "printed from a task",
        f"talk[{result.id}] succeeded",
    ):
        setup.worker.wait_for_log(line)
    assert f"Task talk[{result.id}] received" in setup.worker.log


def test_events_can_be_switched_on_while_running(setup, lab):
    with events(setup.app) as seen:
        setup.app.control.enable_events(reply=True, limit=1, timeout=30)
        results = [lab.do.delay("x"), lab.many.delay("raise:x"), lab.do.delay("retry:for events")]

        def story(result):
            return [event["type"].removeprefix("task-") for event in seen if event.get("uuid") == result.id]

        wait_until(lambda: [len(story(result)) for result in results] == [3, 3, 6])
    assert story(results[0]) == ["received", "started", "succeeded"]
    assert story(results[1]) == ["received", "started", "failed"]
    assert story(results[2]) == ["received", "started", "retried", "received", "started", "succeeded"]


def test_inspect_answers_during_a_task_and_a_load(setup, lab):
    flag("slow-early").touch()
    # Beside a running task, whether a load claims its message depends on how long earlier tasks took.
    get(lab.do.delay())
    wait_until(lambda: {each["state"] for each in residents(setup).values()} == {"idle"})
    loading = lab.do.apply_async(model="early", lane="realtime")
    wait_until(lambda: notes("loading", model="early"))
    running = lab.do.delay("wait:inspect")
    started("wait:inspect")
    name = setup.worker.hostname()
    inspect = setup.app.control.inspect([name], timeout=30)
    assert inspect.ping() == {name: {"ok": "pong"}}
    assert [task["id"] for task in inspect.active()[name]] == [running.id]
    assert [task["id"] for task in inspect.reserved()[name]] == [loading.id]
    assert {"celery", "batch", "batch.small", "realtime.styled:photo"} <= {
        q["name"] for q in inspect.active_queues()[name]
    }
    flag("inspect").touch(), flag("load-early").touch()
    assert all_of([running, loading]) == ["small/wait:inspect", "early/hi"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"queue": "realtime"}, ["small", "realtime", "lab", "realtime.small"]),
        ({}, ["small", "interactive", "lab", "interactive.small"]),
        ({"queue": "batch", "model": "a", "compression": "gzip"}, ["a", "batch", "lab", "batch.a"]),
        ({"queue": "batch.a"}, ["a", "batch", None, "batch.a"]),
    ],
)
@pytest.mark.parametrize("protocol", [1, 2])
def test_a_program_without_the_tasks_code_can_send_it(setup, options, expected, protocol):
    with Celery(set_as_current=False, task_protocol=protocol) as stranger:
        assert get(stranger.send_task("describe", **options)) == expected


def test_a_stranger_who_names_an_unknown_model_is_told(setup):
    with Celery(set_as_current=False) as stranger, pytest.raises(Exception, match="no model 'nope'"):
        get(stranger.send_task("do", queue="batch", headers={"gpu_model": "nope"}))


def test_an_ordinary_task_in_a_queue_named_like_a_lane_runs_as_before(lab):
    assert get(lab.ordinary.apply_async([1], queue="batch")) == ["ordinary", 1]


def test_lanes_can_be_cancelled_and_added_while_running(setup, lab):
    control = {"reply": True, "limit": 1, "timeout": 30}
    setup.app.control.cancel_consumer("realtime", **control)
    wait_until(lambda: "realtime" not in setup.status()["workers"][0]["queues"])
    result = lab.do.apply_async(["paused"], lane="realtime")
    get(lab.do.delay("other lane"))
    assert depth(setup, "realtime.small") == 1
    setup.app.control.add_consumer("realtime", **control)
    assert get(result) == "small/paused"
