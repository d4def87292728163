"""What the plugin keeps for each app."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from celery import Celery
from celery._state import get_current_app
lazy import click

from ..core.settings import Settings, parse_setting, read_settings
from ..errors import GpuError, NotInstalled
lazy from .backpressure import Backpressure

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


def real_app(app: Any) -> Celery:
    real: Celery = app._get_current_object() if hasattr(app, "_get_current_object") else app
    return real
