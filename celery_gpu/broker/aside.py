"""Queues for messages that a worker can't run for lack of their task, as during a deploy.

Each holds one task's messages from one queue: `batch.~shop.embed~minilm` those from `batch.minilm`. Workers
that have the task treat it as the head of that queue, and the others are not held up by it.
"""

import hashlib
import re

UNREADABLE = "?"  # in place of a task
_PLAIN = re.compile(r"[\w.:/-]{1,80}", re.ASCII)
LONGEST = 238  # bytes, so that RabbitMQ can also name its front queue


def label(task: str) -> str:
    """A task's name, as far as a queue's name can hold it."""
    if _PLAIN.fullmatch(task):
        return task
    return hashlib.blake2b(task.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def queue_for(lane: str, model: str, task_label: str) -> str | None:
    """None if the name would be too long. `model` is empty for a bare lane."""
    name = f"{lane}.~{task_label}~{model}"
    return name if len(name.encode()) <= LONGEST else None


def for_unreadable(lane: str) -> str:
    return f"{lane}.~{UNREADABLE}~"


def split(rest: str) -> tuple[str, str]:
    """The task's label and the model, from what follows a queue's lane. Other queues have no label."""
    if not rest.startswith("~"):
        return "", rest
    task_label, _, model = rest[1:].partition("~")
    return task_label, model


def home(queue: str) -> str:
    """The queue that its messages came from, or else itself."""
    lane, _, rest = queue.partition(".")
    return ".".join(filter(None, (lane, split(rest)[1])))
