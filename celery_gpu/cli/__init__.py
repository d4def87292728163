"""`celery gpu ...`. Celery imports this before every command, so each subcommand loads on use."""

import importlib

import click

from ..errors import GpuError
lazy from .output import printable_lines

_COMMANDS = (
    "cancel",
    "dead",
    "doctor",
    "estimate",
    "history",
    "local-redis",
    "models",
    "queues",
    "run",
    "simulate",
    "status",
    "submit",
    "why",
)
_STEERING = ("budget", "drain", "load", "pin", "reload", "resume", "unload", "unpin")  # all in steer.py


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS + _STEERING)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS + _STEERING:
            return None
        name = cmd_name.replace("-", "_")
        module = "steer" if name in _STEERING else name
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except GpuError as error:
            raise click.ClickException(printable_lines(str(error))) from error


@click.group(cls=_Group)
def gpu() -> None:
    """See and steer GPU workers."""
