"""`celery_gpu.reserve`, sync and async."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_gpu import ConfigurationError, DeviceError, NoRoom, ReservationTimeout, UnknownLane, reserve
from celery_gpu.testing import allocate
from celery_gpu.units import GIB, MIB

from .conftest import labels, python, said, wait_for_line


def assert_empty(*cards):
    assert [(card.entries(), card.has_waiters()) for card in cards] == [([], False)] * len(cards)


def test_a_block_holds_its_cards_and_pins_a_child_to_them(host):
    simulated, cards = host("8GB", "24GB", "24GB")
    with reserve(gpus=2, vram=" 10 gb", timeout="10m", label="exp-1") as r:
        assert r.indexes == [1, 2]
        assert r.env["CUDA_VISIBLE_DEVICES"] == f"{simulated[1].uuid},{simulated[2].uuid}"
        assert [(each.label, each.size) for each in cards[2].entries()] == [("exp-1", 10 * GIB)]
        subprocess.run(python("allocate('9GB', 1)"), env=os.environ | r.env, check=True)
    assert [card.peak for card in simulated] == [0, 0, 9 * GIB]
    assert_empty(*cards)


def test_an_error_releases_the_block(host):
    _, cards = host("8GB")
    with pytest.raises(ZeroDivisionError), reserve(vram="1GB"):
        raise ZeroDivisionError
    assert_empty(*cards)


@pytest.mark.parametrize("options", [{"exclusive": True}, {}])
def test_whole_cards_are_those_that_nobody_uses(host, spawn, options):
    _, cards = host("8GB", "8GB", "8GB")
    said(spawn("memory = allocate('2GB'); held = ledgers()[1].reserve(1, 'tiny'); stay()"))
    with reserve(timeout=0, **options) as r:
        assert r.indexes == [2]
        assert cards[2].reserve(1, "tiny", rank=0) is None


def test_a_timeout_says_what_was_in_the_way_and_leaves_the_line(host, spawn):
    _, [card] = host("8GB")
    said(spawn("with celery_gpu.reserve(vram='6GB', label='training'): stay()"))
    with (
        pytest.raises(ReservationTimeout, match=r"needs 4 GiB.*reserved by training \(6 GiB"),
        reserve(vram="4GB", timeout="50ms"),
    ):
        pass
    assert not card.has_waiters()


def test_threads_wait_for_each_other_by_lane_and_then_in_order(host):
    _, [card] = host("8GB")
    served = []

    def work(label, lane):
        with reserve(vram="5GB", label=label, lane=lane, timeout=60):
            served.append(label)

    with ThreadPoolExecutor() as pool, reserve(vram="5GB"):
        for label, lane, line in [("a", None, "a"), ("b", None, "ab"), ("c", " Realtime", "cab")]:
            pool.submit(work, label, lane)
            wait_for_line(card, *line)
    assert served == list("cab")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vram": "9GB"}, NoRoom, r"can never fit: the budgets are GPU 0 \(8 GiB\), GPU 1 \(4 GiB\)"),
        ({"vram": "6GB", "gpus": 2}, NoRoom, "on each of 2 devices, which can never fit"),
        ({"gpus": 3}, NoRoom, "needs 3 devices"),
        ({"gpus": 0}, ConfigurationError, "at least 1"),
        ({"vram": 8}, ConfigurationError, "has no unit"),
        ({"vram": "0GB"}, ConfigurationError, "above zero"),
        ({"vram": "1GB", "exclusive": True}, ConfigurationError, "Give only one"),
        ({"timeout": "soon"}, ConfigurationError, "not a duration"),
        ({"lane": "realtim"}, UnknownLane, "Did you mean 'realtime'"),
        ({"gpu": 1}, ConfigurationError, "Did you mean 'gpus'"),
    ],
)
def test_a_request_that_can_never_be_served_is_refused_at_once(host, options, error, message):
    _, cards = host("8GB", "4GB")
    with pytest.raises(error, match=message), reserve(**options):
        pass
    assert_empty(*cards)


def test_a_host_without_a_gpu_says_so(host, monkeypatch):
    host("8GB")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match="sees none"), reserve(vram="1GB"):
        pass


def test_the_installed_apps_settings_apply(host, spawn):
    host("8GB")
    process = spawn("""
        import celery
        app = celery_gpu.install(celery.Celery())
        app.conf.gpu_vram_budget = "50%"
        with celery_gpu.reserve(vram="6GB"): pass
    """)
    assert "the budgets are GPU 0 (4 GiB)" in process.communicate()[1]


def test_importing_the_package_does_not_import_the_ledger():
    code = "import celery_gpu, sys; assert not {'celery_gpu.ledger', 'psutil'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_nested_block_is_served_if_it_fits_and_fails_at_once_if_not(host):
    _, [card] = host("8GB")
    with reserve(vram="5GB", label="outer"):
        with reserve(vram="3GB"):
            assert card.usage().room == 0
        for options in ({"vram": "4GB"}, {"exclusive": True}):
            with pytest.raises(NoRoom, match=r"reserved by outer.*wait for ever"), reserve(**options):
                pass
    assert_empty(card)


def test_a_child_process_does_not_wait_for_its_parent(host, spawn):
    host("8GB")
    with reserve(vram="5GB"):
        assert "wait for ever" in spawn("with celery_gpu.reserve(vram='4GB'): pass").communicate()[1]


def test_a_nested_block_passes_a_waiter_that_waits_for_its_caller(host, spawn):
    _, [card] = host("8GB")
    holder = spawn("""
        with celery_gpu.reserve(vram="3GB"):
            stay()
            with celery_gpu.reserve(vram="3GB", timeout=30):
                stay("nested")
    """)
    said(holder)
    big = spawn("with celery_gpu.reserve(vram='7GB', label='big'): print('served')")
    wait_for_line(card, "big")
    assert holder.communicate("\n")[0] == "nested\n"
    assert said(big) == "served"


@pytest.mark.parametrize(("sizes", "each"), [(["8GB"], "3GB"), (["8GB", "8GB"], "6GB")])
def test_of_two_nested_blocks_that_wait_for_each_other_one_gives_way(host, sizes, each):
    host(*sizes)
    both_inside = threading.Barrier(2)

    def work():
        with reserve(vram=each):
            both_inside.wait(30)
            with reserve(vram=each, timeout=30):
                pass

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(work), pool.submit(work)]
    assert {type(future.exception()) for future in futures} == {NoRoom, type(None)}


def test_a_block_can_be_repeated_while_its_process_keeps_a_context(host):
    host("8GB")
    with allocate("500MB"):
        for _ in range(2):
            with reserve(exclusive=True, timeout=0) as r:
                assert r.indexes == [0]


def test_asyncio_tasks_take_turns_on_one_loop(host):
    _, [card] = host("8GB")

    async def work(number):
        async with reserve(vram="5GB", label=str(number), timeout=60):
            await asyncio.sleep(0)
            return labels(card.entries())

    async def main():
        return await asyncio.gather(*map(work, range(4)))

    assert asyncio.run(main()) == [["0"], ["1"], ["2"], ["3"]]


def test_an_async_block_nested_in_its_own_task_fails_at_once(host):
    host("8GB")

    async def main():
        async with reserve(vram="5GB"), reserve(vram="5GB"):
            pass

    with pytest.raises(NoRoom, match="wait for ever"):
        asyncio.run(main())


@pytest.mark.parametrize("held", [0, 6], ids=["free", "waiting"])
def test_cancellation_at_any_moment_leaves_nothing_behind(host, held):
    _, [card] = host("8GB")
    card.reserve(held * GIB, "other", pid=0)

    async def work():
        async with reserve(vram="5GB"):
            await asyncio.Event().wait()

    async def main(delay):
        task = asyncio.create_task(work())
        await asyncio.sleep(delay)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    for step in range(20):
        asyncio.run(main(step / 2000))
        assert labels(card.entries()) == ["other"] and not card.has_waiters()


def test_through_the_nvidia_driver_a_reservation_covers_the_context(behind_nvml, spawn):
    cards, env = behind_nvml("8GB", "8GB", "8GB")
    env["CELERY_GPU_DEVICES"] = "1,2"
    code = """
        with celery_gpu.reserve(vram="2GB") as r:
            print(r.indexes, r.targets, r.env["CUDA_VISIBLE_DEVICES"], ledgers()[1].entries()[0].size)
            os.environ.update(r.env)
            print([each.device.label for each in ledgers()])
    """
    with cards[1].allocate(GIB):
        output, errors = spawn(code, env=env).communicate()
    assert output == f"[2] ['cuda:2'] {cards[2].uuid} {2 * GIB + 512 * MIB}\n['GPU 2']\n", errors
