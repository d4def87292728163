import math

import pytest

from celery_gpu.units import GIB

from .bench import Bench, key


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (["batch.a", "interactive.b", "realtime.c"], "run realtime.c"),
        (["batch.a", "interactive.b"], "run interactive.b"),
        (["batch.b", "batch.a"], "run batch.b"),
    ],
)
def test_the_highest_lane_runs_first_and_then_the_longest_wait(sent, expected):
    bench = Bench(24, a=4, b=4, c=4)
    bench.place("a", "b", "c")
    for queue in sent:
        bench.send(queue)
        bench.now += 1
    assert bench.next() == expected


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ("realtime.b", "run realtime.b"),
        ("interactive.b", "wait"),
        ("batch.b", "wait"),
        ("realtime.a", "wait"),
    ],
)
def test_only_a_higher_lane_in_another_runner_starts_beside_a_task(sent, expected):
    bench = Bench(24, a=4, b=4)
    bench.place("a", "b")
    bench.start("interactive.a")
    bench.send(sent)
    assert bench.next() == expected


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (4, "load new"),  # 24 - 2 - 8 - 10 = 4 are free
        (6, "load new -a"),
        (12, "load new -b"),  # 4 + 2 is too little, and 4 + 8 needs no help
        (24, "load new -a -b -c"),
        (25, "wait"),
    ],
)
def test_no_more_is_evicted_than_needed_least_recently_used_first(size, expected):
    bench = Bench(24, a=2, b=8, c=10, new=size)
    bench.place("a", "b", "c")
    for model in "abc":
        bench.use(f"batch.{model}")
    bench.send("realtime.new")
    assert bench.next() == expected


def test_a_popular_model_outlasts_one_used_once_since():
    bench = Bench(16, a=8, b=8, new=8)
    bench.place("a", "b")
    bench.use("batch.a", 10)
    bench.use("batch.b")
    bench.send("realtime.new")
    assert bench.next() == "load new -b"


def test_a_model_that_lately_served_a_higher_lane_is_evicted_last():
    bench = Bench(16, a=8, b=8, new=8)
    bench.place("a", "b")
    bench.use("realtime.a")
    bench.use("batch.b", 30)
    bench.now += 60
    bench.send("batch.new")
    assert bench.next() == "load new -b"


@pytest.mark.parametrize(("lane", "expected"), [("batch", "run batch.a"), ("interactive", "load b -a")])
def test_a_model_with_queued_work_gives_way_only_to_a_higher_lane(lane, expected):
    bench = Bench(10, a=8, b=8)
    bench.place("a")
    bench.send(f"{lane}.b")
    bench.send("batch.a")
    assert bench.next() == expected


def test_a_model_with_queued_work_stays_for_as_long_as_it_took_to_load():
    bench = Bench(10, a=8, b=8)
    bench.place("a", takes=10)
    bench.now -= 1
    bench.send("batch.a")
    bench.send("realtime.b")
    assert bench.next() == "run batch.a"
    bench.now += 1
    assert bench.next() == "load b -a"


def test_the_largest_resident_is_drained_first_while_a_load_lacks_memory():
    bench = Bench(24, small=4, large=16, new=16)
    bench.place("small", "large")
    bench.send("batch.small")
    bench.now += 1
    bench.send("batch.large")
    assert bench.next() == "run batch.small"
    bench.send("batch.new")
    assert bench.next() == "run batch.large"


def test_a_model_that_has_no_room_does_not_block_a_smaller_one():
    bench = Bench(24, a=16, small=4, **{f"big{i}": 16 for i in range(100)})
    bench.place("a")
    for queue in ["batch.a", *(f"batch.big{i}" for i in range(100)), "batch.small"]:
        bench.send(queue)
    assert bench.next() == "load small"


@pytest.mark.parametrize(("left", "expected"), [(5, "wait"), (500, "load small")])
def test_only_work_that_ends_before_the_blocker_passes_a_hold(left, expected):
    bench = Bench(24, a=10, big=24, small=4)
    bench.place("small", "a")
    bench.use("batch.small")
    bench.remove("small")
    bench.start("batch.a", expected=left)
    bench.send("realtime.big")
    bench.send("interactive.small")
    assert bench.next() == expected


def test_a_load_overlaps_compute_and_its_claimed_message_runs_though_the_queue_is_empty():
    bench = Bench(24, a=8, b=8, big=24)
    bench.place("a")
    bench.start("batch.a", expected=1)
    bench.send("batch.b")
    assert bench.begin_load().queue == key("batch.b")
    bench.finish("batch.a")
    bench.move("b", "idle")
    bench.send("realtime.big")
    assert bench.next() == "run batch.b"
    bench.scheduler.run_dropped(bench.resident("b"), bench.now)
    assert bench.next() == "load big -a -b"


@pytest.mark.parametrize("expected", [None, 3600])
def test_no_message_is_claimed_behind_a_task_that_may_be_long(expected):
    bench = Bench(24, a=8, b=8)
    bench.place("a")
    bench.start("batch.a", expected=expected)
    bench.send("batch.b")
    assert (bench.next(), bench.decide().queue) == ("load b", None)


@pytest.mark.parametrize(
    ("lane", "size", "after", "expected"),
    [
        ("realtime", 8, 1, "load b -a"),
        ("realtime", 8, 7, "load b"),  # too late to abort an 8 s load, but it fits beside it
        ("realtime", 20, 7, "wait"),
        ("interactive", 8, 1, "wait"),
    ],
)
def test_only_the_top_lane_aborts_a_load(lane, size, after, expected):
    bench = Bench(24, a=8, b=size)
    bench.send("batch.a")
    bench.begin_load()
    bench.now += after
    bench.send(f"{lane}.b")
    assert bench.next() == expected


def test_a_load_is_aborted_twice_at_most():
    bench = Bench(10, a=8, b=8)
    answers = []
    for _ in range(3):
        bench.send("batch.a")
        bench.begin_load()
        bench.send("realtime.b")
        answers.append(bench.next())
        bench.send("realtime.b", -1)
        bench.remove("a")
    assert answers == ["load b -a", "load b -a", "wait"]


@pytest.mark.parametrize(
    ("sent", "options", "expected"),
    [
        ("realtime.b", {"preemptible": True}, "load b -a"),
        ("realtime.a", {"preemptible": True}, "evict a"),
        ("realtime.a", {"preemptible": True, "expected": 100}, "evict a"),
        ("realtime.a", {"preemptible": True, "expected": 5}, "wait"),  # a reload takes 10 s
        ("batch.b", {"preemptible": True}, "wait"),
        ("realtime.b", {}, "wait"),
    ],
)
def test_a_task_is_preempted_only_if_it_allows_that_and_a_higher_lane_gains(sent, options, expected):
    bench = Bench(10, a=8, b=8)
    bench.place("a")
    bench.start("batch.a", **options)
    bench.send(sent)
    assert bench.next() == expected


@pytest.mark.parametrize(
    ("served", "lane", "expected"),
    [
        ("batch", "batch", "wait"),
        ("realtime", "batch", "wait"),
        ("batch", "interactive", "load b -a"),
        ("realtime", "realtime", "load b -a"),
    ],
)
def test_a_swap_is_put_off_for_a_model_in_steady_use_but_never_for_a_lower_lane(served, lane, expected):
    bench = Bench(10, a=8, b=8)
    bench.place("a")
    bench.use(f"{served}.a", 50)
    bench.send(f"{lane}.b")
    assert bench.next() == expected


def test_a_tiny_models_load_does_not_make_an_unknown_one_look_endless():
    bench = Bench(10, tiny=1 / 128, a=8, b=8)
    bench.place("tiny", "a", takes=0.2)
    bench.use("batch.a")
    bench.send("batch.b")
    assert bench.scheduler.wake_at(bench.now) - bench.now < 1


def test_a_swap_goes_ahead_once_the_victim_has_fallen_quiet():
    bench = Bench(10, a=8, b=8)
    bench.place("a")
    bench.use("realtime.a", 500)
    bench.send("batch.b")
    wake = bench.scheduler.wake_at(bench.now)
    assert wake - bench.now == pytest.approx(19)  # two loads after the last arrival
    bench.now = wake
    assert bench.next() == "load b -a"


@pytest.mark.parametrize(
    ("options", "wake"),
    [({}, 600), ({"keep_alive": 5}, 5), ({"keep_alive": 0}, 0), ({"cache": False}, 0)],
)
def test_an_idle_model_is_evicted_after_its_keep_alive(options, wake):
    bench = Bench(24)
    bench.declare("a", 8, **options)
    bench.place("a")
    bench.use("batch.a")
    assert bench.scheduler.wake_at(bench.now) == bench.now + wake
    bench.now += wake
    assert bench.next() == "evict a"


@pytest.mark.parametrize("options", [{"keep_alive": math.inf}, {"pin": True}])
def test_a_worker_with_nothing_to_expire_never_wakes(options):
    bench = Bench(24)
    bench.declare("a", 8, **options)
    bench.place("a")
    assert bench.scheduler.wake_at(bench.now) is None


@pytest.mark.parametrize(("pin", "after_a_crash"), [(True, "load a"), (False, "wait")])
def test_a_preload_happens_once_with_no_claim_and_again_after_a_crash_if_pinned(pin, after_a_crash):
    bench = Bench(24)
    bench.declare("huge", 30, preload=True)
    bench.declare("a", 8, preload=True, pin=pin)
    assert bench.begin_load().queue is None
    bench.move("a", "idle")
    assert bench.next() == "wait"
    bench.remove("a")
    assert bench.next() == after_a_crash


def test_a_pinned_preload_that_fails_is_not_retried_at_once():
    bench = Bench(24)
    bench.declare("a", 8, preload=True, pin=True)
    bench.begin_load()
    bench.remove("a")
    assert bench.scheduler.wake_at(bench.now) == 1


def test_an_exclusive_model_takes_all_but_what_is_pinned_or_held_outside():
    bench = Bench(24, a=2, b=2)
    bench.declare("pinned", 4, pin=True)
    bench.declare("alone", 2, exclusive=True)
    bench.place("pinned", "a")
    bench.scheduler.set_outside("GPU 0", 3 * GIB)
    bench.send("batch.alone")
    load = bench.begin_load()
    assert (load.size, [each.name for each in load.evict]) == (17 * GIB, ["a"])
    bench.scheduler.set_outside("GPU 0", 0)
    bench.send("interactive.b")
    assert bench.next() == "wait"


def test_a_load_evicts_something_when_the_host_has_no_ram_for_another_runner():
    bench = Bench(24, a=2, b=2)
    bench.place("a")
    bench.scheduler.set_outside("GPU 0", 0, crowded="no RAM")
    bench.send("batch.b")
    assert bench.next() == "load b -a"


def test_memory_is_not_counted_as_free_until_its_runner_has_gone():
    bench = Bench(10, a=8, b=8)
    bench.place("a")
    bench.move("a", "evicting")
    bench.send("realtime.a")
    bench.send("realtime.b")
    assert bench.next() == "wait"
    bench.move("a", "gone")
    assert bench.next() == "load a"


@pytest.mark.parametrize(
    ("other", "expected"),
    [(None, True), ("batch.b", True), ("realtime.b", False), ("realtime.a", False), ("realtime.big", False)],
)
def test_short_tasks_go_on_until_something_better_waits(other, expected):
    bench = Bench(24, a=8, b=8, big=24)
    bench.place("a", "b")
    bench.start("interactive.a")
    bench.send("interactive.a", 1000)
    if other:
        bench.send(other)
    assert bench.scheduler.may_continue(bench.resident("a"), key("interactive.a"), bench.now) is expected


@pytest.mark.parametrize("how", ["arrives", "shrinks"])
def test_a_model_that_fits_is_found_in_a_lane_where_none_did(how):
    bench = Bench(24, busy=20, large=10, late=2 if how == "arrives" else 10)
    bench.place("busy")
    bench.start("batch.busy")
    bench.send("batch.busy")
    bench.send("batch.large")
    if how == "shrinks":
        bench.send("batch.late")
    assert bench.next() == "wait"
    if how == "shrinks":
        bench.declare("late", 2)
    else:
        bench.send("batch.late")
    assert bench.next() == "load late"
