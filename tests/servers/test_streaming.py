import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest
import redis
from celery import Celery, _state
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, TimeoutError, WorkerLostError
from kombu.exceptions import EncodeError

from celery_gpu import BrokerUnavailable, ConfigurationError, StreamLost, StreamRestarted, stream
from celery_gpu.client.streaming import Stream
from celery_gpu.client.streaming.channel import Channel
from celery_gpu.client.streaming.writer import SilentTasks, drive
from celery_gpu.local import free_port
from celery_gpu.testing import wait_until
from tests.local.rabbitmq import LocalRabbitMQ

from ..apps.journal import flag, notes
from ..support import get, is_alive


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("tests.servers.chatter", "-Q", "realtime,batch", env={"CELERY_GPU_MAX_CRASHES": "2"})


@pytest.fixture(params=["talk", "mutter"])
def task(request, setup):
    """One whose outcome is stored, and one whose outcome is not."""
    return getattr(setup.tasks, request.param)


def read(result, **options):
    return iter(stream(result, timeout=60, **options))


def test_each_chunk_arrives_while_the_task_runs_and_a_late_reader_gets_them_all(task):
    chunks = ["é\n", {"n": 1}, None, b"\xff", ""]
    result = task.delay(chunks[0], f"wait:{task.name}", *chunks[1:], "array")
    early = read(result)
    assert next(early) == chunks[0]
    flag(task.name).touch()
    assert list(early) == [*chunks[1:], [0, 1]]
    assert list(read(result.id)) == [*chunks, [0, 1]]


def test_the_result_is_the_return_value_or_else_the_chunks(setup):
    talk = setup.tasks.talk
    assert get(talk.delay("a", "b")) == ["a", "b"]
    assert get(talk.delay("a", result=0)) == 0
    assert list(read(silent := talk.delay())) == get(silent) == []


def test_another_process_needs_only_the_id(setup):
    code = "import sys, celery_gpu, tests.servers.chatter; print(*celery_gpu.stream(sys.argv[1], timeout=60))"
    command = [sys.executable, "-c", code, setup.tasks.talk.delay("from", "afar").id]
    assert subprocess.check_output(command, env=setup.environ(), text=True) == "from afar\n"


def test_many_async_readers_wait_together_and_leave_the_loop_free(setup):
    result = setup.tasks.talk.delay("a", "wait:async", "b")

    async def rest(reader):
        return [chunk async for chunk in reader]

    async def main():
        readers = [aiter(stream(result, timeout=60)) for _ in range(50)]
        assert await asyncio.gather(*map(anext, readers)) == ["a"] * 50
        flag("async").touch()
        return await asyncio.gather(*map(rest, readers))

    assert asyncio.run(main()) == [["b"]] * 50


@pytest.mark.parametrize(("word", "error"), [("raise:x", KeyError), ("object", EncodeError)])
def test_a_failure_is_raised_after_the_chunks_before_it(task, word, error):
    chunks = read(task.delay("a", word))
    assert next(chunks) == "a"
    with pytest.raises(error):
        next(chunks)


def test_a_task_that_stores_no_state_still_ends_its_stream(task):
    assert list(read(task.delay("a", "ignore"))) == ["a"]


def test_a_reader_is_told_of_a_task_that_neither_yields_nor_stores_a_result(setup):
    tasks = setup.tasks
    early = tasks.silent.delay("silent")
    with pytest.raises(TimeoutError):
        next(iter(stream(early, timeout=0.01)))
    flag("silent").touch()
    for result in (early, tasks.silent_batch.delay("a"), tasks.plain.apply_async(ignore_result=True)):
        with pytest.raises(StreamLost, match="does not yield"):
            next(read(result))
    with pytest.raises(KeyError):
        next(read(tasks.silent_batch.delay("bad")))
    get(stored := tasks.plain.delay())
    with redis.from_url(setup.redis.url) as client:
        assert client.zscore("celery_gpu:silent", stored.id) is None
        assert 3000 < client.ttl("celery_gpu:silent") <= 3600


@pytest.mark.parametrize("mishap", ["retry", "crash"])
def test_a_second_attempt_is_signalled_so_that_text_is_not_doubled(setup, mishap):
    result, text = setup.tasks.talk.delay("a", f"wait:{mishap}", mishap, "b"), []
    unprepared, prepared = read(result), read(result, on_restart=text.clear)
    text += [next(prepared)]
    next(unprepared)
    flag(mishap).touch()
    for chunk in prepared:
        text.append(chunk)
    assert text == list(read(result)) == get(result) == ["a", "b"]
    with pytest.raises(StreamRestarted):
        next(unprepared)


def test_a_preempted_task_starts_over(setup):
    restarts = []
    chunks = read(setup.tasks.ramble.delay("a", "wait:preempt", "b"), on_restart=lambda: restarts.append(1))
    next(chunks)
    assert get(setup.tasks.plain.delay()) == "rival"
    flag("preempt").touch()
    assert (list(chunks), restarts) == (["a", "b"], [1])


def test_a_dead_letter_ends_the_stream(task):
    with pytest.raises(WorkerLostError):
        list(read(task.delay("a", "crash:always"), on_restart=lambda: None))


@pytest.mark.slow
def test_a_retried_dead_letter_has_a_fresh_stream(setup, task):
    result = task.apply_async(["a"], model="broken")
    with pytest.raises(FileNotFoundError):
        next(read(result))
    wait_until(lambda: result.id in setup.celery("gpu", "dead", "list", "--json").stdout)
    try:
        for command in (["drain", "-t", "20"], ["dead", "retry", result.id]):
            assert setup.celery("gpu", *command).returncode == 0
        with pytest.raises(TimeoutError):
            next(iter(stream(result.id, timeout=0.3)))
    finally:
        setup.celery("gpu", "resume")


def test_a_model_that_cannot_load_ends_the_stream(task):
    with pytest.raises(FileNotFoundError):
        next(read(task.apply_async(["a"], model="broken")))


def test_a_revoke_ends_the_stream_of_a_running_task_and_of_a_waiting_one(task):
    running = task.delay("a", "wait:never")
    chunks = read(running)
    next(chunks)
    (waiting := task.delay("b")).revoke()
    running.revoke(terminate=True, signal="SIGKILL")
    with pytest.raises(TaskRevokedError):
        next(chunks)
    with pytest.raises(TaskRevokedError):
        next(read(waiting))


def runner_of(result):
    wait_until(lambda: notes("began", id=result.id))
    return notes("began", id=result.id)[0]["pid"]


def assert_stopped_and_model_kept(setup, result, model=None):
    wait_until(lambda: notes("closed", id=result.id))
    with pytest.raises(TaskRevokedError):
        get(result)
    after = setup.tasks.talk.apply_async(["a", "b"], model=model)
    assert get(after) == ["a", "b"]
    assert runner_of(after) == runner_of(result) and len(notes("began", id=result.id)) == 1


@pytest.mark.parametrize(("name", "model"), [("endless", None), ("hands_over", None), ("endless", "crowd")])
def test_a_revoke_ends_a_generator_at_its_next_chunk_and_keeps_the_model(setup, name, model):
    chunks = read(result := getattr(setup.tasks, name).apply_async(model=model))
    next(chunks)
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        list(chunks)
    assert_stopped_and_model_kept(setup, result, model)


def test_the_next_task_waits_for_a_thread_that_a_stopped_generator_began(setup):
    next(read(result := setup.tasks.fed.delay("fed"), cancel_on_close=True))
    wait_until(lambda: notes("closed", id=result.id))
    with pytest.raises(TimeoutError):
        setup.tasks.talk.delay("a").get(timeout=0.2)
    flag("fed").touch()
    assert_stopped_and_model_kept(setup, result)


@pytest.mark.slow
def test_a_revoked_generator_that_yields_no_more_loses_its_runner(setup):
    next(read(result := setup.tasks.talk.delay("a", "wait:never"), cancel_on_close=True))
    wait_until(lambda: not is_alive(runner_of(result)))
    assert get(setup.tasks.talk.delay("a")) == ["a"] and result.state == "REVOKED"


def leave_by_break(chunks):
    for _ in chunks:
        break


def leave_by_cancellation(chunks):
    async def main():
        with pytest.raises(asyncio.TimeoutError):
            async with asyncio.timeout(None) as limit:
                async for _ in chunks:
                    limit.reschedule(0) if not limit.expired() else None

    asyncio.run(main())


def leave_by_async_break(chunks):
    async def main():
        async for _ in chunks:
            break

    asyncio.run(main())


@pytest.mark.parametrize("leave", [leave_by_break, leave_by_cancellation, leave_by_async_break, Stream.close])
def test_a_reader_that_leaves_can_stop_the_task(setup, leave):
    runner_of(result := setup.tasks.endless.delay())
    leave(stream(result, timeout=60, cancel_on_close=True))
    assert_stopped_and_model_kept(setup, result)


def test_nothing_is_revoked_by_default_or_after_the_end_or_a_restart(setup, monkeypatch):
    revoked, talk = [], setup.tasks.talk
    monkeypatch.setattr(setup.app.control, "revoke", lambda *args, **_: revoked.append(args))
    result = talk.delay("a", "wait:stays", "retry")
    next(read(result))
    next(told := read(result, cancel_on_close=True))
    flag("stays").touch()
    with pytest.raises(StreamRestarted):
        list(told)
    get(result)
    whole = stream(result, cancel_on_close=True)
    assert list(whole) == ["a"]
    whole.close()
    with pytest.raises(KeyError):
        list(read(talk.delay("a", "raise:x"), cancel_on_close=True))
    leave_by_break(stream(talk.apply(["a", "b"]), cancel_on_close=True))
    assert revoked == []


def test_a_time_limit_ends_the_stream(task):
    with pytest.raises(TimeLimitExceeded):
        list(read(task.apply_async(["a", "wait:never"], time_limit=0.2)))


def test_a_soft_time_limit_reaches_the_function_even_while_a_chunk_is_being_sent(setup):
    result = setup.tasks.hurried.delay()
    assert (list(read(result))[-1], get(result)) == ("goodbye", "out of time")


def test_a_stream_expires_and_is_then_not_taken_for_an_empty_one(setup):
    get(result := setup.tasks.talk.delay("a"))
    with redis.from_url(setup.redis.url) as client:
        key = f"celery_gpu:stream:{result.id}"
        assert 3000 < client.ttl(key) <= 3600
        client.delete(key)
    with pytest.raises(StreamLost):
        next(read(result))


def test_a_stream_still_ends_once_its_outcome_has_left_the_backend(setup, monkeypatch):
    monkeypatch.setattr("celery_gpu.client.streaming.reader._RESULT_WITHIN", 0.1)
    good, bad = setup.tasks.talk.delay("a"), setup.tasks.talk.delay("a", "raise:x")
    for result in (good, bad):
        wait_until(result.ready)
        result.forget()
    assert list(stream(good.id, timeout=10, app=setup.app)) == ["a"]
    with pytest.raises(KeyError):
        list(stream(bad.id, timeout=10, app=setup.app))


def test_chunks_that_redis_lost_in_mid_task_are_sent_again(setup):
    result = setup.tasks.talk.delay("a", "wait:lost", "b")
    early = read(result)
    next(early)
    with redis.from_url(setup.redis.url) as client:
        assert client.delete(f"celery_gpu:stream:{result.id}")
    flag("lost").touch()
    assert (list(early), list(read(result))) == (["b"], ["a", "b"])


def test_a_reader_can_give_up_waiting(setup):
    with pytest.raises(TimeoutError):
        list(stream("no-such-task", timeout="50ms", app=setup.app))
    with pytest.raises(ConfigurationError, match="one task's result"):
        stream(None)


def test_an_eager_call_streams_too_and_a_direct_one_is_a_generator(setup):
    talk = setup.tasks.talk
    assert list(stream(talk.apply(["a", "array"], {"result": "done"}))) == ["a", [0, 1]]
    with pytest.raises(KeyError):
        list(stream(talk.apply(["a", "raise:x"]).id))
    assert list(talk("a", "b")) == ["a", "b"]


# Other brokers and backends, with `drive` in this process.


@pytest.fixture
def make_app(monkeypatch):
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.delenv(f"CELERY_{name}", raising=False)
    made = []

    def make(broker, backend, **conf):
        made.append(Celery(broker=broker, backend=backend, set_as_current=False, **conf))
        return made[-1]

    yield make
    for app in made:
        _state._deregister_app(app)


def run(app, chunks):
    request = SimpleNamespace(id="id", is_eager=False)
    task = SimpleNamespace(name="t", app=app, backend=app.backend, request=request, ignore_result=False)
    task.portable = lambda chunk: chunk
    return drive(task, (chunk for chunk in chunks))


@pytest.mark.parametrize("backend", [None, "rpc://", "cache+memory://", "redis"])
def test_the_stream_is_kept_in_whichever_redis_the_app_has_under_its_prefix(make_app, gpu_redis, backend):
    in_backend, prefix = backend == "redis", {"global_keyprefix": "shop_"}
    app = make_app(
        *(("amqp://127.0.0.1:1", gpu_redis.url) if in_backend else (gpu_redis.url, backend)),
        broker_transport_options=prefix,
        result_backend_transport_options=prefix,
    )
    result = run(app, "ab")
    if backend in ("cache+memory://", "redis"):
        app.backend.mark_as_done("id", result)
    assert list(read("id", app=app)) == result == ["a", "b"]
    with redis.from_url(gpu_redis.url) as client:
        assert client.exists("shop_celery_gpu:stream:id")


def test_only_the_latest_silent_tasks_are_remembered_and_an_id_may_be_used_again(
    make_app, gpu_redis, monkeypatch
):
    monkeypatch.setattr("celery_gpu.client.streaming.channel._SILENT_KEPT", 2)
    app, silent, ids = make_app(gpu_redis.url, None), SilentTasks(), ["a", "b", "id"]
    for each in ids:
        silent.expect(SimpleNamespace(app=app, ignore_result=False), SimpleNamespace(id=each))
    silent.announce()
    with pytest.raises(StreamLost):
        next(read("id", app=app))
    run(app, "x")
    assert [Channel(app, each).was_silent() for each in ids] == [False, True, False]


def test_an_attempt_that_was_given_up_cannot_write_into_the_next(make_app, gpu_redis):
    app = make_app(gpu_redis.url, None)

    def overtaken():
        yield "old"
        run(app, ["new"])
        yield "older"

    run(app, overtaken())
    assert list(read("id", app=app)) == ["new"]


def test_with_no_redis_the_task_still_has_its_result_and_the_reader_is_told(make_app):
    app = make_app("amqp://127.0.0.1:1", "rpc://")
    assert run(app, "ab") == ["a", "b"]
    with pytest.raises(ConfigurationError, match="Streaming needs Redis"):
        stream("id", app=app)


def test_a_reader_reports_a_redis_that_stays_away(make_app):
    app = make_app(f"redis://127.0.0.1:{free_port()}", None)
    with pytest.raises(BrokerUnavailable):
        list(stream("id", timeout=0.1, app=app))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_stream_outlasts_a_crash_with_rabbitmq_and_a_redis_backend(launch):
    with LocalRabbitMQ() as rabbit:
        setup = launch("tests.servers.chatter", "-Q", "batch", env={"CELERY_BROKER_URL": rabbit.url})
        text = []
        for chunk in read(setup.tasks.talk.delay("a", "crash", "b"), on_restart=text.clear):
            text.append(chunk)
        assert text == ["a", "b"]
        setup.worker.stop()
