"""Every error the plugin raises. Each message names the cause and the fix."""

from collections.abc import Iterable
lazy import difflib

from celery.exceptions import ImproperlyConfigured
from kombu.exceptions import EncodeError


class GpuError(Exception):
    """The base of all of them."""


class ConfigurationError(GpuError, ImproperlyConfigured, ValueError):
    """A setting, option or flag can't be used as given."""


class NotInstalled(ConfigurationError):
    """A GPU task was used on an app that `install()` was never called for."""


class UnknownModel(ConfigurationError):
    """No model, or no variant of it, has this name."""


class UnknownLane(ConfigurationError):
    """No lane has this name."""


class NothingToCancel(ConfigurationError):
    """No waiting task matches the filters of `cancel`."""


class StillPinned(ConfigurationError):
    """A model can't be unloaded while it is pinned."""


class SizingError(ConfigurationError):
    """A model's files can't be found or read, so its memory can't be estimated."""


class DeviceError(GpuError):
    """A device, or its driver, can't be read."""


class BrokerUnavailable(GpuError):
    """The broker can't be reached at the moment."""


class HistoryUnavailable(GpuError):
    """The history's database can't be reached, read or written at the moment."""


class ProgramError(GpuError):
    """A local program, such as Redis, can't be found, fetched or started."""


class NoRoom(GpuError):
    """A reservation, or a direct or eager call's model, could never get room by waiting."""


class ReservationTimeout(GpuError, TimeoutError):
    """A reservation was still waiting when its `timeout` ran out."""


class LoadTimeout(GpuError, TimeoutError):
    """A loader ran past its model's `load_timeout`."""


class OutOfMemory(GpuError):
    """A model or task ran out of memory even with a device to itself."""


class BatchError(GpuError):
    """A batched function did not return one result per item."""


class MessageTooLarge(GpuError, EncodeError):
    """A task's arguments are over `gpu_max_message_size`."""


class ServerError(GpuError):
    """A model server can't be started or reached, or refused what it was asked."""


class ServerRefused(ServerError):
    """A model server answered with an error. `status` is HTTP's."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class ServerLost(ServerError):
    """A model server died under a task, which is run again."""


class StreamRestarted(GpuError):
    """A task started again, so the chunks read from it so far no longer count."""


class StreamLost(GpuError):
    """A task succeeded, but its chunks have expired, or it has none."""


class StreamTooLarge(GpuError):
    """A task yielded more than `gpu_max_stream_size`."""


class LaneFull(GpuError):
    """A lane is over its limit. `retry_after` is a suggested pause, in seconds."""

    def __init__(self, message: str, lane: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message, lane, retry_after)
        self.lane = lane
        self.retry_after = retry_after

    def __str__(self) -> str:
        return str(self.args[0])


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about `word`: the nearest choice, or else the choices."""
    names = sorted(choices)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"Did you mean {close[0]!r}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
