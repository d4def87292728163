"""`celery purge` and `celery flower`, neither of which has a way to be extended."""

import functools
import sys
from collections.abc import Callable
from typing import Any


def are_loaded() -> bool:
    return "celery.bin.celery" in sys.modules


def wrap_purge(around: Callable[..., None]) -> None:
    """`around` gets Celery's own function, and then the command's options."""
    command = sys.modules["celery.bin.purge"].purge
    command.callback = functools.partial(around, command.callback)


def wrap_flower(extend: Callable[[Any], Any]) -> None:
    """`extend` gets the application that Flower builds. Celery has imported Flower, if it is installed."""
    if command := sys.modules.get("flower.command"):
        build = command.Flower
        vars(command)["Flower"] = lambda *args, **options: extend(build(*args, **options))
