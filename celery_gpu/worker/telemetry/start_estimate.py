"""A worker's part of the answer to "why is my task waiting?"."""

import math
import time
from typing import TYPE_CHECKING

from ...core import headers
from ...scheduling import QueueKey
from ..catalog import ModelEntry
from ..device_state import DeviceState
from ..job import Job
from ..resident import Resident
from .status import measured, reasons

if TYPE_CHECKING:
    from ...monitoring.explain import Holding, StartEstimate, State
    from ..engine import Engine


def holding(engine: Engine, task_id: str) -> Holding | None:
    now = time.monotonic()
    for resident in engine.residents():
        if (job := resident.held) and job.id == task_id:
            if resident.phase == "ready":
                return _held(job, resident, "claimed", 0.0, None)
            return _held(
                job,
                resident,
                "loading",
                now - resident.since,
                measured(engine, resident.listing).load or None,
            )
        for call in resident.calls.values():
            for job in (each for each in call.jobs if each.id == task_id):
                if call.started is None:
                    return _held(job, resident, "claimed", 0.0, None)
                usual = engine.runs.pace(job.task, resident).typical
                return _held(job, resident, "running", now - call.started, usual)
    return None


def _held(job: Job, resident: Resident, state: State, seconds: float, usual: float | None) -> Holding:
    queued_at = job.queued_at
    waited = job.waited if state == "running" else queued_at and max(0.0, time.time() - queued_at)
    return {
        "state": state,
        "task": job.name,
        "queue": job.claim.queue,
        "project": job.request_dict.get(headers.PROJECT),
        "device": resident.where,
        "waited": waited,
        "seconds": seconds,
        "usual": usual,
    }


def outlook(engine: Engine, queue: str, ahead: int) -> StartEstimate:
    lane, _, model = queue.partition(".")
    key, queues = QueueKey(lane, model), engine.queues
    answer: StartEstimate = {"takes": False, "reason": "", "start_in": None, "per_second": None}
    if not queues.selection.serves(*key):
        answer["reason"] = (
            f"It does not take from {queue}: it has -Q {','.join(sorted(queues.selection.include))}."
        )
    elif not model:
        answer["takes"], answer["reason"] = True, "It forwards tasks from here to their models' queues."
    elif not (listing := engine.catalog.get(model)):
        answer["reason"] = f"This worker has no model {model}."
    elif refusal := engine.catalog.refusal(listing):
        answer["reason"] = f"{model} can never run on this worker: {refusal}."
    else:
        answer["takes"] = True
        answer["reason"] = reasons(engine, [key]).get(key, "It is about to see the task.")
        if queues.available(key):
            engine.runs.remember_paces()
            answer["start_in"], answer["per_second"] = _timing(engine, key, listing, ahead)
    return answer


def _timing(
    engine: Engine, key: QueueKey, listing: ModelEntry, ahead: int
) -> tuple[float | None, float | None]:
    """What runs ends, the better lanes' work is done, and the model loads. Later arrivals are unknown."""
    now, queues, rank = time.monotonic(), engine.queues, engine.reservations.rank(key)
    load = measured(engine, listing).load or math.inf
    copies = [each for each in engine.residents() if each.listing is listing and each.phase != "leaving"]
    waits = [
        (0.0 if each.phase == "ready" else max(0.0, load - (now - each.since)))
        + _turns(engine, each.card, key, ahead)
        for each in copies
        if not each.card.closed
    ] or [
        _room_in(engine, card, key, listing) + load + _turns(engine, card, key, ahead)
        for card in engine.catalog.cards_for(listing)
        if not card.closed and not card.refusal(listing)
    ]
    better = sum(
        _work(engine, each)
        / (len(engine.cards) * (1 + sum(peer.can_run(*each) for peer in engine.peers.profiles.values())))
        for each in queues.depths
        if engine.reservations.rank(each) < rank
    )
    start_in = min(waits, default=math.inf) + better
    per_second = max(1, len(copies)) * listing.model.concurrency / _seconds_a_task(engine, listing)
    return start_in if start_in < math.inf else None, per_second or None


def _work(engine: Engine, key: QueueKey, most: float = math.inf) -> float:
    """The seconds of what waits in a queue and could run here."""
    listing, depth = engine.catalog.listings.get(key.model), min(engine.queues.available(key), most)
    if not depth or not listing or engine.catalog.refusal(listing):
        return 0.0
    return depth * _seconds_a_task(engine, listing) / listing.model.concurrency


def _turns(engine: Engine, card: DeviceState, key: QueueKey, ahead: int) -> float:
    """What runs on the card now, and the turns that its other residents in this lane take meanwhile."""
    others = (QueueKey(key.lane, each.name) for each in card.tenants if each.name != key.model)
    return max(0.0, engine.runs.time_left(card)) + sum(_work(engine, each, ahead) for each in others)


def _room_in(engine: Engine, card: DeviceState, key: QueueKey, listing: ModelEntry) -> float:
    """A resident leaves when it has no more work in this lane, or this queue starves.

    Nobody knows when other processes will give memory back.
    """
    lacking, seconds = engine.catalog.size_on(listing, card) - card.usage.room, 0.0
    may_leave = (each for each in card.tenants if not each.listing.pin)
    for work, size in sorted((_work(engine, QueueKey(key.lane, each.name)), each.size) for each in may_leave):
        if lacking > 0:
            lacking, seconds = lacking - size, seconds + work
    starves_in = (
        engine.queues.served_at[key] + engine.settings.lanes[key.lane].starve_after - time.monotonic()
    )
    return math.inf if lacking > 0 or seconds == math.inf else min(seconds, max(0.0, starves_in))


def _seconds_a_task(engine: Engine, listing: ModelEntry) -> float:
    """Infinite without a measurement. Tasks that wait make full batches."""
    tasks = engine.app.tasks
    times = [
        seconds / (getattr(getattr(tasks.get(name), "gpu", None), "batch_size", None) or 1)
        for name, seconds in measured(engine, listing).runs.items()
        if seconds > 0
    ]
    return sum(times) / len(times) if times else math.inf
