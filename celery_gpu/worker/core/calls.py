"""Calls that a runner has: their start, their time limits, taking them back, and the end of the last."""

import functools
from collections.abc import Callable, Collection

from ...runner.protocol import STOP_SECONDS, STORING_EVERY, Interrupt, Storing
from .evictions import Evictions
from .instructions import Accept, Recall, Requeue, Signal, Tell, TimeOut
from .job import Job
from .outbox import Outbox
from .peaks import Peaks
from .readings import Readings
from .resident import Abort, PendingCall, Resident
from .residents import Residents
from .throttle import Throttle

_STALL = 0.04  # with no report for this long, calls that wait in a runner go back to the broker
_NEXT_CHUNK = 5.0  # the longest that a revoked task may take to yield
_SIGKILL = 9
_UNTOLD = 0.25  # the most of a wait to store that its runner may not have told of yet
_LATE = 0.25  # a timer this late means that the engine was held up, and has runners' messages to read


class Calls:
    def __init__(
        self, out: Outbox, residents: Residents, readings: Readings, evictions: Evictions, peaks: Peaks,
        throttle: Throttle,
    ) -> None:  # fmt: skip
        self._out, self._residents, self._readings = out, residents, readings
        self._evictions, self._peaks, self._throttle = evictions, peaks, throttle

    def accept(self, call: PendingCall, started: float, *, running: bool = True) -> None:
        out, first = self._out, call.jobs[0]
        call.started = started
        self._throttle.started(first.name, out.now)
        out.give(Accept(call, call.jobs))
        if running:
            hard, soft = first.limits
            if soft:
                self._limit(call, soft, self._soft_limit)
            if hard:
                self._limit(call, hard, self._hard_limit)

    def expect_report(self, resident: Resident) -> None:
        waiting = resident.calls and next(reversed(resident.calls.values())).started is None
        if waiting and resident.phase == "running" and not resident.timer.action:
            resident.timer = self._out.later(_STALL, lambda: self.recall(resident))

    def recall(self, resident: Resident, then: Callable[[], None] = lambda: None) -> None:
        """Give back the calls that wait behind another."""

        def recalled(tickets: Collection[int]) -> None:
            self.take_back(resident, tickets)
            then()

        if resident.calls and not resident.threaded:
            resident.accepts_more = False
            self._out.ask(Recall(resident), recalled)
        else:
            then()

    def take_back(self, resident: Resident, tickets: Collection[int]) -> None:
        if waiting := [resident.calls.pop(each) for each in sorted(tickets) if each in resident.calls]:
            for call in waiting:
                call.cancel_timers()
            self._out.give(Requeue([job for call in waiting for job in call.jobs]))
        if not (last := next(reversed(resident.calls.values()), None)):
            self.idle(resident)
        elif last.started is None:
            self.accept(last, self._out.now)

    def idle(self, resident: Resident) -> None:
        """Its last call has ended."""

        def measured() -> None:
            if resident.ready:
                self._peaks.after_tasks(resident, key)
                self.leave_if_asked(resident)

        resident.accepts_more = False
        if resident.phase != "running" or not resident.queue:
            return
        key = resident.queue.key
        self._residents.move(resident, "idle")
        if self._peaks.wants_reading(resident):
            self._readings.read(resident.devices, measured)  # what the task left allocated
        else:
            measured()

    def retire(self, resident: Resident, reason: str) -> None:
        """Evict it as soon as no call is running."""
        resident.retiring = reason
        if resident.calls:
            self.recall(resident)
        else:
            self._evictions.evict(resident, reason, Abort.BLAMELESS)

    def leave_if_asked(self, resident: Resident) -> bool:
        """Whether it is to leave, which an idle one now does."""
        for_good = resident.retiring or "max_tasks_per_child" * (resident.tasks_left <= 0)
        reason = for_good or next(iter(resident.wanted_on.values()), "")
        if reason and resident.phase == "idle":
            self._evictions.evict(resident, reason, for_good=bool(for_good))
        return bool(reason)

    # Time limits and revokes

    def storing(self, resident: Resident, news: Storing) -> None:
        for ticket, seconds in news.seconds.items():
            if call := resident.calls.get(ticket):
                if call.storing < 1 <= call.storing + seconds:
                    self._out.log.warning("%s waits for the backend or the broker.", call.jobs[0].title)
                call.storing += seconds

    def _limit(self, call: PendingCall, seconds: float, action: Callable[[PendingCall], None]) -> None:
        """Act after `seconds`, and as much longer as the call spends waiting to store."""

        def check_in(wait: float) -> None:
            timer = out.later(wait, functools.partial(check, out.now + wait))
            call.timers = (*(each for each in call.timers if each.action), timer)

        def check(due: float) -> None:
            stored = call.storing - before
            left = began + seconds + stored + _UNTOLD - out.now if stored else 0.0
            if left > 0 or out.now - due > _LATE:
                check_in(max(left, STORING_EVERY))
            else:
                self._if_running(call, action)

        out, began, before = self._out, self._out.now, call.storing
        check_in(seconds)

    def terminate(self, job: Job, signal: int, soft: bool) -> None:
        def revoke(call: PendingCall) -> None:
            call.revoked += ((job, signal),)
            patience = _NEXT_CHUNK if job.yields and signal != _SIGKILL else 0.0
            self._stop(call, f"{job.title} was revoked", Abort.REVOKED, patience)

        for resident in self._residents.having("running"):
            for call in [each for each in resident.calls.values() if job in each.jobs]:
                if call.started is not None or not resident.threaded:  # or else it has yet to be sent
                    self._if_running(call, self._raise_soft_limit if soft else revoke)

    def _if_running(self, call: PendingCall, action: Callable[[PendingCall], None]) -> None:
        """Those behind it are taken back first, or the action could strike one of them."""
        resident = call.resident

        def act() -> None:
            if call.ticket in resident.calls and (resident.threaded or call.ticket == max(resident.calls)):
                action(call)

        self.recall(resident, act)

    def _stop(self, call: PendingCall, reason: str, abort: Abort, patience: float = 0.0) -> None:
        """End one call. A thread or a generator is asked to; failing that, its runner is replaced."""
        resident, call.abort = call.resident, call.abort or abort
        replace = functools.partial(self._evictions.evict, resident, reason, Abort.BLAMELESS)
        if resident.threaded:
            patience = max(patience, STOP_SECONDS * (10 if resident.hosted else 1))
        if patience:
            self._out.give(Tell(resident, Interrupt(call.ticket, soft=False)))
            call.timers += (self._out.later(patience, replace),)
        else:
            replace()

    def _raise_soft_limit(self, call: PendingCall) -> None:
        resident, interrupt = call.resident, Interrupt(call.ticket, soft=True)
        self._out.give(Tell(resident, interrupt) if resident.threaded else Signal(resident, "soft limit"))

    def _soft_limit(self, call: PendingCall) -> None:
        self._raise_soft_limit(call)
        if len(call.jobs) == 1:
            self._out.give(TimeOut(call.jobs[0], soft=True))

    def _hard_limit(self, call: PendingCall) -> None:
        self._stop(call, "a task ran past its time limit", Abort.TIMED_OUT)
