"""What a model can ask of its worker and runner beyond being loaded. Model servers are built on this."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from .core.settings import Settings
from .devices.base import Device


@dataclass(frozen=True)
class Traits:
    """Known before any load: `gpu_model(..., traits=...)`."""

    estimate: Callable[[], int] | None = None  # bytes in all, for vram="auto" in place of reading `files`
    fetch: Callable[[], None] | None = None  # downloads its files, before any memory is reserved for it
    read: Callable[[], Any] | None = None  # gives the model in RAM, for a loader that takes a device
    imports: tuple[str, ...] = ()  # modules to import before its runners are forked
    remote: bool = False  # lives on other hosts: always loaded, with no local memory and no turn on a device
    attached: bool = False  # its memory is held by a process that the runner did not start
    quiet_start: bool = False  # starts only when no other load or eviction is under way on its devices
    fixed_size: bool = False  # takes whatever it is given, so measuring it says nothing
    sleeps: bool = False  # is evicted by `Hosted.sleep()`, and loaded again by `Hosted.wake()`
    server: Any = None  # how it was declared, if it lives in one


@dataclass(frozen=True)
class Placement:
    """Where a loader is running. `placement()` gives it."""

    devices: tuple[Device, ...]  # reserved for it: GPUs, or the CPU alone
    size: int  # reserved on each of them, with the context
    gpus: tuple[Device, ...]  # all of the worker's, for a CPU fallback that can use part of one
    settings: Settings


class Health(NamedTuple):
    state: Literal["idle", "busy", "loading", "stale", "dead"]
    detail: str = ""
    parts: tuple[tuple[str, str], ...] = ()  # the address and state of each server, where there are several


class Hosted:
    """A loader may give one of these as its model. Its tasks run on threads, and it outlives them."""

    def health(self) -> Health | None:
        """Asked every two seconds, on a thread of its own. A dead one is replaced, as a failure."""
        return None

    @contextmanager
    def for_task(self, task_id: str) -> Iterator[Any]:
        """What one call of a task's function gets as its model."""
        yield self

    def interrupt(self, task_id: str) -> None:
        """From another thread, on a revoke or a time limit: end whatever that call waits for."""

    def sleep(self) -> None:
        """Give up device memory, and return once it is free."""
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError


_here = threading.local()  # direct calls on two threads can load at once
_latest: Placement | None = None


def placement() -> Placement:
    found: Placement | None = getattr(_here, "placement", None) or _latest
    if found is None:
        raise RuntimeError("Only a loader has a placement.")
    return found


def set_placement(value: Placement | None) -> None:
    global _latest
    _here.placement = _latest = value
