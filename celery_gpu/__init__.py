"""A Celery plugin for running more models than your GPUs hold."""

from .declare import gpu_task
from .errors import (
    BatchError,
    BrokerUnavailable,
    ConfigurationError,
    DeviceError,
    GpuError,
    LaneFull,
    LoadTimeout,
    MessageTooLarge,
    NoRoom,
    NotInstalled,
    OutOfMemory,
    ReservationTimeout,
    ServerError,
    ServerLost,
    ServerRefused,
    StreamLost,
    StreamRestarted,
    UnknownLane,
    UnknownModel,
)
from .model import GpuModel, gpu_model
from .plugin import install, status, why
from .streaming import stream
from .task import GpuTask
lazy from .ledger.block import reserve

__all__ = [
    "BatchError",
    "BrokerUnavailable",
    "ConfigurationError",
    "DeviceError",
    "GpuError",
    "GpuModel",
    "GpuTask",
    "LaneFull",
    "LoadTimeout",
    "MessageTooLarge",
    "NoRoom",
    "NotInstalled",
    "OutOfMemory",
    "ReservationTimeout",
    "ServerError",
    "ServerLost",
    "ServerRefused",
    "StreamLost",
    "StreamRestarted",
    "UnknownLane",
    "UnknownModel",
    "gpu_model",
    "gpu_task",
    "install",
    "reserve",
    "status",
    "stream",
    "why",
]
