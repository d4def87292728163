"""`celery purge` and `app.control.purge()`, which would otherwise know nothing of the lanes' queues."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import click
from celery.app import control

from .lanes import queue_name
from .plugin import installed, plainly, plugin_for
from .routing import own_queue
from .selection import Selection
lazy from .intake import Store, open_store
lazy from .snapshot import read_queues


@contextlib.contextmanager
def _waiting(
    app: Any, include: Iterable[str], exclude: Iterable[str]
) -> Iterator[tuple[Store, dict[str, int]]]:
    """The depths of the queues that -Q and -X select."""
    settings = plugin_for(app).settings
    selection = Selection(
        *(
            {queue_name(*parts).lower() for name in names if (parts := own_queue(settings.lanes, name))}
            for names in (include or settings.lanes, exclude)
        )
    )
    with contextlib.closing(open_store(app, settings)) as store:
        queues = read_queues(store, settings.lanes, [])
        yield store, {q["name"]: q["depth"] for q in queues if selection.serves(q["lane"], q["model"])}


class Control(control.Control):
    def purge(self, connection: Any = None) -> int:
        app: Any = self.app
        count = super().purge(connection) or 0
        with _waiting(app, app.amqp.queues.included, app.amqp.queues.excluded) as (store, depths):
            store.purge(depths)
        return count + sum(depths.values())

    discard_all = purge


def hook_command(command: click.Command) -> None:
    stock: Any = command.callback

    @functools.wraps(stock)
    def purge(queues: Any = None, exclude_queues: Any = None, **options: Any) -> None:
        app = click.get_current_context().obj.app
        if app not in installed:
            stock(queues=queues, exclude_queues=exclude_queues, **options)
            return
        with plainly(), _waiting(app, queues or (), exclude_queues or ()) as (store, depths):
            stock(queues=[*(queues or app.amqp.queues), *depths], exclude_queues=exclude_queues, **options)
            store.purge(depths)  # on RabbitMQ, also what workers have put back

    command.callback = purge
