"""Cancelling waiting tasks by project, lane, model or name."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeIs

from celery import Celery, signals
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from kombu.serialization import prepare_accept_content

from ..broker import Admin, Claim, aside, open_admin, revokes
from ..broker.contents import context_of, ids_in, unchecked
from ..broker.queues import read_queues
from ..compat.results import mark_revoked
from ..core import headers
from ..core.projects import label_of
from ..errors import ConfigurationError, GpuError, NothingToCancel, suggest
from ..models.registry import as_typed, find_model, models
from .choices import EACH, options_of
from .plugin import Plugin, current_app, plugin_for, real_app

_trace: Any = trace


def cancel(
    app: Celery | None = None, *, project: Any = None, lane: Any = None, model: Any = None, task: Any = None
) -> int:
    """Remove the waiting GPU tasks that match every filter given, and mark them revoked. Returns how many.

    A filter is a name, or a list of names. Tasks that are running go on. Raises NothingToCancel.
    """
    plugin = plugin_for(real_app(app or current_app()))
    with contextlib.closing(open_admin(plugin.app, plugin.settings)) as admin:
        count = Cancellation(plugin, admin, project=project, lane=lane, model=model, task=task).run()
    plugin.backpressure.forget()
    return count


class Cancellation:
    def __init__(self, plugin: Plugin, admin: Admin, **filters: Any) -> None:
        self._app: Any = plugin.app
        self._settings, self._admin = plugin.settings, admin
        self._given = {kind: _names(kind, value) for kind, value in filters.items() if value is not None}
        if not self._given:
            raise ConfigurationError("Say which tasks to cancel: give a project, a lane, a model or a task.")
        given, lanes = self._given, plugin.settings.lanes
        self._lanes = {lanes.resolve(name) for name in given.get("lane", lanes)}
        self._projects = set(map(label_of, given.get("project", ())))
        self._models = set(map(_in_any_order, given.get("model", ())))
        self._tasks = {name.lower() for name in given.get("task", ())}
        self._accept = prepare_accept_content(self._app.conf.accept_content)
        self._seen: set[str] = set()
        self._queues = [
            queue["name"]
            for queue in read_queues(admin, lanes, [])
            if queue["lane"] in self._lanes and (not queue["model"] or self._has_model(queue["model"]))
        ]

    def __str__(self) -> str:
        return " and ".join(
            f"the {kind} {' or '.join(map(repr, names))}" for kind, names in self._given.items()
        )

    def count(self) -> int:
        """On RabbitMQ, at most."""
        if not (count := self._admin.count(self._queues, self._projects, self._wants)):
            raise self._nothing()
        return count

    def run(self, progress: Callable[[int], None] = lambda _: None) -> int:
        count, contexts = 0, []
        with contextlib.closing(self._admin.remove(self._queues, self._projects, self._wants)) as pages:
            try:
                for page in pages:
                    contexts = [context for context in map(context_of, page) if context.id]
                    self._revoke(contexts, count)
                    progress(count := count + len(page))
            except BaseException:
                self._leave_to_workers(contexts)
                raise
        if not count:
            raise self._nothing()
        return count

    def _has_model(self, name: str) -> bool:
        parts = model.parts(name) if (model := find_model(name)) else ()
        names = {_in_any_order(form) for each in (name, *parts) for form in (each, each.partition(":")[0])}
        return not self._models or not self._models.isdisjoint(names)

    def _wants(self, claim: Claim) -> bool:
        lane, _, model = aside.home(claim.queue).partition(".")
        if lane not in self._lanes or not (message := claim.message):
            return False
        message.accept, fields = self._accept, message.headers
        if self._projects and label_of(fields.get(headers.PROJECT)) not in self._projects:
            return False
        name = fields.get("task")
        if name in (None, EACH):
            with contextlib.suppress(Exception):
                fields, body = unchecked(message)  # Celery's first protocol has the name in the body
                name = body[0][0] if name == EACH else fields["task"]
        name = str(name)
        if self._tasks and self._tasks.isdisjoint((name.lower(), name.lower().rpartition(".")[2])):
            return False
        if model and find_model(model):
            return self._has_model(model)
        # A bare lane, or a queue such as batch.emails, may hold ordinary tasks too.
        declared = options_of(self._app.tasks.get(name))
        model = str(fields.get(headers.MODEL) or (declared.model if declared else ""))
        return bool(declared or headers.LANE in fields) and self._has_model(model)

    def _revoke(self, contexts: list[Any], count: int) -> None:
        by_backend: dict[Any, list[tuple[Any, bool]]] = {}
        tasks = [self._app.tasks.get(str(context.get("task"))) for context in contexts]
        try:
            for context, task in zip(contexts, tasks, strict=True):
                ignores = _trace.get_actual_ignore_result(task or self._app.Task, context)
                stores = not ignores or bool(task and task.store_errors_even_if_ignored)
                requests = by_backend.setdefault((task or self._app).backend, [])
                requests += [
                    (context, stores),
                    *((each, True) for each in _in_later_groups(context, self._seen)),
                ]
            for backend, requests in by_backend.items():
                mark_revoked(backend, requests, TaskRevokedError("cancelled"))
        except Exception as error:
            raise GpuError(
                f"The result backend failed after {count:,} tasks were cancelled: {str(error).rstrip('.')}. "
                "The rest are still queued. Cancel again once it is back."
            ) from error
        if signals.task_revoked.receivers:
            for context, task in zip(contexts, tasks, strict=True):
                signals.task_revoked.send(task, request=context, terminated=False, signum=None, expired=False)

    def _leave_to_workers(self, contexts: list[Any]) -> None:
        """These may go back to their queues, and some may be marked already, so none of them must run."""
        with contextlib.suppress(Exception), self._app.connection_for_write() as connection:
            revokes.record(connection, self._settings, {"task_id": [context.id for context in contexts]})

    def _nothing(self) -> NothingToCancel:
        known = {"model": [*models], "task": [name for name, t in self._app.tasks.items() if options_of(t)]}
        hints = [
            f"This app has no {kind} {name!r}. {suggest(name, names)}"
            for kind, names in known.items()
            for name in self._given.get(kind, ())
            if names
            and not any(
                name.lower().partition(":")[0] in (n.lower(), n.lower().rpartition(".")[2]) for n in names
            )
        ]
        hint = " ".join(hints) or "`celery gpu queues` shows what is waiting."
        return NothingToCancel(f"No waiting task has {self}, so nothing was cancelled. {hint}")


def _in_later_groups(context: Any, seen: set[str]) -> list[Any]:
    """Celery passes a failure along a chain, also from a chord's body, but not into its groups.

    `seen` holds the bodies that have been followed, since all parts of a chord carry the same one.
    """
    nested, left = [], [{"chain": context.chain, "chord": context.chord}]
    visited = set()  # a pickle can hold itself
    while left:
        if id(options := left.pop()) in visited:
            continue
        visited.add(id(options))
        chain, body = options.get("chain"), options.get("chord")
        steps = [step for step in chain if _is_signature(step)] if isinstance(chain, list) else []
        if _is_signature(body) and (key := next(ids_in(body), "")) not in seen:
            seen.add(key)
            steps.append(body)
        nested += [step for step in steps if step.get("subtask_type")]
        left += [step["options"] for step in steps]
    return [Context(id=each) for each in ids_in(nested)]


def _in_any_order(name: str) -> frozenset[str]:
    """A model's name, or those of a set's models."""
    name = as_typed(name)
    if model := find_model(name):
        return frozenset(map(str.lower, model.parts(name)))
    return frozenset([name] if ":" in name else name.split("+"))


def _is_signature(step: Any) -> TypeIs[dict[str, Any]]:
    return isinstance(step, dict) and isinstance(step.get("options"), dict)


def _names(kind: str, value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    names = [str(getattr(item, "name", item) if kind != "project" else item).strip() for item in items]
    if not names or not all(names):
        raise ConfigurationError(f"The {kind} to cancel is empty. Give a name, or leave the filter out.")
    return names
