"""What becomes of a task that doesn't simply return: after a crash or an abort."""

from billiard.exceptions import WorkerLostError

from ...core import headers
from .instructions import GiveUp, Requeue, RetryLost, Revoke, TimeOut
from .outbox import Outbox
from .resident import Abort, PendingCall

ALONE = {headers.ALONE: "batch"}
_AFTER_A_CRASH = "crash"


class Recovery:
    def __init__(self, out: Outbox, max_crashes: int) -> None:
        self._out, self._max_crashes = out, max_crashes

    def aborted(self, call: PendingCall, abort: Abort) -> None:
        give = self._out.give
        if abort is Abort.PREEMPTED:
            for job in reversed(call.jobs):
                self._out.log.info("%s was preempted, and goes back to its queue.", job.title)
                give(Requeue([job], {headers.PREEMPTIONS: job.mark(headers.PREEMPTIONS) + 1}, "PREEMPTED"))
        elif abort is Abort.SERVER_DIED:
            self.crashed(call, "its server died")
        elif abort is Abort.TIMED_OUT and len(call.jobs) == 1:
            give(TimeOut(call.jobs[0], soft=False))
        elif abort in (Abort.TIMED_OUT, Abort.SUSPECTED):
            give(Requeue(call.jobs, ALONE))
        else:
            revoked = dict(call.revoked)
            for job in (each for each in call.jobs if each in revoked):
                give(Revoke(job, revoked[job]))
            give(Requeue([job for job in call.jobs if job not in revoked], {}))

    def crashed(
        self,
        call: PendingCall,
        cause: str,
        stack: str = "",
        error: Exception | None = None,
        alone: bool = True,
    ) -> None:
        job, give = call.jobs[0], self._out.give
        if len(call.jobs) > 1 or not alone:
            give(Requeue(call.jobs, {headers.ALONE: _AFTER_A_CRASH}, "CRASHED", cause))
            return
        # A task that crashes alone was also the cause of the crash that it shared.
        crashes = 1 + (job.mark(headers.CRASHES) or job.marks.get(headers.ALONE) == _AFTER_A_CRASH)
        text = f"The runner of {call.resident.name} ended during this task: {cause} (try {crashes})."
        error = error or WorkerLostError(text)
        if job.task.retry_on_worker_lost:
            give(RetryLost(job, error))
        elif crashes < self._max_crashes and job.task.acks_late:
            give(Requeue([job], {headers.CRASHES: crashes}, "CRASHED", text))
        else:
            give(GiveUp(job, error, str(error), stack))
