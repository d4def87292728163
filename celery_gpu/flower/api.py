"""/api/gpu: the snapshot, one task's whereabouts, and retrying a dead letter."""

import contextlib
import json

from celery import Celery
from flower.api import BaseApiHandler
from tornado.web import authenticated

from ..broker import open_admin
from ..client.plugin import plugin_for
from ..monitoring import why
from ..monitoring.dead_letters import retry_letter
from .base import Handler, Refusal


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
        self.write(dict(await self.ask(why, task_id)))


class Retry(Handler, BaseApiHandler):
    @authenticated
    async def post(self, task_id: str) -> None:
        if self.application.options.read_only:
            raise Refusal(403, "Read only mode is enabled")
        retried = await self.ask(retry, task_id)
        self.feed.expire()
        if not retried:
            raise Refusal(404, f"There is no dead letter {task_id!r}. It may have been retried already.")
        self.write({"id": task_id, "message": f"Queued {task_id} again."})


def retry(app: Celery, task_id: str) -> bool:
    with contextlib.closing(open_admin(app, plugin_for(app).settings)) as admin:
        # Not `peek.letter`, which leaves out the message.
        letter = next((each for each in admin.dead_letters() if each.id == task_id), None)
        return letter is not None and retry_letter(app, admin, letter)


def _as_json(value: object) -> bytes:
    return json.dumps(value).encode()
