"""Giving the app's own command-line options to the code that took them in the worker."""

import inspect
import logging
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from celery import signals
from celery.utils.imports import symbol_by_name

from ..client.plugin import FLAGS

logger = logging.getLogger(__name__)


def own_options(app: Any, *kinds: str) -> set[str]:
    """The names of those in `app.user_options`, apart from the plugin's."""
    names = {getattr(option, "name", "") for kind in kinds for option in app.user_options.get(kind, ())}
    return names - {name for name, _ in FLAGS.values()}


def send_preload_options(app: Any, options: Mapping[str, Any]) -> None:
    if given := {name: options[name] for name in own_options(app, "preload") if name in options}:
        signals.user_preload_options.send(sender=None, app=app, options=given)


def build_steps(app: Any, hostname: str, options: Mapping[str, Any]) -> None:
    """Only the bootsteps whose `__init__` names an option. None is started."""
    if not (names := own_options(app, "preload", "worker") & options.keys()):
        return
    parent = SimpleNamespace(app=app, hostname=hostname, options=options)
    parent.controller = parent
    for given in (*app.steps["worker"], *app.steps["consumer"]):
        if isinstance(given, str) and given.startswith("celery_gpu."):
            continue
        try:
            if _names_any(step := symbol_by_name(given), names):
                step(parent, **options)
        except Exception:
            logger.exception(
                "The bootstep %s can't be built in a runner, so GPU tasks may lack what it sets up. There, "
                "its parent has only `app`, `hostname` and `options`.", getattr(given, "__name__", given),
            )  # fmt: skip


def _names_any(step: type, names: Collection[str]) -> bool:
    for base in step.__mro__:
        if code := getattr(inspect.unwrap(vars(base).get("__init__", object)), "__code__", None):
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            if any(name in parameters or name in code.co_consts for name in names):
                return True
    return False
