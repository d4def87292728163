"""The worker's handles on a fork server and on a runner. Nothing here blocks."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from billiard.common import human_status

from ...core.timers import Timer
from ...runner.forkserver import EXITED, FORK, KILL, MESSAGE, READY, STARTED
from ...runner.protocol import TICKET, Boot, Call, Frames, frame
from ...runner.release import Imported, Redeclared
from .loop import Loop
from .release import Interpreter

_START = (
    "import json, sys; plan = json.load(sys.stdin); sys.path[:] = plan['path']; sys.argv[:] = plan['argv']; "
    "from celery_gpu.runner.forkserver import serve; serve(plan)"
)
_CLEAN_UP_SECONDS = 10.0
_numbers = itertools.count(1)


class ForkServer:
    def __init__(
        self,
        loop: Loop,
        interpreter: Interpreter,
        env: Mapping[str, str],
        on_change: Callable[[ForkServer], None],
        required: Sequence[str] = (),
        optional: Sequence[str] = (),
    ) -> None:
        self.ready = self.ended = False
        self.known = False  # a runner has told what it has imported
        self.imports = frozenset((*required, *optional))
        self._loop, self._on_change = loop, on_change
        self._runners: dict[int, Runner] = {}
        self._retired = False
        self._buffer = b""
        self._control, theirs = socket.socketpair()
        plan = {"fd": theirs.fileno(), "worker": os.getpid(), "required": required, "optional": optional}
        with theirs, tempfile.TemporaryFile("w+") as stdin:
            json.dump({**plan, "path": interpreter.path, "argv": sys.argv}, stdin)
            stdin.seek(0)
            self._process = subprocess.Popen(
                [interpreter.executable, "-c", _START],
                stdin=stdin,
                pass_fds=[theirs.fileno()],
                # With this, asking whether there is a GPU doesn't spoil later forks.
                env={"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **os.environ, **env},
                start_new_session=True,
            )
        loop.watch(self._control.fileno(), self._read)

    def fork(self, runner: Runner, fds: list[int]) -> None:
        self._runners[runner.number] = runner
        with contextlib.suppress(ConnectionError):  # `_read` will find that the server has gone
            socket.send_fds(self._control, [MESSAGE.pack(FORK, runner.number, 0)], fds)

    def kill(self, runner: Runner) -> None:
        if runner.number in self._runners:
            with contextlib.suppress(ConnectionError):
                self._control.sendall(MESSAGE.pack(KILL, runner.number, 0))

    def retire(self) -> None:
        """End once its last runner has."""
        self._retired = True
        if not self._runners and not self.ended:
            self._hang_up()

    def close(self) -> None:
        """End now, with its runners, and wait for that."""
        if not self.ended:
            self._hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLEAN_UP_SECONDS)
            self._control.close()
            self.ended = True

    def _hang_up(self) -> None:
        if not self.ready and not self._runners:
            self._process.kill()  # busy with its imports
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def _read(self, _: int) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._control.recv(4096)
        if not data:
            self._end()
            return
        self._buffer += data
        while len(self._buffer) >= MESSAGE.size:
            what, number, value = MESSAGE.unpack_from(self._buffer)
            self._buffer = self._buffer[MESSAGE.size :]
            if what == READY:
                self.ready = True
                self._on_change(self)
            elif what == STARTED:
                self._runners[number].started(value)
            elif what == EXITED:
                self._runners.pop(number).exited(value)
        if self._retired:
            self.retire()

    def _end(self) -> None:
        self.ended = True
        self._loop.unwatch(self._control.fileno())
        self._control.close()
        self._process.kill()
        self._process.wait()
        self._on_change(self)
        while self._runners:
            runner = self._runners.popitem()[1]
            if runner.pid:  # it has died with its parent, but what it started may not have
                with contextlib.suppress(OSError):
                    os.killpg(runner.pid, signal.SIGKILL)
            runner.exited(-signal.SIGKILL)


def _ignore(*_: Any) -> None:
    pass


class Runner:
    def __init__(
        self, loop: Loop, server: ForkServer, boot: Boot, on_notice: Callable[[Imported | Redeclared], None]
    ) -> None:
        self.number, self.server = next(_numbers), server
        self.pid = 0
        self.status: int | None = None
        self.stack = ""  # where a native crash struck
        self.on_start: Callable[[], None] = _ignore
        self.on_message: Callable[[Any], None] = _ignore
        self.on_exit: Callable[[], None] = _ignore
        self._loop, self._on_notice = loop, on_notice
        self._frames = Frames()
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()  # with descriptors to go along
        self._deadline = Timer()
        self._channel, theirs = socket.socketpair()
        self._channel.setblocking(False)
        self._tickets_out, self._tickets_in = os.pipe()
        os.set_blocking(self._tickets_out, False)
        self._crashes, crashes_in = os.pipe()
        for fd in (self._crashes, crashes_in):
            os.set_blocking(fd, False)
        with theirs:
            server.fork(self, [theirs.fileno(), self._tickets_out, crashes_in])
        os.close(crashes_in)
        self._ready: Callable[[int], None] = self._on_ready  # one object: the loop compares identity
        loop.watch(self._channel.fileno(), self._ready)
        self.send(replace(boot, server_known=server.known))

    @property
    def exit_reason(self) -> str:
        return human_status(self.status or 0)

    def send(self, message: object, fds: Sequence[int] = ()) -> None:
        self._unsent.append((memoryview(frame(message)), list(map(os.dup, fds))))
        if len(self._unsent) == 1:
            self._write()
            if self._unsent:
                self._loop.watch(self._channel.fileno(), self._ready, writing=True)

    def submit(self, calls: Sequence[Call]) -> None:
        self.send(deque(calls))
        os.write(self._tickets_in, b"".join([TICKET.pack(call.ticket) for call in calls]))

    def recall(self) -> set[int]:
        """The tickets of the calls that have not started, and now never will."""
        try:
            return {ticket for (ticket,) in TICKET.iter_unpack(os.read(self._tickets_out, 1 << 16))}
        except BlockingIOError:
            return set()

    def raise_soft_limit(self) -> None:
        """Not by way of the fork server, which could be so late that the signal strikes the next call."""
        if self.pid and self.status is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGUSR1)

    def stop(self) -> None:
        """Let the loader clean up, for a limited time."""
        self._discard_unsent()
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        self._deadline = self._loop.later(_CLEAN_UP_SECONDS, self.kill)

    def kill(self) -> None:
        self.server.kill(self)

    def started(self, pid: int) -> None:
        self.pid = pid
        self.on_start()

    def exited(self, status: int) -> None:
        self.status = status
        with contextlib.suppress(BlockingIOError):
            self.stack = os.read(self._crashes, 1 << 16).decode(errors="replace").strip()
        while self._read():  # its last report
            pass
        self._deadline.cancel()
        self._loop.unwatch(self._channel.fileno())
        try:
            self.on_exit()
        finally:
            self._discard_unsent()
            self._channel.close()
            for fd in (self._tickets_in, self._tickets_out, self._crashes):
                os.close(fd)
            self.on_start = self.on_message = self.on_exit = self._ready = _ignore

    def _on_ready(self, events: int) -> None:
        if events & select.POLLOUT:
            self._write()
            if not self._unsent:
                self._loop.watch(self._channel.fileno(), self._ready)
        if events & ~select.POLLOUT:
            self._read()

    def _write(self) -> None:
        try:
            while self._unsent:
                data, fds = self._unsent[0]
                sent = socket.send_fds(self._channel, [data], fds) if fds else self._channel.send(data)
                for fd in self._unsent.popleft()[1]:
                    os.close(fd)
                if rest := data[sent:]:
                    self._unsent.appendleft((rest, []))
        except BlockingIOError:
            pass
        except OSError:
            self._discard_unsent()  # the fork server will report its end

    def _discard_unsent(self) -> None:
        while self._unsent:
            for fd in self._unsent.pop()[1]:
                os.close(fd)

    def _read(self) -> bool:
        try:
            data = self._channel.recv(1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            self._loop.unwatch(self._channel.fileno())
        for message in self._frames.feed(data):
            self.server.known |= isinstance(message, Imported)
            (self._on_notice if isinstance(message, Imported | Redeclared) else self.on_message)(message)
        return bool(data)
