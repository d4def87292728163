"""What workers tell each other. Times travel as durations, since clocks differ."""

from collections.abc import Callable
from typing import Any

from .specs import QueueKey
from .state import Device, Mean, Resident, State


def summarize(state: State, now: float) -> dict[str, Any]:
    return {"devices": [_device(state, device, now) for device in state.devices.values()]}


def forget(state: State, peer: str) -> None:
    for device in state.peers.pop(peer, ()):
        for resident in device.residents.values():
            for model in resident.copy_of:
                model.copies.remove(resident)


def learn(
    state: State, peer: str, summary: dict[str, Any], serves: Callable[[QueueKey], bool] | None, now: float
) -> None:
    devices = state.peers[peer] = []
    for told in summary["devices"]:
        device = Device(
            told["name"], peer, serves, told["closed"], busy=told["busy"], busy_at=now,
            capacity=told["capacity"], context=told["context"],
            barred=dict.fromkeys(told["barred"], "barred"),
        )  # fmt: skip
        devices.append(device)
        for entry in told["residents"]:
            model = state.models.get(entry["model"])
            if model is None:
                device.outside += entry["size"]
                continue
            resident = Resident(
                model, device, entry["size"], entry["phase"], now - entry["for"], entry["expected"]
            )
            if entry["lane"] in state.lane_index:
                resident.queue = state.queue(QueueKey(entry["lane"], entry["model"]))
            device.residents[entry["model"]] = resident
            for each in resident.copy_of:
                each.copies.append(resident)
            _first_guess(entry["load_time"], model.times.load, state.typical.load)
            _first_guess(entry["run_time"], model.times.run, state.typical.run)


def _device(state: State, device: Device, now: float) -> dict[str, Any]:
    return {
        "name": device.name,
        "capacity": device.capacity - device.outside,
        "context": device.context,
        "closed": device.closed,
        "barred": list(device.barred),
        "busy": state.busy(device, now),
        "residents": [_resident(r, now) for r in device.residents.values() if r.phase != "evicting"],
    }


def _resident(resident: Resident, now: float) -> dict[str, Any]:
    model = resident.model
    return {
        "model": resident.name,
        "size": resident.size,
        "phase": resident.phase,
        "for": now - resident.since,
        "expected": resident.expected,
        "lane": resident.queue.key.lane if resident.queue else None,
        "load_time": model.times.load.value,
        "run_time": model.times.run.value,
    }


def _first_guess(seconds: float, *means: Mean) -> None:
    for mean in means:
        if seconds and not mean.samples:
            mean.add(seconds)
