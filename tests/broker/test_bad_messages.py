"""Seeded damage to messages and notices. BAD_MESSAGE_SEEDS=20 tries more of it."""

import base64
import contextlib
import copy
import json
import os
import random
import struct

import amqp
import kombu
import pytest

import celery_gpu
from celery_gpu.broker import notices
from celery_gpu.broker.amqp import names
from celery_gpu.broker.amqp.channels import Channels
from celery_gpu.broker.amqp.messages import key_of
from celery_gpu.compat.amqp import sendable
from celery_gpu.core import headers
from celery_gpu.monitoring.dead_letters import retry_letter
from celery_gpu.testing import wait_until

from .support import runs

SEEDS = range(int(os.environ.get("BAD_MESSAGE_SEEDS", "1")))
ODD = [
    None, True, 0, -1, 1.5, 2**62, 1e300, float("nan"), float("inf"), "", " ", "x", "a\nb\0", "file-\udcff",
    "é" * 400, "0001-01-01T00:00:00+14:00", [], ["a"], [[]], [None, None], ["a", {}], [1e300, -1], {},
    {"a": 1}, {"lane": 1}, {"model": {}}, [{"task": "x", "options": None}],
    [{"subtask_type": "chord", "kwargs": 1}], {"__type__": "datetime", "__value__": "x"},
    {"__type__": "bytes", "__value__": "x"},
]  # fmt: skip
MORE_HEADERS = [
    *headers.MARKS, *headers.PLACEMENT, headers.ERRBACK, headers.INHERITED, names.COPY, names.PARKED,
    names.LETTER, "compression", "get", "update", "children", "called_directly", "headers", "chord",
    "x-delivery-count",
]  # fmt: skip
NOT_ENVELOPES = [b"", b"\xff\x00", b"[]", b"{}", b"null", b"[" * 100_000, b'{"body": "']
QUICK = {"CELERY_GPU_UNKNOWN_TASK_WAIT": "1s"}


def damaged(chance, whole):
    """A copy with one value, at any depth, replaced or removed."""
    whole, places = copy.deepcopy(whole), []
    left = [whole]
    while left:
        parent = left.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            left += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = chance.choice(places)
    if chance.random() < 0.1:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(chance.choice(ODD))
    return whole


def envelopes(setup, seed, count):
    """Each with its queue. The body is not encoded yet."""
    chance, step = random.Random(seed), setup.tasks.ordinary.si().set(task_id="step")
    for number in range(count):
        name = chance.choice(["brokers.do", "brokers.do", "brokers.many", "brokers.once", "gone"])
        task_id, queue = f"bad-{seed}-{number}", chance.choice(["batch.a", "batch.a", "batch"])
        canvas = {"chain": [step], "errbacks": [step]} if chance.random() < 0.3 else {}
        fields, _, body, _ = setup.app.amqp.as_task_v2(task_id, name, ["hi"], **canvas)
        fields |= {"stamped_headers": ["by"], "stamps": {"by": "me"}, headers.SENT_AT: 1e9}
        properties = {"correlation_id": task_id, "reply_to": "me", "priority": 0, "delivery_mode": 2}
        properties |= {"delivery_info": {"exchange": "", "routing_key": queue}, "delivery_tag": task_id}
        envelope = {"body": body, "content-type": "application/json", "content-encoding": "utf-8"}
        envelope |= {"headers": fields, "properties": properties | {"body_encoding": "base64"}}
        envelope = json.loads(json.dumps(envelope))
        if chance.random() < 0.25:
            envelope["headers"][chance.choice(sorted(MORE_HEADERS))] = chance.choice(ODD)
        for _ in range(chance.choice([1, 1, 2, 4])):
            envelope = damaged(chance, envelope)
        yield queue, envelope


class OnRedis:
    def __init__(self, broker):
        self.client = broker.server.client()

    def send(self, queue, envelope):
        if isinstance(envelope, dict) and isinstance(envelope.get("body"), list):
            envelope = envelope | {"body": base64.b64encode(json.dumps(envelope["body"]).encode()).decode()}
        return self.client.lpush(queue, envelope if isinstance(envelope, bytes) else json.dumps(envelope))

    def send_worst(self):
        for text in NOT_ENVELOPES:
            for queue in ("batch.a", "batch", "celery"):
                self.send(queue, text)
            self.client.xadd("celery_gpu:revoked", {"revoke": text})

    def tell(self, worker, told):
        self.client.zadd("celery_gpu:leases", {worker: 2e9})
        for topic, notice in told.items():
            self.client.set(f"celery_gpu:notice:{worker}:{topic}", json.dumps(notice), px=1000)

    def close(self):
        self.client.close()


class OnRabbitMQ:
    def __init__(self, broker):
        self.connection, self.chance = kombu.Connection(broker.url), random.Random(0)
        self.channels = Channels(self.connection.connection)

    def send(self, queue, envelope):
        fields, body = envelope.get("headers"), json.dumps(envelope.get("body"))
        given = {
            "application_headers": sendable(fields) if isinstance(fields, dict) else {},
            "content_type": str(envelope.get("content-type"))[:100],
            "content_encoding": str(envelope.get("content-encoding"))[:100],
        }
        # What py-amqp or the server would refuse from any sender is left out.
        if sent := not any(x in repr(given) for x in ("udcff", "nan", "inf")):
            self.publish(amqp.Message(body.encode(), **given), queue)
        return sent

    def publish(self, message, queue):
        self.channels.confirm(self.channels.publish(message, queue))

    def send_worst(self):
        for queue in ("batch.a", "batch"):
            self.publish(amqp.Message(b"", application_headers={"id": "big", "big": "x" * 130_900}), queue)
            late = amqp.Message(b"", application_headers={"at": 0})
            table = b"\x02atT" + struct.pack(">Q", 2**60)  # a time beyond Python's
            late._serialize_properties = lambda table=table: struct.pack(">HI", 0x2000, len(table)) + table
            self.publish(late, queue)
        for queue in (names.CATALOGUE, names.ACKED, names.REVOKED, names.DUE, names.DEAD):
            self.channels.create(queue, names.arguments(None, queue) if queue != names.CATALOGUE else {})
            for text in NOT_ENVELOPES:
                self.publish(amqp.Message(text, application_headers={names.PARKED: "[1, 2, 3]"}), queue)

    def tell(self, worker, told):
        self.channels.tell({"from": worker, "notices": told})
        news = {"from": worker, "reply": names.INBOX, "hello": True, "ask": ["a"], "answer": {"a": None}}
        news |= {
            "done": ["a"],
            "ring": ["batch.a", "new.a"],
            "queues": ["batch.a"],
            "emptied": "a",
            "revoked": "{}",
        }
        self.channels.tell(damaged(self.chance, news))

    def close(self):
        self.connection.release()


@pytest.fixture
def wire(broker):
    with contextlib.closing((OnRedis if broker.kind == "redis" else OnRabbitMQ)(broker)) as wire:
        yield wire


def goes_on(setup):
    """Every way in still works, and every view can be printed."""
    assert setup.tasks.do.delay("after").get(timeout=30) == "a/after"
    bare = setup.app.send_task("brokers.do", ["bare"], queue="batch", task_type=setup.tasks.ordinary)
    assert bare.get(timeout=30) == "a/bare"
    json.dumps(celery_gpu.status(setup.app, 0.5), allow_nan=False)
    return setup.worker.running and "CRITICAL/MainProcess" not in setup.worker.log


def test_a_malformed_errback_holds_up_neither_its_model_nor_celerys_consumer(start, broker, wire):
    setup = start(lease=2)
    setup.tasks.do.delay().get(timeout=30)  # so that its queue exists
    errbacks = [{"subtask_type": "none such"}, setup.tasks.ordinary.si().set(task_id=["a list"])]
    for number, errback in enumerate(errbacks):
        fields = {"task": "brokers.do", "id": f"bad-{number}"}
        body = ["not a list", {}, {"errbacks": [errback]}]
        envelope = {"body": body, "headers": fields, "properties": {"body_encoding": "base64"}}
        wire.send("batch.a", envelope | {"content-type": "application/json", "content-encoding": "utf-8"})
    with setup.store() as store:
        # The second errback leaves a letter of its own, except where AMQP can't carry its id.
        wait_until(lambda: store.count_dead_letters() == 2 + (broker.kind == "redis"))
    assert goes_on(setup)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_damaged_messages_end_and_stop_nothing_else(start, broker, wire, seed):
    setup = start("-E", lease=2, env=QUICK | {"CELERY_GPU_HISTORY": "on"})
    setup.app.control.revoke_by_stamped_headers({"by": "you"})
    sent = list(envelopes(setup, seed, 400))
    setup.tasks.do.delay("sleep:0.3")  # so that the views find some waiting
    wire.send_worst()
    sound, awaited = {}, []
    for number, (queue, envelope) in enumerate(sent):
        fields, task_id = envelope.get("headers"), f"bad-{seed}-{number}"
        is_awaited = (
            isinstance(fields, dict) and fields.get("id") == task_id and not fields.get("ignore_result")
        )
        if wire.send(queue, envelope) and is_awaited:
            awaited.append((task_id, envelope))
        if number % 10 == 0:  # these share chunks and batches with the others
            sound[f"a/ok{number}"] = setup.tasks.do.delay(f"ok{number}")
            sound[f"OK{number}"] = setup.tasks.many.delay(f"ok{number}")
    json.dumps(celery_gpu.status(setup.app, 10), allow_nan=False)
    for number in range(0, len(sent), 80):
        json.dumps(celery_gpu.why(setup.app, f"bad-{seed}-{number}", 10), allow_nan=False)
    assert goes_on(setup)
    assert [each.get(timeout=30) for each in sound.values()] == list(sound)
    assert all(len(runs(f"ok{number}")) == 1 for number in range(0, len(sent), 10))
    with setup.store() as store, setup.redis.client() as results:

        def pending():
            dead = {letter.id for letter in store.dead_letters()}
            return [
                each for id, each in awaited if not (id in dead or results.exists(f"celery-task-meta-{id}"))
            ]

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not (store.find_queues() or pending()))
        assert (store.find_queues(), pending()) == (set(), [])
        letters = list(store.dead_letters())
        assert len(letters) > 30
        assert setup.celery("gpu", "dead", "list").returncode == 0
        assert all(retry_letter(setup.app, store, letter) for letter in letters)
    assert goes_on(setup)
    assert setup.worker.stop() == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("broker", ["redis", pytest.param("classic", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.slow
def test_damaged_notices_stop_nothing(start, wire, seed):
    setup, chance = start(lease=2, conf={"gpu_lanes": {"batch": {"max_wait": 1e30}}}), random.Random(seed)
    hand = setup.hand()
    hand.intake.publish(notices.WORKER, {"hostname": "hand"})  # which is no profile
    setup.tasks.do.delay().get(timeout=30)
    with setup.store() as store:
        [profile] = wait_until(lambda: notices.sound(notices.WORKER, store.notices(notices.WORKER))).values()
    resident = {"model": "b", "size": 1, "phase": "running", "for": 1.0, "expected": 1.0, "lane": "batch"}
    device = {"name": "GPU 0", "capacity": 2**33, "context": 0, "closed": "", "barred": ["a"], "busy": 0.5}
    told = {
        notices.WORKER: profile | {"hostname": "other@test"},
        notices.HOLDINGS: {"devices": [device | {"residents": [resident | {"load_time": 1, "run_time": 1}]}]},
        notices.COPIES: {"b": 1},
        notices.PACE: {"devices": 1, "seconds": {"a": 0.1}},
    }
    assert all(notices.is_sound(*each) for each in told.items())
    for number in range(150):
        wire.tell("a-peer", damaged(chance, told))
        setup.tasks.do.apply_async(model="b" if number % 10 == 0 else "a")
        if number % 5 == 0:
            setup.tasks.do.delay().get(timeout=30)
    assert goes_on(setup)


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_a_key_of_another_type_among_a_queues_lists_is_passed_over(start, wire):
    setup = start(workers=0)
    setup.tasks.do.delay()
    wire.client.set("batch.a\x06\x169", "not a list")
    assert setup.hand().claim(1)


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_headers_that_are_too_deep_to_write_again_are_given_up(start, wire):
    setup, depths = start(lease=2, env=QUICK), (2_000, 10_000, 20_000, 40_000, 80_000)
    for depth in depths:
        for name in ("gone", "brokers.once"):
            fields = {"task": name, "id": f"{name}-{depth}", "deep": "here"}
            envelope = {"body": "[[], {}, {}]", "headers": fields, "properties": {}}
            text = json.dumps(envelope | {"content-type": "application/json", "content-encoding": "utf-8"})
            wire.send("batch.a", text.replace('"here"', '{"a":' * depth + "1" + "}" * depth).encode())
    with setup.store() as store:
        wait_until(lambda: not store.find_queues() and store.count_dead_letters() > len(depths))
    assert goes_on(setup)


def test_messages_with_the_same_unusable_id_are_not_taken_for_each_other():
    def key(task_id):
        return key_of(amqp.Message(application_headers={"id": task_id, "retries": 0}))

    assert key("a") == key("a")
    assert key(["a"]) != key(["a"])
