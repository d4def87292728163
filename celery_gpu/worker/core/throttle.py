"""Celery's per-worker rate limits, with the waiting done in the broker."""

from collections import defaultdict
from dataclasses import dataclass, field

MOST_PUT_OFF = 256  # beyond this many, the rest of the queue is left to other workers


@dataclass
class _Schedule:
    interval: float = 0.0
    free_at: float = 0.0
    slots: dict[str, float] = field(default_factory=dict)  # by task id, earliest first


class Throttle:
    """Gives each task over its limit a later slot, so that other tasks in its queue can pass it."""

    def __init__(self) -> None:
        self._schedules: dict[str, _Schedule] = defaultdict(_Schedule)

    def delay(self, task: str, per_second: float, task_id: str, now: float) -> tuple[float, bool]:
        """How long this task must wait, and whether it has a slot then. With no wait, it takes its turn."""
        schedule = self._schedules[task]
        if schedule.interval != 1 / per_second:  # remote control can change it
            schedule = self._schedules[task] = _Schedule(1 / per_second)
        slots, interval = schedule.slots, schedule.interval
        had_slot = slots.pop(task_id, None) is not None
        while slots and slots[first := next(iter(slots))] < now - max(1.0, interval):
            del slots[first]  # another worker took that one
        if had_slot or not slots:
            start = schedule.free_at
        else:
            start = max(schedule.free_at, next(reversed(slots.values())) + interval)
        if start <= now:
            schedule.free_at = now + interval
            return 0.0, False
        if had_slot:
            schedule.slots = {task_id: start, **slots}
        elif len(slots) < MOST_PUT_OFF:
            slots[task_id] = start
        else:
            return max(next(iter(slots.values())) - now, interval), False
        return start - now, True

    def started(self, task: str, now: float) -> None:
        """A task that waited for a load took its turn long before it ran."""
        if schedule := self._schedules.get(task):
            schedule.free_at = max(schedule.free_at, now + schedule.interval)
