"""A worker's part of the status snapshot."""

import heapq
import time
from typing import Any

from ...core.lanes import queue_name
from ...monitoring.activity import Crashes
from ...monitoring.snapshot import DeviceStatus, KnownModel, ModelStatus, RamStatus, TaskStatus, WorkerStatus
from ..core.core import Core
from ..core.device import DeviceState
from ..core.entry import ModelEntry
from ..core.resident import Resident
from .recorder import Recorder

_MOST_REASONS = 50  # explaining takes the GPU thread's time


def own_snapshot(core: Core, recorder: Recorder) -> dict[str, Any]:
    """As much of a snapshot as is known without asking the broker."""
    return {
        "at": time.time(),
        "lanes": list(core.queues.lanes),
        "workers": [report(core, recorder)],
        "queues": [{**key._asdict(), "depth": depth} for key, depth in core.queues.depths.items()],
    }


def report(core: Core, recorder: Recorder, *, models: bool = True) -> WorkerStatus:
    queues, counts = core.queues, recorder.counts
    served = (key for key in queues.depths if queues.selection.serves(*key))
    reasons = core.reasons(set(heapq.nsmallest(_MOST_REASONS, served, key=queues.urgency)))
    return {
        "id": "",  # the reader knows it from the broker
        "hostname": core.setup.hostname,
        "state": "online",
        "answering": True,
        "last_heard": time.time(),
        "missed_at": None,
        "drained": queues.drained,
        "outdated": core.controls.outdated or None,
        "labels": sorted(core.setup.labels),
        "queues": sorted(queues.selection.include),
        "devices": [
            _device(core, each, recorder.crashes_on(each.label))
            for each in core.devices.values()
            if each.schedule or core.residents.on(each)
        ],
        "ram": _ram(core),
        "reloads": [
            {"model": each.model, "ticket": each.ticket, "state": each.state, "detail": each.detail}
            for each in (*core.reloads.ended, *(it for it, _ in core.reloads.pending))
        ],
        "models": [
            _known(core, each) for each in core.catalog.entries.values() if models and not each.is_family
        ],
        "waiting": {queue_name(*key): reason for key, reason in reasons.items()},
        "counts": {
            name: counts[name]
            for name in ("tasks", "loads", "evictions", "preemptions", "out_of_memory", "crashes")
        },
        "activity": recorder.activity(core.residents, (each.label for each in core.catalog.scheduled)),
    }


def _ram(core: Core) -> RamStatus | None:
    if not (device := core.ram.device):
        return None
    return {
        "budget": device.budget,
        "copies": [
            {
                "model": entry.name,
                "state": "kept" if copy.kept else "reading",
                "size": copy.size,
                "read_seconds": core.ram.read_seconds(entry) or None,
            }
            for entry, copy in core.ram.copies.items()
        ],
        "not_kept": {entry.name: reason for entry, (reason, _) in core.ram.plain.items()},
    }


def _known(core: Core, entry: ModelEntry) -> KnownModel:
    model, known = entry.model, core.catalog.known(entry)
    return {
        "name": entry.name,
        "declared": None if model.auto else model.vram if model.gpus else model.vram // entry.count,
        "estimated": entry.size if entry.estimated and not entry.unknown else None,
        "measured": known.peak or None,
        "size": entry.size,
        "gpus": entry.count,
        "pinned": entry.pin,
        "load_seconds": known.load or None,
        "run_seconds": dict(known.runs),
        "refusal": core.catalog.refusal(entry) or None,
    }


def _device(core: Core, state: DeviceState, crashes: list[Crashes]) -> DeviceStatus:
    device, usage, now = state.device, state.usage, core.now
    mine = {each.shares[state].id: each.reserved for each in core.residents.on(state)}
    others = [entry for entry in usage.entries if entry.id not in mine]
    return {
        "uuid": device.uuid,
        "label": device.label,
        "name": device.name,
        "total": device.total,
        "budget": state.budget,
        "used": usage.reading.used,
        "utilization": usage.reading.utilization,
        "reserved": sum(mine.values()),
        "reserved_by_others": sum(entry.size for entry in others),
        "foreign": usage.foreign,
        "free": max(0, usage.room),
        "breaker": state.breaker.state(now),
        "drained": state.drained or core.queues.drained,
        "problem": core.availability.closed(state)[0] or None,
        "models": [_model(each, now) for each in core.residents.planned_on(state)],
        "failing": [
            {
                "model": entry.name,
                "breaker": breaker.state(now),
                "failures": breaker.failures,
                "error": breaker.cause,
            }
            for entry in core.catalog.entries.values()
            if (breaker := entry.breakers.get(state))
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
            for each in (*usage.waiters, *usage.held_up)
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
    return {
        "name": "idle runner" if resident.is_spare else resident.name,
        "state": "spare" if resident.is_spare else resident.phase,
        "reserved": resident.reserved,
        "pid": resident.pid or None,
        "pinned": resident.pinned and not resident.is_spare,
        "health": resident.health.state if resident.health else None,
        "health_detail": resident.health.detail if resident.health else "",
        "servers": dict(resident.health.parts) if resident.health else {},
        "tasks": tasks,
    }
