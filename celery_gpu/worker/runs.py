"""Running tasks: claiming, grouping into calls, keeping runners fed, and time limits."""

import itertools
import logging
import math
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..core import headers
from ..errors import BrokerUnavailable
from ..runner.protocol import Call
from ..scheduling import QueueKey
from ..units import format_duration
from .device_state import DeviceState
from .job import Job
from .lodgings import Lodging
from .resident import PendingCall, Resident
from .run_times import CHUNK, RunTimes

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)

_STALL = 0.04  # with no report for this long, calls that wait in a runner go back to the broker


class Runs:
    def __init__(self, engine: Engine) -> None:
        self.paces: dict[tuple[str, str, str], RunTimes] = {}  # by task, model and type of device
        self.busy: dict[Resident, None] = {}
        self._engine = engine
        self._tickets = itertools.count()
        self._heads: dict[QueueKey, Any] = {}  # the task last seen at the head of each queue
        self._waited_for: dict[QueueKey, str] = {}

    def pace(self, task: Any, resident: Resident) -> RunTimes:
        key = (task.name, resident.listing.name, resident.cards[0].device.name)
        if key not in self.paces:
            known = self._engine.catalog.measurements.get(key[1], resident.listing.model, key[2])
            self.paces[key] = RunTimes(
                task.gpu.batch_size or 1, known.runs.get(task.name, task.gpu.expected_time)
            )
        return self.paces[key]

    # Starting

    def start(self, resident: Resident, key: QueueKey) -> None:
        if resident.held and resident.held.key != key:
            self.drop_held(resident)
        jobs = self._gather(resident, key)
        held, resident.held = resident.held, None
        if not self._send(resident, key, jobs, held):
            resident.site.scheduler.run_dropped(resident.site.id, key, time.monotonic())

    def feed(self) -> None:
        """Send the next short calls while the last ones run, and fill a concurrent model's free places."""
        for resident in list(self.busy):
            while resident.accepts_more and not resident.must_leave and (key := self._next_queue(resident)):
                if not self._send(resident, key, self._gather(resident, key), None):
                    # What it claimed was not due, or was revoked. The queue is looked at again next turn.
                    self._engine.loop.later(0, lambda: None)
                    break

    def _next_queue(self, resident: Resident) -> QueueKey | None:
        engine, site, key = self._engine, resident.site, resident.queue
        if resident.threaded:
            if len(resident.calls) >= resident.listing.concurrency or self.tasks_left(resident) <= 0:
                return None
            keys = [
                each
                for lane in engine.settings.lanes
                if engine.queues.available(each := QueueKey(lane, resident.name))
            ]
        elif key and engine.queues.available(key) >= self.pace(self._heads[key], resident).batch_size:
            keys = [key] if sum(call.last for call in resident.calls.values()) < 2 else []
        else:
            return None
        return next(
            (key for key in keys if site.scheduler.may_continue(site.id, key, time.monotonic())), None
        )

    def _gather(self, resident: Resident, key: QueueKey) -> list[Job]:
        engine = self._engine
        jobs = [resident.held] if resident.held else []
        try:
            # The first claim goes by the last task seen; if the head is another, it may want more.
            for _ in range(2):
                task = jobs[0].task if jobs else self._heads.get(key)
                wanted = min(self._claim_size(task, resident), self.tasks_left(resident)) - len(jobs)
                if wanted > 0 and (not jobs or engine.queues.available(key)):
                    jobs += engine.messages.claim(key, int(wanted))
                if not jobs or jobs[0].task is task:
                    break
        except BrokerUnavailable:
            engine.messages.requeue([job for job in jobs if job is not resident.held])
            raise
        return jobs

    def _claim_size(self, task: Any, resident: Resident) -> int:
        if not task:
            return 1
        pace = self.pace(task, resident)
        return pace.batch_size if resident.threaded or not resident.listing.model.cache else pace.chunk

    def tasks_left(self, resident: Resident) -> float:
        most = self._engine.worker.max_tasks_per_child
        return (
            most - resident.tasks_run - sum(len(f.jobs) for f in resident.calls.values())
            if most
            else math.inf
        )

    def _send(self, resident: Resident, key: QueueKey, jobs: list[Job], held: Job | None) -> bool:
        engine, listing = self._engine, resident.listing
        if not jobs:
            return False
        fallback = isinstance(resident.site, Lodging) and resident.site.fallback
        groups, rest, more = self._group(resident, jobs)
        self._heads[key] = (rest[0] if rest else jobs[-1]).task
        early = fallback and not held and engine.lodgings.too_soon(jobs[0], listing)
        if early or not groups or (not rest and self._waits_for_more(resident, key, groups)):
            engine.messages.requeue(jobs)
            resident.accepts_more &= bool(groups)  # the head of the queue needs the runner to itself
            return False
        engine.messages.requeue(rest)
        if not (resident.exclusive or fallback) and engine.recovery.wants_device(groups[0][0]):
            return False
        groups = [
            admitted for group in groups if (admitted := [job for job in group if engine.messages.admit(job)])
        ]
        if not groups:
            return False

        calls = [
            PendingCall(next(self._tickets), group, group is groups[-1], resident, len(group))
            for group in groups
        ]
        calls[0].load_seconds = resident.load_seconds if held else 0.0
        if not self._submit(resident, calls):
            return False
        was_idle = not resident.calls
        resident.calls.update((call.ticket, call) for call in calls)
        resident.accepts_more = more
        for call in resident.calls.values() if resident.threaded else ():
            call.max_concurrent = max(call.max_concurrent, len(resident.calls) - 1)
        if was_idle or resident.threaded:
            self.accept(calls[0], time.monotonic())
        if was_idle:
            self._began(resident, key, calls[0])
        self.expect_report(resident)
        return True

    def _submit(self, resident: Resident, calls: list[PendingCall]) -> bool:
        messages, where = self._engine.messages, resident.where
        try:
            resident.runner.submit(
                [
                    Call(f.ticket, f.jobs[0].type, [job.to_run_on(where) for job in f.jobs], f.last)
                    for f in calls
                ]
            )
        except Exception as error:  # arguments that can't be pickled, such as those nested too deep
            jobs = [job for call in calls for job in call.jobs]
            if len(jobs) > 1:
                messages.requeue(jobs, {headers.ALONE: "batch"})
            else:
                messages.give_up(jobs[0], error, f"Its arguments can't be passed to a runner: {error!r}")
            return False
        return True

    def _group(self, resident: Resident, jobs: list[Job]) -> tuple[list[list[Job]], list[Job], bool]:
        """The calls to make now, the jobs that would wait too long, and whether more calls may follow."""
        groups: list[list[Job]] = []
        rest: list[Job] = []
        filling: dict[object, list[Job]] = {}
        seconds, more = 0.0, True
        may_share = (
            resident.listing.model.cache and not resident.card.breaker.pause and not resident.exclusive
        )
        task = pace = None
        for job in jobs:
            if job.task is not task or pace is None:
                task, pace = job.task, self.pace(job.task, resident)
            together = job.batch_key() if pace.batch_size > 1 else job
            if (group := filling.get(together)) and len(group) < pace.batch_size:
                group.append(job)
                continue
            shares = (
                may_share and not job.runs_alone and (resident.threaded or (pace.short and task.acks_late))
            )
            has_room = not groups if resident.threaded else more and seconds < 2 * CHUNK
            if rest or ((groups or resident.calls) and not (shares and has_room)):
                rest.append(job)
                continue
            filling[together] = [job]
            groups.append(filling[together])
            seconds += pace.per_call
            more &= shares
        return groups, rest, more

    def _waits_for_more(self, resident: Resident, key: QueueKey, groups: list[list[Job]]) -> bool:
        """With `batch_wait`, a short batch waits in the broker, and the device is free meanwhile."""
        first = groups[0][0]
        if not (wait := first.task.gpu.batch_wait) or len(groups) > 1 or first.marks:
            return False
        size = self.pace(first.task, resident).batch_size
        sent_at = first.request_dict.get(headers.SENT_AT)
        left = wait - max(0.0, time.time() - sent_at) if isinstance(sent_at, float) else wait
        if (
            left <= 0
            or len(groups[0]) >= min(size, self.tasks_left(resident))
            or self._waited_for.pop(key, None) == first.id
        ):
            return False
        self._waited_for[key] = first.id
        self._engine.queues.pause(key, left, f"{first.name} waits for a full batch (batch_wait)", size)
        return True

    def _began(self, resident: Resident, key: QueueKey, call: PendingCall) -> None:
        resident.queue, self.busy[resident] = key, None
        for card in resident.cards if not self._engine.reservations.rank(key) else ():
            if starting := card.exclusive_loader:
                starting.disturbed = True
        resident.site.scheduler.run_started(
            resident.site.id, key, time.monotonic(),
            expected=self.pace(call.jobs[0].task, resident).expected,
            preemptible=self.may_preempt(resident),
        )  # fmt: skip
        if resident.card.breaker.pause:
            resident.card.tell()

    def may_preempt(self, resident: Resident) -> bool:
        """Not where other calls may join it, since they would be stopped too."""
        if resident.accepts_more and (not resident.threaded or resident.listing.model.concurrency > 1):
            return False
        most = self._engine.settings.max_preemptions
        jobs = (job for call in resident.calls.values() for job in call.jobs)
        return all(
            job.task.gpu.preemptible and job.task.acks_late and job.mark(headers.PREEMPTIONS) < most
            for job in jobs
        )

    def accept(self, call: PendingCall, started: float, *, running: bool = True) -> None:
        engine, first = self._engine, call.jobs[0]
        call.started = started
        for job in call.jobs:
            engine.messages.accept(job, call)
        if running:
            hard, soft = first.limits
            if soft:
                call.timers += (engine.loop.later(soft, lambda: engine.recovery.soft_limit(call, soft)),)
            if hard:
                call.timers += (engine.loop.later(hard, lambda: engine.recovery.hard_limit(call, hard)),)

    # While they run

    def expect_report(self, resident: Resident, *, afresh: bool = False) -> None:
        if afresh:
            resident.timer.cancel()
        if (
            resident.calls
            and not resident.timer.action
            and next(reversed(resident.calls.values())).started is None
        ):
            resident.timer = self._engine.loop.later(_STALL, lambda: self.recall(resident))

    def recall(self, resident: Resident) -> list[PendingCall]:
        """Give back the calls that wait behind another. Returns those that are running."""
        if not resident.calls or resident.threaded:
            return list(resident.calls.values())
        if resident.phase == "ready":
            resident.timer.cancel()
        resident.accepts_more = False
        waiting = [resident.calls.pop(ticket) for ticket in sorted(resident.runner.recall())]
        for call in waiting:
            call.cancel_timers()
        self._engine.messages.requeue([job for call in waiting for job in call.jobs])
        running = next(reversed(resident.calls.values()), None)
        if not running:
            self._engine.reports.idle(resident)
        elif running.started is None:
            self.accept(running, time.monotonic())
        return [running] if running else []

    def drop_held(self, resident: Resident) -> None:
        if job := resident.held:
            resident.held = None
            self._engine.messages.requeue([job])
            resident.site.scheduler.run_dropped(resident.site.id, job.key, time.monotonic())

    def terminate(self, job: Job, number: int) -> None:
        for resident in list(self.busy):
            call = next((each for each in resident.calls.values() if job in each.jobs), None)
            if call and call in self.recall(resident):
                self._engine.recovery.revoke(call, job, number)

    def time_left(self, card: DeviceState) -> float:
        """Until what runs on it has ended; infinite where that is not known."""
        now, left = time.monotonic(), 0.0
        for call in (each for resident in card.tenants for each in resident.calls.values()):
            typical = self.pace(call.jobs[0].task, call.resident).typical
            spent = now - (call.started or now)
            left = max(
                left, typical - spent if typical is not None and spent <= 1.5 * typical + 0.05 else math.inf
            )
        return left

    def flag_slow(self) -> None:
        now = time.monotonic()
        for call in (each for resident in self.busy for each in resident.calls.values()):
            pace = self.pace(call.jobs[0].task, call.resident)
            if call.started is not None and not call.slow and pace.is_slow(now - call.started):
                call.slow = True
                logger.warning(
                    "%s is slow: it has run for %s on %s, and usually takes %s.",
                    call.jobs[0].humaninfo(), format_duration(now - call.started),
                    call.resident.where, format_duration(pace.typical or 0),
                )  # fmt: skip

    def seconds_per_task(self) -> dict[str, float]:
        """By model: the time on a device that each waiting task stands for."""
        engine, totals = self._engine, defaultdict(list)
        kinds = {card.device.name for card in engine.cards.values()}
        for (_, name, device), pace in self.paces.items():
            if pace.calls and (device in kinds or engine.catalog[name].model.traits.remote):
                totals[name].append(pace)
        seconds = {}
        for name, paces in totals.items():
            listing = engine.catalog[name]
            side_by_side = len(engine.lodgings.of(listing, fallback=False)) / len(engine.cards)
            mean = sum(each.per_task * each.calls for each in paces) / sum(each.calls for each in paces)
            seconds[name] = round(mean / listing.concurrency / max(1.0, side_by_side), 5)
        return seconds

    def remember_paces(self) -> None:
        catalog = self._engine.catalog
        for (task, name, device), pace in self.paces.items():
            if pace.calls > pace.remembered:
                pace.remembered = pace.calls
                catalog.measurements.change(name, catalog[name].model, device).runs[task] = pace.usual
