"""Whether a device may start anything just now, and whether it may load a given model."""

from ...scheduling import Scheduler
from ...units import format_duration
from .catalog import Catalog
from .device import DeviceState
from .entry import ModelEntry
from .outbox import Outbox
from .peers import Peers
from .queues import Queues
from .residents import Residents

_PROBE_SECONDS = 10.0  # a probe that has lasted this long holds nothing else back


class Availability:
    def __init__(
        self, out: Outbox, scheduler: Scheduler, catalog: Catalog, queues: Queues, residents: Residents,
        peers: Peers,
    ) -> None:  # fmt: skip
        self._out, self._scheduler, self._catalog = out, scheduler, catalog
        self._queues, self._residents, self._peers = queues, residents, peers

    def closed(self, *devices: DeviceState) -> tuple[str, int]:
        """Why nothing may start on these, and how many of the top lanes may all the same."""
        for device in devices:
            if problem := self._problem(device):
                return problem, 0
        if not (starting := self._residents.quiet_start(devices)):
            return "", 0
        # A start can take minutes, so the top lane goes on, unless that has made this start fail before.
        reason = f"{starting.name} is starting, and needs the device undisturbed"
        return reason, int(not starting.entry.starts_alone)

    def refusal(self, entry: ModelEntry, device: DeviceState) -> str:
        """Why the model may not be loaded there, for now or for good."""
        breaker = entry.breakers.get(device)
        if breaker and breaker.state(self._out.now) == "open":
            return f"its circuit breaker is open after {breaker.describe()}"
        if device in entry.refusals:
            return entry.refusals[device]
        for part in (
            entry.parts if entry.model.max_copies and device in self._catalog.devices_for(entry) else ()
        ):
            here = (each.entry for each in self._residents.planned_on(device) if each.phase != "asleep")
            if self._peers.has_max_copies(
                part, sum(each in entry.guests and part in each.parts for each in here)
            ):
                whose = "its" if part is entry else f"{part.name}'s"
                return f"{whose} max_copies of {part.model.max_copies} is reached"
        return entry.reloading or entry.deferred or entry.awaits or entry.unread

    def obstacle(self, entry: ModelEntry, device: DeviceState) -> str:
        return self.closed(device)[0] or self.refusal(entry, device)

    def fault(self, device: DeviceState, cause: str) -> None:
        """A runner crashed, or its CUDA context was spoilt."""
        breaker = device.breaker
        breaker.fail(cause, self._out.now)
        if pause := breaker.pause:
            self._out.log.error(
                "%s rests for %s after %s", device.label, format_duration(pause), breaker.describe()
            )
            self._out.later(pause, lambda: None)

    def tell_scheduler(self) -> None:
        scheduler = self._scheduler
        self._peers.count_copies()
        for entry in self._catalog.take_changed():
            for device in self._catalog.scheduled:
                scheduler.bar(device.label, entry.name, self.refusal(entry, device), self._out.now)
        for device in self._catalog.devices:
            if device.schedule:
                scheduler.close(device.schedule, *self.closed(device))
        for resident in self._residents.beside:
            scheduler.close(resident.schedule, *self.closed(*resident.devices))

    def _problem(self, device: DeviceState) -> str:
        breaker, now = device.breaker, self._out.now
        if self._queues.drained:
            return "the worker is drained"
        if device.drained:
            return "it is drained"
        if breaker.failures and (state := breaker.state(now)) != "closed":
            if state == "open":
                return f"its circuit breaker is open after {breaker.describe()}"
            since = max(breaker.last_at + breaker.pause, now - _PROBE_SECONDS)
            calls = (call for each in self._residents.on(device) for call in each.calls.values())
            if any((call.started or since) >= since for call in calls):
                return "its circuit breaker is half-open, and a probe is running"
        return device.unreadable
