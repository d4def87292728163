"""A result backend that is full, read-only or away delays a task, and does nothing else to it."""

import contextlib
import itertools
import signal
import socket
import time
from types import SimpleNamespace

import pytest
import redis
from celery import Celery, chord
from celery.exceptions import ChordError, SoftTimeLimitExceeded, WorkerLostError
from kombu import Queue
from kombu.exceptions import OperationalError

import celery_gpu
from celery_gpu.compat.outages import is_outage, patiently
from celery_gpu.local import LocalRedis
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import all_of, dead_letters, get, started

pytestmark = pytest.mark.slow

LONGER_THAN_THE_LIMITS = 3
gates = map(str, itertools.count())


@contextlib.contextmanager
def configured(server, name, value):
    with server.client() as client:
        client.config_set(name, value)
        yield
        client.config_set(name, 0)


def full(server):
    return configured(server, "maxmemory", 1)


def short_of_replicas(server):
    return configured(server, "min-replicas-to-write", 1)


@contextlib.contextmanager
def read_only(server):
    with server.client() as client, socket.socket() as primary:
        primary.bind(("127.0.0.1", 0))
        client.replicaof(*primary.getsockname())
        yield
        client.replicaof("NO", "ONE")


@contextlib.contextmanager
def away(server):
    server.stop()
    yield
    server.start()


@contextlib.contextmanager
def frozen(server):
    server.signal(signal.SIGSTOP)
    yield
    server.signal(signal.SIGCONT)


# What to send, and what it ends in.
PATHS = {
    "small": (lambda t, s: s(t.act), "done"),
    "large": (lambda t, s: s(t.act), "x" * 2_000_000),
    "raises": (lambda t, s: s(t.act), ValueError),
    "retries": (lambda t, s: s(t.act), "done"),
    "progress": (lambda t, s: s(t.act), "done"),
    "replaces": (lambda t, s: s(t.act), ["a"]),
    "chain": (lambda t, s: s(t.act) | t.echo.s(), "done"),
    "chord": (lambda t, s: chord([s(t.act)], t.echo.s()), ["done"]),
    "stream": (lambda t, s: s(t.chat), ["a", "b"]),
    "breaks": (lambda t, s: s(t.chat), ValueError),
}


def send(setup, path, gate, model):
    return PATHS[path][0](setup.tasks, lambda task: task.s(f"{path}:{gate}").set(model=model)).delay()


def strike(outage, server, gate, words):
    for word in words:
        started(f"{word}:{gate}")
    with outage(server):
        flag(gate).touch()
        time.sleep(LONGER_THAN_THE_LIMITS)


def outcomes(setup, results):
    """Asked afresh, since the sender's own subscriptions may have been cut."""
    wait_until(lambda: all(setup.app.AsyncResult(each.id).ready() for each in results))
    values = [setup.app.AsyncResult(each.id).result for each in results]
    return [type(each) if isinstance(each, Exception) else each for each in values]


def check(setup, outage, server, paths, model):
    gate = next(gates)
    results = [send(setup, path, gate, model) for path in paths]
    strike(outage, server, gate, paths)
    assert outcomes(setup, results) == [PATHS[path][1] for path in paths]
    assert [len(notes("run", word=f"{path}:{gate}")) for path in paths] == [
        1 + (path == "retries") for path in paths
    ]
    wait_until(lambda: len(notes("failed", word=f"raises:{gate}")) == ("raises" in paths))
    assert "Evicting" not in setup.worker.log


class TestABackendOfItsOwn:
    @pytest.fixture
    def backend(self):
        with LocalRedis(persist=True) as server:
            yield server

    @pytest.fixture
    def setup(self, backend, launch):
        return launch("outages", env={"CELERY_RESULT_BACKEND": backend.url})

    @pytest.mark.parametrize("outage", [full, read_only, short_of_replicas, away, frozen])
    def test_every_path_only_waits_on_threads(self, setup, backend, outage):
        check(setup, outage, backend, list(PATHS), "threads")

    @pytest.mark.parametrize("outage", [read_only, away])
    def test_the_workers_own_failure_of_a_task_waits_too(self, setup, backend, outage):
        result = chord([setup.tasks.dies.s("dies:go")], setup.tasks.echo.s()).delay()
        strike(outage, backend, "go", ["dies"])
        assert outcomes(setup, [result.parent.results[0], result]) == [WorkerLostError, ChordError]
        dead_letters(setup, 1)
        assert len(notes("failed")) == 1

    def test_a_result_that_can_never_be_stored_is_a_dead_letter(self, setup, backend):
        result = setup.tasks.echo.s("a").freeze()
        with backend.client() as client:
            client.lpush(f"celery-task-meta-{result.id}", "not a result")
        setup.tasks.echo.apply_async(["a"], task_id=result.id)
        assert "WRONGTYPE" in dead_letters(setup, 1)[0].reason
        assert get(setup.tasks.echo.delay("b")) == "b"


class TestOneRedisForBoth:
    @pytest.fixture
    def setup(self, launch):
        return launch("outages")

    @pytest.mark.parametrize("path", ["small", "large", "raises", "progress", "chain"])
    def test_a_task_only_waits(self, setup, path):
        check(setup, full, setup.redis, [path], "plain")

    @pytest.mark.parametrize("outage", [full, frozen, read_only, short_of_replicas])
    def test_every_path_only_waits_on_threads(self, setup, outage):
        check(setup, outage, setup.redis, list(PATHS), "threads")

    def test_a_batch_only_waits(self, setup):
        results = [setup.tasks.many.delay(f"{word}:go") for word in ("good", "bad")]
        strike(full, setup.redis, "go", ["good"])
        assert outcomes(setup, results) == ["done", ValueError]
        assert len(notes("run")) == 2

    def test_a_time_limit_goes_on_after_the_outage(self, setup):
        result = setup.tasks.act.delay("overruns:go")
        strike(full, setup.redis, "go", ["overruns"])
        assert not result.ready()
        assert outcomes(setup, [result]) == [SoftTimeLimitExceeded]


@pytest.mark.parametrize("database", [False, True])
def test_a_retrys_state_that_comes_late_does_not_replace_the_outcome(launch, tmp_path, database):
    setup = launch(
        "outages", env={"CELERY_RESULT_BACKEND": f"db+sqlite:///{tmp_path}/db"} if database else {}
    )
    flag("go").touch()
    assert setup.app.AsyncResult("first").state == "PENDING"  # makes the tables
    result = setup.tasks.act.apply_async(["overtaken:go"], model="threads", soft_time_limit=30, time_limit=60)
    wait_until(lambda: notes("retried"))
    assert setup.app.AsyncResult(result.id).state == "FAILURE"


def test_a_chords_last_part_is_still_the_last_when_it_runs_again_or_its_reply_was_lost():
    def claims(part, token):
        return backend._chord_part_return_script(keys, [part, part, 1, 0, 0, 0, 5, token])[3]

    with LocalRedis() as server, Celery(backend=server.url, set_as_current=False) as app:
        backend = app.backend
        backend.client.set("size", 2)
        keys = ["j", "t", "size", "d", "g", "c"]
        tries = [("first", "a"), ("last", "b"), ("last", "b"), ("first", "c"), ("last", "d")]
        assert patiently(backend, lambda: [claims(*each) for each in tries]) == [0, 1, 1, 0, 1]
        assert backend.client.get("c") == b"d"


def test_a_chords_body_runs_though_a_runner_dies_as_it_sends_it(launch):
    first = launch("outages").tasks.first
    assert get(chord([first.s("a"), first.s("b")], first.s("fatal")).delay()) == ["a", "b"]
    assert flag("died").exists()


def test_a_task_is_sent_though_the_broker_goes_away_while_its_queue_is_declared(monkeypatch):
    def declare_or_fail(*args, **options):
        if next(outages, False):
            raise redis.ConnectionError("Connection closed by server.")
        return declare(*args, **options)

    declare, outages = Queue.declare, iter([True])
    monkeypatch.setattr(Queue, "declare", declare_or_fail)
    with LocalRedis() as server, Celery(broker=server.url, set_as_current=False) as app:
        patiently(app.backend, lambda: app.send_task("anything", queue="new"))
        assert server.client().llen("new") == 1


def test_a_script_is_loaded_again_when_a_restart_has_lost_it_before_its_first_use(monkeypatch):
    def load_and_lose(source):
        digest = load(source)
        if next(restarts, False):
            client.script_flush()
        return digest

    with LocalRedis() as server, Celery(backend=server.url, set_as_current=False) as app:
        client, restarts = app.backend.client, iter([True, True])
        load, script = client.script_load, client.register_script("return redis.call('INCR', 'runs')")
        monkeypatch.setattr(client, "script_load", load_and_lose)
        assert patiently(app.backend, script) == 1


def wrapped(cause):
    error = OperationalError(str(cause))
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (redis.BusyLoadingError(), True),
        (redis.ResponseError("MISCONF Redis is configured to save RDB snapshots"), True),
        (redis.ResponseError("Command # 1 (SET a b) of pipeline caused error: BUSY Redis is busy"), True),
        (wrapped(redis.OutOfMemoryError()), True),
        (wrapped(ConnectionRefusedError()), True),
        (wrapped(redis.ResponseError("WRONGTYPE Operation against a key")), False),
        (redis.exceptions.NoPermissionError(), False),
        (KeyError("status"), False),
    ],
)
def test_only_errors_that_may_pass_are_outages(error, passes):
    assert is_outage(error) is passes


def test_another_backend_knows_its_own_outages_but_a_bad_query_is_none():
    backend = SimpleNamespace(exception_safe_to_retry=lambda _: True)
    errors = [type(name, (Exception,), {})() for name in ("OperationalError", "DataError")]
    assert [is_outage(error, backend) for error in errors] == [True, False]


def test_an_endless_stream_that_nobody_reads_meets_its_limit(launch):
    setup = launch("outages", env={"CELERY_GPU_MAX_STREAM_SIZE": "20KiB"})
    result, chunks = setup.tasks.endless.delay(), []
    with pytest.raises(celery_gpu.StreamTooLarge, match=r"over 20 KiB.* gpu_max_stream_size"):
        get(result)
    with pytest.raises(celery_gpu.StreamTooLarge):
        chunks.extend(celery_gpu.stream(result, timeout=10))
    assert chunks == list(range(101))
    assert len(notes("closed")) == 1
    assert isinstance(setup.tasks.endless.apply().result, celery_gpu.StreamTooLarge)


def test_an_endless_stream_leaves_a_small_redis_usable(launch):
    setup = launch("outages")
    with configured(setup.redis, "maxmemory", "6mb"):
        with pytest.raises(celery_gpu.StreamTooLarge, match="maxmemory"):
            get(setup.tasks.endless.delay())
        assert get(setup.tasks.echo.delay(1)) == 1


def test_an_error_that_only_quotes_a_gpus_is_an_ordinary_failure(launch):
    setup = launch("outages")
    texts = ["used memory > 'maxmemory'", "CUDA out of memory.", "CUDA error: device-side assert triggered"]
    errors = all_of([setup.tasks.quotes.delay(text) for text in texts])
    assert [type(error) for error in errors] == [redis.OutOfMemoryError, RuntimeError, RuntimeError]
    assert [len(notes("quoted", text=text)) for text in texts] == [2, 2, 2]  # as autoretry_for asks
    assert len({each["pid"] for each in notes("quoted")}) == 1
    assert "Evicting" not in setup.worker.log
