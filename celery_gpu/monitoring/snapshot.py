"""The state of everything at one moment, as plain data that every view shares.

Sizes are bytes, and times are seconds, on the wall clock where they name a moment.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from kombu.exceptions import OperationalError
from redis import RedisError

from ..broker import Admin, DeadLetter, aside, open_admin
from ..broker.notices import Profile, node_name
from ..broker.queues import QueueStatus, profiles_by_id, read_queues, unserved
from ..client.plugin import Plugin
from ..compat.full_redis import let_bookkeeping_through
from ..errors import BrokerUnavailable
from ..units import format_duration
from .activity import Activity, Crashes

STALE_AFTER = 30.0
OFFLINE_AFTER = 60.0
_FORGET_AFTER = 3600.0
LETTERS = 20
_MOST_PROJECTS = 10  # for each queue
_UNWATCHED = 15.0  # so long between two polls that a worker may have gone at any time
_LETTERS_LAST = 10  # where reading them hides them from other readers for a moment


class TaskStatus(TypedDict):
    id: str
    name: str
    lane: str
    seconds: float
    slow: bool  # it has run far longer than its kind usually does


class ModelStatus(TypedDict):
    """A model on a device."""

    name: str
    state: str  # loading, idle, running, evicting or asleep; or spare, for a runner that waits for a model
    reserved: int
    pid: int | None
    pinned: bool
    health: str | None  # of a server: idle, busy, loading, stale or dead
    health_detail: str
    servers: dict[str, str]  # the health of each, where there are several
    tasks: list[TaskStatus]


class FailingModel(TypedDict):
    model: str
    breaker: str
    failures: int
    error: str


class ReservationStatus(TypedDict):
    label: str
    size: int
    pid: int | None


class WaiterStatus(TypedDict):
    label: str
    size: int  # all of the budget, if it wants the device to itself
    seconds: float


class DeviceStatus(TypedDict):
    uuid: str
    label: str
    name: str
    total: int
    budget: int
    used: int  # the driver's figure
    utilization: int | None  # percent, where the driver says
    reserved: int  # for this worker's models
    reserved_by_others: int
    foreign: int  # in use with no reservation
    free: int  # what is left of the budget
    breaker: str  # closed, open or half-open
    drained: bool  # by itself, or with its worker
    problem: str | None  # why it admits nothing
    models: list[ModelStatus]
    failing: list[FailingModel]
    crashes: list[Crashes]  # of the models that have crashed in the last hour
    reservations: list[ReservationStatus]  # those of `reserved_by_others`
    waiters: list[WaiterStatus]  # in the ledger's line, first first


class KnownModel(TypedDict):
    """What a worker makes of a model, resident or not. Sizes are for each device, without the context."""

    name: str
    declared: int | None  # None for vram="auto"
    estimated: int | None  # until a measurement replaces it
    measured: int | None
    size: int  # what the worker goes by; 0 while nothing is known
    gpus: int
    pinned: bool
    load_seconds: float | None
    run_seconds: dict[str, float]  # a call, by task
    refusal: str | None  # why it can never run on this worker


class RamCopyStatus(TypedDict):
    model: str
    state: str  # reading or kept
    size: int  # 0 until its loader has returned
    read_seconds: float | None


class RamStatus(TypedDict):
    """The models that a worker keeps in the host's RAM."""

    budget: int
    copies: list[RamCopyStatus]
    not_kept: dict[str, str]  # why each of these runs its loader at every load


class ReloadStatus(TypedDict):
    model: str
    ticket: str  # chosen by whoever asked for it
    state: str  # running, done or failed
    detail: str  # what it waits for, or how it ended


class WorkerStatus(TypedDict):
    """Of one that is not answering, a view that polls keeps the last answer, until it is offline."""

    id: str  # new at each start
    hostname: str
    state: Literal["online", "stale", "offline"]
    answering: bool  # False while its main thread is busy, as with an ordinary task under -P solo
    last_heard: float
    missed_at: float | None  # when it was found gone, if the broker can't say when it went
    drained: bool
    outdated: str | None  # why it has drained itself: its files are of another release now
    labels: list[str]
    queues: list[str]
    devices: list[DeviceStatus]
    ram: RamStatus | None  # None if it can keep none
    reloads: list[ReloadStatus]  # the latest, oldest first
    models: list[KnownModel]
    waiting: dict[str, str]  # why each queue waits here; of very many queues, the most urgent
    counts: dict[str, int]  # since its start
    activity: Activity | None  # None if it has not answered


class DeadLetterStatus(TypedDict):
    id: str
    task: str
    queue: str
    reason: str
    worker: str
    died_at: float


class Snapshot(TypedDict):
    at: float
    lanes: list[str]
    workers: list[WorkerStatus]
    queues: list[QueueStatus]  # those with messages
    projects: dict[str, int]  # waiting tasks, most first; "" is for those without a project
    scheduled: int | None  # waiting for an ETA or a rate limit
    dead_letters: int
    newest_dead_letters: list[DeadLetterStatus]  # up to 20, newest first; on RabbitMQ, none past 500
    warnings: list[str]


def take_snapshot(
    plugin: Plugin,
    timeout: float,
    previous: Snapshot | None = None,
    *,
    models: bool = True,
    letters: int = LETTERS,
) -> Snapshot:
    """A dead worker's notices expire within seconds, so only with `previous` does it turn stale and offline.

    With `models=False` each worker's `models` is empty, which is much quicker for thousands of them.
    """
    lanes = plugin.settings.lanes
    with contextlib.closing(open_admin(plugin.app, plugin.settings)) as admin:
        profiles = profiles_by_id(admin)
        workers = _read_workers(plugin.app, admin, profiles, previous, timeout, models)
        queues = read_queues(admin, lanes, list(profiles.values()), most_projects=None)
        oldest = admin.peek.oldest([queue["name"] for queue in queues])
        scheduled, dead_letters = admin.delayed(), admin.count_dead_letters()
        newest = _read_letters(admin, dead_letters, letters, previous)
    now, waiting = time.time(), [worker for worker in workers if worker["answering"]]
    projects = Counter[str]()
    for queue in queues:
        projects.update(queue["projects"] or {"": queue["depth"]})
        queue["projects"] = dict(Counter(queue["projects"]).most_common(_MOST_PROJECTS))
        name, home = queue["name"], aside.home(queue["name"])
        queue["oldest_wait"] = max(0.0, now - oldest[name]) if name in oldest else None
        able = (each for each in waiting if not queue["task"] or each["hostname"] in queue["workers"])
        takers_first = sorted(able, key=lambda each: each["hostname"] not in queue["workers"])
        queue["reasons"] = list(
            dict.fromkeys(each["waiting"][home] for each in takers_first if home in each["waiting"])
        )
    return {
        "at": now,
        "lanes": list(lanes),
        "workers": workers,
        "queues": queues,
        "projects": dict(projects.most_common()),
        "scheduled": scheduled,
        "dead_letters": dead_letters,
        "newest_dead_letters": newest,
        "warnings": unserved(queues),
    }


def ask(app: Any, command: str, hostnames: Sequence[str], timeout: float, **arguments: Any) -> dict[str, Any]:
    """The workers' answers by name. It returns as soon as all have answered."""
    if not (names := sorted(set(hostnames))):
        return {}
    let_bookkeeping_through()  # or a full Redis would refuse the queue for the answers
    errors: Any = (OperationalError, RedisError, *app.connection_for_write().connection_errors)
    deadline = time.monotonic() + timeout
    try:
        replies = app.control.broadcast(command, arguments, destination=names, reply=True, timeout=timeout)
    except errors as error:
        raise BrokerUnavailable(f"The broker is unavailable: {str(error).rstrip('.')}.") from error
    answers = {name: answer for reply in replies for name, answer in reply.items() if answer}
    # A worker gives its GPU thread only a second, since its ordinary tasks wait meanwhile.
    busy = [name for name, answer in answers.items() if answer.get("type") == TimeoutError.__name__]
    left = deadline - time.monotonic()
    return answers | ask(app, command, busy, left, **arguments) if left > 0 else answers


def _read_workers(
    app: Any,
    admin: Admin,
    profiles: Mapping[str, Profile],
    previous: Snapshot | None,
    timeout: float,
    models: bool,
) -> list[WorkerStatus]:
    silences, now = admin.peek.silences(), time.time()
    heard = {worker: now - silences.get(worker, 0.0) for worker in profiles}
    ids = {profile.hostname: worker for worker, profile in profiles.items()}
    answers = ask(app, "gpu_status", list(ids), timeout, models=models)
    before = {worker["hostname"]: worker for worker in (previous["workers"] if previous else ())}
    nodes = set(map(node_name, ids))  # a name may have gained or lost its tag
    before = {name: each for name, each in before.items() if name in ids or node_name(name) not in nodes}
    workers: list[WorkerStatus] = []
    now = time.time()
    for name in sorted(ids.keys() | before.keys()):
        if name in answers and "error" not in answers[name]:
            workers.append(answers[name] | {"id": ids[name], "hostname": name, "last_heard": now})
        elif name in ids:
            known = before.get(name) or _unknown(name, sorted(profiles[ids[name]].selection.include))
            workers.append(_silent(known, ids[name], max(heard[ids[name]], known["last_heard"]), now))
        elif now - (known := before[name])["last_heard"] < _FORGET_AFTER and (
            known["state"] == "offline" or not admin.peek.left_cleanly(known["id"])
        ):
            workers.append(_gone(known, admin.peek.silence(known["id"]), now))
    return workers


def _gone(known: WorkerStatus, silence: float | None, now: float) -> WorkerStatus:
    """It may have lived long after the last poll, if nobody has looked since."""
    if silence is not None:
        return _silent(known, known["id"], max(known["last_heard"], now - silence), now)
    status = _silent(known, known["id"], known["last_heard"], now)
    status["missed_at"] = known.get("missed_at") or now
    return status


def describe_silence(worker: WorkerStatus, now: float) -> str:
    longest, missed_at = format_duration(max(0.0, now - worker["last_heard"])), worker.get("missed_at")
    if missed_at and missed_at - worker["last_heard"] > _UNWATCHED:
        return f"The worker has gone, at some time in the last {longest}."
    return f"The worker is not answering, and was last heard {longest} ago."


def _unknown(hostname: str, queues: list[str]) -> WorkerStatus:
    return {
        "id": "",
        "hostname": hostname,
        "state": "online",
        "answering": False,
        "last_heard": 0.0,
        "missed_at": None,
        "drained": False,
        "outdated": None,
        "labels": [],
        "queues": queues,
        "devices": [],
        "ram": None,
        "reloads": [],
        "models": [],
        "waiting": {},
        "counts": {},
        "activity": None,
    }


def _silent(known: WorkerStatus, worker: str, last_heard: float, now: float) -> WorkerStatus:
    silence = now - last_heard
    status = _unknown(known["hostname"], known["queues"]) if silence >= OFFLINE_AFTER else known.copy()
    status["state"] = (
        "offline" if silence >= OFFLINE_AFTER else "stale" if silence >= STALE_AFTER else "online"
    )
    status["id"], status["answering"], status["last_heard"], status["waiting"] = worker, False, last_heard, {}
    return status


def _read_letters(admin: Admin, count: int, limit: int, previous: Snapshot | None) -> list[DeadLetterStatus]:
    if previous and not admin.peek.sees_messages and previous["dead_letters"] == count:
        known = previous["newest_dead_letters"]
        if previous["at"] // _LETTERS_LAST == time.time() // _LETTERS_LAST and len(known) >= min(
            count, limit
        ):
            return known[:limit]
    return [letter_status(each) for each in admin.peek.newest_letters(limit)] if count else []


def letter_status(letter: DeadLetter) -> DeadLetterStatus:
    return {
        "id": letter.id,
        "task": letter.task,
        "queue": letter.queue,
        "reason": letter.reason,
        "worker": letter.worker,
        "died_at": letter.died_at,
    }
