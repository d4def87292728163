"""`celery gpu local-redis`"""

import fcntl
import os
import socket
from pathlib import Path

import click

from ..errors import ProgramError
from ..local.redis import find_server, server_command


@click.command("local-redis")
@click.option("--port", type=click.IntRange(1, 65535), default=6379, show_default=True, help="On 127.0.0.1.")
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the data is kept.  [default: ~/.local/share/celery-gpu/redis-PORT]",
)
def local_redis(port: int, folder: Path | None) -> None:
    """Run a Redis on loopback, with persistence on, until Ctrl-C.

    Uses redis-server or valkey-server from PATH, or else fetches conda-forge's build once.
    """
    data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    folder = (folder or data_home / "celery-gpu" / f"redis-{port}").expanduser().absolute()
    _check_port(port)
    _hold(folder)
    command = server_command(find_server(), port, folder, persist=True)
    click.echo(f"Starting redis://127.0.0.1:{port}/0 with its data in {folder}. Ctrl-C stops it.")
    # Becoming the server leaves signals, the log and the exit status to it.
    os.execv(command[0], command)


def _check_port(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ProgramError(
            f"Port {port} can't be used: {os.strerror(error.errno or 0)}. "
            "If a Redis is there already, use it; otherwise choose another --port."
        ) from error


def _hold(folder: Path) -> None:
    """Lock `folder` for the server's life: two servers writing one log would corrupt it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise ProgramError(f"Another Redis keeps its data in {folder}. Choose another --dir.") from error
    except OSError as error:
        raise ProgramError(f"{folder} can't be written: {error.strerror}. Choose another --dir.") from error
    os.set_inheritable(lock, True)
