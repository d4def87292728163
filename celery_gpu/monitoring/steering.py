"""Sending an operator's command to workers, for the command line and Flower alike."""

import re
from collections.abc import Sequence

from celery import Celery

from ..broker.notices import node_name
from ..errors import ConfigurationError, suggest
from .snapshot import ask

type Answer = dict[str, str]  # {"ok": what it did}, or {"error": why not}, perhaps with its "type"

SILENT = "It has not answered. If it is only busy, as under -P solo, it will still do this."


def steer(
    app: Celery, command: str, hostnames: Sequence[str], timeout: float, **arguments: str
) -> dict[str, Answer]:
    replies = ask(app, f"gpu_{command}", hostnames, timeout, **arguments)
    return {name: replies.get(name, {"error": SILENT}) for name in hostnames}


def choose(hostnames: list[str], destination: Sequence[str]) -> list[str]:
    if not destination or not hostnames:
        return hostnames
    chosen: set[str] = set()
    # An empty name, as from an unset variable, must not mean every worker.
    for word in [word.strip() for each in destination for word in each.split(",") if word.strip()] or [""]:
        found = [name for name in hostnames if word in (name, node_name(name))] or [
            name
            for name in hostnames
            if word.lower() in (name.lower(), node_name(name).lower(), *re.split("[@#]", name.lower()))
        ]
        if not found:
            raise ConfigurationError(f"No GPU worker is named {word!r}. {suggest(word, hostnames)}")
        chosen.update(found)
    return sorted(chosen)
