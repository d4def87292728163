"""Refusing new work at the sender when a lane is over its `max_depth` or `max_wait`."""

import logging
import os
import threading
import time
from collections import Counter, defaultdict

from celery import Celery

from ..broker import Admin, notices, open_admin
from ..broker.notices import Profile
from ..core.lanes import Lane, queue_name
from ..core.settings import Settings
from ..errors import BrokerUnavailable, LaneFull
from ..models.model import known_names
from ..units import format_duration

logger = logging.getLogger(__name__)

WARN_AT = 0.8  # of a limit
_DEPTHS_LAST = 0.1
_PACES_LAST = 1.0
_WARN_EVERY = 10.0


class Backpressure:
    """The broker is asked ten times a second at most; in between, this process counts what it sends."""

    def __init__(self, app: Celery, settings: Settings) -> None:
        self._app, self._settings = app, settings
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._admin: Admin | None = None
        self._depths: dict[str, Counter[str]] = defaultdict(Counter)  # by lane, then model
        self._seconds: dict[str, float] = {}  # per task, by model
        self._devices: Counter[str] = Counter()  # by lane
        self._depths_at = self._paces_at = -_PACES_LAST
        self._warned_at: dict[str, float] = {}

    def admit(self, lane: Lane, model: str) -> None:
        with self._lock:
            try:
                self._refresh()
            except BrokerUnavailable:
                self._admin = None
                return  # the send itself retries, and reports that
            depth, wait = self._depths[lane.name].total(), self._expected_wait(lane.name)
            by_depth = depth / lane.max_depth if lane.max_depth else 0.0
            by_wait = wait / lane.max_wait if lane.max_wait else 0.0
            fullness = max(by_depth, by_wait)
            if fullness >= WARN_AT:
                if by_depth >= by_wait:
                    state = f"holds {depth} tasks, and its max_depth is {lane.max_depth}"
                else:
                    limit = format_duration(lane.max_wait or 0)
                    state = f"has an expected wait of {format_duration(wait)}, and its max_wait is {limit}"
                if fullness >= 1:
                    # Long enough for the lane to fall back to where the warnings begin.
                    pause = round(max(wait * (1 - WARN_AT / fullness), _DEPTHS_LAST) if wait else 1.0, 3)
                    text = f"The lane {lane.name} is full: it {state}. Try again in {format_duration(pause)}."
                    raise LaneFull(text, lane.name, pause)
                self._warn(lane.name, state)
            self._depths[lane.name][model] += 1

    def _warn(self, lane: str, state: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(lane, -_WARN_EVERY) >= _WARN_EVERY:
            self._warned_at[lane] = now
            logger.warning("The lane %s is nearly full: it %s.", lane, state)

    def _expected_wait(self, lane: str) -> float:
        """The measured work in this lane and those above it, shared among the devices that serve it."""
        if not self._seconds:
            return 0.0
        typical, work = sum(self._seconds.values()) / len(self._seconds), 0.0
        for each in self._settings.lanes:
            work += sum(
                depth * self._seconds.get(model, typical) for model, depth in self._depths[each].items()
            )
            if each == lane:
                break
        return work / max(1, self._devices[lane])

    def _refresh(self) -> None:
        now, lanes = time.monotonic(), self._settings.lanes
        if now - self._depths_at < _DEPTHS_LAST:
            return
        admin = self._admin = self._admin or open_admin(self._app, self._settings)
        seen = (model for depths in self._depths.values() for model in depths)
        models = {"", *known_names(), *self._seconds, *seen}
        depths = admin.depths(queue_name(lane, model) for lane in lanes for model in models)
        self._depths = defaultdict(Counter)
        for queue, depth in depths.items():
            if depth:
                lane, _, model = queue.partition(".")
                self._depths[lane][model] = depth
        self._depths_at = time.monotonic()
        if now - self._paces_at >= _PACES_LAST:
            self._paces_at, self._devices = now, Counter()
            profiles = notices.sound(notices.WORKER, admin.notices(notices.WORKER))
            for worker, pace in notices.sound(notices.PACE, admin.notices(notices.PACE)).items():
                self._seconds |= pace["seconds"]
                if worker in profiles:
                    included = Profile.from_json(profiles[worker]).selection.include
                    self._devices.update(
                        dict.fromkeys({n.partition(".")[0] for n in included}, pace["devices"])
                    )
