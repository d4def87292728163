"""`celery gpu run`"""

import fcntl
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn, TextIO

import click
from click.core import ParameterSource

from ..client.plugin import current_app
from ..client.reserve import Request, Reserved, settings_of
from ..errors import ConfigurationError, DeviceError, GpuError, ReservationTimeout
from ..ledger import Reservation
from ..ledger.idle import Idleness
from ..ledger.wait import Wait
from ..units import format_duration, parse_count, parse_duration, parse_size

TIMED_OUT = os.EX_TEMPFAIL
CANNOT_RUN = 126
NOT_FOUND = 127

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FIRST_FREE_FD = 100  # shell scripts reuse the low numbers
_REPEAT_AFTER = 60.0


class _Log:
    """Words on standard error, and JSON lines in a file."""

    def __init__(self, file: TextIO | None, label: str) -> None:
        self._file, self._label = file, label

    def __call__(self, event: str, message: str = "", **facts: Any) -> None:
        with suppress(OSError):  # a closed pipe or a full disk must not cost the command its run
            if message and self._file is not sys.stderr:
                click.echo(message, err=True)
        with suppress(OSError):
            if self._file:
                now = datetime.now(UTC).isoformat(timespec="milliseconds")
                line = {"time": now, "event": event, "label": self._label, "message": message, **facts}
                print(json.dumps(line), file=self._file, flush=True)


@click.command("run", context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--gpus", default="1", metavar="N", help="How many GPUs.")
@click.option("--vram", metavar="SIZE", help="Peak memory on each GPU, such as 8GB.")
@click.option("--exclusive", is_flag=True, help="Whole, idle GPUs. The default without --vram.")
@click.option("--timeout", metavar="TIME", help=f"Give up waiting after this, with status {TIMED_OUT}.")
@click.option("--label", help="What others see in the ledger.  [default: the program's name]")
@click.option("--lane", help="The lane whose rank it waits with.  [default: batch]")
@click.option("--log", "log_path", metavar="FILE", help="Append JSON lines; '-' is standard error.")
@click.option("--idle-readings", default="3", metavar="N", help="Idle readings needed in a row.")
@click.option("--idle-interval", default="1s", metavar="TIME", help="The time between them.")
@click.option("--idle-memory", default="256MiB", metavar="SIZE", help="The most memory in use when idle.")
@click.option("--idle-utilization", default="5%", metavar="PERCENT", help="The most utilization when idle.")
@click.option("--idle-processes", default="0", metavar="N", help="The most compute processes when idle.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    gpus: str,
    vram: str | None,
    exclusive: bool,
    timeout: str | None,
    label: str | None,
    lane: str | None,
    log_path: str | None,
    **idle: str,
) -> None:
    """Wait for GPUs in this host's ledger, and run COMMAND on them.

    Needs no app or broker. Signals and the exit status are passed on.
    """
    request = Request.parse(gpus, vram, exclusive, timeout, label or Path(command[0]).name, lane, "--")
    idleness, settings = _idleness(idle, request), settings_of(current_app())
    log = _Log(_open_log(log_path), request.label)
    if not shutil.which(command[0]):  # found out now, not after hours in line
        exists = os.sep in command[0] and os.path.exists(command[0])
        _cannot_start(log, command[0], "it is not executable" if exists else "no such command", exists)
    with ExitStack() as cleanup:
        try:
            wait = request.join_line(settings, idleness)
            cleanup.callback(wait.waiter.cancel)
            reservations = _wait(wait, log)
        except ReservationTimeout as error:
            log("timeout", f"{error} The command was not run.", status=TIMED_OUT)
            sys.exit(TIMED_OUT)
        except GpuError as error:
            log("refused", f"Error: {error}", status=1)
            sys.exit(1)
        except KeyboardInterrupt:
            log("interrupted", status=128 + signal.SIGINT)
            _exit(-signal.SIGINT)
        for reservation in reservations:
            cleanup.callback(reservation.release)
        returncode = _run(command, reservations, Reserved(reservations, settings), wait.waited, log)
    log("finished", status=_status(returncode))
    _exit(returncode)


def _idleness(given: dict[str, str], request: Request) -> Idleness:
    for name in given:
        if request.size and click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT:
            flag = "--" + name.replace("_", "-")
            raise ConfigurationError(f"{flag} applies only to whole GPUs. Use --exclusive, not --vram.")
    return Idleness(
        parse_count(given["idle_readings"], "--idle-readings"),
        parse_duration(given["idle_interval"], "--idle-interval"),
        0 if given["idle_memory"].strip() == "0" else parse_size(given["idle_memory"], "--idle-memory"),
        parse_count(given["idle_utilization"].strip().removesuffix("%"), "--idle-utilization", 0, 100),
        parse_count(given["idle_processes"], "--idle-processes", 0),
    )


def _open_log(path: str | None) -> TextIO | None:
    if path is None or path == "-":
        return sys.stderr if path else None  # standard output is the command's
    try:
        return Path(path).expanduser().open("a")
    except OSError as error:
        raise ConfigurationError(f"--log {path} can't be written: {error.strerror}.") from error


def _wait(wait: Wait, log: _Log) -> list[Reservation]:
    told, told_at = "", -math.inf
    while not (made := wait.poll()):
        reason = wait.waiter.explain()
        gist = re.sub(r"[\d.]+(?= [KMG]iB|%)", "", reason)  # figures that waver are no news
        if gist != told or wait.waited - told_at >= _REPEAT_AFTER:
            told, told_at = gist, wait.waited
            log("waiting", f"Waiting: {reason}", waited=round(told_at, 3), devices=_figures(wait))
        time.sleep(wait.pause)
    return made


def _figures(wait: Wait) -> list[dict[str, Any]]:
    return [
        {
            "device": each.label,
            "used": each.usage.reading.used,
            "foreign": each.usage.foreign,
            "room": each.usage.room,
            "reservations": [entry.label for entry in each.usage.entries],
        }
        for each in wait.waiter.candidates
    ]


def _run(
    command: Sequence[str], reservations: list[Reservation], reserved: Reserved, waited: float, log: _Log
) -> int:
    early: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def pass_on(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_KEYBOARD and _in_foreground()):  # the terminal has sent it to both
            child.send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command should inherit
            signal.signal(number, pass_on)
    for reservation in reservations:
        # The command inherits the copy, so the reservation outlives this process if that is killed.
        fcntl.fcntl(reservation.fileno(), fcntl.F_DUPFD, _FIRST_FREE_FD)
    try:
        child = subprocess.Popen(command, env=os.environ | reserved.env, close_fds=False)
    except OSError as error:
        _cannot_start(log, command[0], str(error.strerror), not isinstance(error, FileNotFoundError))
    for reservation in reservations:
        reservation.update(pid=child.pid)
    for missed in early:
        child.send_signal(missed)
    where = ", ".join(each.ledger.device.label for each in reservations)
    message = f"Running on {where} after {format_duration(waited)}." if waited >= 1 else ""
    facts = {"waited": round(waited, 3), "indexes": reserved.indexes, "uuids": reserved.uuids}
    log("started", message, pid=child.pid, **facts)
    while True:
        with suppress(subprocess.TimeoutExpired):
            return child.wait(1)
        for reservation in reservations:  # for processes in containers, which can't match its pids
            with suppress(DeviceError):
                reservation.update(held=reservation.ledger.usage().measured.get(reservation.entry.id, 0))


def _cannot_start(log: _Log, program: str, cause: str, exists: bool) -> NoReturn:
    status = CANNOT_RUN if exists else NOT_FOUND
    log("refused", f"Error: {program!r} can't be run: {cause}.", status=status)
    sys.exit(status)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _exit(returncode: int) -> NoReturn:
    if returncode == -signal.SIGINT and _in_foreground():
        # A shell leaves its loop on Ctrl-C only if the program died of it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(_status(returncode))
