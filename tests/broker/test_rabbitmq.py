"""What only RabbitMQ does."""

import itertools
import re

import kombu
import pytest

from celery_gpu.broker.amqp import messages, names
from celery_gpu.broker.amqp.channels import Channels
from celery_gpu.core import headers
from celery_gpu.errors import MessageTooLarge
from celery_gpu.testing import wait_until
from celery_gpu.testing.environment import redirected
from tests.local.rabbitmq import LocalRabbitMQ

from ..apps.journal import flag, notes
from .conftest import QUORUM
from .support import nothing_is_left, runs, waiting, words

pytestmark = pytest.mark.slow
classic = pytest.mark.parametrize("broker", ["classic"], indirect=True)


@pytest.mark.parametrize("broker", ["quorum"], indirect=True)
def test_the_first_task_of_a_quorum_queue_survives_a_crash_right_after_it_is_sent(start, broker):
    setup = start(workers=0)
    setup.tasks.do.delay()
    broker.server.restart()
    wait_until(lambda: waiting(setup) == 1)
    with kombu.Connection(broker.url) as connection:  # refused if it were of another type
        kombu.Queue("batch.a", queue_arguments={"x-queue-type": "quorum"}).declare(
            channel=connection.channel()
        )
    assert setup.tasks.do.delay() and waiting(setup) == 2


@classic
def test_restarts_charge_a_waiting_task_once_and_never_double_it(start, broker):
    setup = start(workers=0)
    for word in "abc":
        setup.tasks.do.delay(word)
    hand = setup.hand()
    for _ in range(2):
        broker.server.restart()
        wait_until(hand.reconnects)
        claims = hand.claim(3)
        assert words(claims) == list("abc")
        assert [claim.message.headers[headers.WORKERS_LOST] for claim in claims] == [1, 1, 1]
        hand.intake.release(claims, {})
        wait_until(lambda: hand.listen().depths["batch.a"] == 3 == waiting(setup))


@classic
def test_twin_copies_of_a_message_are_run_once(start, broker):
    """As when a worker dies between copying a message and acking it, and another copies it again."""
    setup = start(workers=0)
    setup.tasks.do.delay("twin")
    front = f"{names.FRONT}batch.a"
    with kombu.Connection(broker.url) as connection:
        channels = Channels(connection.connection)
        channels.declare(front, names.arguments(setup.app, front))
        original = (channel := channels.channel()).basic_get("batch.a")
        for marks in ({}, {headers.WORKERS_LOST: 1}):
            channels.confirm(channels.publish(messages.copy(original, marks), front))
        channel.basic_ack(original.delivery_tag)
    setup.wait_until_ready(*[setup.start_worker(wait=False) for _ in range(2)])
    wait_until(lambda: runs("twin"))
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"
    assert nothing_is_left(setup)
    assert len(runs("twin")) == 1


@classic
def test_tasks_are_put_back_through_a_new_connection_when_the_server_stops_reading_one(start, proxy):
    setup = start(workers=0)
    for number in range(100):
        setup.tasks.do.delay(str(number))
    with redirected(proxy.env):
        hand = setup.hand()
        claims = hand.claim(100)
        wait_until(lambda: proxy.connections == 2)  # one claims, and the later one publishes
        hand.intake.release([claims.pop()], {})
        claims += hand.claim(1)
        proxy.ignore_latest()
        hand.intake.release(claims, {})
        assert sorted(map(int, words(hand.claim(100)))) == list(range(100))


@classic
def test_a_task_past_the_servers_size_limit_is_refused_and_the_next_is_sent(start):
    setup = start(workers=0)
    with pytest.raises(MessageTooLarge, match="max_message_size"):
        setup.tasks.do.delay("x" * (17 << 20))
    setup.tasks.do.delay()
    assert waiting(setup) == 1


@classic
def test_a_queue_that_is_deleted_is_made_again_for_the_next_task(start, broker):
    setup = start()
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"
    with kombu.Connection(broker.url) as connection:
        connection.default_channel.queue_delete("batch.a")
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"


@classic
def test_priorities_the_apps_own_confirms_and_rpc_results_work(start):
    conf = {"task_queue_max_priority": 9, "broker_transport_options": {"confirm_publish": True}}
    setup = start(workers=0, conf=conf, env={"CELERY_RESULT_BACKEND": "rpc://"})
    results = [setup.tasks.do.apply_async([str(n)], priority=n) for n in (1, 9, 5)]
    setup.start_worker()
    assert [result.get(timeout=30) for result in results] == ["a/1", "a/9", "a/5"]
    assert [entry["word"] for entry in notes("run")] == ["9", "5", "1"]


def test_a_front_queue_with_no_leader_holds_up_no_task(start_on):
    with LocalRabbitMQ() as server:
        # The crash has to come before the server has saved the queue's name.
        for lane, model in itertools.product(("batch", "interactive", "realtime"), "ab"):
            with kombu.Connection(server.url) as connection:
                Channels(connection.connection).create(
                    f"{names.FRONT}{lane}.{model}", {"x-queue-type": "quorum"}
                )
            server.restart()
            if "was not found on this node" in server.log:
                break
        setup = start_on(server.url, {})
        options = [{"lane": lane, "model": each} for each in "ab"] * 20
        results = [
            setup.tasks.do.apply_async([str(n)], countdown=0.5, **each) for n, each in enumerate(options)
        ]
        assert all(result.get(timeout=60) for result in results)
        assert sorted(int(entry["word"]) for entry in notes("run")) == list(range(40))
        assert re.findall(r"The queue (\S+) has no leader", setup.worker.log) == [
            f"{names.FRONT}{lane}.{model}"
        ]


def test_a_task_that_outlasts_consumer_timeout_runs_once(start_on):
    limits = "[{rabbit, [{consumer_timeout, 1000}, {channel_tick_interval, 500}]}]."
    server = LocalRabbitMQ()
    (server.folder / "advanced.config").write_text(limits)
    with server:
        setup = start_on(server.url, QUORUM, workers=2)
        result = setup.tasks.do.delay("wait:go")
        wait_until(lambda: sum(worker.log.count("The broker is back") for worker in setup.workers) >= 4, 60)
        flag("go").touch()
        assert result.get(timeout=30) == "a/wait:go"
        assert nothing_is_left(setup)
        assert len(runs("wait:go")) == 1


def test_workers_drain_the_queues_of_a_server_that_blocks_publishers(start_on):
    with LocalRabbitMQ() as server:
        setup = start_on(server.url, {}, workers=0)
        results = [setup.tasks.do.delay(str(number)) for number in range(5)]
        server.stop()
        with (server.folder / "rabbitmq.conf").open("a") as file:
            file.write("disk_free_limit.absolute = 1000000GB\n")
        server.start()
        server.wait_for_log("Publishers will be blocked")
        setup.start_worker("--without-heartbeat", wait=False)
        assert [result.get(timeout=30) for result in results] == [f"a/{number}" for number in range(5)]
