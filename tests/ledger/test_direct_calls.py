"""Eager and direct calls wait in line, and their models make way for other waiters."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from celery import Celery, _state

import celery_gpu
from celery_gpu import NoRoom, gpu_model, gpu_task, reserve
from celery_gpu.client.plugin import installed
from celery_gpu.hosting import Health, Hosted, Traits, placement
from celery_gpu.ledger import Waiter
from celery_gpu.models.registry import models
from celery_gpu.testing import allocate, wait_until
from celery_gpu.units import GIB

from .conftest import labels, said, wait_for_line

four_cards = pytest.mark.parametrize("shop", [4], indirect=True)


@pytest.fixture
def shop(host, monkeypatch, request):
    celery_gpu.install(
        Celery(set_as_current=False)
    )  # the first declares the plugin's own tasks, for all apps
    monkeypatch.setattr(_state, "_on_app_finalizers", set())  # or later apps would get these tasks
    simulated, cards = host(*["8GB"] * getattr(request, "param", 1))
    app = celery_gpu.install(Celery(set_as_current=False))
    before, loads = dict(models), []

    def task(name, vram, lane=None, on_load=lambda: None, **options):
        @gpu_model(name=name, vram=vram, **options)
        def model(device):
            loads.append(name)
            on_load()
            return allocate(vram)

        def call(model, then=lambda: None):
            then()
            return model.size

        return declare(call, model=model, lane=lane)

    def declare(function, **options):
        function.__name__ = "call"  # Celery can't take a lambda's
        return app.tasks[gpu_task(name=f"direct.{uuid.uuid4().hex}", **options)(function).name]

    models.clear()
    yield SimpleNamespace(task=task, declare=declare, cards=cards, card=cards[0], loads=loads)
    assert simulated[0].out_of_memory_count == 0
    models.clear()
    models.update(before)
    del installed[app]


def test_a_call_waits_in_its_lane_for_another_process(shop, spawn):
    holder = spawn("with celery_gpu.reserve(vram='6GB'): stay()")
    said(holder)
    task = shop.task("a", "4GB", lane="interactive")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(task)
        [waiter] = wait_until(lambda: shop.card.usage().waiters)
        holder.communicate()
    assert (waiter.label, waiter.rank, result.result()) == ("a", 1, 4 * GIB)


def test_only_as_many_idle_models_as_needed_make_way_for_the_next(shop):
    a, b, c = (shop.task(name, "3GB") for name in "abc")
    for task in (a, b, a, c, a):
        assert task.apply().get() == 3 * GIB
    assert shop.loads == ["a", "b", "c"]
    assert sorted(labels(shop.card.entries())) == ["a", "c"]


def test_an_idle_model_makes_way_for_another_process(shop, spawn):
    shop.task("a", "6GB", lane="realtime")()
    assert said(spawn("with celery_gpu.reserve(vram='6GB', timeout=30): allocate('6GB'); stay()")) == "ready"
    assert "a" not in labels(shop.card.entries())


def test_threads_that_never_leave_a_model_idle_do_not_starve_a_waiter(shop):
    task, done = shop.task("a", "6GB"), threading.Event()

    def keep_busy():
        while not done.is_set():
            task(lambda: done.wait(0.01))

    with ThreadPoolExecutor() as pool:
        busy = [pool.submit(keep_busy) for _ in range(3)]
        try:
            wait_until(lambda: shop.loads)
            with reserve(vram="6GB", timeout=30):
                wait_for_line(shop.card, "a")
            task()
        finally:
            done.set()
    assert [each.result() for each in busy] == [None] * 3
    assert shop.loads == ["a", "a"]


def test_a_model_stays_for_a_waiter_that_it_could_not_help_yet(shop):
    first, second = shop.task("a", "1GB"), shop.task("b", "3GB", lane="realtime")
    first()
    shop.card.reserve(3 * GIB, "job", pid=0)
    Waiter([shop.card], 7 * GIB, rank=0, label="big")
    second(), first()
    assert shop.loads == ["a", "b"]


@pytest.mark.parametrize("outer", ["call", "block", "pinned"])
def test_a_call_that_could_only_wait_for_its_caller_fails_at_once(shop, outer):
    first, second = shop.task("a", "5GB", pin=outer == "pinned"), shop.task("b", "5GB")
    with pytest.raises(NoRoom, match="wait for ever"):
        if outer == "call":
            first(second)
        elif outer == "pinned":
            first(), second()
        else:
            with reserve(vram="5GB"):
                second()
    assert not shop.card.has_waiters()


def test_a_model_that_can_never_fit_is_refused_at_once(shop):
    with pytest.raises(NoRoom, match="can never fit"):
        shop.task("a", "9GB")()


def test_a_models_memory_is_free_before_its_reservation_is(shop, monkeypatch):
    in_use = []
    monkeypatch.setattr(
        "celery_gpu.client.direct.free_cached_memory", lambda: in_use.append(shop.card.usage().reading.used)
    )
    shop.task("a", "5GB", cache=False)()
    assert in_use == [0] and shop.card.entries() == []


def test_a_failed_load_releases_its_reservation(shop):
    task = shop.task("a", "5GB", on_load=lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            task()
        assert shop.card.entries() == []


def test_threads_that_want_one_model_load_it_once(shop):
    task = shop.task("a", "3GB")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: task(), range(32))) == {3 * GIB}
    assert shop.loads == ["a"]


@pytest.mark.parametrize(
    ("options", "reserved"),
    [
        ({"vram": "3GB", "gpus": 2}, [3, 3]),
        ({"vram": "20GB", "gpus": "auto"}, [5, 5, 5, 5]),
        ({"vram": "auto", "gpus": "auto", "traits": Traits(estimate=lambda: 12 * GIB)}, [6, 6]),
        ({"vram": "0B", "traits": Traits(remote=True)}, []),
    ],
)
@four_cards
def test_a_model_reserves_as_many_cards_as_it_needs(shop, options, reserved):
    model = gpu_model(name="wide", **options)(lambda device: placement())
    place = shop.declare(lambda model: model, model=model)()
    assert [entry.size / GIB for card in shop.cards for entry in card.entries()] == reserved
    assert [place.size / GIB for _ in place.gpus] == reserved


def test_a_model_of_unknown_size_loads_alone_and_keeps_what_it_took(shop):
    model = gpu_model(name="unknown", vram="auto")(lambda device: (shop.card.usage().room, allocate("5GB")))
    assert shop.declare(lambda model: model[0], model=model)() == 0
    assert shop.card.usage().room == 2 * GIB and shop.card.reserve(GIB, "beside")


@four_cards
def test_each_call_of_a_task_without_a_model_has_memory_of_its_own(shop):
    both_inside = threading.Barrier(2, action=lambda: rooms.append(shop.card.usage().room))
    task, rooms = shop.declare(lambda: both_inside.wait(30), vram="3GB"), []
    with ThreadPoolExecutor() as pool:
        assert {each.result() for each in [pool.submit(task), pool.submit(task)]} == {0, 1}
    assert rooms == [2 * GIB] and shop.card.entries() == []
    assert shop.declare(lambda: [card.usage().room / GIB for card in shop.cards], gpus=2)() == [0, 0, 8, 8]


def test_a_generator_keeps_its_model_until_it_is_finished_or_dropped(shop):
    def count(model):
        yield from (1, 2)

    task = shop.declare(count, model=gpu_model(name="a", vram="5GB", cache=False)(lambda device: None))
    chunks = task()
    assert next(chunks) == 1 and labels(shop.card.entries()) == ["a"]
    with pytest.raises(NoRoom, match="wait for ever"):
        shop.task("b", "5GB")()
    assert list(chunks) == [2] and shop.card.entries() == []
    task()
    assert shop.card.entries() == []


@pytest.mark.parametrize(("state", "kept"), [("idle", ["server"]), ("dead", [])])
def test_a_server_that_died_under_a_call_is_unloaded(shop, state, kept):
    class Server(Hosted):
        def health(self):
            return Health(state)

    model = gpu_model(name="server", vram="5GB")(lambda device: Server())
    with pytest.raises(ZeroDivisionError):
        shop.declare(lambda model: 1 / 0, model=model)()
    assert labels(shop.card.entries()) == kept


def test_a_task_does_not_wait_for_its_own_runner(launch):
    setup = launch("tests.ledger.app", "-Q", "batch", cards=["8GB"])
    assert setup.tasks.reserve_more.delay("2GB").get(timeout=30) == [0]
    for result in (setup.tasks.reserve_more.delay("4GB"), setup.tasks.call_other.delay()):
        with pytest.raises(NoRoom, match="wait for ever"):
            result.get(timeout=30)
