"""Adding to Flower's pages and to what it keeps of a task. Flower has no plugin interface."""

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
