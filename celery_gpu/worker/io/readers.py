"""The processes that read models into RAM, and the anonymous files that hold the copies."""

import ctypes
import os

from ...devices import cpu
from ...runner.protocol import Keep, LoadFailed, NotKept, ReadModel, Sized
from ..core.events import ReaderSaid, Reporter
from ..core.instructions import DropCopy, KeepCopy, StartRead
from ..core.ram_copy import RamCopy
from ..driver import Handlers
from .launcher import Launcher
from .processes import Runner

_MFD_CLOEXEC = 1


class Readers:
    def __init__(self, launcher: Launcher, report: Reporter) -> None:
        self.files: dict[RamCopy, int] = {}
        self._launcher, self._report = launcher, report
        self._readers: dict[RamCopy, Runner] = {}
        self.handlers: Handlers = {StartRead: self._start, KeepCopy: self._keep, DropCopy: self._drop}
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        """Or a new process of Celery's pool would keep each copy's memory after it has been dropped."""
        while self.files:
            os.close(self.files.popitem()[1])

    def _start(self, instruction: StartRead) -> None:
        def said(message: object) -> None:
            if isinstance(message, LoadFailed):  # a load will meet the same error, and report it
                message = NotKept(
                    f"its reader raised {message.failure.name}", message.failure.text, lasting=False
                )
            if not isinstance(message, Sized):  # it now ends by itself
                self._readers.pop(copy, None)
                reader.stop()
            self._report(ReaderSaid(copy, message))

        def ended() -> None:
            if self._readers.pop(copy, None):
                self._report(
                    ReaderSaid(copy, NotKept(f"its reader ended: {reader.exit_reason}", lasting=False))
                )

        copy = instruction.copy
        reader = self._readers[copy] = self._launcher.take([cpu.device()], copy.entry.model.name)
        reader.on_message, reader.on_exit = said, ended
        reader.send(ReadModel(instruction.exact_name))

    def _keep(self, instruction: KeepCopy) -> None:
        copy = instruction.copy
        # Through libc, since some builds of Python lack os.memfd_create. Docker's /dev/shm is too small.
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"celery_gpu", _MFD_CLOEXEC)
        if fd < 0:
            self._report(ReaderSaid(copy, NotKept(os.strerror(ctypes.get_errno()), lasting=False)))
            return
        self.files[copy] = fd
        if reader := self._readers.get(copy):
            reader.send(Keep(), [fd])

    def _drop(self, instruction: DropCopy) -> None:
        if reader := self._readers.pop(instruction.copy, None):
            reader.kill()
        if instruction.copy in self.files:
            os.close(self.files.pop(instruction.copy))
