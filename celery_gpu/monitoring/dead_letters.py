"""Finding and retrying dead letters, for the command line and Flower alike."""

import contextlib
from collections.abc import Sequence
from typing import Any

from celery import Celery, states
from celery.backends.base import DisabledBackend
from kombu.exceptions import DecodeError

from ..broker import Admin, DeadLetter
from ..client.streaming.channel import Channel
from ..errors import ConfigurationError


def find_letter(letters: Sequence[DeadLetter], prefix: str) -> DeadLetter:
    """The letter with this id, or the only one whose id starts so."""
    wanted = prefix.strip()
    found = [each for each in letters if each.id == wanted] or [
        each for each in letters if wanted and each.id.lower().startswith(wanted.lower())
    ]
    if not found:
        raise ConfigurationError(f"There is no dead letter {prefix!r}. See `celery gpu dead list`.")
    if len(found) > 1:
        raise ConfigurationError(
            f"{len(found)} dead letters' ids start with {wanted!r}, such as {found[0].id!r} and "
            f"{found[1].id!r}. Give more of the id."
        )
    return found[0]


def retry_letter(app: Celery, admin: Admin, letter: DeadLetter) -> bool:
    """Queue the task again under its own id. False if the letter has gone meanwhile."""
    backend: Any = (app.tasks.get(letter.task) or app).backend
    # Before queueing, and only a failure: what another run has stored since must stay.
    if not isinstance(backend, DisabledBackend):
        with contextlib.suppress(NotImplementedError):
            for task_id in (letter.id, *letter.followers):
                if _has_failed(backend, task_id):
                    backend.forget(task_id)
    with contextlib.suppress(ConfigurationError):  # with no Redis there are no streams
        for task_id in (letter.id, *letter.followers):
            Channel(app, task_id).forget_failure()
    return admin.retry(letter)


def _has_failed(backend: Any, task_id: str) -> bool:
    try:
        return bool(backend.get_state(task_id) == states.FAILURE)
    except DecodeError:  # its failure was stored with a malformed header
        return True
