"""The line: who is served when, and on which cards."""

import contextlib

import pytest

from celery_gpu.ledger import Ledger, Waiter, reserve_together
from celery_gpu.ledger.files import ENTRY, WAITER
from celery_gpu.ledger.records import ABSENT_AFTER, AGE_PER_RANK
from celery_gpu.units import GIB, Budget

from .conftest import labels, said


def wait(ledgers, gib, label="waiter", rank=2, **options):
    return Waiter(ledgers, gib * GIB, rank=rank, label=label, **options)


def hold(ledger, gib, label="holder", **fields):
    reservation = ledger.reserve(int(gib * GIB), label, pid=0, rank=0)
    reservation.update(**fields)
    return reservation


def cards_of(reservations):
    return [each.ledger.device.label for each in reservations]


def test_waiters_are_served_by_rank_and_then_in_order(host):
    _, [card] = host("8GB")
    holder = hold(card, 8)
    waiting = [wait([card], 8, name, rank) for name, rank in [("a", 2), ("b", 1), ("c", 2), ("d", 0)]]
    assert labels(card.usage().waiters) == ["d", "b", "a", "c"]
    served = []
    for _ in waiting:
        holder.release()
        [[holder]] = filter(None, [each.try_reserve() for each in waiting])
        served.append(holder.entry.label)
    assert served == ["d", "b", "a", "c"]
    assert not card.has_waiters()


def test_a_newcomer_takes_only_what_those_ahead_of_it_do_not_need(host):
    _, [card] = host("8GB")
    holder = hold(card, 4)
    big = wait([card], 6, rank=1)
    assert card.reserve(GIB, "lower") is None
    assert card.reserve(GIB, "same", rank=1) is None
    assert card.reserve(GIB, "higher", rank=0)
    holder.release()
    assert card.reserve(2 * GIB, "too much") is None
    assert card.reserve(GIB, "beside")
    assert big.try_reserve()


def test_a_waiter_gains_rank_with_age(host, clock):
    _, [card] = host("8GB")
    hold(card, 4)
    old = wait([card], 6, rank=2)
    for rank in (2, 1, 0, 0):
        assert old.try_reserve() is None
        assert [each.rank for each in card.usage().waiters] == [rank]
        assert bool(card.reserve(1, "realtime", rank=0)) == (rank > 0)
        clock.now += AGE_PER_RANK


def test_a_frozen_waiter_is_passed_and_keeps_its_place(host, clock):
    _, [card] = host("8GB")
    hold(card, 4)
    frozen = wait([card], 6, "frozen")
    clock.now += ABSENT_AFTER
    assert not card.has_waiters()
    assert card.reserve(GIB, "small")
    wait([card], 6, "later")
    frozen.try_reserve()
    assert labels(card.usage().waiters) == ["frozen", "later"]


def test_a_killed_waiter_leaves_the_line(host, spawn):
    _, [card] = host("8GB")
    hold(card, 4)
    process = spawn("waiter = Waiter(ledgers(), 6 * GIB, rank=0, label='other'); stay(waiter.id)")
    identity = said(process)
    assert [each.id for each in card.usage().waiters] == [identity]
    assert card.has_waiters() and card.reserve(GIB, "small") is None
    process.kill()
    process.wait()
    assert not card.has_waiters() and card.reserve(GIB, "small")


def test_several_cards_are_taken_together_or_not_at_all(host):
    _, cards = host("8GB", "8GB")
    holder = hold(cards[1], 6)
    assert reserve_together(cards, 4 * GIB, "pair", rank=0) is None
    pair = wait(cards, 4, count=2)
    assert pair.try_reserve() is None
    assert cards[0].usage().entries == []
    assert cards[0].reserve(5 * GIB, "single") is None
    holder.release()
    assert cards_of(pair.try_reserve()) == ["GPU 0", "GPU 1"]
    assert pair.try_reserve() is None


@pytest.mark.parametrize(
    ("models", "jobs", "count", "chosen"),
    [
        ([4, 2, 9, 9], [], 1, [1]),
        ([0, 10, 11, 20], [], 2, [1, 2]),  # 24, 14, 13 and 4 free: only 14 and 13 are alike
        ([0, 10, 16, 23], [], 2, [0, 1]),  # none are alike, so the freest
        ([0, 0, 3, 3], [0], 2, [1, 2]),  # a job is at work on the first
    ],
)
def test_free_quiet_and_alike_cards_are_preferred(host, models, jobs, count, chosen):
    _, cards = host(*["24GB"] * 4)
    for card, gib in zip(cards, models, strict=True):
        hold(card, gib, evictable=True)
    for index in jobs:
        hold(cards[index], 1)
    assert cards_of(wait(cards, 2, count=count).try_reserve()) == [f"GPU {index}" for index in chosen]


def test_a_card_that_is_computing_is_chosen_last(host):
    simulated, cards = host("24GB", "16GB")
    simulated[0].set_utilization(90)
    assert cards_of(wait(cards, 2).try_reserve()) == ["GPU 1"]


def test_a_waiter_aims_at_one_card_and_changes_only_for_a_plain_gain(host):
    _, cards = host("16GB", "16GB", "16GB")
    hold(cards[0], 9, "job")
    hold(cards[1], 12, evictable=True)
    other = hold(cards[2], 13, evictable=True)
    waiter = wait(cards, 8)
    assert [card.has_waiters() for card in cards] == [False, True, False]
    assert cards[0].reserve(GIB, "elsewhere")
    for gib, aim in [(11, 1), (9, 2)]:
        other.update(size=gib * GIB)
        assert waiter.try_reserve() is None
        assert waiter.aimed == [cards[aim]]


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("obstacle", ["foreign", "pinned"])
def test_a_waiter_that_nothing_could_make_room_for_holds_nobody_up(host, obstacle, exclusive):
    simulated, [card] = host("8GB")
    blocker = simulated[0].allocate(4 * GIB) if obstacle == "foreign" else hold(card, 4, pinned=True)
    waiter = wait([card], 6, exclusive=exclusive)
    assert card.usage().waiters == []
    small = card.reserve(3 * GIB, "small", pid=0)
    assert waiter.try_reserve() is None and card.usage().waiters == []
    assert "would not be enough" in waiter.explain()
    blocker.free() if obstacle == "foreign" else blocker.release()
    assert waiter.try_reserve() is None and labels(card.usage().waiters) == ["waiter"]
    small.release()
    assert waiter.try_reserve()


def test_a_pair_with_only_one_possible_card_holds_neither(host):
    _, cards = host("8GB", "8GB")
    hold(cards[1], 6, pinned=True)
    wait(cards, 4, count=2)
    assert cards[0].reserve(8 * GIB, "single")


def test_an_exclusive_waiter_asks_for_everything_and_admits_nothing(host):
    _, [card] = host("8GB")
    model = hold(card, 1, evictable=True)
    waiter = wait([card], 0, exclusive=True)
    [place] = card.usage().waiters
    assert place.exclusive and place.size > 8 * GIB
    assert waiter.try_reserve() is None and card.reserve(0, "empty") is None
    model.release()
    assert waiter.try_reserve()[0].entry.size == 8 * GIB
    assert card.reserve(0, "empty", rank=0) is None


def test_models_may_use_memory_that_a_waiter_behind_a_job_cannot_use_yet(host):
    _, [card] = host("24GB")
    job = hold(card, 10)
    waiter = wait([card], 20)
    assert card.usage().waiters[0].stalled
    assert card.reserve(6 * GIB, "another job") is None
    model = card.reserve(6 * GIB, "model", evictable=True)
    job.release()
    assert waiter.try_reserve() is None
    assert not card.usage().waiters[0].stalled
    assert card.reserve(GIB, "model", evictable=True) is None
    model.release()
    assert waiter.try_reserve()


def test_a_waiter_is_protected_within_its_own_smaller_budget(host):
    _, [card] = host("24GB")
    modest = Ledger(card.page.folder.parent, card.device, Budget(size=8 * GIB))
    hold(card, 4)
    wait([modest], 6)
    assert card.reserve(GIB, "small") is None


def test_an_unreadable_card_is_left_out_until_it_recovers(host):
    simulated, cards = host("8GB")
    simulated[0].fail()
    waiter = wait(cards, 4)
    assert waiter.try_reserve() is None
    assert "GPU 0 can't be read: GPU is lost" in waiter.explain()
    simulated[0].recover()
    assert waiter.try_reserve()


def test_a_wait_is_explained_in_words_and_figures(host):
    simulated, [card] = host("16GB")
    with simulated[0].allocate(GIB):
        hold(card, 10, "llama", evictable=True)
        wait([card], 6, "first")
        assert wait([card], 8, "sdxl").explain() == (
            "sdxl needs 8 GiB. GPU 0 has 5 GiB of its 16 GiB budget free: reserved by llama (10 GiB, leaves "
            "when idle); 1 GiB is used by other processes; ahead in line: first (6 GiB)."
        )


def test_nobody_sees_a_waiter_beside_the_reservation_that_it_has_made(host, monkeypatch):
    @contextlib.contextmanager
    def look_after_each_lock(**options):
        with locked(**options):
            yield
        if not card.page._holder:
            seen.add((len(list(card.page.records(ENTRY))), len(list(card.page.records(WAITER)))))

    _, [card] = host("8GB")
    waiter, seen, locked = wait([card], 3), set(), card.page.locked
    monkeypatch.setattr(card.page, "locked", look_after_each_lock)
    assert waiter.try_reserve()
    assert seen == {(0, 1), (1, 0)}
