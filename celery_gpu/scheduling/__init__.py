"""The scheduling policy: events in, decisions and reasons out. No I/O, no clock, no Celery."""

from .decisions import Decision, Evict, Load, Run
from .scheduler import Scheduler
from .specs import LaneSpec, ModelSpec, QueueKey
from .state import Device, Phase, Resident, Schedule

__all__ = [
    "Decision", "Device", "Evict", "LaneSpec", "Load", "ModelSpec", "Phase", "QueueKey", "Resident", "Run",
    "Schedule", "Scheduler",
]  # fmt: skip
