"""A worker's part of the answer to "why is my task waiting?"."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from ...broker.peek import has_id
from ...core import headers
from ...scheduling import QueueKey
from ..core.core import Core
from ..core.job import Job
from ..core.resident import Resident
from ..io.request import GpuRequest
from .forecast import Forecast

if TYPE_CHECKING:
    from ...monitoring.explain import Holding, StartEstimate, State


def held(core: Core, task_id: str) -> Holding | None:
    for resident in core.residents:
        if (job := resident.claimed) and has_id(job.id, task_id):
            if resident.ready:
                return _held(job, resident, "claimed", 0.0, None)
            usual = core.catalog.known(resident.entry).load or None
            return _held(job, resident, "loading", core.now - resident.since, usual)
        for call in resident.calls.values():
            for job in (each for each in call.jobs if has_id(each.id, task_id)):
                if call.started is None:
                    return _held(job, resident, "claimed", 0.0, None)
                usual = core.paces.of(job.task, resident).typical
                return _held(job, resident, "running", core.now - call.started, usual)
    return None


def _held(job: Job, resident: Resident, state: State, seconds: float, usual: float | None) -> Holding:
    request, age = cast("GpuRequest", job), job.age()
    return {
        "id": job.id,
        "state": state,
        "task": job.name,
        "queue": request.claim.queue,
        "project": request.request_dict.get(headers.PROJECT),
        "device": resident.where,
        "waited": request.waited if state == "running" else age and max(0.0, age),
        "seconds": seconds,
        "usual": usual,
    }


def start_estimate(
    core: Core, tasks: Mapping[str, Any], queue: str, ahead: int
) -> Callable[[], StartEstimate]:
    """Takes what it needs from `core` now. The slow part is left to the function that it returns."""
    lane, _, model = queue.partition(".")
    key, selection, takes, forecast = QueueKey(lane, model), core.queues.selection, False, None
    if not selection.serves(*key):
        reason = f"It does not take from {queue}: it has -Q {','.join(sorted(selection.include))}."
    elif not model:
        takes, reason = True, "It forwards tasks from here to their models' queues."
    elif not (entry := core.catalog.get(model)):
        reason = f"This worker has no model {model}."
    elif refusal := core.catalog.refusal(entry):
        reason = f"{model} can never run on this worker: {refusal}."
    elif core.controls.outdated:
        reason = core.controls.outdated
    else:
        takes, reason = True, core.reasons([key]).get(key, "It is about to see the task.")
        if core.queues.available(key):
            forecast = Forecast(core, tasks, key, ahead)

    def finish() -> StartEstimate:
        start_in, per_second = forecast.play() if forecast else (None, None)
        return {"takes": takes, "reason": reason, "start_in": start_in, "per_second": per_second}

    return finish
