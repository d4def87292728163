"""The private and undocumented details of Celery, kombu, py-amqp, redis-py and Flower that the plugin uses.

When an upgrade fails one of these, its docstring names the code to revisit.
"""

import base64
import inspect
import json
import time
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import amqp
import pytest
from amqp import spec
from billiard.einfo import ExceptionWithTraceback
from celery import Celery, _state, chord, group, signals, states
from celery.app import trace
from celery.app.defaults import DEFAULTS
from celery.backends import redis as redis_backend
from celery.concurrency import prefork
from celery.events.state import Task as TaskState
from celery.utils import imports
from celery.utils.imports import symbol_by_name
from celery.worker import control, state, strategy
from celery.worker.request import Request
from kombu import Connection, Message, Producer

from celery_gpu.compat.tracer import SplitTracer
from celery_gpu.compat.worker import revocation_of
from celery_gpu.local import LocalRedis


@pytest.fixture
def app():
    with Celery("contract", broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def divide(app):
    @app.task(name="divide", shared=False, lazy=False)
    def divide(a, b):
        return a / b

    return divide


@pytest.fixture(scope="module")
def server():
    with LocalRedis() as server:
        yield server


def own_name(task):
    return task.name


def parameters(function):
    return list(inspect.signature(function).parameters)


def request_for(task, **headers):
    fields, _, body, _ = task.app.amqp.as_task_v2("id1", task.name, [1, 2])
    message = Message(json.dumps(body), content_type="application/json", headers=fields | headers)
    return Request(
        message, app=task.app, task=task, hostname="w", eventer=None, headers=message.headers, body=body,
        decoded=True,
    )  # fmt: skip


# Declaring and sending


def test_tasks_can_be_registered_with_every_app(app):
    """task.py, plugin.py."""
    assert app in _state._get_active_apps()
    assert parameters(_state.connect_on_app_finalize) == ["callback"]
    assert _state.current_app._get_current_object() is _state.get_current_app()
    app.finalize()
    with app._finalize_mutex:
        task = app._task_from_fun(own_name, name="own", base=app.Task, bind=True)
    assert (app.tasks["own"], task()) == (task, "own")


def test_every_send_passes_through_the_router_and_the_task_sender(app):
    """routing.py, broker/amqp/sender.py."""
    assert parameters(app.amqp.router.route) == ["options", "name", "args", "kwargs", "task_type"]
    assert parameters(app.amqp.router.lookup_route) == ["name", "args", "kwargs", "options", "task_type"]
    assert {"queues", "router"} <= vars(app.amqp).keys()
    stock, producer = app.amqp._create_task_sender, Mock()
    sender = Mock(side_effect=lambda _, *args, **options: stock()(producer, *args, **options))
    app.amqp._create_task_sender = lambda: sender
    app.send_task("any", queue="batch.m", headers={"own": 1}, expires=60)
    assert sender.call_args.kwargs["headers"] == {"own": 1}
    sent = producer.publish.call_args.kwargs
    assert (sent["exchange"], sent["routing_key"], sent["declare"][0].name) == ("", "batch.m", "batch.m")
    assert sent["headers"]["own"] == 1
    assert {"serializer", "retry", "retry_policy", "expiration", "confirm_timeout"} <= sent.keys()


def test_the_table_of_queues_shows_what_was_selected_and_how_new_ones_are_made(app):
    """worker/startup.py, routing.py, broker/amqp/names.py."""
    app.conf.update(task_create_missing_queue_type="quorum", task_queue_max_priority=5)
    queues = app.amqp.queues
    assert (queues.new_missing("q").queue_arguments, queues.max_priority) == ({"x-queue-type": "quorum"}, 5)
    assert queues._consume_from is None
    queues.select(["q"])
    assert queues.consume_from is queues._consume_from
    assert list(queues.consume_from) == ["q"]


def test_settings_can_be_listed_by_source(app):
    """settings.py, runner/outbox.py."""
    app.conf.update(gpu_own=1)
    assert any("gpu_own" in mapping for mapping in app.conf.maps)
    assert app.conf.task_publish_retry_policy == DEFAULTS["task_publish_retry_policy"]


# The worker


def test_the_bootsteps_and_hooks_that_the_plugin_joins_exist(app):
    """worker/steps.py, worker/forward.py."""
    assert symbol_by_name("celery.worker.components:Pool")
    assert symbol_by_name("celery.worker.consumer.tasks:Tasks")
    consumer = symbol_by_name(app.conf.worker_consumer)
    assert parameters(consumer.add_task_queue)[1] == parameters(consumer.cancel_task_queue)[1] == "queue"
    assert parameters(control.active_queues) == ["state"]
    assert "active_queues" in control.Panel.data
    own = Mock()
    task = app.task(name="own", shared=False, Strategy=staticmethod(own))(own_name)
    task.start_strategy(app, "consumer")
    own.assert_called_once_with(task, app, "consumer")
    handler = symbol_by_name(app.Task.Strategy)(task, app, MagicMock())
    assert parameters(handler)[:5] == ["message", "body", "ack", "reject", "callbacks"]


def test_the_workers_state_lists_requests_and_its_shutdown(divide):
    """worker/io/tasks.py, worker/engine.py, worker/steps.py."""
    assert {"should_stop", "should_terminate", "revoked"} <= vars(state).keys()
    assert isinstance(state.active_requests, weakref.WeakSet)
    request = request_for(divide)
    state.task_reserved(request)
    assert state.requests["id1"] is request
    assert weakref.ref(request) in state.reserved_requests.data
    state.task_ready(request)
    assert "id1" not in state.requests


def test_a_request_is_driven_by_a_pools_callbacks_and_acks_through_one_method(divide):
    """compat/worker.py, worker/io/request.py, worker/io/tasks.py."""
    assert parameters(Request.on_accepted) == ["self", "pid", "time_accepted"]
    assert parameters(Request.on_timeout) == ["self", "soft", "timeout"]
    assert parameters(Request._announce_revoked)[:5] == ["self", "reason", "terminated", "signum", "expired"]
    assert parameters(Request.terminate) == ["self", "pool", "signal"]
    assert parameters(Request.reject) == ["self", "requeue"]
    assert parameters(Request.cancel)[:2] == ["self", "pool"]
    assert divide.retry_on_worker_lost in (None, False)
    divide.acks_late = True
    request = request_for(divide, gpu_own=7, timelimit=[9, 3])
    assert (request.request_dict["gpu_own"], request.request_dict["args"]) == (7, [1, 2])
    assert tuple(request.time_limits) == (9, 3)
    request.acknowledge = Mock()
    request.on_accepted(1, 0.0)
    request.acknowledge.assert_not_called()
    request.on_success((0, "0.5", 0.1))
    request.acknowledge.assert_called_once_with()


def test_a_revocation_can_be_found_without_being_announced(divide):
    """compat/worker.py."""
    assert revocation_of(request_for(divide)) is None
    request = request_for(divide, expires="2001-01-01T00:00:00Z")
    request.acknowledge = Mock()
    assert revocation_of(request) == ("expired", False, None, True)
    request.acknowledge.assert_not_called()
    state.revoked.discard(request.id)


def test_older_message_protocols_convert_to_the_current_one():
    """worker/io/request.py."""
    message = SimpleNamespace(headers={"task": "t"})
    for convert in (strategy.proto1_to_proto2, strategy.hybrid_to_proto2):
        (args, kwargs, embed), fields, *_ = convert(
            message, {"task": "t", "id": "1", "args": [1], "kwargs": {}}
        )
        assert (args, kwargs, fields["task"], "callbacks" in embed) == ([1], {}, "t", True)


def test_a_body_that_cannot_be_decompressed_is_reported_in_errors():
    """worker/io/request.py."""
    message = Message(b"no", headers={"compression": "application/x-gzip"})
    assert isinstance(message.errors[0][1], Exception)


# The runner


def test_the_tracer_returns_the_outcome_in_four_parts(app, divide):
    """runner/outcomes.py."""
    tracer = trace.build_tracer(divide.name, divide, app=app)
    value, info, runtime, text = tracer("id1", [1, 2], {}, {"id": "id1"})
    assert (value, info, text) == (0.5, None, "0.5")
    assert runtime >= 0
    value, info, *_ = tracer("id2", [1, 0], {}, {"id": "id2"})
    assert info.state == states.FAILURE
    wrapped = isinstance(value.exception, ExceptionWithTraceback)
    assert isinstance(value.exception.exc if wrapped else value.exception, ZeroDivisionError)
    assert "return a / b" in value.traceback


def test_the_tracer_in_two_halves_does_what_it_does_whole(app, monkeypatch):
    """compat/tracer.py."""
    steps = []

    def step(name):
        return lambda *_, **fields: steps.append((name, task.AsyncResult(task.request.id).state))

    hooks = {name: step(name) for name in ("before_start", "on_success", "after_return")}
    task = app.task(name="own", shared=False, lazy=False, track_started=True, **hooks)(own_name)
    task.run = step("run")
    monkeypatch.setattr(app.loader, "on_task_init", step("init"))
    for signal in (signals.task_prerun, signals.task_success, signals.task_postrun):
        signal.connect(step(signal.name), sender=task, weak=False)
    trace.build_tracer("own", task, app=app)("whole", [], {}, {"id": "whole"})
    whole, steps[:] = list(steps), []

    halves = SplitTracer(task, "host")
    request = halves.request({"id": "halves", "args": [], "kwargs": {}})
    task.request_stack.push(request)
    halves.start(request)
    task.request_stack.pop()
    assert steps == whole[:3]
    assert halves.finish(request, time.monotonic() - 5, None).runtime >= 5
    assert steps == whole
    assert len(whole) == 8


def test_errbacks_and_canvases_go_through_the_methods_that_are_patched(app, divide):
    """compat/errbacks.py, compat/canvas.py, batch_request.py."""
    assert parameters(app.backend._call_task_errbacks) == ["request", "exc", "traceback"]
    assert "_call_task_errbacks" in app.backend.mark_as_failure.__code__.co_names
    step = divide.s()
    assert list((step | step).kwargs) == list(group(step).kwargs) == ["tasks"]
    assert {"header", "body"} <= chord([step], step).kwargs.keys()
    assert type(group(each for each in [step]).tasks).__name__ == "_regen"
    assert "_protected" in inspect.getsource(trace._install_stack_protection)
    for sender in (Celery.send_task, app.Task.apply, app.Task.add_trail):
        assert "request" in inspect.unwrap(sender).__code__.co_names


def test_a_process_is_set_up_as_a_pool_child_is(app, divide):
    """runner/process.py, runner/locate.py, worker/io/tasks.py."""
    assert parameters(prefork.process_initializer) == ["app", "hostname"]
    assert parameters(prefork.process_destructor) == ["pid", "exitcode"]
    assert "task.__trace__ = build_tracer(" in inspect.getsource(prefork.process_initializer)
    assert parameters(trace.setup_worker_optimizations) == ["app", "hostname"]
    assert isinstance(app._fixups, list)
    assert "MP_MAIN_FILE" in imports.gen_task_name.__code__.co_names
    assert trace.get_actual_ignore_result(divide, SimpleNamespace(ignore_result=True))
    assert not trace.task_has_custom(divide, "on_success")
    assert trace.LOG_RECEIVED % {"name": "t", "id": "1"} == "Task t[1] received"


def test_a_signal_lists_the_receivers_of_one_sender(divide):
    """compat/tracer.py."""

    def receiver(**_):
        pass

    signals.task_success.connect(receiver)
    try:
        assert receiver in signals.task_success._live_receivers(divide)
    finally:
        signals.task_success.disconnect(receiver)


def test_a_result_written_by_hand_equals_the_redis_backends_own(server):
    """runner/outbox.py."""
    with Celery(backend=server.url, set_as_current=False) as app:
        backend = app.backend
        assert parameters(backend.mark_as_done) == ["task_id", "result", "request", "store_result", "state"]
        backend.mark_as_done("id1", [1])
        stored = backend.decode(server.client().get(backend.get_key_for_task("id1")))
        meta = backend._get_result_meta(
            backend.encode_result([1], states.SUCCESS), states.SUCCESS, None, None
        )
        assert stored | {"date_done": None} == meta | {"task_id": "id1", "date_done": None}
        assert backend._get_task_meta_for("id1")["status"] == states.SUCCESS
        app._backend_cache = shared = object()
        assert app.backend is shared
        app._backend_cache = None


def test_an_apps_connections_are_cached_where_the_test_tools_reset_them(app, server):
    """testing/environment.py, testing/cluster.py."""
    assert app.pool is app._pool
    assert app.amqp.producer_pool is app.amqp._producer_pool
    assert app.backend is (app._backend_cache or app._local.backend)
    assert hasattr(_state._tls, "current_app")
    assert parameters(_state._set_current_app) == ["app"]
    with Celery(backend=server.url, set_as_current=False) as other:
        assert other.backend.result_consumer._pubsub is None


# kombu's Redis transport


def test_kombu_pushes_json_envelopes_on_the_left_of_one_list_per_priority(server):
    """broker/redis/."""
    with Connection(server.url, transport_options={"global_keyprefix": "p:"}) as connection:
        channel = connection.default_channel
        for body in ("first", "second"):
            connection.Producer().publish(body, routing_key="q", priority=4, headers={"own": 1})
        assert (channel.global_keyprefix, list(channel.priority_steps)) == ("p:", [0, 3, 6, 9])
        assert (channel._q_for_pri("q", 0), channel._q_for_pri("q", 4)) == ("q", f"q{channel.sep}3")
        envelope = json.loads(server.client().rpop(f"p:q{channel.sep}3"))
    assert base64.b64decode(envelope["body"]) == b"first"
    assert (envelope["headers"], envelope["content-type"]) == ({"own": 1}, "text/plain")
    assert envelope["content-encoding"] == "utf-8"
    properties = envelope["properties"]
    assert (properties["body_encoding"], properties["priority"]) == ("base64", 4)
    assert properties["delivery_info"]["routing_key"] == "q"


def test_a_raw_connection_can_be_made_from_kombus_pool(server):
    """broker/redis/connection.py."""
    with Connection(server.url) as connection:
        pool = connection.default_channel.pool
        raw = pool.connection_class(**pool.connection_kwargs)
    raw.send_packed_command([b"PING\r\n"], check_health=False)
    assert raw.read_response() == b"PONG"
    assert raw._sock.getpeername()[1] == server.port
    raw.disconnect()


# py-amqp


@pytest.fixture
def channel():
    return amqp.Channel(Mock(channels={}, confirm_publish=True, client_properties={}), 1)


def test_replies_to_basic_get_can_be_collected_by_a_listener(channel):
    """broker/amqp/channels.py."""
    got = []
    channel._callbacks[spec.Basic.GetOk] = lambda *reply: got.append(channel._on_get_ok(*reply))
    payload = b"\0" * 4 + amqp.serialization.dumps("Lbssl", (7, True, "", "q", 3))
    channel.dispatch_method(spec.Basic.GetOk, payload, amqp.Message(b"body"))
    assert (got[0].delivery_tag, got[0].delivery_info["message_count"]) == (7, 3)
    assert inspect.signature(channel.basic_get).parameters["argsig"].default == "Bsb"


def test_confirms_reach_listeners_and_confirm_publish_is_set_on_each_channel(channel):
    """broker/amqp/channels.py."""
    assert vars(channel)["basic_publish"] == channel.basic_publish_confirm
    for method, event in ((spec.Basic.Ack, "basic_ack"), (spec.Basic.Nack, "basic_nack")):
        channel.events[event].add(listener := Mock())
        channel.dispatch_method(method, b"\0" * 4 + amqp.serialization.dumps("Lb", (5, True)), None)
        listener.assert_called_once_with(5, True)


def test_every_wait_for_a_reply_goes_through_the_connections_drain_events(channel):
    """broker/amqp/connection.py."""
    channel.connection.drain_events.side_effect = TimeoutError
    with pytest.raises(TimeoutError):
        channel.basic_get("q")
    assert parameters(amqp.Connection.blocking_read) == ["self", "timeout"]
    assert vars(amqp.Connection()) is not None  # it takes attributes of the plugin's
    assert Connection("amqp://127.0.0.1").transport.driver_name == "py-amqp"


# Flower


def test_task_events_keep_the_fields_that_are_listed():
    """flower/site.py."""

    class Extended(TaskState):
        _fields = (*TaskState._fields, "own")

    task = Extended("id1")
    task.event("received", 1.0, 1.0, {"own": 7})
    assert task.as_dict()["own"] == 7
    assert isinstance(TaskState.merge_rules[states.RECEIVED], tuple)


def test_flowers_handlers_have_the_places_that_are_patched():
    """flower/site.py, flower/stock.py."""
    from flower import urls
    from flower.api.tasks import GetQueueLengths
    from flower.views import monitor
    from flower.views.broker import BrokerView

    routes = {each.target: each.regex.pattern for each in urls.handlers if hasattr(each, "target")}
    routes |= {each[1]: each[0] for each in urls.handlers if isinstance(each, tuple)}
    paths = [routes[handler].rstrip("$") for handler in (BrokerView, GetQueueLengths, monitor.Metrics)]
    assert paths == ["/broker", "/api/queues/length", "/metrics"]
    for handler in (BrokerView, GetQueueLengths):
        assert "get_broker" in inspect.unwrap(handler.get).__code__.co_names
    assert inspect.iscoroutinefunction(monitor.Metrics.get)


def test_a_producer_and_a_chords_script_have_the_parts_that_are_changed_for_outages():
    """compat/outages.py."""
    assert list(inspect.signature(Producer._publish).parameters)[-2:] == ["retry", "retry_policy"]
    assert "timeout, confirm_timeout, retry, retry_policy\n" in inspect.getsource(Producer.publish)
    for words in ("local done_marker", "local member", "if redis.call('SET', ckey,"):
        assert redis_backend.CHORD_PART_RETURN_LUA.count(words) == 1
