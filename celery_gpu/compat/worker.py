"""Joining a worker at the places where Celery has no hook."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from celery.worker import control, state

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


def filter_queue_changes(consumer: Any, change: Callable[[str, bool], str | None]) -> None:
    """`change(queue, wanted)` sees `add_consumer` and `cancel_consumer`, and names the queue for Celery."""

    def filtered(stock: Callable[..., None], wanted: bool) -> Callable[..., None]:
        def method(queue: str, *args: Any, **kwargs: Any) -> None:
            if left := change(queue, wanted):
                stock(left, *args, **kwargs)

        return method

    consumer.add_task_queue = filtered(consumer.add_task_queue, True)
    consumer.cancel_task_queue = filtered(consumer.cancel_task_queue, False)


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
