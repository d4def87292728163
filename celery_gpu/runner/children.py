"""The processes that a runner's tasks start, and those that these leave behind."""

import contextlib
import os
import sys
import traceback
from typing import NoReturn

import psutil

from ..compat.processes import note_children


def children() -> list[int]:
    """The main thread's at least, which is where orphans go."""
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as file:  # a hundred times faster than psutil
            return [int(pid) for pid in file.read().split()]
    except FileNotFoundError:
        return [child.pid for child in psutil.Process().children()]


class Orphans:
    """A runner adopts them, so that their memory counts as its own and they end with it."""

    def __init__(self) -> None:
        self._own: set[int] = set()  # whoever started one of these may still want its exit status
        self._ended: set[int] = set()
        note_children(self._own.add)

    def reap(self) -> None:
        """Only those that had ended by the last call, since native code may wait for a child of its own."""
        for pid in list(self._own):
            if _has_ended(pid) is None:
                self._own.discard(pid)
        ended = set(filter(_has_ended, children())) - self._own if _has_ended() else set()
        for pid in ended & self._ended:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        self._ended = ended - self._ended


def _has_ended(pid: int = 0) -> bool | None:
    """Of any child, without a pid. None if there is no such child."""
    try:
        return bool(os.waitid(os.P_PID if pid else os.P_ALL, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    except ChildProcessError:
        return None


def exit_if_forked(runner: int) -> None:
    """A fork that leaves the user's code must not go on to store a result, take a call or clean up."""
    if os.getpid() != runner:
        _exit_with(sys.exception())


def _exit_with(error: BaseException | None) -> NoReturn:
    """As a script would."""
    status = 1
    try:
        if not isinstance(error, SystemExit):
            status = int(error is not None)
            if error is not None:
                traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        flush_streams()
    finally:
        os._exit(status)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
