"""The process that runners are forked from. It has imported libraries, but never the user's app.

It is their parent, in a session of its own, so it outlives a killed worker just long enough to end
every runner and whatever they started. The standard library's fork server does neither.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import select
import signal
import socket
import struct
import sys
import traceback
from typing import Any, NoReturn

import psutil

from ..compat.processes import forget_exit_handlers, read_package_metadata
from . import process
from .children import children
from .imports import why_unsafe_to_fork

MESSAGE = struct.Struct("Bqq")  # what, a runner's number, a value
FORK, KILL = 1, 2  # from the worker
READY, STARTED, EXITED = 3, 4, 5  # to it

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
_WARM = (
    "celery.app.control", "celery.app.log", "celery.apps.worker", "celery.backends.redis",
    "celery.events.dispatcher", "celery.fixups.django", "celery.loaders.app",
    "celery_gpu.client.streaming.channel", "celery_gpu.devices.amd", "celery_gpu.devices.cpu",
    "celery_gpu.devices.nvidia", "click", "kombu.transport.redis",
)  # fmt: skip


def serve(plan: dict[str, Any]) -> None:
    for name in _WARM:
        importlib.import_module(name)
    read_package_metadata()
    for name in plan["required"]:
        importlib.import_module(name)
    for name in plan["optional"]:
        with contextlib.suppress(Exception):  # the loader will import it again, and see the error itself
            importlib.import_module(name)
    if reason := why_unsafe_to_fork():
        print(f"celery_gpu: importing libraries ahead of time {reason}.", file=sys.stderr, flush=True)
        os._exit(1)
    gc.collect()
    gc.freeze()  # or the first collection in each runner would copy every page
    server = _Server(socket.socket(fileno=plan["fd"]), plan["worker"])
    try:
        with contextlib.suppress(ConnectionError):
            server.run()
    finally:
        server.end_all()
    os._exit(0)


class _Server:
    def __init__(self, control: socket.socket, worker: int) -> None:
        self._control, self._worker = control, worker
        self._runners: dict[int, int] = {}  # pid by number
        self._wakeup = os.pipe()
        control.set_inheritable(False)

    def run(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        os.set_blocking(self._wakeup[1], False)
        signal.set_wakeup_fd(self._wakeup[1])
        # A service manager signals every process; the worker decides when runners end.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        self._tell(READY, 0, 0)
        # The parent is checked too, since the worker's pool processes can hold the socket open.
        while os.getppid() == self._worker:
            readable = select.select([self._control.fileno(), self._wakeup[0]], [], [], 1.0)[0]
            if self._wakeup[0] in readable:
                os.read(self._wakeup[0], 4096)
                self._reap()
            if self._control.fileno() in readable:
                data, fds, *_ = socket.recv_fds(self._control, MESSAGE.size, 3)
                if not data:
                    return
                what, number, _ = MESSAGE.unpack(data)
                if what == FORK:
                    self._fork(number, fds)
                elif pid := self._runners.get(number):
                    _kill(pid)

    def _tell(self, what: int, number: int, value: int) -> None:
        self._control.sendall(MESSAGE.pack(what, number, value))

    def _fork(self, number: int, fds: list[int]) -> None:
        pid = os.fork()
        if not pid:
            self._become_runner(*fds)
        for fd in fds:
            os.close(fd)
        self._runners[number] = pid
        self._tell(STARTED, number, pid)

    def _become_runner(self, channel: int, tickets: int, crashes: int) -> NoReturn:
        status = 1
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
            _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # keeps a live runner's orphans out of `_reap`
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            forget_exit_handlers()
            self._control.close()
            for fd in self._wakeup:
                os.close(fd)
            for fd in (channel, tickets, crashes):
                os.set_inheritable(fd, False)
            process.main(socket.socket(fileno=channel), tickets, crashes)
            status = 0
        except SystemExit as leaving:
            status = leaving.code if isinstance(leaving.code, int) else 1
            print(f"A runner exited: {leaving.code}", file=sys.__stderr__, flush=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _reap(self) -> None:
        numbers = {pid: number for number, pid in self._runners.items()}
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if pid in numbers:
                    del self._runners[numbers[pid]]
                    _kill(-pid)
                    self._tell(EXITED, numbers[pid], os.waitstatus_to_exitcode(status))
        for orphan in set(children()) - set(self._runners.values()):
            if not _is_guard(orphan):
                _kill(orphan)

    def end_all(self) -> None:
        for pid in self._runners.values():
            _kill(-pid)
        while left := [pid for pid in children() if not _is_guard(pid)]:
            for pid in left:
                _kill(pid)
            os.wait()


def _is_guard(pid: int) -> bool:
    """It unloads an attached server's model once its runner has gone, and then ends."""
    try:
        return "celery_gpu.servers.guard" in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)
