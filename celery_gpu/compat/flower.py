"""Adding to Flower's pages and to what it keeps of a task. Flower has no plugin interface."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

from celery import states
from celery.events.state import Task


def patched_template(name: str, text: str, hidden_fields: Sequence[str]) -> str:
    """Flower's templates have no blocks at these places, so the first match of each text is replaced."""
    if name == "navbar.html":
        return text.replace("</ul>", '{% include "gpu-tab.html" %}</ul>', 1)
    if name == "task.html":
        rows = f"{{% for name in [each for each in task._fields if each not in {tuple(hidden_fields)}] %}}"
        return text.replace("{% for name in task._fields %}", '{% include "gpu-task-rows.html" %}' + rows, 1)
    return text


def keep_task_fields(names: tuple[str, ...], on_receipt: tuple[str, ...]) -> None:
    """Flower's API and its saved state hold only the fields that Celery lists."""
    task: Any = Task
    if names[0] in task._fields:
        return
    for name in names:
        setattr(task, name, None)
    task._fields += names
    task.merge_rules[states.RECEIVED] += on_receipt


def forget_old_failures(marker: str) -> None:
    """Celery keeps a failure's state and traceback for good, though a dead letter may run again.

    Only for tasks that have the field `marker`.
    """
    task: Any = Task
    stock = inspect.unwrap(task.event)

    @functools.wraps(stock)
    def event(self: Any, type_: str, timestamp: float | None = None, *args: Any, **options: Any) -> None:
        is_ours = getattr(self, marker, None)
        is_again = type_ in ("received", "started") and (timestamp or 0) > (self.failed or math.inf)
        if is_ours and is_again and self.state == states.FAILURE:
            self.state = states.PENDING
        stock(self, type_, timestamp, *args, **options)
        if is_ours and self.state == states.SUCCESS:
            self.exception = self.traceback = self.failed = None

    task.event = event
