"""Devices whose memory, compute and ledger exist only in this process."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from ...devices import Device, Reading
from ...ledger.files import DeviceFolder, Kind, LockedFile
from .clock import Clock, Shared


@dataclass(kw_only=True)
class VirtualDevice(Device):
    folder: MemoryFolder
    compute: Shared
    link: Shared  # which loads share
    held: dict[int, int] = field(default_factory=dict)  # by pid

    def read(self) -> Reading:
        used = sum(self.held.values())
        return Reading(used, self.total - used, dict(self.held))


@dataclass(eq=False)
class _File:
    among: dict[_File, None]
    record: dict[str, Any]

    def write(self, record: dict[str, Any]) -> None:
        self.record = record

    def close(self) -> None:
        self.among.pop(self, None)


class MemoryFolder(DeviceFolder):
    def __init__(self, name: str, clock: Clock) -> None:
        self.folder, self._clock, self._ids = Path(name), clock, itertools.count()
        self._files: dict[str, dict[_File, None]] = {}

    def now(self) -> float:
        return self._clock.now

    def new_id(self) -> str:
        return f"{next(self._ids):08} {self.folder}"

    def keep(self, kind: Kind, record: dict[str, Any]) -> LockedFile:
        file = _File(self._files.setdefault(kind.suffix, {}), record)
        file.among[file] = None
        return cast("LockedFile", file)

    def locked(self, *, wait: bool = True) -> Any:
        return contextlib.nullcontext()

    def is_whole(self) -> bool:
        return True

    def records(self, kind: Kind) -> Iterator[dict[str, Any]]:
        return (file.record for file in self._files.get(kind.suffix, ()))
