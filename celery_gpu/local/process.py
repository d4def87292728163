"""A child process with a readable log, which is cleaned up together with all that it started."""

import ctypes
import functools
import os
import random
import signal as signals
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import ProgramError

_PR_SET_PDEATHSIG = 1


def wait_until[T](condition: Callable[[], T | None], timeout: float = 30, what: str = "") -> T:
    """The first true value of `condition()`. Raises TimeoutError after `timeout` seconds."""
    deadline, pause = time.monotonic() + timeout, 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what or 'a condition'}; it is still {value!r}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def free_port() -> int:
    """An unused port below the range of outgoing connections, which could take it during a restart."""
    for port in random.SystemRandom().sample(range(15000, 32000), 200):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise ProgramError("No port on 127.0.0.1 could be bound. Check that the loopback interface is up.")


class LocalProcess:
    """A command that can be started, killed and started again. Its output goes to `log_file`."""

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log_file: Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.command, self.log_file, self.env = name, list(command), log_file, env
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._seen: set[psutil.Process] = set()

    def start(self) -> None:
        if self.running:
            raise ProgramError(f"{self.name} is running already. Stop it before starting it again.")
        with self.log_file.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the owner, which then cleans up in order
                preexec_fn=_dying_with_parent(),
            )

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def log(self) -> str:
        """Everything written since the latest start."""
        return self.log_file.read_bytes()[self._log_start :].decode(errors="replace")

    def log_tail(self, lines: int = 40) -> str:
        return "\n".join(self.log.splitlines()[-lines:])

    def wait_for(self, condition: Callable[[], object], what: str, timeout: float = 30) -> None:
        """Like `wait_until`, but gives up when the process exits, and quotes the log."""

        def met() -> object:
            running = self.running  # read first: its last words may meet the condition
            if (value := condition()) or running:
                return value
            raise ProgramError(
                f"{self.name} exited with status {self._started().returncode} before {what}. "
                f"Its log ends:\n{self.log_tail()}"
            )

        try:
            wait_until(met, timeout)
        except TimeoutError:
            raise TimeoutError(
                f"{self.name} ran {timeout:g} s without {what}. Its log ends:\n{self.log_tail()}"
            ) from None

    def wait_for_log(self, text: str, timeout: float = 30) -> None:
        self.wait_for(lambda: text in self.log, f"logging {text!r}", timeout)

    def signal(self, number: int) -> None:
        """Signal this process alone, and none of its descendants."""
        self.descendants()  # once it has gone, they can't be traced to it
        self._started().send_signal(number)

    def wait(self, timeout: float = 30) -> int:
        """Wait for the exit, and return its status: negative for a signal."""
        self.wait_for(lambda: not self.running, "exiting", timeout)
        return self._started().returncode

    def stop(self, timeout: float = 60) -> int:
        """SIGTERM, and a wait. Celery's pool lingers for 30 s if an ordinary task ends just then."""
        self.signal(signals.SIGTERM)
        return self.wait(timeout)

    def kill(self) -> None:
        """`kill -9` this process alone."""
        self.signal(signals.SIGKILL)
        self._started().wait()

    def descendants(self) -> list[psutil.Process]:
        """The live processes below this one, including any that outlived a signal sent from here."""
        if self.running:
            with suppress(psutil.NoSuchProcess):
                self._seen.update(psutil.Process(self.pid).children(recursive=True))
        self._seen = {process for process in self._seen if _is_alive(process)}
        return sorted(self._seen, key=lambda process: process.pid)

    def close(self) -> None:
        """Kill this process and its descendants."""
        if self._process is None:
            return
        self.kill()
        for process in self.descendants():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not self.descendants(), what=f"the processes of {self.name} to end")

    def _started(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            raise ProgramError(f"{self.name} has not been started. Call start() first.")
        return self._process


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _dying_with_parent() -> Callable[[], object] | None:
    """Has Linux kill the child if its owner is killed. The signal is tied to the starting thread's life."""
    if sys.platform != "linux" or threading.get_native_id() != os.getpid():
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signals.SIGKILL))
