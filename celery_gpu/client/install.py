"""`install(app)`."""

import functools
from importlib import import_module
from typing import Any

from celery import Celery
from celery.utils.imports import symbol_by_name
lazy import click

from ..compat import app as app_classes
from ..compat import canvas, commands, errbacks
from ..compat.arrays import register_types
from ..errors import ConfigurationError
from .declare import declare_own_tasks
from .errbacks import divert
from .plugin import FLAGS, Plugin, installed, real_app
from .purge import Control, purge_command
from .routing import AMQP
from .step_options import for_ordinary_task, for_retry, for_sending, hand_down, has_choices, in_place_of
lazy from ..compat.awaiting import outcome


def install(app: Celery) -> Celery:
    """Let `app` send and run GPU tasks. Call it next to `Celery(...)`; calling it again is harmless."""
    if not isinstance(app, Celery):
        raise ConfigurationError(f"install() takes the Celery app, not {app!r}.")
    app = real_app(app)
    if app in installed:
        return app
    installed[app] = Plugin(app)
    app_classes.extend(app, amqp=AMQP, control=Control)
    _extend_celery()
    if commands.are_loaded():
        _extend_commands()
    # By name, so that a process which only sends tasks never imports the worker's code.
    app.steps["worker"].add("celery_gpu.worker.steps:GpuWorker")
    app.steps["consumer"].add("celery_gpu.worker.steps:GpuConsumer")
    for flag, (name, help_text) in FLAGS.items():
        app.user_options["worker"].add(
            click.Option([flag, name], help=help_text, multiple=flag == "--gpu-label")
        )
    return app


@functools.cache
def _extend_celery() -> None:
    """Not on import, which also happens in the processes of apps that don't use the plugin."""
    declare_own_tasks()
    register_types()
    app_classes.let_results_be_awaited(lambda result: outcome(result).__await__())
    canvas.watch_options(has_choices, hand_down, for_sending)
    canvas.watch_tasks(for_ordinary_task, for_retry, in_place_of)
    errbacks.offer_first(divert)


@functools.cache
def _extend_commands() -> None:
    def extend_flower(application: Any) -> Any:
        return symbol_by_name("celery_gpu.flower:extend")(application)

    commands.wrap_purge(purge_command)
    commands.wrap_flower(extend_flower)
    import_module("celery_gpu.worker.commands")  # `control` and `inspect` refuse names that they don't know
