"""/api/gpu: the snapshot, one task's whereabouts, and the commands behind the tab's buttons."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from celery import Celery
from flower.api import BaseApiHandler
from tornado.web import authenticated

from ..broker import open_admin
from ..broker.queues import read_profiles
from ..client.cancel import cancel
from ..client.plugin import plugin_for
from ..errors import ConfigurationError
from ..monitoring.dead_letters import retry_letter
from ..monitoring.snapshot import LETTERS, Snapshot
from ..monitoring.steering import SILENT, choose, steer
from .base import Handler, Refusal
from .layout import count

_ANSWER_WITHIN = 5.0


class Status(Handler, BaseApiHandler):
    @authenticated
    async def get(self) -> None:
        snapshot = await self.feed.present()
        if not snapshot:
            raise Refusal(503, self.feed.problem)
        self.set_header("Content-Type", "application/json; charset=UTF-8")
        self.write(await self.feed.formatted(_as_json, snapshot))


class TaskStatus(Handler, BaseApiHandler):
    @authenticated
    async def get(self, task_id: str) -> None:
        self.write(dict(await self.find(task_id)))


class Command(Handler, BaseApiHandler):
    """Flower's base classes check the login and where the request comes from."""

    async def carry_out[T](self, function: Callable[..., T], *arguments: object) -> T:
        if self.application.options.read_only:
            raise Refusal(403, "Read only mode is enabled")
        try:
            return await self.ask(function, *arguments)
        finally:
            self.feed.expire()

    def given(self, *names: str) -> dict[str, list[str]]:
        """A misspelt name is refused, since leaving it out would widen the command."""
        for name in self.request.arguments.keys() - {*names, "_xsrf"}:
            raise Refusal(400, f"There is no argument {name!r} here. Choose from: {', '.join(names)}.")
        if self.request.body and not self.request.body_arguments:
            raise Refusal(400, "Give the arguments in the query string or as a form.")
        return {name: values for name in names if (values := self.get_arguments(name))}


class Retry(Command):
    @authenticated
    async def post(self, task_id: str) -> None:
        if not await self.carry_out(retry, task_id):
            raise Refusal(404, f"There is no dead letter {task_id!r}. It may have been retried already.")
        self.write({"id": task_id, "message": f"Queued {task_id} again."})


class Steer(Command):
    @authenticated
    async def post(self, command: str) -> None:
        given = self.given("worker", "model" if command == "unload" else "device")
        hostname, answer = await self.carry_out(steer_one, command, given)
        if "error" in answer:
            raise Refusal(504 if answer["error"] == SILENT else 409, f"{hostname}: {answer['error']}")
        self.write({"worker": hostname, "message": f"{hostname}: {answer['ok']}."})


class Cancel(Command):
    @authenticated
    async def post(self) -> None:
        cancelled = await self.carry_out(cancel_tasks, self.given("project", "lane", "model", "task"))
        self.write({"cancelled": cancelled, "message": f"Cancelled {count(cancelled, 'task')}."})


def steer_one(app: Celery, command: str, given: dict[str, list[str]]) -> tuple[str, dict[str, str]]:
    for name in dict.fromkeys(["worker", *given, *["model"] * (command == "unload")]):
        if len(values := given.get(name, [])) != 1 or not values[0]:
            raise ConfigurationError(f"Give one {name}, as {name}=NAME.")
    arguments = {name: values[0] for name, values in given.items()}
    worker = arguments.pop("worker")
    with contextlib.closing(open_admin(app, plugin_for(app).settings)) as admin:
        hostnames = choose(sorted({profile.hostname for profile in read_profiles(admin)}), [worker])
    if len(hostnames) != 1:
        raise ConfigurationError(f"{worker!r} names {count(len(hostnames), 'running GPU worker')}. Give one.")
    return steer(app, command, hostnames, _ANSWER_WITHIN, **arguments).popitem()


def cancel_tasks(app: Celery, filters: dict[str, Any]) -> int:
    return cancel(app, **filters)


def retry(app: Celery, task_id: str) -> bool:
    with contextlib.closing(open_admin(app, plugin_for(app).settings)) as admin:
        # Not `peek.letter`, which leaves out the message.
        letter = next((each for each in admin.dead_letters() if each.id == task_id), None)
        return letter is not None and retry_letter(app, admin, letter)


def _as_json(snapshot: Snapshot | None) -> bytes:
    assert snapshot
    return json.dumps(snapshot | {"newest_dead_letters": snapshot["newest_dead_letters"][:LETTERS]}).encode()
