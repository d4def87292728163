"""Batches and chunks of short tasks: shared work, separate fates."""

import itertools
import time

import pytest
from celery import chord
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

from celery_gpu import BatchError
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, get, started

_gates = itertools.count()


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("lab", *LANES)


def together(setup, *signatures, messages=0):
    """Queue all of them behind a running task. Returns their results, and a way to list their batches."""
    gate, before = f"gate-{next(_gates)}", len(notes("batch"))
    setup.tasks.do.delay(f"wait:{gate}")
    started(f"wait:{gate}")
    results = [signature.delay() for signature in signatures]
    wait_until(lambda: depth(setup, "batch.small") == (messages or len(signatures)))
    flag(gate).touch()
    return results, lambda: [batch["words"] for batch in notes("batch")[before:]]


def test_what_is_queued_is_taken_together_up_to_the_batch_size(setup):
    words = [str(n) for n in range(11)]
    results, batches = together(setup, *map(setup.tasks.many.s, words))
    assert all_of(results) == [f"small/{word}" for word in words]
    assert batches() == [words[:8], words[8:]]


def test_items_share_a_batch_only_when_their_other_arguments_are_equal(setup):
    many = setup.tasks.many
    calls = [
        many.s("a", suffix="!"),
        many.s("b"),
        setup.tasks.do.s("c"),
        many.s(words="d", suffix="!"),
        many.s("e"),
    ]
    results, batches = together(setup, *calls)
    assert all_of(results) == ["small/a!", "small/b", "small/c", "small/d!", "small/e"]
    assert batches() == [["a", "d"], ["b", "e"]]


def test_a_returned_exception_fails_its_own_item(setup):
    results, batches = together(setup, *map(setup.tasks.many.s, ["x", "bad", "y"]))
    assert [repr(result) for result in all_of(results)] == ["'small/x'", "KeyError('bad')", "'small/y'"]
    assert len(batches()) == 1


def test_a_batch_that_raises_is_split_until_the_bad_item_fails_alone(setup):
    results, batches = together(setup, *map(setup.tasks.many.s, ["w", "x", "raise:me", "z"]))
    assert [str(result) for result in all_of(results)] == ["small/w", "small/x", "me", "small/z"]
    assert batches() == [["w", "x", "raise:me", "z"], ["w", "x"], ["raise:me", "z"], ["raise:me"], ["z"]]


def test_too_few_results_are_an_error_and_never_a_shifted_answer(setup):
    results, _ = together(setup, *map(setup.tasks.many.s, ["short", "x", "y"]))
    for result in results:
        with pytest.raises(BatchError, match="given 3 items and returned 2"):
            get(result)


def test_a_retry_is_for_its_own_item_only(setup):
    results, batches = together(setup, *map(setup.tasks.many.s, ["retry:item", "p", "q"]))
    assert all_of(results) == ["small/retry:item", "small/p", "small/q"]
    assert batches().count(["retry:item"]) == 2


def test_each_item_keeps_its_own_chain_and_chord(setup):
    lab = setup.tasks
    calls = [lab.many.s("m") | lab.ordinary.s(), chord([lab.many.s("n"), lab.many.s("o")], lab.ordinary.s())]
    results, batches = together(setup, *calls, messages=3)
    assert all_of(results) == [["ordinary", "small/m"], ["ordinary", ["small/n", "small/o"]]]
    assert batches() == [["m", "n", "o"]]


def test_terminating_one_item_lets_the_others_finish(setup):
    results, _ = together(setup, *map(setup.tasks.many.s, ["wait:forever", "mate"]))
    started("wait:forever")
    results[0].revoke(terminate=True)
    assert get(results[1]) == "small/mate"
    with pytest.raises(TaskRevokedError):
        get(results[0])


@pytest.mark.parametrize(
    ("limit", "error"), [("time_limit", TimeLimitExceeded), ("soft_time_limit", SoftTimeLimitExceeded)]
)
def test_only_the_item_that_hangs_meets_its_time_limit(setup, limit, error):
    results, _ = together(
        setup, *(setup.tasks.many.s(word).set(**{limit: 0.5}) for word in ("j", "wait:no", "k"))
    )
    assert [type(result) for result in all_of(results)] == [str, error, str]


def test_batch_wait_holds_a_short_batch_until_it_is_full_or_due(setup):
    patient = setup.tasks.patient
    results = [patient.delay("one")]
    wait_until(lambda: "batch_wait" in str(setup.app.control.broadcast("gpu_status", reply=True, limit=1)))
    results += [patient.delay("two"), patient.delay("three")]
    all_of(results)
    assert notes("batch", words=["one", "two", "three"])
    sent = time.time()
    assert get(patient.delay("lone")) == "small/lone"
    assert started("lone")["at"] >= sent + 1.4


@pytest.mark.slow
def test_thousands_of_short_tasks_each_run_once_with_their_own_result(setup):
    results = [setup.tasks.whatever.delay(n) for n in range(1500)]
    assert all_of(results) == list(range(1500))


@pytest.mark.slow
def test_a_short_task_that_turns_out_long_holds_up_neither_earlier_results_nor_later_messages(launch):
    setup = launch("lab", workers=0)
    words = [*range(200), "wait:long", *range(200, 220)]
    results = [setup.tasks.do.delay(word) for word in words]
    setup.start_worker(*LANES)
    started("wait:long")
    assert all_of(results[:200]) == [f"small/{n}" for n in range(200)]
    wait_until(lambda: depth(setup, "batch.small") == 20)
    flag("long").touch()
    all_of(results)
    assert [run["word"] for run in notes("run")] == words
