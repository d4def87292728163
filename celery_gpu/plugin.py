"""`install(app)`, and what the plugin keeps for each app."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import Celery
from celery._state import get_current_app
lazy import click

from .errors import ConfigurationError, GpuError, NotInstalled
from .settings import Settings, parse_setting, read_settings
lazy from .backpressure import Backpressure

if TYPE_CHECKING:
    from .snapshot import Snapshot
    from .whereabouts import Why

FLAGS = {
    "--gpu-devices": ("gpu_devices", "Devices for GPU tasks: auto, cpu, or indexes and UUIDs."),
    "--vram-budget": ("gpu_vram_budget", "Memory to stay within on each device, such as 20GB or 80%."),
    "--gpu-label": ("gpu_labels", "A label for models' where=, such as zone=eu. May be repeated."),
    "--gpu-metrics-port": ("gpu_metrics_port", "Serve Prometheus metrics on this port, or address:port."),
}


class Plugin:
    def __init__(self, app: Celery) -> None:
        self.app = app

    @cached_property
    def settings(self) -> Settings:
        """Read on first use, since the configuration may come after `install()`."""
        return read_settings(self.app)

    @cached_property
    def backpressure(self) -> Backpressure:
        return Backpressure(self.app, self.settings)

    def apply_flags(self, options: dict[str, Any]) -> None:
        given = {
            name.removeprefix("gpu_"): parse_setting(name, options[name], flag)
            for flag, (name, _) in FLAGS.items()
            if options.get(name) not in (None, ())
        }
        self.settings = dataclasses.replace(read_settings(self.app), **given)


installed: dict[Celery, Plugin] = {}


def install(app: Celery) -> Celery:
    """Let `app` send and run GPU tasks. Call it next to `Celery(...)`; calling it again is harmless."""
    from .declare import declare_own_tasks
    from .routing import install_routing

    if not isinstance(app, Celery):
        raise ConfigurationError(f"install() takes the Celery app, not {app!r}.")
    app = _real(app)
    if app in installed:
        return app
    installed[app] = Plugin(app)
    install_routing(app)
    declare_own_tasks()
    # By name, so that a process which only sends tasks never imports the worker's code.
    app.steps["worker"].add("celery_gpu.worker.steps:GpuWorker")
    app.steps["consumer"].add("celery_gpu.worker.steps:GpuConsumer")
    for flag, (name, help_text) in FLAGS.items():
        app.user_options["worker"].add(
            click.Option([flag, name], help=help_text, multiple=flag == "--gpu-label")
        )
    return app


def plugin_for(app: Celery) -> Plugin:
    try:
        return installed[app]
    except KeyError:
        raise NotInstalled(
            f"GPU tasks need the plugin, which the app {app.main or '__main__'!r} doesn't have. "
            "Add `celery_gpu.install(app)` after `app = Celery(...)`."
        ) from None


@contextmanager
def plainly() -> Iterator[None]:
    """Under the `celery` command, report the plugin's errors without a traceback."""
    try:
        yield
    except GpuError as error:
        if click.get_current_context(silent=True):
            raise click.ClickException(str(error)) from error
        raise


def current_app() -> Celery:
    """Celery's current app belongs to one thread; elsewhere, the installed app is the one meant."""
    app: Celery = get_current_app()
    return app if app in installed or not installed else next(reversed(installed))


def _real(app: Any) -> Celery:
    real: Celery = app._get_current_object() if hasattr(app, "_get_current_object") else app
    return real


def status(app: Celery, timeout: float = 2.0) -> Snapshot:
    """The workers, devices and queues of `app`: what `celery gpu status --json` prints."""
    from .snapshot import take_snapshot

    return take_snapshot(plugin_for(_real(app)), timeout)


def why(app: Celery, task_id: str, timeout: float = 2.0) -> Why:
    """Where a task is, and what it waits for: what `celery gpu why --json` prints."""
    from .whereabouts import explain_task

    return explain_task(plugin_for(_real(app)), task_id, timeout)
