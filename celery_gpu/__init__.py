"""A Celery plugin for running more models than your GPUs hold."""

from .client.declare import gpu_task
from .client.install import install
from .client.streaming import stream
from .client.task import GpuTask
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
    NothingToCancel,
    NotInstalled,
    OutOfMemory,
    ReservationTimeout,
    ServerError,
    ServerLost,
    ServerRefused,
    StreamLost,
    StreamRestarted,
    StreamTooLarge,
    UnknownLane,
    UnknownModel,
)
from .models.declare import gpu_model
from .models.model import GpuModel
from .monitoring import status, why
lazy from .client.cancel import cancel
lazy from .client.reserve import reserve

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
    "NothingToCancel",
    "OutOfMemory",
    "ReservationTimeout",
    "ServerError",
    "ServerLost",
    "ServerRefused",
    "StreamLost",
    "StreamRestarted",
    "StreamTooLarge",
    "UnknownLane",
    "UnknownModel",
    "cancel",
    "gpu_model",
    "gpu_task",
    "install",
    "reserve",
    "status",
    "stream",
    "why",
]
