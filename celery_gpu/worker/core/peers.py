"""What this worker and the others know of each other."""

import functools
from collections import Counter
from typing import Any

from ...broker import aside, notices
from ...broker.notices import Profile
from ...core.breaker import LONGEST_PAUSE
from ...scheduling import QueueKey, Scheduler
from ...units import format_duration
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .instructions import Publish
from .outbox import Outbox
from .queues import Queues
from .resident import Resident
from .residents import Residents
from .setup import Setup

_FIRST_CLAIM = 5.0  # how long a worker that has a model's files may take to claim its task


class Peers:
    def __init__(
        self, out: Outbox, setup: Setup, scheduler: Scheduler, catalog: Catalog, queues: Queues,
        residents: Residents,
    ) -> None:  # fmt: skip
        self.profiles: dict[str, Profile] = {}
        self._out, self._setup, self._scheduler = out, setup, scheduler
        self._catalog, self._queues, self._residents = catalog, queues, residents
        self._notices: dict[tuple[str, str], Any] = {}
        self._copies: dict[str, int] = {}
        self._counted = residents.version
        self._published: dict[str, object] = {notices.COPIES: {}}  # by topic, what the last was made from
        self._passed_on: list[Resident] = []

    def hear(self, news: dict[tuple[str, str], Any]) -> None:
        # A notice is repeated to keep it alive, but the times in it count from its first appearance.
        changed = [name for name, notice in news.items() if notice != self._notices.get(name)]
        for worker, topic in changed:
            before, notice = self._notices.pop((worker, topic), None), news[worker, topic]
            if notices.is_sound(topic, notice):
                self._notices[worker, topic] = notice
            else:
                notice = None
            if topic == notices.WORKER:
                self.profiles.pop(worker, None)
                if notice:
                    self.profiles[worker] = Profile.from_json(notice)
                    self._published.pop(notices.HOLDINGS, None)
            elif topic == notices.COPIES:
                self._copies_changed(before or {}, notice or {})
        for worker in dict.fromkeys(worker for worker, topic in changed if topic != notices.COPIES):
            self._tell_scheduler(worker)

    def _tell_scheduler(self, worker: str) -> None:
        profile, holdings = self.profiles.get(worker), self._notices.get((worker, notices.HOLDINGS))
        serves = functools.partial(self._can_run, profile) if profile else None
        self._scheduler.set_peer(worker, holdings if profile else None, self._out.now, serves)

    def _can_run(self, profile: Profile, key: QueueKey) -> bool:
        return profile.can_run(*key) and self._queues.tasks_set_aside(key) <= profile.tasks

    def forget(self) -> None:
        """After an outage, everyone is heard anew."""
        self.hear(dict.fromkeys(self._notices))

    def publish(self) -> None:
        published, scheduler = self._published, self._scheduler
        if published.get(notices.WORKER) != (version := (self._catalog.version, self._queues.version)):
            published[notices.WORKER] = version
            self._out.give(Publish(notices.WORKER, self.profile().as_json()))
        if published[notices.COPIES] != self._copies:
            published[notices.COPIES] = self._copies
            self._out.give(Publish(notices.COPIES, self._copies))
        if self.profiles and published.get(notices.HOLDINGS) != scheduler.summary_version:
            published[notices.HOLDINGS] = scheduler.summary_version
            self._out.give(Publish(notices.HOLDINGS, scheduler.summary(self._out.now)))

    def profile(self) -> Profile:
        entries = self._catalog.entries.values()
        fitting = [each for each in entries if not self._catalog.refusal(each)]
        drained = {each.name.lower() for each in fitting if self._is_drained(each)}
        usable = set() if self._queues.drained else {each.name.lower() for each in fitting} - drained
        return Profile(
            self._setup.hostname,
            self._queues.selection,
            frozenset(name for name in usable if ":" not in name),
            frozenset(
                name
                for each in entries
                if (each.breakers and not self._could_load(each))
                or (each.variant and each.name.lower() not in usable)
                for name in (each.name, *each.names)
            ),
            frozenset(each.name for each in entries if each.found.has_files),
            self._queues.tasks,
            self._setup.tag,
            frozenset(name for name in drained if ":" not in name),
        )

    def _is_drained(self, entry: ModelEntry) -> bool:
        """Whether an operator's drain leaves it nowhere to run."""
        catalog = self._catalog
        if all(drained := [each.drained for each in catalog.scheduled]) or not any(drained):
            return any(drained)
        left = [each for each in catalog.devices_for(entry) if not (each.drained or each in entry.refusals)]
        return len(left) < entry.count and not catalog.fallback_for(entry)

    def could_run_elsewhere(self, key: QueueKey) -> bool:
        """On a device where its model has not just failed to load."""
        entry = self._catalog.of(key)
        assert entry
        if any(each.pause >= LONGEST_PAUSE for each in entry.breakers.values()):
            # Whoever could have tried has had time to.
            return bool(self.holders(key)) or any(each.staying for each in self._residents.holding(entry))
        return self._could_load(entry) or self.able(key) > 0

    def able(self, key: QueueKey) -> int:
        """How many other workers can run the queue's tasks."""
        return sum(self._can_run(profile, key) for profile in self.profiles.values())

    def _could_load(self, entry: ModelEntry) -> bool:
        def may(on: DeviceState) -> bool:
            if on in entry.breakers or on.unreadable or on in entry.refusals or on.device.name in hopeless:
                return False
            return entry.size_on(on) <= on.budget - on.pinned_beside(entry.name)

        # The same error on two devices of one kind is the model's, and busy ones may never get to try.
        errors = Counter((on.device.name, breaker.cause) for on, breaker in entry.breakers.items())
        hopeless = {kind for (kind, _), count in errors.items() if count > entry.count}
        cpu = self._catalog.fallback_for(entry)
        return bool(cpu and may(cpu)) or sum(map(may, self._catalog.devices_for(entry))) >= entry.count

    def leaves_to_others(self, entry: ModelEntry, key: QueueKey | None) -> bool:
        """A worker that has the model's files gets first claim over one that must download them."""
        if not key or not entry.model.files or entry.found.has_files or key not in self._queues.served_at:
            return False
        left = self._queues.served_at[key] + _FIRST_CLAIM - self._out.now
        for profile in self.profiles.values():
            if left > 0 and entry.name in profile.has_files and self._can_run(profile, key):
                reason = f"{profile.hostname} has its files, and first claim for {format_duration(left)}"
                self._catalog.defer(entry, left, reason)
                return True
        return False

    # Copies

    def count_copies(self) -> None:
        if self._counted == self._residents.version:
            return
        self._counted, before = self._residents.version, self._copies
        counted = (each for each in self._residents if each.phase != "asleep" and not each.fallback)
        self._copies = dict(Counter(it.name for each in counted for it in (each.entry, *each.entry.guests)))
        self._copies_changed(before, self._copies)
        for resident in [each for each in self._passed_on if each.phase in ("asleep", "gone")]:
            self._passed_on.remove(resident)
            self._catalog.defer(resident.entry, 1.0, "it is another worker's turn")

    def _copies_changed(self, before: dict[str, int], after: dict[str, int]) -> None:
        for name in {**before, **after}:
            if (entry := self._catalog.entries.get(name)) and entry.model.max_copies:
                for each in (entry, *entry.hosts):
                    self._catalog.touch(each)

    def holders(self, key: QueueKey) -> int:
        """Copies on other workers that take from the queue."""
        workers = (worker for worker, profile in self.profiles.items() if self._can_run(profile, key))
        name = entry.name if (entry := self._catalog.of(key)) else key.model
        return sum(self._notices.get((worker, notices.COPIES), {}).get(name, 0) for worker in workers)

    def has_max_copies(self, entry: ModelEntry, replaced: int = 0) -> bool:
        if not (most := entry.model.max_copies):
            return False
        theirs = (notice for (_, topic), notice in self._notices.items() if topic == notices.COPIES)
        return sum(copies.get(entry.name, 0) for copies in (self._copies, *theirs)) - replaced >= most

    def pass_on(self, resident: Resident) -> str:
        """Why to give up one of a model's limited copies: only a worker without one serves some queue."""
        entry, queues, now = resident.entry, self._queues, self._out.now
        if entry.pin or resident.retiring or not self.has_max_copies(entry):
            return ""
        busy_above, settled = False, now - resident.ready_at >= resident.load_seconds
        if settled and (task := self._needed_for_unknown_task(entry)):
            self._passed_on.append(resident)
            return f"another worker needs its copy for {task}"
        for key in queues.of(entry.name):
            if queues.selection.serves(*key):
                busy_above |= bool(queues.available(key))
            elif key in queues.depths and settled and not self.holders(key) and self.able(key):
                patience = queues.lanes[key.lane].starve_after if busy_above else 1.0
                if now - queues.served_at[key] > patience:
                    self._passed_on.append(resident)
                    return f"another worker needs its copy for {key.lane}"
        return ""

    def _needed_for_unknown_task(self, entry: ModelEntry) -> str:
        """A task that this worker lacks, and that only workers without a copy could run."""
        for lane, rest in self._queues.set_aside:
            task, model = aside.split(rest)
            able = [
                w for w, each in self.profiles.items() if task in each.tasks and each.can_run(lane, model)
            ]
            copies = (self._notices.get((worker, notices.COPIES), {}).get(model) for worker in able)
            if model == entry.name and able and not any(copies):
                return task
        return ""
