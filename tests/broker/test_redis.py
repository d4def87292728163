"""The ways that people run Redis."""

import contextlib
import subprocess
import time

import celery
import pytest
import redis

import celery_gpu
from celery_gpu.broker.redis.leases import Leases
from celery_gpu.compat.full_redis import HEADROOM
from celery_gpu.local import LocalProcess, LocalRedis, fetch_package, find_program, free_port
from celery_gpu.local.redis import find_server
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from .support import nothing_is_left, runs, waiting, words

slow = pytest.mark.slow
POLLING = "queues are polled"


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(LocalRedis(*flags, **options))


def works(setup):
    """A task that wakes the worker, one that is parked, one from a bare lane, and the view from outside."""
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"
    assert setup.tasks.do.delay("retry").get(timeout=30) == "a/retry"
    with setup.app.producer_or_acquire() as producer:
        message = setup.app.amqp.as_task_v2("bare", "brokers.do", ["bare"])
        setup.app.amqp.send_task_message(producer, "brokers.do", message, queue="batch")
    assert setup.app.AsyncResult("bare").get(timeout=30) == "a/bare"
    with setup.store() as store:
        wait_until(lambda: store.notices("worker"))
    return nothing_is_left(setup) and "unavailable" not in setup.worker.log


@pytest.mark.slow
def test_a_password_a_unix_socket_and_a_key_prefix(serve, start_on, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "redis.sock"
    server = serve("--requirepass", "p@ss", "--unixsocket", str(path))
    options = {"broker_transport_options": {"global_keyprefix": "shop:"}}
    setup = start_on(f"redis+socket://:p%40ss@{path}?virtual_host=2", options)
    setup.tasks.do.apply_async(countdown=3600)
    assert works(setup)
    keys = server.client(password="p@ss", db=2).keys()
    assert b"shop:celery_gpu:parked" in keys
    # These are from the ping that waits for a slow worker's start, which knows no prefix.
    ours = [key for key in keys if b"pidbox" not in key and key != b"_kombu.binding_deadlines"]
    assert [key for key in ours if not key.startswith(b"shop:")] == []
    assert POLLING not in setup.worker.log


@pytest.mark.slow
def test_an_acl_user_who_may_not_use_client_tracking_or_any_dangerous_command(serve, start_on):
    rules = ["on", ">secret", "~*", "&*", "+@all", "-@dangerous", "-client", "-scan"]
    server = serve("--user", "shop", *rules, "--user", "default", "off")
    setup = start_on(f"redis://shop:secret@127.0.0.1:{server.port}/0", {})
    assert works(setup)
    assert POLLING in setup.worker.log


@slow
def test_tls(serve, start_on, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    openssl = find_program("openssl", package="openssl")
    subprocess.run([openssl, *request.split(), "-keyout", key, "-out", certificate], check=True)
    serve(
        *("--tls-port", str(port), "--tls-auth-clients", "no"),
        *("--tls-cert-file", str(certificate), "--tls-key-file", str(key)),
    )
    setup = start_on(f"rediss://127.0.0.1:{port}/0?ssl_cert_reqs=required&ssl_ca_certs={certificate}", {})
    assert works(setup)
    assert POLLING not in setup.worker.log


@slow
def test_valkey(serve, start_on):
    server = serve(program=fetch_package("valkey-server") / "bin" / "valkey-server")
    assert server.client().info()["server_name"] == "valkey"
    setup = start_on(server.url, {})
    assert works(setup)
    assert POLLING not in setup.worker.log


@slow
def test_a_sentinel_failover_neither_loses_nor_repeats(serve, start_on, tmp_path):
    master = serve("--repl-diskless-sync-delay", "0")
    replica = serve("--replicaof", "127.0.0.1", str(master.port))
    wait_until(lambda: replica.client().info()["master_link_status"] == "up")
    port, config = free_port(), tmp_path / "sentinel.conf"
    config.write_text(
        f"bind 127.0.0.1\nport {port}\ndir {tmp_path}\nsentinel monitor main 127.0.0.1 {master.port} 1\n"
        "sentinel down-after-milliseconds main 1000\n"
    )
    sentinel = LocalProcess("Sentinel", [find_server(), config, "--sentinel"], tmp_path / "sentinel.log")
    with contextlib.closing(sentinel):
        sentinel.start()
        sentinel.wait_for_log("+slave")
        setup = start_on(
            f"sentinel://127.0.0.1:{port}", {"broker_transport_options": {"master_name": "main"}}
        )
        results = [setup.tasks.do.delay(word) for word in ("wait:go", "next")]
        wait_until(lambda: runs("wait:go"))
        offset = master.client().info()["master_repl_offset"]
        wait_until(lambda: replica.client().info()["slave_repl_offset"] >= offset)
        master.kill()
        setup.worker.wait_for_log("The broker is back", timeout=60)
        flag("go").touch()
        results.append(setup.tasks.do.delay("after"))
        assert [result.get(timeout=30) for result in results] == ["a/wait:go", "a/next", "a/after"]
        assert nothing_is_left(setup)
    assert (len(notes("run")), len(notes("loaded"))) == (3, 1)


@pytest.mark.parametrize(
    "options", [{}, {"priority_steps": list(range(10)), "sep": ":"}], ids=["usual", "ten"]
)
def test_priorities_order_a_queue_and_outlast_a_release(serve, start_on, options):
    setup = start_on(serve().url, {"broker_transport_options": options}, workers=0)
    (setup.folder / "tunes").mkdir()
    (setup.folder / "tunes" / "v").touch()
    for priority in (9, 0, 6, 3):
        setup.tasks.do.apply_async([priority], priority=priority, model="tuned:v")
    assert waiting(setup, "batch.tuned:v") == 4
    hand = setup.hand()
    hand.intake.release(hand.claim(3, "batch.tuned:v"), {})
    assert words(hand.claim(4, "batch.tuned:v")) == [0, 3, 6, 9]


@slow
def test_workers_drain_a_server_that_is_at_its_memory_limit(serve, start_on):
    server = serve()
    setup = start_on(server.url, {}, lease=2)
    results = [setup.tasks.do.delay(word) for word in ("wait:go", "crash", *map(str, range(20)))]
    wait_until(lambda: runs("wait:go"))
    server.client().config_set("maxmemory", 1)
    with pytest.raises(redis.ResponseError, match="maxmemory"):
        server.client().set("any", 1)
    flag("go").touch()
    assert results[-1].get(timeout=60) == "a/19"
    with setup.store() as store:
        wait_until(lambda: store.count_dead_letters() == 1)
    assert "unavailable" not in setup.worker.log


@pytest.mark.slow
def test_a_worker_starts_on_a_redis_that_is_full_of_tasks_and_drains_it_into_the_same_redis(launch):
    setup = launch("tests.broker.app", workers=0, env={"BROKER_TEST_CONF": "{}"})
    setup.tasks.configure()
    do, client = setup.tasks.do, setup.redis.client()
    gated = do.delay("wait:go")
    chained = (do.s("x") | do.s())()
    joined = celery.chord([do.s("p"), do.s("retry")])(setup.tasks.ordinary.s())
    bare = setup.app.send_task("brokers.do", ["bare"], queue="batch")
    backlog = [do.delay("x" * 20_000).id for _ in range(150)]
    client.config_set("maxmemory", client.info()["used_memory"] - 100_000)
    with pytest.raises(Exception, match="maxmemory"):
        do.delay()
    worker = setup.start_worker()
    wait_until(lambda: runs("wait:go"))
    assert [each["answering"] for each in setup.status()["workers"]] == [True]
    with pytest.raises(redis.ResponseError, match="maxmemory"):
        client.lpush("batch.a", "senders are still refused")
    flag("go").touch()
    wait_until(lambda: setup.app.AsyncResult(backlog[-1]).successful())
    results = [each.get(timeout=30) for each in (gated, chained, joined, bare)]
    assert results == ["a/wait:go", "a/a/x", ["a/p", "a/retry"], "a/bare"]
    assert worker.running


def test_results_take_a_full_redis_only_so_far_past_its_limit(serve):
    client = serve("--maxmemory", "4mb").client()
    with pytest.raises(redis.ResponseError, match="maxmemory"):
        for number in range(1000):
            client.eval(HEADROOM + "redis.call('SET', KEYS[1], ARGV[1])", 1, number, "x" * 20_000)
    assert 5.8 < client.info()["used_memory"] / 2**20 < 6.2


@pytest.mark.parametrize("step", [-3600, -30, 0, 30, 3600])
def test_a_step_of_the_servers_clock_neither_ends_a_live_lease_nor_prolongs_a_dead_one(step):
    leases, over_at = Leases(12), {}
    for now in range(100, 160, 2):
        stepped = lambda moment: moment + step * (moment > 101)  # noqa: E731
        ends = {b"dead-12.0": 100 + 12, b"live-12.0": stepped(now - 1.9) + 12}
        ends[b"patient-60.0"] = stepped(now // 10 * 10) + 60
        for worker, _ in leases.over({k: b"%f" % v for k, v in ends.items()}, stepped(now), now):
            over_at.setdefault(worker, now)
    assert over_at == {b"dead-12.0": 112}


def test_a_lease_that_a_clock_step_has_ended_early_is_not_taken_over(serve, start_on):
    server = serve()
    setup, client = start_on(server.url, {}, workers=0, lease=2), server.client()
    setup.tasks.do.delay()
    holder, other = setup.hand(), setup.hand()
    holder.claim(1)
    for number in range(15):  # the other begins to sweep after half a lease
        client.zadd("celery_gpu:leases", dict.fromkeys(client.zrange("celery_gpu:leases", 0, -1), number))
        assert other.listen().intake.upkeep() == []
        time.sleep(0.1)


@pytest.mark.parametrize("database", [0, 1])
def test_a_redis_in_cluster_mode_is_refused_by_that_name(serve, start_on, tmp_path, database):
    options = ("--cluster-config-file", str(tmp_path / "nodes.conf"), "--cluster-port", str(free_port()))
    server = serve("--cluster-enabled", "yes", *options)
    setup = start_on(f"redis://127.0.0.1:{server.port}/{database}", {}, workers=0)
    with pytest.raises(celery_gpu.ConfigurationError, match="is in cluster mode"):
        celery_gpu.status(setup.app)
    if not database:
        done = setup.celery("worker")
        assert done.returncode == 1
        assert "can't use Redis Cluster" in done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize(("policy", "warns"), [("allkeys-lru", True), ("volatile-lru", False)])
def test_an_eviction_policy_that_can_drop_queues_is_warned_of(serve, start_on, caplog, policy, warns):
    start_on(serve("--maxmemory", "1gb", "--maxmemory-policy", policy).url, {}, workers=0).hand()
    assert ("Set maxmemory-policy to noeviction" in caplog.text) is warns
