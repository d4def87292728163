"""Joining a worker at the places where Celery has no hook."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

import redis
from celery.worker import control, state
from celery.worker.consumer.control import Control
from kombu.transport import redis as redis_transport
from kombu.utils.encoding import bytes_to_str
from kombu.utils.json import loads

from .outages import is_outage

_control: Any = control

type Revocation = tuple[
    str, bool, int | None, bool
]  # the reason, whether it ran, the signal, whether it expired


def revocation_of(request: Any) -> Revocation | None:
    """`request.revoked()`, which would also write to the backend and call users' handlers, without that."""
    noted: list[Any] = []
    request._announce_revoked = lambda *how: noted.append(how)
    try:
        request.revoked()
    finally:
        del request._announce_revoked
    return noted[0] if noted else None


def announce_revoked(request: Any, revocation: Revocation) -> None:
    request._announce_revoked(*revocation)


def call_first(owner: object, method: str, action: Callable[[], Any]) -> None:
    stock = getattr(owner, method)

    def both(*args: Any, **kwargs: Any) -> Any:
        action()
        return stock(*args, **kwargs)

    setattr(owner, method, both)


def around_reload(worker: Any, around: Callable[[bool], contextlib.AbstractContextManager[None]]) -> None:
    """`pool_restart` happens inside `around(reload)`."""
    stock = worker.reload

    def method(modules: Any = None, reload: bool = False, reloader: Any = None) -> None:
        with around(bool(reload)):
            stock(modules, reload, reloader=reloader)

    worker.reload = method


def filter_queue_changes(consumer: Any, change: Callable[[str, bool], str | None]) -> None:
    """`change(queue, wanted)` sees `add_consumer` and `cancel_consumer`, and names the queue for Celery."""

    def filtered(stock: Callable[..., None], wanted: bool) -> Callable[..., None]:
        def method(queue: str, *args: Any, **kwargs: Any) -> None:
            if left := change(queue, wanted):
                stock(left, *args, **kwargs)

        return method

    consumer.add_task_queue = filtered(consumer.add_task_queue, True)
    consumer.cancel_task_queue = filtered(consumer.cancel_task_queue, False)


def see_messages_first(consumer: Any, takes: Callable[[Any], bool], rescues: Callable[[Any], bool]) -> None:
    """Celery's consumer handles only the task messages for which `takes(message)` is false.

    One that it chokes on would stop the worker, and still does unless `rescues(message)`.
    """
    create, on_error = consumer.create_task_handler, consumer.on_decode_error

    def handle(stock: Callable[[Any], Any], message: Any) -> None:
        try:
            if not takes(message):
                stock(message)
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:  # never an outage
            if not rescues(message):
                raise

    def create_task_handler(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        return functools.partial(handle, create(*args, **kwargs))

    consumer.create_task_handler = create_task_handler
    consumer.on_decode_error = lambda message, error: takes(message) or on_error(message, error)


def catch_bad_envelopes(lanes: Container[str], keep_in: Callable[[str], str]) -> None:
    """On Redis, what kombu can't make a message of would stop the worker. It goes to `keep_in(queue)`."""
    channel: Any = redis_transport.Channel
    stock = channel._brpop_read

    def brpop_read(self: Any, **options: Any) -> Any:
        def parse_response(*args: Any, **kwargs: Any) -> Any:
            with _refusals_as_outages():  # as when the server turns read-only during the wait
                popped = parse(*args, **kwargs)
            queue = popped and bytes_to_str(popped[0]).rsplit(self.sep, 1)[0]
            if not popped or _opens(self, queue if queue in lanes else None, popped[1]):
                return popped
            with self.conn_or_acquire() as writer:
                writer.lpush(keep_in(queue), popped[1])
            return None

        client, parse = self.client, self.client.parse_response
        client.parse_response = parse_response
        try:
            return stock(self, **options)
        finally:
            del client.parse_response

    channel._brpop_read = brpop_read


def reconnect_when_refused(consumer: Any) -> None:
    """Celery waits for a Redis that is away, but stops the worker when Redis refuses a write."""
    stock = consumer.blueprint.start

    def start(parent: Any) -> None:
        with _refusals_as_outages():
            stock(parent)

    consumer.blueprint.start = start
    consumer.connection_errors += (redis.OutOfMemoryError, redis.ReadOnlyError)  # also around an ack


@contextlib.contextmanager
def _refusals_as_outages() -> Iterator[None]:
    try:
        yield
    except redis.ResponseError as error:
        if is_outage(error):
            raise redis.ConnectionError(str(error)) from error
        raise


def _opens(channel: Any, lane: str | None, text: bytes) -> bool:
    """Whether kombu can note it as unacked, and it doesn't misname the lane that it is in."""
    try:
        message = channel.Message(loads(bytes_to_str(text)), channel=channel)
        exchange, key = message.delivery_info["exchange"], message.delivery_info["routing_key"]
        return bool(message.delivery_tag.encode() and (exchange or lane in (None, key)))
    except Exception:
        return False


def answer_also_to(consumer: Any, name: str) -> None:
    """A second name for remote commands, which no other worker has."""
    for step in (each for each in consumer.steps if isinstance(each, Control)):
        node = step.box.node  # type: ignore[attr-defined]
        node.handle_message = functools.partial(_handle_as, name, node, node.handle_message)


def _handle_as(name: str, node: Any, stock: Callable[..., Any], body: Any, message: Any = None) -> Any:
    if name not in (body.get("destination") or ()):
        return stock(body, message)
    renamed = copy.copy(node)
    renamed.hostname = name
    return renamed.dispatch(**body)


def own_command_queue(app: Any, suffix: str) -> None:
    """On RabbitMQ, two workers with one node name would otherwise compete for one queue."""
    mailbox, stock = app.control.mailbox, app.control.mailbox.get_queue
    if not mailbox.queue_durable:  # which is meant to outlast the worker
        mailbox.get_queue = lambda hostname: stock(f"{hostname}.{suffix}")


def after_command(name: str, action: Callable[[Any, dict[str, Any]], None]) -> None:
    """`action(panel, arguments)` follows one of Celery's remote commands."""
    stock = _control.Panel.data[name]

    def command(panel: Any, *args: Any, **arguments: Any) -> Any:
        reply = stock(panel, *args, **arguments)
        action(panel, arguments)
        return reply

    _control.Panel.data[name] = command


def extend_active_queues(more: Callable[[Any], list[dict[str, Any]]]) -> None:
    stock = _control.Panel.data["active_queues"]
    _control.Panel.data["active_queues"] = lambda panel: stock(panel) + more(panel)


def share_requests(ours: type) -> None:
    """Let another thread change Celery's sets of requests, with requests of the class `ours`."""

    class Reserved(_SharedWeakSet):
        """--disable-prefetch and --autoscale take its length for the load on Celery's own pool."""

        def __len__(self) -> int:
            return sum(not isinstance(request, ours) for request in self)

        def __bool__(self) -> bool:
            return any(True for _ in self)  # `inspect reserved` asks

    state.active_requests.__class__, state.reserved_requests.__class__ = _SharedWeakSet, Reserved


class _SharedWeakSet(weakref.WeakSet[Any]):
    """Celery's thread lists the requests while the GPU thread changes them."""

    def __iter__(self) -> Iterator[Any]:
        return (item for reference in list(self.data) if (item := reference()) is not None)  # type: ignore[attr-defined]
