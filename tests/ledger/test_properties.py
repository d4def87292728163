"""Seeded random histories: order, no starvation, no deadlock, and never over the budget."""

import itertools
import random
import time

import pytest

from celery_gpu.ledger import Waiter
from celery_gpu.ledger.records import AGE_PER_RANK
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB

STEP = 10.0  # seconds on the ledger's clock
LONGEST_HOLD = 3  # steps


@pytest.mark.parametrize("seed", range(10))
def test_whoever_asks_first_the_card_goes_by_rank_less_age(host, clock, seed):
    rng, (_, [card]) = random.Random(seed), host("8GB")
    holder, due = card.reserve(8 * GIB, "holder"), {}
    for number in range(8):
        clock.now += rng.uniform(1, 25)
        rank = rng.randrange(3)
        due[Waiter([card], 5 * GIB, rank=rank, label=str(number))] = clock.now + rank * AGE_PER_RANK
        assert not any(each.try_reserve() for each in due)
    for expected in sorted(due, key=due.get):
        holder.release()
        [[holder]] = filter(None, [each.try_reserve() for each in rng.sample(list(due), len(due))])
        assert holder.entry.label == expected.place.label


@pytest.mark.parametrize("seed", range(8))
def test_under_a_flood_of_small_urgent_requests_every_waiter_is_served(host, clock, seed):
    rng, (_, cards) = random.Random(seed), host("8GB", "8GB", "12GB")
    waiting, held, flood = [], [], 0
    for step in itertools.count():
        clock.now += STEP
        for until, reservation in held:
            if until == step:
                reservation.release()
        if step < 6:
            candidates = rng.sample(cards, rng.randint(1, 3))
            options = {"count": rng.randint(1, len(candidates)), "exclusive": rng.random() < 0.3}
            options |= {"rank": rng.randrange(3), "evictable": rng.random() < 0.3}
            waiting.append(Waiter(candidates, rng.randint(4, 8) * GIB, label=str(step), **options))
        made = []
        for card in cards:  # the flood always asks first, so only the line can stop it
            while small := card.reserve(2 * GIB, "flood", pid=0, rank=0, evictable=seed % 2 == 0):
                made.append(small)
                flood += 1
        for waiter in rng.sample(waiting, len(waiting)):
            if served := waiter.try_reserve(pid=0):
                assert len({each.ledger for each in served} & set(waiter.ledgers)) == waiter.count
                waiting.remove(waiter)
                made += served
        held += [(step + rng.randint(1, LONGEST_HOLD), each) for each in made]
        for card in cards:
            entries = card.entries()
            assert sum(each.size for each in entries) <= card.budget
            assert len(entries) == 1 or not any(each.exclusive for each in entries)
        if step >= 6 and not waiting:
            break
        # Time to age past the flood, and then for each waiter to follow the one before it.
        assert step < 6 + 2 * AGE_PER_RANK / STEP + 7 * (LONGEST_HOLD + 1), [w.explain() for w in waiting]
    assert flood > 12


JOB = """
    import random
    rng = random.Random({seed})
    while True:
        gpus, gib = rng.choice([1, 1, 2]), rng.choice([1, 3, 6, None])
        with celery_gpu.reserve(gpus=gpus, vram=gib and f"{{gib}}GB", timeout=60) as r:
            cards = [Card(Path(os.environ["STAND_IN_CARDS"], str(index))) for index in r.indexes]
            memory = [card.allocate((gib or 6) * GIB) for card in cards]
            time.sleep(rng.uniform(0, 0.02))
            del memory
        with open({done!r}, "a") as file:
            print(os.getpid(), file=file)
"""


@pytest.mark.parametrize("hidden", [False, True], ids=["figures", "no figures"])
@pytest.mark.slow
def test_processes_share_two_cards_with_a_foreign_one_under_random_kills(
    behind_nvml, spawn, tmp_path, hidden
):
    rng, (cards, env), done = random.Random(0), behind_nvml("8GB", "8GB"), tmp_path / "done"
    done.touch()

    def start():
        code = JOB.format(seed=rng.random(), done=str(done))
        return spawn("\n    from celery_gpu.testing import Card" + code, env=env)

    def served(job):
        assert job.poll() is None, job.stderr.read()
        return done.read_text().split().count(str(job.pid))

    for card in cards:
        card.hide_processes(hidden)
    with cards[0].allocate(GIB // 2):
        jobs = [start() for _ in range(4)]
        for _ in range(4):
            before = {job: served(job) for job in jobs}
            wait_until(lambda before=before: all(served(job) >= n + 2 for job, n in before.items()), 60)
            time.sleep(rng.uniform(0, 0.05))  # a random moment, not a wait
            jobs.pop(rng.randrange(4)).kill()
            jobs.append(start())
    assert [card.out_of_memory_count for card in cards] == [0, 0]
    assert all(card.peak >= 6 * GIB for card in cards)
