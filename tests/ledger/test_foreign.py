"""Whose memory is whose, with and without the driver's per-process figures."""

import os

import pytest

from celery_gpu import DeviceError
from celery_gpu.ledger import Waiter
from celery_gpu.units import GIB

from .conftest import labels, said

with_and_without_figures = pytest.mark.parametrize("hidden", [False, True], ids=["figures", "no figures"])


@with_and_without_figures
def test_a_model_that_idles_below_its_peak_keeps_it_beside_foreign_use(host, spawn, hidden):
    simulated, [card] = host("24GB")
    simulated[0].hide_processes(hidden)
    said(spawn("memory = allocate('8GB'); stay()"))
    model = card.reserve(12 * GIB, "model")
    with simulated[0].allocate(4 * GIB):
        assert model.settle() == 4 * GIB
        assert (card.usage().foreign, card.usage().room) == (8 * GIB, 24 * GIB - 8 * GIB - 12 * GIB)


@with_and_without_figures
def test_what_a_process_held_already_is_no_part_of_its_reservations(host, hidden):
    simulated, [card] = host("24GB")
    simulated[0].hide_processes(hidden)
    with simulated[0].allocate(6 * GIB):
        first = card.reserve(4 * GIB, "first")
        assert card.usage().room == 14 * GIB
        with simulated[0].allocate(4 * GIB):
            assert first.settle() == 4 * GIB
            card.reserve(2 * GIB, "second")
            assert card.usage().room == 12 * GIB
        first.release()
        assert card.usage().room == 16 * GIB


@pytest.mark.parametrize(("children", "room"), [(True, 14), (False, 6)])
def test_a_grandchilds_memory_is_part_of_an_entry_that_covers_children(host, spawn, children, room):
    _, [card] = host("24GB")
    card.reserve(10 * GIB, "job").update(children=children)
    code = "from celery_gpu.testing import allocate; m = allocate('8GB'); print('held', flush=True); input()"
    said(spawn(f"subprocess.run([sys.executable, '-c', {code!r}])"))
    assert card.usage().room == room * GIB


def test_a_holder_that_outgrows_its_entry_counts_in_full(host):
    simulated, [card] = host("24GB")
    card.reserve(2 * GIB, "greedy")
    with simulated[0].allocate(10 * GIB):
        assert (card.usage().foreign, card.usage().room) == (0, 14 * GIB)


def test_a_pid_from_another_container_is_not_matched_with_the_drivers(host):
    simulated, [card] = host("24GB")
    card.reserve(10 * GIB, "elsewhere", pid=os.getpid()).update(namespace=1)
    with simulated[0].allocate(8 * GIB):
        assert card.usage().room == 6 * GIB


def test_without_figures_a_waiter_keeps_its_place_behind_a_job_whose_memory_looks_foreign(host):
    simulated, [card] = host("24GB")
    simulated[0].hide_processes()
    card.reserve(10 * GIB, "job")
    with simulated[0].allocate(10 * GIB):
        Waiter([card], 20 * GIB, rank=0, label="big")
        assert labels(card.usage().waiters) == ["big"]


def test_without_figures_older_foreign_use_is_never_blamed_on_a_model(host):
    simulated, [card] = host("24GB")
    simulated[0].hide_processes()
    with simulated[0].allocate(8 * GIB):
        card.reserve(12 * GIB, "model", evictable=True)
        Waiter([card], 20 * GIB, rank=0, label="big")
        assert not card.has_waiters()


def test_an_unreadable_card_admits_nothing_until_it_recovers(host):
    simulated, [card] = host("8GB")
    simulated[0].fail()
    with pytest.raises(DeviceError, match="GPU is lost"):
        card.reserve(GIB, "model")
    simulated[0].recover()
    assert card.reserve(8 * GIB, "model")
