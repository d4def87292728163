"""`celery purge` and `app.control.purge()`, which would otherwise know nothing of the lanes' queues,
and revokes, which would otherwise reach only the workers that are running."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import click
from celery.app import control

from ..core.lanes import queue_name
from ..core.selection import Selection
from .choices import own_queue
from .plugin import installed, plainly, plugin_for
lazy from ..broker import Admin, open_admin, revokes
lazy from ..broker.queues import read_queues


@contextlib.contextmanager
def _waiting(
    app: Any, include: Iterable[str], exclude: Iterable[str]
) -> Iterator[tuple[Admin, dict[str, int]]]:
    """The depths of the queues that -Q and -X select."""
    settings = plugin_for(app).settings
    selection = Selection(
        *(
            {queue_name(*parts).lower() for name in names if (parts := own_queue(settings.lanes, name))}
            for names in (include or settings.lanes, exclude)
        )
    )
    with contextlib.closing(open_admin(app, settings)) as admin:
        queues = read_queues(admin, settings.lanes, [])
        yield admin, {q["name"]: q["depth"] for q in queues if selection.serves(q["lane"], q["model"])}


class Control(control.Control):
    def purge(self, connection: Any = None) -> int:
        app: Any = self.app
        count = super().purge(connection) or 0
        with _waiting(app, app.amqp.queues.included, app.amqp.queues.excluded) as (admin, depths):
            admin.purge(depths)
        return count + sum(depths.values())

    discard_all = purge

    def broadcast(
        self, command: str, arguments: Any = None, destination: Any = None, connection: Any = None,
        *args: Any, **options: Any,
    ) -> Any:  # fmt: skip
        if command in revokes.COMMANDS:
            app: Any = self.app
            with app.connection_or_acquire(connection) as acquired:
                revokes.record(acquired, plugin_for(app).settings, {**(arguments or {}), **options})
            arguments = {**(arguments or {}), revokes.RECORDED: True}
        return super().broadcast(command, arguments, destination, connection, *args, **options)


def purge_command(
    stock: Callable[..., None], queues: Any = None, exclude_queues: Any = None, **options: Any
) -> None:
    app = click.get_current_context().obj.app
    if app not in installed:
        stock(queues=queues, exclude_queues=exclude_queues, **options)
        return
    with plainly(), _waiting(app, queues or (), exclude_queues or ()) as (admin, depths):
        stock(queues=[*(queues or app.amqp.queues), *depths], exclude_queues=exclude_queues, **options)
        # Celery can't see projects' queues, nor on RabbitMQ what workers have put back.
        unseen = sum(admin.depths(depths).values())
        admin.purge(depths)
        if unseen:
            click.echo(f"Purged {unseen} message{'s' * (unseen != 1)} from the GPU lanes' other queues.")
