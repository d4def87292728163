"""The other ways that people write and send tasks."""

import pickle
import signal

import pytest
from celery import Celery, xmap
from celery.exceptions import TimeLimitExceeded

from celery_gpu import BatchError, ConfigurationError
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, get, residents, started


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("habits", *LANES, "--disable-prefetch")


def queued_together(setup, gate, *signatures):
    setup.tasks.hold.delay(gate)
    started(gate)
    results = [signature.delay() for signature in signatures]
    wait_until(lambda: depth(setup, "batch.wrapped") == len(results))
    flag(gate).touch()
    return all_of(results)


@pytest.mark.parametrize("model", ["wrapped", "managed"])
def test_a_loader_that_yields_may_be_decorated(setup, model):
    assert get(setup.tasks.join.apply_async(model=model)) == model


def test_map_starmap_and_chunks_run_in_the_models_runner(setup):
    join = setup.tasks.join
    assert get(join.map("ab").delay()) == ["wrapped a", "wrapped b"]
    assert get(join.starmap([(1, 2)]).apply_async(model="managed")) == ["managed 1 2"]
    assert get(join.chunks(zip("abc"), 2).group()()) == [["wrapped a", "wrapped b"], ["wrapped c"]]
    assert get(setup.tasks.prefix.map([{"text": "x"}] * 9).delay()) == ["query: x"] * 9
    assert notes("run", word=["c"])[0]["pid"] == residents(setup)["wrapped"]["pid"]
    with pytest.raises(ConfigurationError, match="outside its runner"):
        xmap(join.s(), "ab").delay()


def test_a_chain_that_starts_with_an_ordinary_task_passes_its_model_on(setup):
    assert get((setup.tasks.plain.s() | setup.tasks.join.s()).apply_async(model="managed")) == "managed plain"


def test_a_split_batch_gets_its_items_as_they_were_sent(setup):
    results = queued_together(
        setup, "split", *(setup.tasks.prefix.s({"text": text}) for text in ("a", "b", None))
    )
    assert results[:2] == ["query: a", "query: b"]


def test_a_batch_never_mixes_tenants_but_does_mix_traces(setup):
    calls = [
        setup.tasks.prefix.s({"text": "x"}).set(headers={"tenant": tenant, "traceparent": str(index)})
        for index, tenant in enumerate("abab")
    ]
    queued_together(setup, "tenants", *calls)
    assert [(batch["tenant"], batch["size"]) for batch in notes("batch")[-2:]] == [("a", 2), ("b", 2)]


@pytest.mark.parametrize("kind", ["mapping", "columns"])
def test_what_only_looks_like_one_result_per_item_is_an_error(setup, kind):
    results = queued_together(setup, kind, *[setup.tasks.misshapen.s(kind)] * 2)
    assert [type(result) for result in results] == [BatchError] * 2


def test_pydantic_models_work_in_batches(setup):
    assert get(setup.tasks.shout.delay(setup.tasks.Document(text="hi"))) == {"text": "HI"}


def test_a_cuda_error_that_comes_with_the_result_replaces_the_runner(setup):
    get(setup.tasks.join.delay("before"))
    assert "device-side assert" in str(all_of([setup.tasks.late_error.delay()]))
    get(setup.tasks.join.delay("after"))
    assert started(["before"])["pid"] != started(["after"])["pid"]


def test_a_task_can_terminate_its_own_children(setup):
    assert get(setup.tasks.fork.delay()) == -signal.SIGTERM


def too_deep_for_pickle():
    """JSON takes less of the stack for each level, so it can still carry this."""
    deep, fits = [], True
    while fits:
        try:
            pickle.dumps(deep)
        except RecursionError:
            fits = False
        for _ in range(2000):
            deep = [deep]
    return deep


def test_time_limits_may_be_text_and_bad_messages_do_not_stop_the_worker(setup):
    with pytest.raises(TimeLimitExceeded):
        get(setup.tasks.hold.apply_async(["never"], time_limit="200ms"))
    deep = too_deep_for_pickle()
    with Celery(set_as_current=False) as stranger:
        bad = [stranger.send_task("join", queue="batch.wrapped", time_limit="soon")]
        bad.append(stranger.send_task("hold", [deep], queue="batch.wrapped", argsrepr="deep"))
        assert all(isinstance(outcome, Exception) for outcome in all_of(bad))
    assert get(setup.tasks.join.delay()) == "wrapped"


def test_a_base_class_keeps_its_early_acks_and_its_slow_handler_holds_nothing_up(setup):
    assert (setup.tasks.once.acks_late, setup.tasks.join.acks_late) == (False, True)
    setup.tasks.once.delay()
    wait_until(lambda: notes("handling"))
    assert get(setup.tasks.join.delay()) == "wrapped"
    flag("handled").touch()


def test_gpu_and_ordinary_tasks_never_wait_for_each_other(setup):
    held = setup.tasks.hold.delay("gpu")
    started("gpu")
    ordinary = [setup.tasks.plain.delay("ordinary") for _ in range(6)]
    started("ordinary")
    flag("gpu").touch()
    with Celery(set_as_current=False) as stranger:
        # One that Celery's own consumer was already waiting for may be stuck there; the next are not.
        results = [stranger.send_task("join", queue="realtime") for _ in range(2)]
        wait_until(lambda: any(result.ready() for result in results))
    flag("ordinary").touch()
    all_of([held, *ordinary])


def test_pool_restart_replaces_runners(setup):
    get(setup.tasks.join.delay())
    setup.app.control.pool_restart(reply=True, limit=1, timeout=30)
    wait_until(lambda: not residents(setup))
    assert get(setup.tasks.join.delay()) == "wrapped"


@pytest.mark.slow
def test_purging_covers_the_lanes(launch):
    setup = launch("habits", workers=0)
    for lane in ("realtime", "interactive", "batch"):
        setup.tasks.join.apply_async(lane=lane)
    assert "Purged 1 message" in setup.celery("purge", "-f", "-Q", "batch").stdout
    assert "Purged 1 message" in setup.celery("purge", "-f", "-X", "realtime").stdout
    assert [setup.app.control.purge(), depth(setup, "realtime.wrapped")] == [1, 0]
