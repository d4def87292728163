"""Starting tasks: claiming them, grouping them into calls, and keeping runners fed."""

import functools
import itertools
from typing import Any

from ...core import headers
from ...scheduling import QueueKey, Scheduler
from .calls import Calls
from .fallback import Fallback
from .instructions import GiveUp, Requeue, Submit, Withdrawn
from .job import Job
from .outbox import Outbox
from .queues import Queues
from .recovery import ALONE
from .resident import PendingCall, Resident
from .residents import Residents
from .run_times import CHUNK, Paces
from .shortages import Shortages, needs_more_room


class Runs:
    def __init__(
        self, out: Outbox, max_preemptions: int, scheduler: Scheduler, queues: Queues, residents: Residents,
        paces: Paces, calls: Calls, shortages: Shortages, fallback: Fallback,
    ) -> None:  # fmt: skip
        self._out, self._max_preemptions, self._scheduler = out, max_preemptions, scheduler
        self._queues, self._residents, self._paces = queues, residents, paces
        self._calls, self._shortages, self._fallback = calls, shortages, fallback
        self._tickets = itertools.count()
        self.heads: dict[QueueKey, Any] = {}  # the task last seen at the head of each queue
        self._waited_for: dict[QueueKey, str] = {}

    def start(self, resident: Resident, key: QueueKey) -> None:
        if not self._calls.leave_if_asked(resident):
            self._gather(resident, key, [resident.claimed] if resident.claimed else [])

    def feed(self) -> None:
        """Claim the next short calls while the last ones run, or fill a concurrent model's free places."""
        for resident in self._residents.having("running"):
            may = resident.accepts_more and not (resident.submitting or self._calls.leave_if_asked(resident))
            if may and (key := self._next_queue(resident)):
                self._gather(resident, key, [])
                return

    def may_preempt(self, resident: Resident) -> bool:
        """Not where other calls may join it, since they would be stopped too."""
        if resident.accepts_more and (not resident.threaded or resident.entry.model.concurrency > 1):
            return False
        return all(
            job.task.gpu.preemptible
            and job.task.acks_late
            and job.mark(headers.PREEMPTIONS) < self._max_preemptions
            for call in resident.calls.values()
            for job in call.jobs
        )

    def _next_queue(self, resident: Resident) -> QueueKey | None:
        queues, calls = self._queues, resident.calls
        if resident.threaded:
            running = next(iter(calls.values())).jobs[0].key.model  # another variant waits for these to end
            keys = [
                key for key in queues.run_by(resident.entry) if key.model == running and queues.available(key)
            ]
            has_room = len(calls) < resident.entry.concurrency
        else:
            key = next(reversed(calls.values())).jobs[0].key
            full_batch = queues.available(key) >= self._paces.of(self.heads[key], resident).batch_size
            keys, has_room = [key], full_batch and sum(call.last for call in calls.values()) < 2
        if not has_room or _unsent_left(resident) <= 0:
            return None
        return next((key for key in keys if self._scheduler.may_continue(resident, key, self._out.now)), None)

    def _gather(self, resident: Resident, key: QueueKey, jobs: list[Job], again: bool = True) -> None:
        """The first claim goes by the last task seen; if the head is another, it may want more."""

        def claimed(more: list[Job]) -> None:
            found = jobs + more
            if again and found and found[0].task is not task:
                self._gather(resident, key, found, again=False)
            else:
                self._send(resident, key, found)

        task = jobs[0].task if jobs else self.heads.get(key)
        wanted = min(self._claim_size(task, resident), _unsent_left(resident)) - len(jobs)
        if wanted > 0 and (not jobs or self._queues.available(key)):
            self._queues.claim(key, int(wanted), claimed, jobs[0] if jobs else None)
        else:
            self._send(resident, key, jobs)

    def _claim_size(self, task: Any, resident: Resident) -> int:
        if not task:
            return 1
        pace = self._paces.of(task, resident)
        return pace.batch_size if resident.threaded or not resident.entry.model.cache else pace.chunk

    def _send(self, resident: Resident, key: QueueKey, jobs: list[Job]) -> None:
        was_loaded_for, resident.claimed = resident.claimed is not None, None
        if not (groups := self._choose(resident, key, jobs, was_loaded_for)):
            self._scheduler.run_dropped(resident, self._out.now)
            return
        calls = [
            PendingCall(next(self._tickets), each, each is groups[-1], resident, len(each)) for each in groups
        ]
        calls[0].load_seconds = resident.load_seconds if was_loaded_for else 0.0
        resident.calls.update((call.ticket, call) for call in calls)
        for call in resident.calls.values() if resident.threaded else ():
            call.max_concurrent = max(call.max_concurrent, len(resident.calls) - 1)
        if resident.phase == "idle":
            expected = self._paces.of(groups[0][0].task, resident).expected
            preemptible = self.may_preempt(resident)
            self._residents.move(resident, "running", queue=key, expected=expected, preemptible=preemptible)
            if starting := self._residents.quiet_start(resident.devices):
                starting.disturbed = True
        resident.submitting += 1
        self._out.ask(Submit(resident, calls), functools.partial(self._submitted, resident, calls))

    def _submitted(self, resident: Resident, calls: list[PendingCall], error: Exception | None) -> None:
        resident.submitting, first = resident.submitting - 1, calls[0]
        if not (calls := [call for call in calls if call.ticket in resident.calls]):
            return  # they were taken back while a signal handler ran
        if error:
            jobs = [job for call in calls for job in resident.calls.pop(call.ticket).jobs]
            reason = f"Its arguments can't be passed to a runner: {error!r}"
            if isinstance(error, Withdrawn):
                self._out.give(Requeue(jobs))
            else:
                self._out.give(Requeue(jobs, ALONE) if len(jobs) > 1 else GiveUp(jobs[0], error, reason))
            if not resident.calls:
                self._calls.idle(resident)
            return
        if first.started is None and (resident.threaded or next(iter(resident.calls)) == first.ticket):
            self._calls.accept(first, self._out.now)
        self._calls.expect_report(resident)

    def _choose(
        self, resident: Resident, key: QueueKey, jobs: list[Job], was_loaded_for: bool
    ) -> list[list[Job]]:
        """The calls to make now. Every other job is dealt with."""
        if not jobs:
            return []
        groups, rest, more = self._group(resident, jobs)
        self.heads[key] = (rest[0] if rest else jobs[-1]).task
        early = resident.fallback and not was_loaded_for and self._fallback.too_soon(jobs[0], resident.entry)
        if early or not groups or (not rest and self._waits_for_more(resident, key, groups)):
            self._out.give(Requeue(jobs))
            resident.accepts_more &= bool(groups)  # the head of the queue needs the runner to itself
            return []
        if rest:
            self._out.give(Requeue(rest))
        if needs_more_room(groups[0][0], resident):
            self._shortages.clear_device_for(groups[0][0])
            return []
        if groups := [kept for group in groups if (kept := list(filter(self._queues.admit, group)))]:
            resident.accepts_more = more
        return groups

    def _group(self, resident: Resident, jobs: list[Job]) -> tuple[list[list[Job]], list[Job], bool]:
        """The calls to make now, the jobs that would wait too long, and whether more calls may follow."""
        groups: list[list[Job]] = []
        rest: list[Job] = []
        filling: dict[object, list[Job]] = {}
        seconds, more = 0.0, True
        may_share = (
            resident.entry.model.cache and not resident.device.breaker.pause and not resident.exclusive
        )
        task = pace = None
        for job in jobs:
            if job.task is not task or pace is None:
                task, pace = job.task, self._paces.of(job.task, resident)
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
        size, left = self._paces.of(first.task, resident).batch_size, wait - max(0.0, first.age() or 0.0)
        if left <= 0 or len(groups[0]) >= min(size, _unsent_left(resident)):
            return False
        if self._waited_for.pop(key, None) == first.id:
            return False
        self._waited_for[key] = first.id
        self._queues.pause(key, left, f"{first.name} waits for a full batch (batch_wait)", size)
        return True


def _unsent_left(resident: Resident) -> float:
    left = resident.tasks_left
    return left if left == float("inf") else left - sum(len(call.jobs) for call in resident.calls.values())
