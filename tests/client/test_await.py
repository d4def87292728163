import asyncio
import threading

import pytest
from celery import Celery, _state, chord, group
from celery.exceptions import TaskRevokedError
from celery.result import denied_join_result

from celery_gpu.compat import awaiting
from celery_gpu.testing import wait_until

from ..apps.journal import flag
from ..support import get


def awaited(result, timeout=60):
    return asyncio.run(asyncio.wait_for(result, timeout))


def test_a_result_is_awaited_before_or_after_it_is_ready(media):
    assert awaited(result := media.tasks.echo.delay("a")) == "a"
    assert awaited(result) == get(result) == awaited(media.app.AsyncResult(result.id)) == "a"
    assert awaited(media.tasks.ordinary.delay(0)) == 0
    assert awaited(media.tasks.echo.apply_async(["a"], ignore_result=True)) is None


def test_a_result_that_arrives_as_its_group_is_being_gone_through_is_not_waited_for(media, monkeypatch):
    def after_the_rest_has_arrived(wait):
        get(sent.results[1])
        return watching(wait)

    sent, watching = group(media.tasks.echo.s(n) for n in range(2)).delay(), awaiting._watching
    monkeypatch.setattr(awaiting, "_watching", after_the_rest_has_arrived)
    assert awaited(sent, 20) == [0, 1]


def test_groups_chains_and_chords_are_awaited(media):
    echo = media.tasks.echo
    assert awaited(group(echo.s(n) for n in range(20)).delay()) == list(range(20))
    assert awaited(group([], app=media.app).delay()) == []
    assert awaited((echo.s(1) | group(echo.s(), echo.s())).delay()) == [1, 1]
    assert awaited(chord([echo.s(1), echo.s(2) | echo.s()], media.tasks.ordinary.s()).delay()) == [1, 2]
    (saved := group(echo.s(1), echo.s(2)).delay()).save()
    assert awaited(saved) == awaited(media.app.GroupResult.restore(saved.id)) == [1, 2]


def test_a_failure_is_raised_from_any_step_without_waiting_for_the_rest(media):
    echo, fail = media.tasks.echo, media.tasks.fail
    late = echo.s(1).set(countdown=3600)
    for work in (fail.s(), group(late, fail.s()), fail.s() | echo.s(), fail.s() | group(echo.s(), echo.s())):
        with pytest.raises(KeyError, match="no such frame"):
            awaited(work.delay())
    first = (result := (late | echo.s()).delay()).parent
    first.revoke()
    with pytest.raises(TaskRevokedError):
        awaited(result)


def test_eager_results_are_awaited(media):
    assert awaited(media.tasks.echo.apply([1])) == 1
    assert awaited(group(media.tasks.echo.s(n) for n in range(2)).apply()) == [0, 1]
    with pytest.raises(KeyError):
        awaited(media.tasks.fail.apply())


def test_a_timeout_or_a_cancellation_ends_only_that_wait(media):
    result = media.tasks.hold.delay("patience")

    async def main():
        cancelled, kept = (asyncio.ensure_future(result) for _ in range(2))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await result
        cancelled.cancel()
        flag("patience").touch()
        return await kept, cancelled.cancelled()

    with pytest.raises(TimeoutError):
        awaited(result, 0.01)  # on a loop that has closed by the time of the result
    assert awaited(main()) == ("patience", True)
    assert not any(watcher.waits for watcher in awaiting._watchers.values())


@pytest.mark.slow
def test_a_thousand_waiters_share_two_threads_and_leave_nothing_behind(media, monkeypatch):
    async def main():
        before = threading.active_count()
        media.tasks.hold.delay("crowd")
        waiters = [asyncio.ensure_future(media.tasks.echo.delay(n)) for n in range(1000)]
        while sum(len(watcher.waits) for watcher in list(awaiting._watchers.values())) < 1000:
            await asyncio.sleep(0)
        assert threading.active_count() - before <= 2
        flag("crowd").touch()
        return await asyncio.gather(*waiters)

    assert awaited(main()) == list(range(1000))
    monkeypatch.setattr(awaiting, "_IDLE", 0)
    wait_until(lambda: not any(each.name == "celery_gpu results" for each in threading.enumerate()))


def test_a_task_may_not_await_another_any_more_than_it_may_call_get(media):
    with denied_join_result(), pytest.raises(RuntimeError, match="Never call"):
        awaited(media.app.AsyncResult("any"))


@pytest.fixture
def make_app(media, monkeypatch):
    monkeypatch.delenv("CELERY_RESULT_BACKEND", raising=False)
    made = []

    def make(backend):
        made.append(Celery(broker=media.redis.url, backend=backend, set_as_current=False))
        return made[-1]

    yield make
    for app in made:
        _state._deregister_app(app)


def stored_meanwhile(result, store):
    async def main():
        waiter = asyncio.ensure_future(result)
        assert not (await asyncio.wait([waiter], timeout=0.05))[0]
        await asyncio.to_thread(store)
        return await waiter

    return awaited(main())


@pytest.mark.parametrize("kind", ["db+sqlite:///{}/results.db", "file://{}", "rpc://"])
def test_other_backends_are_polled(make_app, tmp_path, kind):
    app = make_app(kind.format(tmp_path))
    result = app.send_task("nobody.has.this", queue="unread")
    request = type("Request", (), {"reply_to": app.thread_oid, "correlation_id": result.id, "children": []})
    assert (
        stored_meanwhile(result, lambda: app.backend.store_result(result.id, 5, "SUCCESS", request=request))
        == 5
    )


def test_a_result_that_redis_did_not_announce_or_that_cannot_be_read_ends_the_wait(make_app, media):
    app = make_app(media.redis.url)
    key, meta = app.backend.get_key_for_task, {"status": "SUCCESS", "result": 5, "task_id": "quiet"}
    quietly = lambda: app.backend.client.set(key("quiet"), app.backend.encode(meta))  # noqa: E731
    assert stored_meanwhile(app.AsyncResult("quiet"), quietly) == 5
    with pytest.raises(Exception, match="Expecting"):
        stored_meanwhile(app.AsyncResult("garbled"), lambda: app.backend.set(key("garbled"), "{"))


def test_without_a_backend_the_waiter_is_told(make_app):
    with pytest.raises(NotImplementedError, match="No result backend"):
        awaited(make_app(None).AsyncResult("any"))


@pytest.mark.slow
def test_a_wait_outlasts_a_restart_of_redis_and_leaves_the_loop_free(make_app, gpu_redis):
    app = make_app(gpu_redis.url)

    async def main():
        early = asyncio.ensure_future(app.AsyncResult("early"))
        await asyncio.wait([early], timeout=0.1)
        gpu_redis.kill()
        late = asyncio.ensure_future(app.AsyncResult("late"))
        assert not (await asyncio.wait([early, late], timeout=1))[0]
        gpu_redis.start()
        for name in ("early", "late"):
            await asyncio.to_thread(lambda name=name: app.backend.mark_as_done(name, name))
        return await asyncio.gather(early, late)

    assert awaited(main()) == ["early", "late"]
