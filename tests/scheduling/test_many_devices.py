import json

import pytest

from .bench import Bench, key


def test_a_first_copy_goes_where_it_displaces_least():
    bench = Bench(10, 10, hot=8, cold=8, new=8)
    bench.place("hot")
    bench.place("cold", device="GPU 1")
    bench.use("batch.hot", 20)
    bench.send("realtime.new")
    assert (bench.next(), bench.decide().device) == ("load new -cold", "GPU 1")


def test_a_worker_that_is_late_to_decide_still_picks_its_best_device():
    bench = Bench(8, 8, big=7, new=3)
    bench.place("big")
    bench.use("batch.big")
    bench.send("batch.new")
    bench.now += 5
    assert (bench.next(), bench.decide().device) == ("load new", "GPU 1")


def test_a_spare_copy_is_evicted_before_a_last_one():
    bench, peer = Bench(16, spare=8, last=8, new=8), Bench(8, spare=8)
    bench.place("last", "spare")
    bench.use("batch.last")
    bench.use("batch.spare", 5)
    peer.place("spare")
    bench.hear(peer)
    bench.send("realtime.new")
    assert bench.next() == "load new -spare"


@pytest.fixture
def pair():
    """An empty worker, and a peer that loaded `a` in 10 s and runs it in 1 s."""
    bench, peer = Bench(24, a=8), Bench(24, a=8)
    peer.place("a")
    peer.use("batch.a")
    return bench, peer


@pytest.mark.parametrize(("depth", "expected"), [(10, "wait"), (11, "load a")])  # the peer starts one at once
def test_a_peers_model_is_copied_only_for_as_much_work_as_the_load(pair, depth, expected):
    bench, peer = pair
    bench.hear(peer)
    bench.send("batch.a", depth)
    assert bench.next() == expected


def test_a_frozen_peers_model_is_copied_with_no_claim_when_the_queue_stands_still(pair):
    bench, peer = pair
    bench.hear(peer)
    bench.send("batch.a")
    assert bench.why("batch.a") == "a is about to run on GPU 0 of peer."
    bench.now = bench.scheduler.wake_at(bench.now)
    assert (bench.now, bench.next(), bench.decide().queue) == (1, "load a", None)


def test_a_peer_that_does_not_serve_the_queue_is_not_waited_for(pair):
    bench, peer = pair
    bench.hear(peer, serves=lambda queue: queue.lane == "realtime")
    bench.send("batch.a")
    assert bench.decide().queue == key("batch.a")


def test_a_peer_that_has_gone_is_not_waited_for(pair):
    bench, peer = pair
    bench.hear(peer)
    bench.send("batch.a")
    bench.scheduler.set_peer("peer", None, bench.now)
    assert bench.decide().queue == key("batch.a")


def test_a_load_is_left_to_a_better_peer_only_for_a_moment():
    bench, peer = Bench(10, a=8, b=8), Bench(10, a=8, b=8)
    bench.place("a")
    bench.use("batch.a", 5)
    bench.hear(peer)
    bench.send("realtime.b")
    assert bench.next() == "wait"
    bench.now += 0.05
    assert bench.next() == "load b -a"


def test_a_refused_load_is_proposed_again_after_a_pause():
    bench = Bench(24, a=8)
    bench.send("batch.a")
    bench.scheduler.load_refused("a", bench.now)
    assert bench.next() == "wait"
    bench.now = bench.scheduler.wake_at(bench.now)
    assert bench.next() == "load a"


@pytest.mark.parametrize(("uses", "expected"), [(1, "wait"), (200, "load a")])
def test_an_idle_device_is_warmed_only_with_a_model_in_demand(uses, expected):
    bench = Bench(24, 24, a=8)
    bench.place("a")
    bench.use("batch.a", uses)
    assert bench.next() == expected


def test_a_summary_is_plain_json_and_holds_no_absolute_time(pair):
    _, peer = pair
    late = Bench(24, a=8)
    late.now = 4096.0
    late.place("a")
    late.use("batch.a")
    assert json.dumps(late.scheduler.summary(late.now), allow_nan=False) == json.dumps(
        peer.scheduler.summary(peer.now)
    )


def test_very_short_tasks_do_not_change_the_summary(pair):
    _, peer = pair
    peer.use("realtime.a", 50, takes=0.001)
    peer.scheduler.summary(peer.now)
    version = peer.scheduler.summary_version
    peer.use("realtime.a", 50, takes=0.001)
    assert peer.scheduler.summary_version == version


def test_a_load_that_waited_for_its_files_still_goes_to_the_best_device():
    bench = Bench(10, 10, old=8, new=8)
    bench.place("old")
    bench.use("batch.old")
    for reason in ("it is being read into RAM", ""):
        bench.now += 5
        for device in bench.devices:
            bench.scheduler.bar(device, "new", reason, bench.now)
        bench.send("batch.new", bool(reason))
    assert (bench.next(), bench.decide().device) == ("load new", "GPU 1")


@pytest.fixture
def cheap():
    """Loads take 0.1 s and tasks 10 s. GPU 0 has both models, and is running one."""
    bench = Bench(24, 24, 24, a=8, b=8)
    bench.place("a", "b", takes=0.1)
    for queue in ("batch.a", "batch.b"):
        bench.use(queue, 2, takes=10)
    bench.start("batch.a")
    bench.now += 9.99
    return bench


@pytest.mark.parametrize("queue", ["batch.a", "batch.b", "realtime.b"])
def test_a_cheap_load_goes_to_one_free_device_rather_than_wait_for_a_busy_one(cheap, queue):
    cheap.send(queue)
    load = cheap.begin_load()
    assert (load.device != "GPU 0", load.queue) == (True, key(queue))
    assert cheap.depths[queue] == 0


def test_with_cheap_loads_a_task_waits_for_whichever_device_is_free_first(cheap):
    for device in ("GPU 1", "GPU 2"):
        cheap.place("a", device=device, takes=0.1)
        cheap.start("batch.a", device)
    cheap.send("realtime.b")
    assert cheap.next() == "wait"
    cheap.finish("batch.a", "GPU 2")
    assert (cheap.next(), cheap.decide().device) == ("load b", "GPU 2")


def test_a_higher_lane_waits_for_a_free_device_no_longer_than_its_own_run_time(cheap):
    for device in ("GPU 1", "GPU 2"):
        cheap.place("a", device=device, takes=0.1)
        cheap.start("batch.a", device)
    cheap.send("realtime.b")
    assert cheap.scheduler.wake_at(cheap.now) == pytest.approx(cheap.now + 10)
    cheap.now += 10.01
    assert cheap.next() == "run realtime.b"
