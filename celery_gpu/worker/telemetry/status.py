"""A worker's part of the status snapshot."""

import heapq
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...monitoring.activity import Crashes
from ...monitoring.snapshot import DeviceStatus, KnownModel, ModelStatus, TaskStatus, WorkerStatus
from ...scheduling import QueueKey
from ..catalog import ModelEntry
from ..device_state import DeviceState
from ..measurements import Measured
from ..resident import Resident

if TYPE_CHECKING:
    from ..engine import Engine

_MOST_REASONS = 50


def report(engine: Engine, *, models: bool = True) -> WorkerStatus:
    now, queues = time.monotonic(), engine.queues
    counts = engine.recorder.counts
    engine.runs.remember_paces()
    return {
        "id": "",  # the reader knows it from the broker
        "hostname": engine.hostname,
        "state": "online",
        "answering": True,
        "last_heard": time.time(),
        "drained": queues.drained,
        "labels": sorted(engine.settings.labels),
        "queues": sorted(queues.selection.include),
        "devices": [
            _device(card, engine.recorder.crashes_on(card.id), now)
            for card in engine.all_cards
            if card.id in engine.cards or card.tenants
        ],
        "models": [_known(engine, each) for each in engine.catalog.listings.values() if _is_real(each)]
        if models
        else [],
        "waiting": {
            queues.name(key): reason for key, reason in reasons(engine, _most_urgent(engine)).items()
        },
        "counts": {
            name: counts[name]
            for name in ("tasks", "loads", "evictions", "preemptions", "out_of_memory", "crashes")
        },
        "activity": engine.recorder.activity(),
    }


def _is_real(listing: ModelEntry) -> bool:
    """Not a family of variants."""
    return bool(listing.variant) == (listing.model.variants is not None)


def measured(engine: Engine, listing: ModelEntry) -> Measured:
    """On the type of device where it took most."""
    kinds = {card.device.name for card in engine.catalog.cards_for(listing)}
    known = (engine.catalog.measurements.get(listing.name, listing.model, kind) for kind in kinds)
    return max(known, key=lambda each: (each.peak, each.load))


def _known(engine: Engine, listing: ModelEntry) -> KnownModel:
    model, known = listing.model, measured(engine, listing)
    return {
        "name": listing.name,
        "declared": None if model.auto else model.vram if model.gpus else model.vram // listing.count,
        "estimated": listing.size if listing.estimated and not listing.unknown else None,
        "measured": known.peak or None,
        "size": listing.size,
        "gpus": listing.count,
        "pinned": listing.pin,
        "load_seconds": known.load or None,
        "run_seconds": dict(known.runs),
        "refusal": engine.catalog.refusal(listing) or None,
    }


def _most_urgent(engine: Engine) -> list[QueueKey]:
    """Explaining takes the GPU thread's time, so with very many queues only some are explained."""
    queues = engine.queues
    served = (key for key in queues.depths if queues.selection.serves(*key))
    return heapq.nsmallest(
        _MOST_REASONS, served, key=lambda key: (engine.reservations.rank(key), queues.served_at[key])
    )


def reasons(engine: Engine, keys: Sequence[QueueKey]) -> dict[QueueKey, str]:
    """Why each of these queues, which this worker serves, has to wait here."""
    now, queues = time.monotonic(), engine.queues
    found = engine.scheduler.explain(now, set(keys))
    for key in (each for each in keys if each in queues.depths):
        listing = engine.catalog.listings.get(key.model)
        if not listing:
            found[key] = f"This worker has no model {key.model}."
        elif refusal := engine.catalog.refusal(listing):
            found[key] = f"{key.model} can never run on this worker: {refusal}."
        elif queues.drained:
            found[key] = "The worker is drained."
        elif key in queues.pauses:
            found[key] = queues.pauses[key].reason
        elif (wait := engine.reservations.waits.get((listing, False))) and wait.terms:
            found[key] = wait.waiter.explain()
        elif listing.lodges:
            cards = engine.catalog.cards_for(listing)
            own = (
                each.scheduler.explain(now).get(key)
                for each in engine.lodgings.all
                if each.listing is listing
            )
            objections = (
                f"{key.model} waits: {why}."
                for card in cards
                if (why := card.closed or card.refusal(listing))
            )
            found[key] = next(filter(None, (*objections, *own)), f"Another worker holds {key.model}.")
    return found


def _device(card: DeviceState, crashes: list[Crashes], now: float) -> DeviceStatus:
    if now - card.read_at > 0.05:
        card.refresh()
    device, usage = card.device, card.usage
    mine = {reservation.entry.id: reservation.entry.size for reservation in card.tenants.values()}
    others = [entry for entry in usage.entries if entry.id not in mine]
    return {
        "uuid": device.uuid,
        "label": device.label,
        "name": device.name,
        "total": device.total,
        "budget": card.ledger.budget,
        "used": usage.reading.used,
        "utilization": usage.reading.utilization,
        "reserved": sum(mine.values()),
        "reserved_by_others": sum(entry.size for entry in others),
        "foreign": usage.foreign,
        "free": max(0, usage.room),
        "breaker": card.breaker.state(now),
        "problem": card.closed or None,
        "models": [
            _model(resident, now) for resident in {**dict.fromkeys(card.residents.values()), **card.tenants}
        ],
        "failing": [
            {
                "model": name,
                "breaker": breaker.state(now),
                "failures": breaker.failures,
                "error": breaker.cause,
            }
            for name, breaker in card.model_breakers.items()
        ],
        "crashes": crashes,
        "reservations": [
            {"label": each.label, "size": each.size, "pid": each.pid or None} for each in others
        ],
        "waiters": [
            {
                "label": each.label,
                "size": min(each.size, each.budget),
                "seconds": max(0.0, time.time() - each.since),
            }
            for each in usage.waiters
        ],
    }


def _model(resident: Resident, now: float) -> ModelStatus:
    tasks: list[TaskStatus] = [
        {
            "id": job.id,
            "name": job.name,
            "lane": job.key.lane,
            "seconds": now - call.started,
            "slow": call.slow,
        }
        for call in resident.calls.values()
        if call.started is not None
        for job in call.jobs
    ]
    states = {"waiting": "loading", "ready": "running" if resident.calls else "idle", "leaving": "evicting"}
    return {
        "name": resident.name,
        "state": states.get(resident.phase, resident.phase),
        "reserved": resident.size,
        "pid": None if resident.phase == "waiting" else resident.runner.pid or None,
        "pinned": resident.listing.pin,
        "health": resident.health.state if resident.health else None,
        "health_detail": resident.health.detail if resident.health else "",
        "servers": dict(resident.health.parts) if resident.health else {},
        "tasks": tasks,
    }
