"""What compat/worker.py, compat/amqp.py and compat/full_redis.py take for granted."""

import inspect
import json
import struct
from queue import Empty
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import amqp
import pytest
import redis
from celery import Celery
from celery.apps.worker import Worker
from celery.backends.redis import RedisBackend
from celery.worker import control, state
from celery.worker.consumer import Consumer
from celery.worker.consumer.control import Control
from celery.worker.consumer.tasks import Tasks
from kombu import Consumer as KombuConsumer
from kombu import Message, Queue
from kombu.transport.redis import Channel

from celery_gpu.compat import full_redis, worker
from celery_gpu.compat.amqp import sendable, survive_bad_properties
from celery_gpu.local import LocalRedis


@pytest.fixture(scope="module")
def server():
    with LocalRedis() as server:
        yield server


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
        client.config_set("maxmemory", 0)
        client.flushall()


@pytest.fixture
def app(server, client):
    with Celery(broker=server.url, backend=server.url, set_as_current=False) as app:
        app.conf.broker_transport_options = {"global_keyprefix": "p:"}
        yield app


@pytest.fixture
def restore(monkeypatch):
    """`restore(owner, *names)` undoes the patches of these attributes after the test."""
    return lambda owner, *names: [monkeypatch.setattr(owner, name, getattr(owner, name)) for name in names]


@pytest.fixture
def consumer(app):
    return Consumer(Mock(), app=app, pool=Mock(num_processes=1), controller=MagicMock(), hostname="w")


# compat/worker.py. test_contracts.py has revocation_of, announce_revoked and filter_queue_changes.


def test_a_worker_stops_and_reloads_through_the_methods_that_call_first_wraps():
    assert "worker.wait_for_soft_shutdown()" in inspect.getsource(inspect.getmodule(Worker))
    assert "controller.reload(" in inspect.getsource(control.pool_restart)


def test_every_task_message_can_be_seen_before_celery_and_after_it_chokes(consumer):
    takes, rescues = Mock(side_effect=[True, False, True]), Mock(return_value=True)
    worker.see_messages_first(consumer, takes, rescues)
    handle, message = consumer.create_task_handler(), Message(headers={"task": ["unhashable"]})
    handle(message)
    rescues.assert_not_called()
    handle(message)
    rescues.assert_called_once_with(message)

    assert "on_decode_error=c.on_decode_error" in inspect.getsource(Tasks.start)
    damaged = Message(b"no", headers={"compression": "application/x-gzip"})
    KombuConsumer(None, on_decode_error=consumer.on_decode_error)._receive_callback(damaged)
    takes.assert_called_with(damaged)


def test_what_kombu_pops_from_redis_can_be_set_aside_before_it_is_parsed(app, client, restore):
    restore(Channel, "_brpop_read")
    worker.catch_bad_envelopes({"batch"}, lambda queue: f"{queue}.bad")
    with app.connection_for_read() as connection:
        client.lpush("p:batch", "{")
        connection.Producer().publish("sound", routing_key="batch")
        with connection.SimpleQueue(Queue("batch")) as queue:
            assert queue.get(timeout=10).body == b"sound"
            with pytest.raises(Empty):
                queue.get_nowait()
    assert client.lrange("p:batch.bad", 0, -1) == [b"{"]


def test_a_worker_can_answer_to_a_second_name(consumer):
    consumer.steps = [step := Control(consumer)]
    worker.answer_also_to(consumer, "w#tag")
    node = step.box.node
    node.mailbox, node.handlers = MagicMock(), {"ping": lambda _: "pong"}
    reply_to = {"exchange": "e", "routing_key": "k"}
    for name in ("w", "other", "w#tag"):
        step.box.on_message({"method": "ping", "destination": [name], "reply_to": reply_to}, None)
    replies = [call.args[0] for call in node.mailbox._publish_reply.call_args_list]
    assert replies == [{"w": "pong"}, {"w#tag": "pong"}]


def test_a_node_reads_its_commands_from_the_queue_that_the_mailbox_names(app):
    worker.own_command_queue(app, "tag")
    with app.connection_for_read() as connection:
        [queue] = app.control.mailbox.Node("w", channel=connection.default_channel).Consumer().queues
    assert queue.name.startswith("w.tag.")


def test_remote_commands_are_looked_up_in_a_table_that_can_be_changed(consumer, monkeypatch):
    for name in ("revoke", "active_queues"):
        monkeypatch.setitem(control.Panel.data, name, control.Panel.data[name])
    worker.after_command("revoke", action := Mock())
    worker.extend_active_queues(lambda _: [{"name": "batch.a"}])
    node = Control(consumer).box.node
    assert "ok" in node.handle("revoke", {"task_id": "contract"})
    state.revoked.discard("contract")
    action.assert_called_once_with(node.state, {"task_id": "contract"})
    assert node.handle("active_queues", {}) == [{"name": "batch.a"}]


def test_the_sets_of_requests_can_be_changed_while_they_are_listed(monkeypatch):
    class Ours:
        pass

    for name in ("active_requests", "reserved_requests"):
        monkeypatch.setattr(state, name, type(getattr(state, name))())
    worker.share_requests(Ours)
    state.reserved_requests.add(first := Ours())
    second = Ours()
    for _ in state.reserved_requests:
        state.reserved_requests.add(second)
    assert set(iter(state.reserved_requests)) == {first, second}
    assert (len(state.reserved_requests), bool(state.reserved_requests)) == (0, True)


# compat/amqp.py


def test_a_message_whose_headers_cannot_be_parsed_comes_without_them():
    survive_bad_properties()
    table = b"\x02atT" + struct.pack(">Q", 2**60)  # a time beyond Python's
    message = amqp.Message()
    message.inbound_header(struct.pack(">HxxQHI", 60, 3, 0x2000, len(table)) + table)
    assert (message.properties, message.body_size) == ({}, 3)


def test_headers_are_left_out_until_the_rest_fit_a_frame():
    given = {"id": "a", "odd": object(), "ours": "x" * 90_000, "big": "x" * 60_000}
    assert sendable(given, keep={"ours"}).keys() == {"id", "ours"}
    many = sendable({f"{number}": number for number in range(20_000)})
    assert len(amqp.Message(application_headers=many)._serialize_properties()) < amqp.Connection().frame_max


# compat/full_redis.py


@pytest.fixture
def fill(client, restore):
    """`fill()` puts Redis a little over its limit."""
    restore(redis.Redis, "_execute_command", "register_script")
    restore(redis.client.Pipeline, "_execute_transaction")
    restore(Channel, "_create_client")
    restore(RedisBackend, "_create_client")
    restore(full_redis, "_is_worker")

    def fill():
        client.setrange("ballast", 16_000_000, "x")
        client.config_set("maxmemory", client.info()["used_memory"] - 4_000_000)

    yield fill
    full_redis._patch_clients.cache_clear()
    full_redis.mark_pools.cache_clear()


def test_a_full_redis_takes_kombus_bookkeeping_but_no_senders_message(app, client, fill):
    full_redis.let_bookkeeping_through()
    with app.connection_for_write() as connection, connection.SimpleQueue("q") as queue:
        queue.put("first")
        fill()
        with connection.SimpleQueue("other"):
            assert client.exists("p:_kombu.binding.other")  # one command
        queue.get(timeout=10)
        assert client.hlen("p:unacked") == 1  # a transaction
        with pytest.raises(redis.OutOfMemoryError):
            queue.put("second")


def test_a_full_redis_takes_a_workers_messages_results_and_chords(app, client, fill):
    full_redis.let_work_through(app)
    fill()
    with app.connection_for_write() as connection:
        connection.Producer().publish("next step", routing_key="q")
    assert client.llen("p:q") == 1
    app.backend.mark_as_done("done", 1)
    app.backend.store_result("started", None, "STARTED")
    part = SimpleNamespace(id="part", group="group", group_index=0, chord=None)
    app.backend.on_chord_part_return(part, "SUCCESS", 1)
    assert client.zcard(app.backend.get_key_for_group("group", ".j")) == 1
    assert json.loads(client.get("celery-task-meta-done"))["result"] == 1
    assert json.loads(client.get("celery-task-meta-started"))["status"] == "STARTED"
    assert app.backend.client.register_script("return redis.call('INCR', KEYS[1])")(["count"]) == 1
    with pytest.raises(redis.OutOfMemoryError):
        client.set("a user's own", 1)
