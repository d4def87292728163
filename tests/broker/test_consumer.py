"""The interface of broker/base.py, on each broker, with no worker."""

import time

import pytest

from celery_gpu.broker import DeadLetter, notices
from celery_gpu.broker.amqp.connection import Connection
from celery_gpu.core import headers
from celery_gpu.errors import BrokerUnavailable, MessageTooLarge
from celery_gpu.testing import wait_until

from .support import waiting, words


@pytest.fixture
def setup(start):
    return start(workers=0)


def send(setup, *texts, **options):
    return [setup.tasks.do.apply_async([text], **options) for text in texts]


def letter(claim, **fields):
    usual = {
        "task": "brokers.do",
        "queue": claim.queue,
        "reason": "why",
        "worker": "w",
        "died_at": time.time(),
    }
    return DeadLetter(id=claim.message.headers["id"], **usual | fields)


def test_messages_are_claimed_in_order_and_gone_once_acked(setup):
    send(setup, *"abcde")
    hand = setup.hand()
    first = hand.claim(3)
    assert (words(first), hand.depths["batch.a"]) == (list("abc"), 2)
    for claim in first:
        hand.intake.ack(claim)
    hand.close()
    assert words(setup.hand().claim(2)) == list("de")
    assert waiting(setup) == 0


def test_the_depth_of_a_queue_that_fills_again_after_a_claim_comes_right(setup):
    send(setup, "a")
    hand, other = setup.hand(), setup.hand()
    hand.claim(1)
    send(setup, *"bcd")
    wait_until(lambda: hand.listen().depths["batch.a"] == 3)
    hand.claim(3)
    send(setup, "e")
    other.claim(1)
    wait_until(lambda: hand.listen().depths["batch.a"] == 0)


def test_released_messages_keep_their_place_and_are_not_marked(setup):
    send(setup, *"abcd")
    hand = setup.hand()
    hand.intake.release(hand.claim(2))
    again = hand.claim(4)
    assert words(again) == list("abcd")
    assert not any(claim.message.delivery_info.get("redelivered") for claim in again)


def test_a_message_survives_any_number_of_releases_by_any_worker(setup):
    send(setup, "a")
    hands = [setup.hand(), setup.hand()]
    for hand in [hands[0]] * 45 + hands * 12:
        (claim,) = hand.claim(1)
        assert headers.WORKERS_LOST not in claim.message.headers
        hand.intake.release([claim])
        hand.intake.flush()
    assert words(hands[0].claim(1)) == ["a"]


def test_a_marked_message_comes_back_before_the_rest(setup):
    send(setup, *"abc")
    hand = setup.hand()
    hand.intake.release(hand.claim(1), {headers.CRASHES: 1})
    wait_until(lambda: hand.listen().depths["batch.a"] == 3)
    marked, *rest = hand.claim(3)
    assert words([marked, *rest]) == list("abc")
    assert marked.message.headers[headers.CRASHES] == 1
    assert marked.message.delivery_info["redelivered"]
    assert marked.message.delivery_info["routing_key"] == "batch.a"


def test_a_compressed_message_can_be_read_after_it_is_marked(setup):
    send(setup, "a" * 1000, compression="zlib")
    hand = setup.hand()
    hand.intake.release(hand.claim(1), {})
    assert words(hand.claim(1)) == ["a" * 1000]


def test_closing_gives_claims_back_with_no_blame(setup):
    send(setup, *"ab")
    hand = setup.hand()
    hand.claim(2)
    hand.close()
    claims = setup.hand().claim(2)
    assert words(claims) == list("ab")
    assert not any(headers.MARKS & claim.message.headers.keys() for claim in claims)


def test_parked_messages_outlast_their_worker_and_return_when_due(setup):
    send(setup, "late", "soon")
    hand, began = setup.hand(), time.time()
    late, soon = hand.claim(2)
    hand.intake.delay(late, 3600)
    hand.intake.delay(soon, 0.6)
    hand.close()
    assert words(setup.hand().claim(1)) == ["soon"]
    assert time.time() - began >= 0.6
    with setup.store() as store:
        wait_until(lambda: store.delayed() == 1)


def test_a_dead_letter_is_listed_revived_without_marks_or_discarded(setup):
    send(setup, *"ab")
    hand = setup.hand()
    hand.intake.release(hand.claim(2), {headers.CRASHES: 2})
    for claim in hand.claim(2):
        hand.intake.dead_letter(claim, letter(claim, traceback="é" * 200_000))
    hand.close()
    with setup.store() as store:
        first, second = store.dead_letters()
        assert (store.count_dead_letters(), first.reason, first.queue) == (2, "why", "batch.a")
        assert [store.retry(first), store.retry(first)] == [True, False]
        assert [store.discard([second]), store.discard([second])] == [1, 0]
        assert store.count_dead_letters() == 0
    (claim,) = setup.hand().claim(1)
    assert words([claim]) == ["a"]
    assert headers.CRASHES not in claim.message.headers


def test_dead_letters_go_when_their_time_is_up(start):
    setup = start(workers=0, env={"CELERY_GPU_DEAD_LETTER_TTL": "5s"})  # it must be seen before then
    send(setup, "a")
    hand = setup.hand()
    (claim,) = hand.claim(1)
    hand.intake.dead_letter(claim, letter(claim))
    hand.intake.flush()
    with setup.store() as store:
        wait_until(lambda: store.count_dead_letters() == 1)
        wait_until(lambda: store.count_dead_letters() == 0)
        assert not list(store.dead_letters())


def test_notices_reach_other_workers_and_the_store_until_their_worker_leaves(setup):
    first = setup.hand()
    first.intake.publish(notices.WORKER, {"n": 1})
    second = setup.hand()
    wait_until(lambda: {"n": 1} in second.listen().notices.values())
    first.intake.publish(notices.WORKER, {"n": 2})
    wait_until(lambda: {"n": 2} in second.listen().notices.values())
    with setup.store() as store:
        assert list(store.notices(notices.WORKER).values()) == [{"n": 2}]
    assert {"n": 2} not in first.listen().notices.values()
    first.close()
    wait_until(lambda: not any(second.listen().notices.values()))


def test_only_one_worker_at_a_time_may_begin_to_load_a_model(setup):
    first, second = setup.hand(), setup.hand()
    for hand, other in ((first, second), (second, first)):
        hand.intake.publish(notices.WORKER, {"n": 1})
        wait_until(lambda other=other: any(other.listen().notices.values()))
    # The hold lasts a tenth of a second, which a busy machine may spend between two calls.
    models = (f"m{number}" for number in range(1000))
    model = wait_until(
        lambda: (
            first.intake.register_load(name := next(models))
            and not second.intake.register_load(name)
            and name
        )
    )
    wait_until(lambda: first.listen() and second.intake.register_load(model))


def test_queues_that_were_not_declared_are_found_counted_and_purged(setup):
    (setup.folder / "tunes").mkdir()
    (setup.folder / "tunes" / "new").touch()
    send(setup, *"ab", model="tuned:new", lane="realtime")
    hand = setup.hand()
    wait_until(lambda: hand.listen().depths.get("realtime.tuned:new") == 2)
    with setup.store() as store:
        assert store.find_queues() == {"realtime.tuned:new"}
        assert store.depths(["realtime.tuned:new", "batch.none"]) == {
            "realtime.tuned:new": 2,
            "batch.none": 0,
        }
        store.purge(["realtime.tuned:new", "batch.none"])
        wait_until(lambda: not store.find_queues())


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["classic", "quorum"], indirect=True)
def test_what_a_broken_claim_had_taken_is_not_held_for_ever(setup, monkeypatch):
    def take(link, channel, queue, limit):
        if queue == "batch.a":
            raise ConnectionResetError
        return stock(link, channel, queue, limit)

    send(setup, *"ab")
    hand, stock = setup.hand(), Connection.take
    hand.intake.release(hand.claim(1), {headers.CRASHES: 1})  # to the front, which a claim reads first
    wait_until(lambda: waiting(setup) == hand.listen().depths["batch.a"] == 2)
    with monkeypatch.context() as patch, pytest.raises(BrokerUnavailable):
        patch.setattr(Connection, "take", take)
        hand.intake.claim("batch.a", 2)
    wait_until(hand.reconnects)
    assert sorted(words(hand.claim(2))) == list("ab")


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["classic"], indirect=True)
def test_headers_are_refused_unless_they_survive_being_put_back(setup):
    with pytest.raises(MessageTooLarge, match="126 kB of headers"):
        send(setup, "a", headers={"note": "x" * 127_000})
    send(setup, "b", headers={"note": "x" * 124_000})
    hand = setup.hand()
    hand.intake.release(hand.claim(1), {headers.CRASHES: 1})
    assert len(hand.claim(1)[0].message.headers["note"]) == 124_000
