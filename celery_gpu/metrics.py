"""A snapshot as Prometheus metrics. No label ever holds a task's id, its arguments or an error's text."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from .errors import GpuError
from .monitoring.activity import BATCH_BUCKETS, RUN_BUCKETS, WAIT_BUCKETS, Activity, Histogram
from .monitoring.snapshot import DeviceStatus, Snapshot

logger = logging.getLogger(__name__)

PREFIX = "celery_gpu_"
# A counter's samples end in _total.
METRICS = {
    "up": ("gauge", "Whether the state could be read for this scrape."),
    "worker_up": ("gauge", "Whether the worker answers."),
    "lane_depth": ("gauge", "Tasks waiting in the lane."),
    "queue_depth": ("gauge", "Tasks waiting for the model in the lane."),
    "scheduled_tasks": ("gauge", "Tasks waiting for an ETA or a rate limit."),
    "dead_letters": ("gauge", "Tasks that workers gave up on, and that are still kept."),
    "device_info": ("gauge", "The device's UUID and product name."),
    "device_capacity_bytes": ("gauge", "The device's memory."),
    "device_budget_bytes": ("gauge", "The memory that the worker stays within."),
    "device_used_bytes": ("gauge", "The memory in use, as the driver reports it."),
    "device_memory_bytes": ("gauge", "Memory by use: models, other reservations, foreign or free."),
    "device_utilization_ratio": ("gauge", "The share of time that the device computes."),
    "device_breaker": ("gauge", "1 for the state that the device's breaker is in."),
    "model_breaker": ("gauge", "1 for the state of the breaker of a model that has failed to load."),
    "model_reserved_bytes": ("gauge", "The model's reservation on the device."),
    "ram_budget_bytes": ("gauge", "The RAM that copies of models stay within."),
    "model_ram_bytes": ("gauge", "The size of the model's copy in RAM."),
    "running_tasks": ("gauge", "Tasks of the model that run on the device."),
    "tasks": ("counter", "Attempts, by the state that they ended in."),
    "busy_seconds": ("counter", "GPU seconds that tasks have used."),
    "task_wait_seconds": ("histogram", "From when a task was sent or became due, until it started."),
    "task_run_seconds": ("histogram", "How long a task's call took."),
    "batch_size": ("histogram", "Tasks in a call."),
    "loads": ("counter", "Loads that succeeded."),
    "failed_loads": ("counter", "Loads that failed."),
    "load_seconds": ("counter", "Time taken by the loads that succeeded."),
    "evictions": ("counter", "Resident models that were evicted, or whose runner ended."),
    "crashes": ("counter", "Runners that ended without being asked to."),
    "out_of_memory": ("counter", "Out-of-memory errors in loads and tasks."),
}
_BREAKER_STATES = ("closed", "open", "half-open")
type _Sample = tuple[str, str, Mapping[str, str], float]  # metric, suffix, labels, value


def collector(get_snapshot: Callable[[], Snapshot | None]) -> Collector:
    """For `registry.register()`. If `get_snapshot` gives None or raises a GpuError, `celery_gpu_up` is 0."""
    return _Collector(get_snapshot)


class _Collector(Collector):
    def __init__(self, get_snapshot: Callable[[], Snapshot | None]) -> None:
        self._get_snapshot = get_snapshot

    def describe(self) -> Iterable[Metric]:
        """Spares a registry from taking a snapshot to learn the names."""
        return [Metric(PREFIX + name, text, kind) for name, (kind, text) in METRICS.items()]

    def collect(self) -> Iterable[Metric]:
        try:
            snapshot = self._get_snapshot()
        except GpuError as error:
            logger.debug("There is no snapshot for the metrics: %s", error)
            snapshot = None
        metrics = dict(zip(METRICS, self.describe(), strict=True))
        for name, suffix, labels, value in _samples(snapshot):
            metrics[name].add_sample(PREFIX + name + suffix, dict(labels), value)
        return [metric for metric in metrics.values() if metric.samples]


def _samples(snapshot: Snapshot | None) -> Iterator[_Sample]:
    yield "up", "", {}, bool(snapshot)
    if not snapshot:
        return
    queues = snapshot["queues"]
    for lane in snapshot["lanes"]:
        yield "lane_depth", "", {"lane": lane}, sum(each["depth"] for each in queues if each["lane"] == lane)
    depths: dict[tuple[str, str], int] = {}
    for worker in snapshot["workers"]:
        labels = {"worker": worker["hostname"]}
        yield "worker_up", "", labels, worker["answering"]
        for device in worker["devices"]:
            yield from _device(device, labels | {"device": device["label"]})
        if ram := worker.get("ram"):
            yield "ram_budget_bytes", "", labels, ram["budget"]
            for copy in ram["copies"]:
                yield "model_ram_bytes", "", labels | {"model": copy["model"]}, copy["size"]
        if activity := worker.get("activity"):
            yield from _activity(activity, labels)
            depths |= {(series["lane"], series["model"]): 0 for series in activity["series"]}
    for queue in queues:  # with what was set aside from it
        depths[queue["lane"], queue["model"]] = (
            depths.get((queue["lane"], queue["model"]), 0) + queue["depth"]
        )
    for (lane, model), depth in depths.items():
        yield "queue_depth", "", {"lane": lane, "model": model}, depth
    totals = {"scheduled_tasks": snapshot.get("scheduled"), "dead_letters": snapshot.get("dead_letters")}
    yield from ((name, "", {}, value) for name, value in totals.items() if value is not None)


def _device(device: DeviceStatus, labels: dict[str, str]) -> Iterator[_Sample]:
    yield "device_info", "", labels | {"uuid": device["uuid"], "name": device["name"]}, 1
    yield "device_capacity_bytes", "", labels, device["total"]
    yield "device_budget_bytes", "", labels, device["budget"]
    yield "device_used_bytes", "", labels, device["used"]
    for use, size in {
        "models": device["reserved"],
        "reservations": device["reserved_by_others"],
        "foreign": device["foreign"],
        "free": device["free"],
    }.items():
        yield "device_memory_bytes", "", labels | {"use": use}, size
    if isinstance(percent := device.get("utilization"), int | float):
        yield "device_utilization_ratio", "", labels, percent / 100
    yield from _breaker("device_breaker", labels, device["breaker"])
    for failing in device["failing"]:
        yield from _breaker("model_breaker", labels | {"model": failing["model"]}, failing["breaker"])
    reserved: Counter[str] = Counter()
    running: Counter[str] = Counter()
    for model in device["models"]:  # one that is leaving and coming back appears twice
        reserved[model["name"]] += model["reserved"]
        running[model["name"]] += len(model["tasks"])
    for name, size in reserved.items():
        yield "model_reserved_bytes", "", labels | {"model": name}, size
        yield "running_tasks", "", labels | {"model": name}, running[name]


def _breaker(name: str, labels: dict[str, str], state: str) -> Iterator[_Sample]:
    for each in _BREAKER_STATES:
        yield name, "", labels | {"state": each}, each == state


def _activity(activity: Activity, worker: dict[str, str]) -> Iterator[_Sample]:
    for series in activity["series"]:
        labels = worker | {"lane": series["lane"], "model": series["model"]}
        # Zeros, or `increase()` would miss the first failure.
        for state, count in ({"SUCCESS": 0, "FAILURE": 0} | series["tasks"]).items():
            yield "tasks", "_total", labels | {"state": state}, count
        yield "busy_seconds", "_total", labels, series["gpu_seconds"]
        yield from _histogram("task_wait_seconds", labels, WAIT_BUCKETS, series["wait"])
        yield from _histogram("task_run_seconds", labels, RUN_BUCKETS, series["run"])
        yield from _histogram("batch_size", labels, BATCH_BUCKETS, series["batch"])
    for model in activity["models"]:
        labels = worker | {"device": model["device"], "model": model["model"]}
        yield "loads", "_total", labels, model["loads"]
        yield "failed_loads", "_total", labels, model["failed_loads"]
        yield "load_seconds", "_total", labels, model["load_seconds"]
        yield "evictions", "_total", labels, model["evictions"]
        yield "out_of_memory", "_total", labels, model["out_of_memory"]
        yield "crashes", "_total", labels, model.get("crashes", 0)


def _histogram(
    name: str, labels: dict[str, str], bounds: Sequence[float], histogram: Histogram
) -> Iterator[_Sample]:
    counts = histogram["counts"]
    # Not strict: a worker of another version may have other buckets, and must not fail the scrape.
    for bound, count in zip(bounds, itertools.accumulate(counts), strict=False):
        yield name, "_bucket", labels | {"le": floatToGoString(bound)}, count  # type: ignore[no-untyped-call]
    yield name, "_bucket", labels | {"le": "+Inf"}, sum(counts)
    yield name, "_count", labels, sum(counts)
    yield name, "_sum", labels, histogram["sum"]
