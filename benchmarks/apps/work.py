"""The work itself, which is the same for every contestant."""

import json
import time
from collections.abc import Sequence
from typing import Any

from .spec import FOLDER, SPEC

type Call = tuple[int, float]  # the request's index, and the seconds of compute it takes

if SPEC["real"]:
    from ..torch_card import TorchCard

    card: Any = TorchCard(**SPEC["real"])
else:
    from ..simulated_card import SimulatedCard

    card = SimulatedCard()


def record(event: str, **fields: object) -> None:
    with (FOLDER / "events").open("a") as log:
        log.write(json.dumps({"event": event, "at": time.time(), **fields}) + "\n")


def read(name: str) -> Any:
    return card.read(name, *SPEC["models"][name])


def load(name: str, in_ram: Any = None) -> Any:
    started = time.time()
    record("start")
    try:
        weights = card.upload(in_ram) if in_ram else card.load(name, *SPEC["models"][name])
    except RuntimeError as error:
        # A contestant may recover from this, but it still counts.
        record("fault", error=str(error))
        raise
    record("load", seconds=time.time() - started)
    return weights


def run(weights: Any, calls: Sequence[Call]) -> list[str]:
    card.compute(weights, max(run_s for _, run_s in calls))
    record("done", count=sum(index >= 0 for index, _ in calls))  # the others only warm it up
    return [f"{weights.name}:{index}" for index, _ in calls]
