"""A server that the worker starts and stops."""

import logging
import os
import shlex
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from ..devices import env_for
from ..errors import ProgramError, ServerError
from ..hosting import Placement
from ..local import LocalProcess, free_port, wait_until
from ..units import MIB
from .api import Api
from .backends.base import FOREVER, Backend

logger = logging.getLogger(__name__)

_STOP_SECONDS = 3.0
_LONGEST_LOG = 4 * MIB


class Managed:
    api: Api

    def __init__(self, backend: Backend, place: Placement) -> None:
        self._backend, self._place, self._cleanup = backend, place, ExitStack()

    def start(self) -> None:
        """Returns once the model is loaded."""
        backend, port = self._backend, free_port()
        self.api = backend.connect(f"http://127.0.0.1:{port}")
        with ExitStack() as cleanup:
            env = {**os.environ, **dict(backend.spec.env), **env_for(self._place.devices)}
            program = find_program(backend)
            launch = backend.launch(port, self._place, cleanup)
            # Nameless, so that a killed runner leaves no file behind.
            log = cleanup.enter_context(tempfile.TemporaryFile()).fileno()
            own = [*program, *launch.arguments]  # the user's args may hold keys, so they are not logged
            command = [*own, *(launch.own_args or backend.spec.args)]
            process = self._process = LocalProcess(
                backend.title, command, Path(f"/dev/fd/{log}"), env | launch.env
            )
            try:
                process.start()
            except OSError as error:
                raise ServerError(f"{program[0]} can't be run: {error}. Check {_option(backend)}.") from error
            cleanup.callback(self._end_process)
            logger.info("Started %s, with its log in /proc/%d/fd/%d.", shlex.join(own), os.getpid(), log)
            try:
                process.wait_for(self._is_up, f"serving {backend.spec.name}", FOREVER)
                backend.load(self.api)
            except ProgramError as error:
                raise ServerError(str(error)) from None
            except ServerError as error:
                raise ServerError(f"{error}\nIts log ends:\n{process.log_tail(20)}") from None
            process.descendants()  # remembered, in case it crashes and orphans them
            self._cleanup = cleanup.pop_all()

    def stop(self) -> None:
        self._cleanup.close()

    def fate(self, patience: float = 0.0) -> str:
        """How it ended, or nothing while it runs."""
        process = self._process
        with suppress(TimeoutError):
            wait_until(lambda: not process.running, patience)
        if process.running:
            return ""
        return f"{process.name} exited with status {process.wait()}. Its log ends:\n{process.log_tail(20)}"

    def trim_log(self) -> None:
        log = self._process.log_file
        if log.stat().st_size > _LONGEST_LOG:
            log.write_text(self._process.log_tail(200) + "\n")

    def _is_up(self) -> bool:
        try:
            probe = self._backend.probe(self.api)
        except ServerError:
            return False
        if probe.state == "dead":
            raise ServerError(probe.detail)
        return probe.state == "idle"

    def _end_process(self) -> None:
        with suppress(TimeoutError):
            self._process.stop(_STOP_SECONDS)
        self._process.close()


def find_program(backend: Backend) -> list[str]:
    env = {**os.environ, **dict(backend.spec.env)}
    name, *rest = backend.spec.program or backend.program
    # A worker that was started by its path, as services are, doesn't have its own folder on PATH.
    folders = os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if not (found := shutil.which(os.path.expanduser(name), path=folders)):
        raise ServerError(
            f"{name!r} is missing or not executable, so the server {backend.spec.name!r} can't start. "
            f"Install {backend.title} on the worker's PATH, or give its path as {_option(backend)}."
        )
    return [found, *rest]


def _option(backend: Backend) -> str:
    return "the command's first word" if backend.spec.kind == "custom" else "program="
