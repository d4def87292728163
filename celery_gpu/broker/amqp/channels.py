"""The plugin's own channels on a py-amqp connection, and what can be said over them."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from types import NoneType
from typing import Any

import amqp
from amqp import spec
from amqp.exceptions import AccessRefused, MessageNacked, NotFound, PreconditionFailed

from ...compat.amqp import raw_channel
from ..shapes import checker, read_json
from . import names

_CATALOGUE_WAIT = 0.5
# A server that crashes within a second of creating a quorum queue forgets even its confirmed messages.
QUORUM_SETTLES = 1.3
_LOCK = {"x-queue-type": "classic", "x-expires": 3_600_000}


def _is_name(value: object) -> bool:
    """py-amqp raises on any other."""
    return isinstance(value, str) and value.isprintable() and 0 < len(value.encode()) <= 255


_NEWS = checker({
    "from?": str, "reply?": _is_name, "notices?": dict, "queues?": [_is_name], "ring?": [_is_name],
    "emptied?": str, "ask?": [str], "done?": [str], "answer?": {str: (str, NoneType)}, "revoked?": str,
})  # fmt: skip


@dataclass(slots=True)
class Receipt:
    queue: str
    answered: bool = False
    fault: Exception | None = None


class Channels:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._declared: set[str] = set()
        self._safe_at: dict[str, float] = {}
        self._sent = 0
        self._unconfirmed: dict[int, Receipt] = {}

    def channel(self) -> Any:
        return raw_channel(self.connection)

    def aside(self) -> Channels:
        """The same connection, with channels of its own."""
        other = Channels(self.connection)
        other._declared = self._declared
        return other

    @cached_property
    def query_channel(self) -> Any:
        """Holds no message, since asking about a queue that doesn't exist closes the channel."""
        return self.channel()

    @cached_property
    def lock_channel(self) -> Any:
        return self.channel()

    @cached_property
    def notify_channel(self) -> Any:
        channel = self.channel()
        channel.exchange_declare(names.NEWS, "direct", durable=True, auto_delete=False)
        return channel

    @cached_property
    def confirm_channel(self) -> Any:
        channel = self.channel()
        channel.confirm_select()
        channel.events["basic_ack"].add(self._on_confirm)
        channel.events["basic_nack"].add(partial(self._on_confirm, refused=True))
        channel.events["basic_return"].add(self._on_return)
        return channel

    # Queues

    def depth(self, queue: str) -> int | None:
        """None if there is no such queue."""
        try:
            return int(self.query_channel.queue_declare(queue, passive=True).message_count)
        except NotFound:
            return None

    def declare(self, queue: str, arguments: Mapping[str, Any]) -> None:
        """An existing queue is used as it is, whatever its type and arguments."""
        if queue not in self._declared:
            if self.depth(queue) is None:
                self.list_queues([queue])  # first, so that a crash can't leave it unlisted
                self.create(queue, arguments)
            self._declared.add(queue)

    def create(self, queue: str, arguments: Mapping[str, Any]) -> None:
        try:
            self.query_channel.queue_declare(
                queue, durable=True, auto_delete=False, arguments=dict(arguments)
            )
        except PreconditionFailed:
            if self.depth(queue) is None:
                raise
        if arguments.get("x-queue-type") == "quorum":
            self._safe_at[queue] = time.monotonic() + QUORUM_SETTLES

    def unsafe_for(self, queue: str) -> float:
        """Seconds until a queue that was created here may be trusted with a task."""
        return max(0.0, self._safe_at.get(queue, 0.0) - time.monotonic())

    def open_inbox(self, name: str, keys: Iterable[str], callback: Callable[[Any], None]) -> None:
        def hear(message: Any) -> None:
            if news := read_json(message.body, _NEWS):
                callback(news)

        channel = self.notify_channel
        channel.queue_declare(
            name, exclusive=True, arguments={"x-queue-type": "classic", "x-max-length": 10_000}
        )
        for key in keys:
            channel.queue_bind(name, names.NEWS, key)
        channel.basic_consume(name, no_ack=True, callback=hear)

    # A queue's one exclusive consumer serves as a lock. An exclusive queue would too, but deleting one
    # as it is declared again can crash it, and the server then holds up whoever asks for it.

    def lock(self, name: str) -> Callable[[], None] | None:
        """The means to unlock it, or None if another connection has it."""
        channel = self.lock_channel
        channel.queue_declare(name, durable=True, auto_delete=False, arguments=_LOCK)
        try:
            return partial(channel.basic_cancel, channel.basic_consume(name, exclusive=True))
        except AccessRefused:
            return None

    def read_all(self, queue: str) -> list[bytes] | None:
        """The bodies of its messages, which stay in it. None while another connection is reading."""
        if self.depth(queue) is None:
            return []
        channel, bodies = self.channel(), []
        try:
            channel.basic_consume(queue, exclusive=True, callback=lambda message: bodies.append(message.body))
            while channel.queue_declare(queue, passive=True).message_count:
                time.sleep(0.005)
            channel.queue_declare(queue, passive=True)  # its answer comes after the last deliveries
        except AccessRefused:
            channel.close()
            return None
        channel.close()
        return bodies

    # The catalogue, which stands in for a listing of queues. Whoever creates one adds its name.

    def list_queues(self, queues: Iterable[str]) -> None:
        news = {"queues": list(queues), "whole": self.depth(names.CATALOGUE) is None}
        with contextlib.suppress(NotFound):  # its node is down; workers list the queues that they hear of
            if news["whole"]:
                self.create(names.CATALOGUE, {"x-queue-type": "classic"})
            self.confirm(self.publish(as_json(news), names.CATALOGUE))
        self.tell(news, names.NEW_QUEUES)

    def catalogue(self, *, compact: bool = False) -> set[str]:
        """One entry holds most of it, and while another reader has that, this one waits a little."""
        if self.depth(names.CATALOGUE) is None:
            return set()
        channel, deadline = self.channel(), time.monotonic() + _CATALOGUE_WAIT
        entries: list[Any] = []
        while True:
            while message := channel.basic_get(names.CATALOGUE):
                entries.append(read_json(message.body, {"queues": [_is_name]}) or {"queues": []})
            whole = any(entry.get("whole") for entry in entries)
            if whole or time.monotonic() > deadline:
                break
            time.sleep(0.005)
        queues = {queue for entry in entries for queue in entry["queues"]}
        if compact and (len(entries) > 1 or not whole):
            self.confirm(self.publish(as_json({"queues": sorted(queues), "whole": True}), names.CATALOGUE))
            channel.basic_ack(0, multiple=True)
        channel.close()
        return queues

    # Messages

    def take(self, channel: Any, queue: str, limit: int) -> tuple[list[Any], int]:
        """Up to `limit` messages, and the depth that is left. All but the first share a round trip."""
        if not (first := channel.basic_get(queue)):
            return [], 0
        more = min(limit - 1, first.delivery_info["message_count"])
        replies: list[Any] = [first]
        channel._callbacks[spec.Basic.GetOk] = lambda *reply: replies.append(channel._on_get_ok(*reply))
        channel._callbacks[spec.Basic.GetEmpty] = lambda *_: replies.append(None)
        try:
            for _ in range(more):
                channel.send_method(spec.Basic.Get, "Bsb", (0, queue, False))
            while len(replies) <= more:
                self.connection.drain_events()
        finally:
            del channel._callbacks[spec.Basic.GetOk], channel._callbacks[spec.Basic.GetEmpty]
        return list(filter(None, replies)), replies[-1].delivery_info["message_count"] if replies[-1] else 0

    def tell(self, news: Mapping[str, Any], key: str = names.TO_WORKERS) -> None:
        """Unconfirmed: news that is lost is repeated, or found by a poll."""
        exchange = "" if key.startswith(names.INBOX) else names.NEWS
        self.notify_channel.basic_publish(amqp.Message(json.dumps(news)), exchange, key)

    def publish(self, message: Any, queue: str) -> Receipt:
        """Not safe until it is confirmed."""
        self.confirm_channel.basic_publish(message, "", queue, mandatory=True)
        return self.expect_confirm(queue)

    def expect_confirm(self, queue: str) -> Receipt:
        self._sent += 1
        receipt = self._unconfirmed[self._sent] = Receipt(queue)
        return receipt

    def confirm(self, receipt: Receipt, timeout: float | None = None) -> None:
        try:
            while not receipt.answered:
                self.connection.drain_events(timeout=timeout)
        except BaseException:
            # After an error py-amqp reopens the channel, without confirms.
            vars(self).pop("confirm_channel").events.clear()
            self._sent, self._unconfirmed = 0, {}
            raise
        if receipt.fault:
            raise receipt.fault

    def _on_confirm(self, tag: int, multiple: bool, *, refused: bool = False) -> None:
        for each in [each for each in self._unconfirmed if each <= tag] if multiple else [tag]:
            if receipt := self._unconfirmed.pop(each, None):
                receipt.answered = True
                if refused:
                    receipt.fault = MessageNacked(f"{receipt.queue} is full, or has no leader")

    def _on_return(self, _: Any, __: str, queue: str, ___: Any) -> None:
        """It comes just before the confirm."""
        self._declared.discard(queue)
        for receipt in self._unconfirmed.values():
            if receipt.queue == queue:
                receipt.fault = QueueGone(f"the queue {queue} has been deleted")


class QueueGone(MessageNacked):
    """Declaring it again will help."""


def channels_of(connection: Any) -> Channels:
    """On one of the app's own connections."""
    found: Channels = vars(connection).get("gpu_wire") or vars(connection).setdefault(
        "gpu_wire", Channels(connection)
    )
    return found


def as_json(value: Any) -> Any:
    return amqp.Message(json.dumps(value), delivery_mode=2)
