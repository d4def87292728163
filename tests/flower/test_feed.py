"""When the workers are asked, and what a request gets meanwhile."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from celery_gpu.flower import feed as module
from celery_gpu.flower.feed import Feed


@pytest.fixture
def polls(monkeypatch):
    polls = SimpleNamespace(previous=[], open=threading.Event(), error=None)
    polls.open.set()

    def take_snapshot(plugin, timeout, previous, letters):
        polls.previous.append(previous)
        polls.open.wait()
        if polls.error:
            raise polls.error
        return {"number": len(polls.previous)}

    monkeypatch.setattr(module, "take_snapshot", take_snapshot)
    monkeypatch.setattr(Feed, "_remember_ids", lambda *_: None)
    return polls


def test_many_viewers_share_one_poll_and_one_rendering(polls):
    rendered = []

    def render(snapshot):
        rendered.append(threading.current_thread())
        return b"page"

    async def view(feed):
        return await feed.formatted(render, await feed.present())

    async def main():
        feed = Feed(None)
        return await asyncio.gather(*(view(feed) for _ in range(50)))

    assert asyncio.run(main()) == [b"page"] * 50
    assert len(polls.previous) == len(rendered) == 1
    assert rendered != [threading.current_thread()]


def test_workers_are_left_alone_until_somebody_looks(polls, monkeypatch):
    monkeypatch.setattr(module, "INTERVAL", 0)
    monkeypatch.setattr(module, "RECENT", 0)

    async def main():
        feed = Feed(None)
        for number in (1, 2):
            await asyncio.sleep(0.05)  # many intervals
            assert await feed.present() == {"number": number}

    asyncio.run(main())
    assert polls.previous == [None, {"number": 1}]


def test_a_poll_that_hangs_is_reported_and_not_repeated(polls, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE", 0.02)
    polls.open.clear()

    async def main():
        feed = Feed(None)
        assert [await feed.present() for _ in range(3)] == [None] * 3
        assert "has not answered" in feed.problem
        polls.open.set()
        monkeypatch.setattr(module, "PATIENCE", 60)
        assert await feed.present() == {"number": 1}

    asyncio.run(main())


def test_any_error_keeps_the_last_snapshot_for_the_page_only(polls):
    async def main():
        feed = Feed(None)
        await feed.present()
        polls.error = KeyError("odd")
        feed.expire()
        assert await feed.present() is None
        assert "odd" in feed.problem and feed.snapshot == {"number": 1}
        polls.error = None
        feed.expire()
        assert await feed.present() == {"number": 3}

    asyncio.run(main())
