"""Who gives way to a waiter in the ledger's line, and when a load or a task stops holding its device."""

import math
from dataclasses import replace

import pytest

from celery_gpu.scheduling.give_way import Asker, Holder, choose

from .bench import Bench

IDLE = Holder(size=3, rank=math.inf, ready_at=0, load_seconds=10, used_at=0)


@pytest.mark.parametrize(
    ("rank", "asker", "from_when"),
    [
        (math.inf, Asker(2, since=4), 0),
        (2, Asker(1, since=4), 10),  # once it has been there for its load time
        (1, Asker(1, since=4), 54),  # five load times after the waiter came
        (0, Asker(1, since=4), math.inf),
        (1, Asker(1, since=4, nested=True), 0),
        (0, Asker(1, since=4, nested=True), math.inf),
        (0, None, 0),
    ],
)
def test_a_model_with_waiting_work_gives_way_by_rank_and_turn(rank, asker, from_when):
    times = [0, 9, 10, 53, 54, 1000]
    holders = {"m": replace(IDLE, rank=rank)}
    assert [now for now in times if choose(holders, asker, 1, now)] == [t for t in times if t >= from_when]


def test_no_more_are_chosen_than_needed_and_the_cheapest_first():
    holders = {
        "wanted": replace(IDLE, rank=2),
        "busy": replace(IDLE, running_since=100),
        "recent": replace(IDLE, used_at=50),
        "old": IDLE,
    }
    assert choose(holders, Asker(0, 0), 6, 100) == ["old", "recent"]
    assert choose(holders, Asker(0, 0), 99, 100) == ["old", "recent", "busy", "wanted"]


def test_a_task_that_waits_is_never_counted_on_to_end():
    caller = replace(IDLE, running_since=0, blocked=True, asked=True)
    holders = {"caller": caller, "claimed": replace(IDLE, rank=2, claimed=True)}
    assert choose(holders, Asker(2, 0, nested=True), 3, 100) == ["claimed"]
    assert choose(holders, Asker(0, 0), 3, 100) == []


def test_a_stalled_load_stops_taking_turns_and_gives_its_memory_to_a_starving_queue():
    bench = Bench(24, warm=1, hung=10, small=1, large=20)
    bench.place("warm", takes=1)
    bench.send("realtime.hung")
    bench.begin_load()
    bench.send("realtime.small")
    assert bench.next() == "wait"
    bench.now += 31  # three times the 10 s that its size suggests
    assert bench.next() == "load small"
    bench.send("realtime.small", -1)
    bench.send("realtime.large")
    assert bench.next() == "wait"
    bench.now += 30
    assert bench.next() == "load large -hung"


def test_a_task_gives_up_its_turn_when_it_waits_or_has_starved_a_queue():
    bench = Bench(24, first=1, second=1)
    bench.place("first", "second")
    bench.start("interactive.first")
    bench.send("interactive.second")
    assert bench.next() == "wait"
    bench.scheduler.run_waits(bench.resident("first"), True)
    assert bench.next() == "run interactive.second"
    bench.scheduler.run_waits(bench.resident("first"), False)
    assert bench.scheduler.wake_at(bench.now) == bench.now + 120
    bench.now += 120
    assert bench.next() == "run interactive.second"


@pytest.mark.parametrize(
    ("rank", "lacking", "chosen"),
    [(math.inf, 5, ["awake"]), (math.inf, 6, ["awake", "asleep"]), (0, 5, []), (0, 1, ["asleep"])],
)
def test_a_sleeping_server_gives_way_last_and_only_if_that_is_enough(rank, lacking, chosen):
    holders = {"asleep": Holder(1, math.inf, 0, 1, 0, asleep=True), "awake": Holder(5, rank, 0, 1, 9)}
    assert choose(holders, Asker(1, 10), lacking, 10) == chosen
