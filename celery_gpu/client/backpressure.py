"""Refusing new work at the sender when a lane or a project is over its limit."""

import logging
import os
import threading
import time
from collections import Counter, defaultdict
from urllib.parse import unquote

from celery import Celery

from ..broker import Admin, notices, open_admin
from ..broker.notices import Profile
from ..core.lanes import Lane, queue_name
from ..core.settings import Settings
from ..errors import BrokerUnavailable, LaneFull
from ..models.registry import known_names
from ..units import format_duration

logger = logging.getLogger(__name__)

WARN_AT = 0.8  # of a limit
_MOST_OVER = 2  # times a lane's max_depth, for projects that hold less than their share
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
        self._held: dict[str, Counter[str]] = defaultdict(Counter)  # by lane, then project
        self._weights: dict[str, float] = {}  # by lane: the sum over those projects
        self._excess: Counter[str] = Counter()  # by lane: what single projects hold beyond its max_depth
        self._seconds: dict[str, float] = {}  # per task, by model
        self._devices: Counter[str] = Counter()  # by lane
        self._read_at = self._paces_at = -_PACES_LAST
        self._warned_at: dict[str, float] = {}

    def admit(self, lane: Lane, model: str, project: str) -> None:
        """`project` is a label."""
        with self._lock:
            try:
                admin = self._refresh()
            except BrokerUnavailable:
                self._admin = None
                return  # the send itself retries, and reports that
            held, waits_as = self._held[lane.name], admin.waits_as(project)
            options, own = self._settings.projects.of(project), held[waits_as]
            depth = self._depths[lane.name].total()
            weights = self._weights.get(lane.name, 0.0) + (0.0 if own else options.weight)
            # What would run before this task, given that projects take turns.
            ahead = min(depth, own * weights / options.weight)
            wait = self._expected_wait(lane.name, ahead / depth if depth else 0.0)
            limits = []
            if lane.max_depth:
                state = f"holds {depth} tasks, and its max_depth is {lane.max_depth}"
                # A group is never refused in the middle, and must not shut the others out.
                share = max(ahead, (depth - self._excess[lane.name]) / _MOST_OVER)
                limits.append((share / lane.max_depth, state))
            if lane.max_wait:
                limit = format_duration(lane.max_wait)
                state = f"has an expected wait of {format_duration(wait)}, and its max_wait is {limit}"
                limits.append((wait / lane.max_wait, state))
            if options.max_depth:
                whose = f"of the project {unquote(project)!r}" if project else "without a project"
                state = f"holds {own} tasks {whose}, and that project's max_depth is {options.max_depth}"
                limits.append((own / options.max_depth, state))
            fullness, state = max(limits)
            if fullness >= 1:
                # Long enough for the lane to fall back to where the warnings begin.
                pause = round(max(wait * (1 - WARN_AT / fullness), _DEPTHS_LAST) if wait else 1.0, 3)
                text = f"The lane {lane.name} is full: it {state}. Try again in {format_duration(pause)}."
                raise LaneFull(text, lane.name, pause)
            if fullness >= WARN_AT:
                self._warn(lane.name, state)
            self._depths[lane.name][model] += 1
            held[waits_as], self._weights[lane.name] = own + 1, weights

    def forget(self) -> None:
        """What was read no longer holds, so the next task asks the broker."""
        with self._lock:
            self._read_at = -_PACES_LAST

    def _warn(self, lane: str, state: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(lane, -_WARN_EVERY) >= _WARN_EVERY:
            self._warned_at[lane] = now
            logger.warning("The lane %s is nearly full: it %s.", lane, state)

    def _expected_wait(self, lane: str, part: float) -> float:
        """The measured work in the lanes above and a part of this one, over the devices that serve it."""
        if not self._seconds:
            return 0.0
        typical, work = sum(self._seconds.values()) / len(self._seconds), 0.0
        for each in self._settings.lanes:
            own = sum(
                depth * self._seconds.get(model, typical) for model, depth in self._depths[each].items()
            )
            if each == lane:
                work += own * part
                break
            work += own
        return work / max(1, self._devices[lane])

    def _refresh(self) -> Admin:
        now, lanes = time.monotonic(), self._settings.lanes
        admin = self._admin = self._admin or open_admin(self._app, self._settings)
        if now < self._read_at:
            return admin
        seen = (model for depths in self._depths.values() for model in depths)
        models = {"", *known_names(), *self._seconds, *seen}
        found = admin.project_depths(queue_name(lane, model) for lane in lanes for model in models)
        self._depths, self._held = defaultdict(Counter), defaultdict(Counter)
        for queue, depths in found.items():
            lane, _, model = queue.partition(".")
            self._depths[lane][model] = sum(depths.values())
            self._held[lane].update(depths)
        options_of = self._settings.projects.of
        self._weights = {lane: sum(options_of(p).weight for p in held) for lane, held in self._held.items()}
        self._excess = Counter(
            {
                lane: sum(max(0, each - most) for each in held.values())
                for lane, held in self._held.items()
                if (most := lanes[lane].max_depth)
            }
        )
        # Many projects' queues take long to read on RabbitMQ.
        self._read_at = time.monotonic() + max(_DEPTHS_LAST, min(4 * (time.monotonic() - now), _PACES_LAST))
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
        return admin
