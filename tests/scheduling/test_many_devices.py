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


@pytest.mark.parametrize(("depth", "expected"), [(9, "wait"), (10, "load a")])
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
