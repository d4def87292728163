"""The short chaos runs, and that their judge excuses only the repeats that a fault accounts for."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from .chaos import faults
from .chaos.judge import OWN_CONNECTION, OWN_PROCESS, SENT_AGAIN, Judge
from .chaos.workload import Step, make_jobs

FIRST = Step("first", "a", "batch")
SECOND = Step("second", "a", "batch", after=[FIRST])


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
@pytest.mark.parametrize("what", ["storm", "soak"])
def test_a_short_run_loses_and_leaks_nothing(what, broker):
    command = [sys.executable, "-m", "tests.chaos", what, "--short", "--broker", broker]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_seed_fixes_the_tasks_and_the_faults():
    first, second = ((make_jobs(500, rng), faults.plan(11, rng)) for rng in map(random.Random, (7, 7)))
    assert first == second
    assert sum(map(len, first[0])) == 500
    assert {kind for kind, *_ in first[1]} == faults.KINDS.keys()


def span(events, id, pid, since, until):
    common = {"keys": [f"{id}/0"], "pid": pid, "worker": f"worker-{pid}" if pid else None}
    return [{"event": event, "at": at, **common} for event, at in zip(events, (since, until), strict=True)]


def run(id, pid, since, until):
    return span(("run", "ran"), id, pid, since, until)


def send(id, pid, since, until):
    return span(("send", "sent"), id, pid, since, until)


def fault(kind, since, until=None, **victim):
    return {"event": "fault", "kind": kind, "since": since, "until": until or since, **victim}


def verdict(*journal, rabbitmq=False):
    causes, unexplained = Judge(journal, claims_need_connection=rabbitmq).repeats([FIRST, SECOND])
    return [*causes.elements(), *unexplained]


TWICE = [*send("first", 0, 1, 2), *run("first", 1, 10, 11), *run("first", 2, 60, 61)]


@pytest.mark.parametrize(
    ("struck", "expected"),
    [
        ([], "first/0"),
        ([fault("kill runner", 10.5, runners=[1])], OWN_PROCESS),
        ([fault("kill runner", 10.5, runners=[3])], "first/0"),
        ([fault("kill runner", 60.5, runners=[2])], "first/0"),
        ([fault("kill worker", 11.5, worker="worker-1")], OWN_PROCESS),
        ([fault("kill worker", 13, worker="worker-1")], "first/0"),
        ([fault("freeze runner", 10.5, 40, runners=[1])], "first/0"),
        ([fault("freeze worker", 10.5, 14, worker="worker-1")], "first/0"),
        ([fault("freeze worker", 9.9, 30, worker="worker-1")], OWN_PROCESS),
        ([fault("restart broker", 10.5, 20, broker=True)], "first/0"),
        (
            [fault("restart broker", 10.5, 20, broker=True), fault("kill worker", 19, worker="worker-1")],
            OWN_PROCESS,
        ),
        ([fault("fill redis", 10.5, 30, full=True)], "first/0"),
        (
            [fault("fill redis", 10.5, 20, full=True), fault("kill worker", 19, worker="worker-1")],
            OWN_PROCESS,
        ),
        (
            [fault(kind, 9, 30) for kind in ("rolling deploy", "leaking model", "malformed messages")],
            "first/0",
        ),
        ([fault("restart broker", 1.5, 1.8, broker=True)], OWN_CONNECTION),
    ],
)
def test_a_repeat_needs_a_fault_that_hit_its_own_run_before_the_ack(struck, expected):
    assert verdict(*TWICE, *struck) == [expected]


def test_a_broker_restart_excuses_a_running_task_only_where_claims_need_the_connection():
    assert verdict(*TWICE, fault("restart broker", 10.5, 20, broker=True), rabbitmq=True) == [OWN_CONNECTION]
    assert verdict(*TWICE, fault("restart broker", 15, 20, broker=True), rabbitmq=True) == ["first/0"]


def test_one_fault_excuses_one_repeat():
    journal = [*TWICE, *run("first", 3, 70, 71), fault("kill runner", 10.5, runners=[1])]
    assert verdict(*journal) == [OWN_PROCESS, "first/0"]


def test_the_next_step_may_repeat_only_if_it_was_sent_again():
    journal = [*TWICE, fault("kill runner", 11.5, runners=[1]), *send("second", 2, 61, 62)]
    journal += [*run("second", 2, 70, 71), *run("second", 2, 80, 81)]
    assert verdict(*journal) == [OWN_PROCESS, "second/0"]
    assert verdict(*journal, *send("second", 1, 11, 11.1)) == [OWN_PROCESS, SENT_AGAIN]


def test_a_task_is_exhausted_only_by_three_kills_of_its_own_models_runners():
    loads = [{"event": "loading", "pid": pid, "model": model} for pid, model in enumerate("aaba")]
    kills = [fault("kill runner", 10 + pid, runners=[pid]) for pid in range(4)]
    judge = Judge([*send("first", 0, 1, 2), *loads, *kills], claims_need_connection=False)
    assert [judge.was_exhausted(FIRST, died_at) for died_at in (12.5, 13.5)] == [False, True]


@pytest.mark.parametrize(("card", "at", "excused"), [("0", 11, 1), ("1", 11, 0), ("0", 9, 0), ("0", 20, 0)])
def test_a_load_may_find_its_card_full_only_just_after_a_leak_there(card, at, excused):
    leak = {"event": "take", "purpose": "leak", "card": "0", "at": 10}
    load = {"event": "refused", "purpose": "load", "card": card, "at": at}
    assert Judge([leak, load], claims_need_connection=False).refusals_by_leaks() == excused
