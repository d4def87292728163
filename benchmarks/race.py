"""One contestant's run through one workload."""

import contextlib
import importlib
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from celery_gpu.devices import Device
from celery_gpu.testing import SimulatedCards
from celery_gpu.units import MIB

from .bed import Bed, open_bed
from .contestants import CONTESTANTS, PLUGIN_APP, Contestant
from .hardware import Hardware
from .results import Figures
from .workloads import Request, Workload

SETTLE_S = 2  # between the workers' first answer and the first timed request


@dataclass
class Peak:
    mib: int = 0


def run(name: str, workload: Workload, hardware: Hardware, timeout_s: float) -> Figures:
    """Needs a fresh process. A wait is the time from sending a task to its result, less its own compute."""
    contestant, requests = CONTESTANTS[name](workload, hardware.context_mib), workload.requests
    spec = {
        "models": workload.models,
        "batch_size": workload.batch_size,
        "in_ram": workload.in_ram,
        "real": hardware.torch_card,
        "scratch_mib": hardware.scratch_mib,
    }
    gpus = [device for device in hardware.devices[: len(workload.cards_mib)] if device.is_gpu]
    sent: dict[int, float] = {}
    with _watching(gpus) as peak, open_bed(spec) as bed:
        importlib.import_module(contestant.workers()[0].app)  # or the first send would be late
        calls = [
            contestant.send(index, request) for index, request in enumerate(requests) if not request.at_s
        ]
        _start_workers(bed, contestant, hardware)
        if len(calls) < len(requests):
            bed.await_workers()
            for model in workload.models if workload.in_ram else ():
                bed.await_answers([contestant.send(-1, Request(0, model, "batch", 0)).id], timeout_s)
            time.sleep(SETTLE_S)
            start = time.time()
            for index in range(len(calls), len(requests)):
                time.sleep(max(0, start + requests[index].at_s - time.time()))
                sent[index] = time.time()
                calls.append(contestant.send(index, requests[index]))
        answers = bed.await_answers([call.id for call in calls], timeout_s)
        for index, (answer, request) in enumerate(zip(answers, requests, strict=True)):
            if answer.value != f"{request.model}:{index}":
                raise RuntimeError(
                    f"request {index}, for {request.model}, was answered with {answer.value!r}"
                )

        loads = [load["seconds"] for load in bed.events("load")]
        repeats = sum(done["count"] for done in bed.events("done")) - len(requests)
        figures = {
            "faults": len(bed.events("fault")) + repeats + (peak.mib > max(workload.cards_mib)),
            "loads": len(loads),
            "load_mean_s": statistics.mean(loads),
            "makespan_s": max(answer.at for answer in answers) - bed.events("start")[0]["at"],
        }
    if gpus:
        figures["peak_mib"] = peak.mib
    if waits := {index: answers[index].at - at - requests[index].run_s for index, at in sent.items()}:
        figures |= {"wait_mean_s": statistics.mean(waits.values()), "wait_max_s": max(waits.values())}
    if realtime := sorted(wait for index, wait in waits.items() if requests[index].lane == "realtime"):
        figures["realtime_wait_mean_s"] = statistics.mean(realtime)
        figures["realtime_wait_p50_s"] = realtime[len(realtime) // 2]
        figures["realtime_wait_p95_s"] = realtime[int(len(realtime) * 0.95)]
    return figures


def _start_workers(bed: Bed, contestant: Contestant, hardware: Hardware) -> None:
    cards_mib = contestant.workload.cards_mib
    if hardware.devices:
        card_envs = [
            {**device.env, "CELERY_GPU_DEVICES": "auto" if device.is_gpu else "cpu"}
            for device in hardware.devices
        ]
    else:
        cards = SimulatedCards(bed.folder / "cards", *(f"{mib}MiB" for mib in cards_mib))
        card_envs = [
            {"CELERY_GPU_DEVICES": cards.setting, "CUDA_VISIBLE_DEVICES": str(index)}
            for index in range(len(cards_mib))
        ]
    for app, card, options, env in contestant.workers():
        budget = (
            [f"--vram-budget={cards_mib[card or 0] - hardware.headroom_mib}MiB"] if app == PLUGIN_APP else []
        )
        visible = [each["CUDA_VISIBLE_DEVICES"] for each in card_envs[: len(cards_mib)]]
        own = card_envs[0] | {"CUDA_VISIBLE_DEVICES": ",".join(visible)} if card is None else card_envs[card]
        bed.start_worker(app, [*options, *budget], own | env)


@contextlib.contextmanager
def _watching(gpus: Sequence[Device]) -> Iterator[Peak]:
    """A real card is larger than the race's budget, so going over shows only in the driver's figures."""
    peak, stop = Peak(), threading.Event()
    before = [gpu.read().used for gpu in gpus]

    def added_mib() -> int:
        return max(
            ((gpu.read().used - used) // MIB for gpu, used in zip(gpus, before, strict=True)), default=0
        )

    def watch() -> None:
        while gpus and not stop.wait(0.2):
            peak.mib = max(peak.mib, added_mib())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        stop.set()
        watcher.join()
        # The next contestant must start from an empty card.
        deadline = time.monotonic() + 10
        while added_mib() > 64 and time.monotonic() < deadline:
            time.sleep(0.1)
