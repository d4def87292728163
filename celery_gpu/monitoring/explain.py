"""Where one task is, and what it waits for."""

import contextlib
import math
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal, NotRequired, TypedDict

from celery import states
from celery.backends.base import DisabledBackend

from ..broker import Admin, aside, open_admin
from ..broker.notices import Profile
from ..broker.peek import SearchTimeout, Waiting, has_id, is_shortened
from ..broker.queues import QueueStatus, profiles_by_id, read_queues, resume_advice, unserved
from ..client.plugin import Plugin
from ..errors import ConfigurationError, GpuError
from ..units import format_duration
from .snapshot import ask
lazy from ..history import queries
lazy from ..history.database import Database
lazy from ..history.location import locate

type State = Literal["running", "loading", "claimed", "queued", "scheduled", "dead", "finished", "unknown"]

_ALWAYS_SEARCHED = 100_000  # queued tasks
_SEARCH_FOR = 0.6  # where there are more
_LONGEST_ID = 255


class Verdict(TypedDict):
    """One worker's view of the task's queue."""

    hostname: str
    takes: bool  # False if it never will, as it is set up now
    reason: str


class Why(TypedDict):
    id: str
    state: State  # "loading": its model is being loaded for it; "claimed": a worker is about to run it
    summary: str  # all of it in a sentence or two, apart from `workers`
    task: str | None
    queue: str | None
    project: str | None
    place: int | None  # 1 is the front of its queue
    depth: int | None
    waited: float | None  # seconds since it was sent or became due
    worker: str | None  # that has it, or gave up on it
    device: str | None
    outcome: str | None  # Celery's state, once it has finished
    workers: list[Verdict]
    never: bool  # none of the workers that are running can take it
    expected_start: float | None  # seconds from now, from measured times; None without them


class Holding(TypedDict):
    """A worker's answer about a task that it has."""

    id: NotRequired[str]  # an earlier release gives none
    state: State
    task: str
    queue: str
    project: str | None
    device: str
    waited: float | None
    seconds: float  # in this state
    usual: float | None  # how long that state lasts


class StartEstimate(TypedDict):
    """A worker's answer about a queue."""

    takes: bool
    reason: str
    start_in: float | None  # until it could start on the queue's first task
    per_second: float | None  # tasks, from then on


def explain_task(plugin: Plugin, task_id: str, timeout: float, *, thorough: bool = False) -> Why:
    task_id = _tidy(task_id)
    why: Why = {
        "id": task_id, "state": "unknown", "summary": "", "task": None, "queue": None, "project": None,
        "place": None, "depth": None, "waited": None, "worker": None, "device": None, "outcome": None,
        "workers": [], "never": False, "expected_start": None,
    }  # fmt: skip
    with contextlib.closing(open_admin(plugin.app, plugin.settings)) as admin:
        search = _Search(plugin, admin, why, timeout)
        # The cheap places come first, and again after the search, during which it may have moved on.
        if not (
            search.held() or search.ended() or search.waiting(thorough) or search.held() or search.ended()
        ) and not (search.complete_id() and search.ended()):
            search.give_up()
    return why


def _tidy(task_id: str) -> str:
    text = str(task_id).strip()
    if not 0 < len(text) <= _LONGEST_ID:
        raise ConfigurationError(f"{text[:40]!r} is no task's id. Give the `id` of what `delay()` returned.")
    if is_shortened(text.lower()):
        return text.lower()
    with contextlib.suppress(ValueError):
        if str(uuid.UUID(text)) == text.lower():
            return text.lower()
    return text


class _Search:
    """Each step fills in `why` and returns True if it has found the task."""

    def __init__(self, plugin: Plugin, admin: Admin, why: Why, timeout: float) -> None:
        self._plugin, self._admin, self._why, self._timeout = plugin, admin, why, timeout
        self._profiles = profiles_by_id(admin)
        self._hostnames = sorted({profile.hostname for profile in self._profiles.values()})
        self._answering = self._hostnames
        self._queues: list[QueueStatus] = []
        self._searched: int | None = None
        self._trouble = ""  # with the result backend

    def _ask(self, **arguments: Any) -> dict[str, Any]:
        """Only the first question waits for a silent worker."""
        answers = ask(self._plugin.app, "gpu_why", self._answering, self._timeout, **arguments)
        answers = {name: answer for name, answer in answers.items() if "error" not in answer}
        self._answering = list(answers)
        return answers

    def held(self) -> bool:
        why = self._why
        for hostname, answer in self._ask(task_id=why["id"]).items():
            if held := answer["held"]:
                _describe_holding(why, hostname, held)
                return True
        return False

    def ended(self) -> bool:
        why = self._why
        if letter := self._admin.peek.letter(why["id"]):
            why["state"], why["task"], why["queue"] = "dead", letter.task, letter.queue
            why["worker"] = letter.worker
            why["summary"] = (
                f"{letter.worker} gave up on it {format_duration(max(0, time.time() - letter.died_at))} ago: "
                f"{letter.reason.rstrip('.')}. `celery gpu dead retry {letter.id}` queues it again."
            )
        elif (outcome := self._outcome()) in states.READY_STATES:
            why["state"], why["outcome"] = "finished", outcome
            why["summary"] = f"It has finished, with the state {outcome}."
        return why["state"] != "unknown"

    def complete_id(self) -> bool:
        """Results and dead letters are kept under whole ids."""
        start, settings = self._why["id"], self._plugin.settings
        if not is_shortened(start):
            return False
        ids = [letter.id for letter in self._admin.dead_letters() if has_id(letter.id, start)]
        if not ids and settings.history:
            location = locate(settings.database_url, self._plugin.app.main)
            with contextlib.suppress(GpuError), contextlib.closing(Database(location)) as database:
                rows = queries.ask(database, queries.Question(wanted={"task_id": [start]}, limit=1))["rows"]
                ids = [row["task_id"] for row in rows]
        self._why["id"] = next(iter(ids), start)
        return bool(ids)

    def _outcome(self) -> str | None:
        try:
            return None if self._trouble else stored_state(self._plugin.app, self._why["id"], self._timeout)
        except GpuError as error:
            self._trouble = str(error)
            return None

    def waiting(self, thorough: bool) -> bool:
        why, profiles = self._why, list(self._profiles.values())
        self._queues = read_queues(self._admin, self._plugin.settings.lanes, profiles)
        queued = sum(queue["depth"] for queue in self._queues)
        patience = math.inf if thorough or queued <= _ALWAYS_SEARCHED else _SEARCH_FOR
        try:
            found = self._admin.peek.find(why["id"], [queue["name"] for queue in self._queues], patience)
        except SearchTimeout as stopped:  # claims and ETAs are still looked through
            found, self._searched = self._admin.peek.find(why["id"], [], math.inf), stopped.searched
        if not found:
            return False
        why["id"] = found.id
        why["task"], why["queue"], why["project"] = found.task, found.queue, found.project
        if found.due_at is not None:
            why["state"], why["expected_start"] = "scheduled", max(0.0, found.due_at - time.time())
            left = format_duration(max(0.0, found.due_at - time.time()))
            why["summary"] = f"It waits for its ETA or a rate limit, and joins {found.queue} in {left}."
            return True
        why["waited"] = None if found.queued_at is None else max(0.0, time.time() - found.queued_at)
        if found.worker is None:
            self._queued(found)
        elif not self.held():
            self._claimed(self._profiles.get(found.worker))
        return True

    def _claimed(self, profile: Profile | None) -> None:
        why = self._why
        why["state"], why["worker"] = "claimed", profile.hostname if profile else None
        if not profile:
            why["summary"] = "The worker that claimed it has gone. Any other will put it back in its queue."
        elif profile.hostname in self._answering:
            why["summary"] = f"{profile.hostname} has just claimed it."
        else:
            why["summary"] = (
                f"{profile.hostname} has claimed it, but is not answering. "
                "If that worker has died, the task goes back to its queue when the lease ends."
            )

    def _queued(self, found: Waiting) -> None:
        why, ahead = self._why, found.ahead or 0
        queue = next(each for each in self._queues if each["name"] == found.queue)
        asked = self._ask(queue=aside.home(found.queue), ahead=ahead)
        answers: dict[str, StartEstimate] = {name: answer["outlook"] for name, answer in asked.items()}
        for each in self._profiles.values():
            if queue["task"] and queue["task"] not in each.tasks:
                reason = f"It has no GPU task named {found.task}."
                answers[each.hostname] = {
                    "takes": False,
                    "reason": reason,
                    "start_in": None,
                    "per_second": None,
                }
        why["state"], why["place"], why["depth"] = "queued", ahead + 1, max(queue["depth"], ahead + 1)
        why["workers"] = [_verdict(name, answers.get(name), queue) for name in self._hostnames]
        why["never"] = not any(each["takes"] for each in why["workers"])
        start = _expected_start(list(answers.values()), ahead)
        due_in = (found.queued_at or 0) - time.time()
        why["expected_start"] = None if start is None else max(start, due_in)
        tasks = "1 task is" if ahead == 1 else f"{ahead:,} tasks are"
        text = f"{tasks} ahead of it in {found.queue}." if ahead else f"It is first in {found.queue}."
        if due_in > 0:
            text += f" Its ETA is in {format_duration(due_in)}."
        elif why["waited"] is not None:
            text += f" It has waited {format_duration(why['waited'])}."
        why["summary"] = f"{text} {_prospect(why, queue)}"

    def give_up(self) -> None:
        why, queued = self._why, sum(queue["depth"] for queue in self._queues)
        silent = sorted(set(self._hostnames) - set(self._answering))
        if not self._admin.peek.sees_messages:
            text = (
                "It is not running, dead or stored as finished. RabbitMQ can't show a waiting message "
                f"without delivering it, so whether it is among the {queued:,} queued, or waits for an ETA, "
                "is unknown. `celery gpu queues` says why each queue waits."
            )
            text += f" {', '.join(silent)} did not answer, and may have it." if silent else ""
        elif self._searched is not None and self._searched < queued:
            text = (
                "It is not running, scheduled, dead or stored as finished. The search of the queues was cut "
                f"short, so it may be among the {queued - self._searched:,} of {queued:,} queued tasks that "
                "were not read. `celery gpu why --thorough` reads them all."
            )
        else:
            text = (
                "No lane, GPU worker or dead letter has it, and no result is stored. The id may be mistyped "
                "or an ordinary task's, it may wait for an earlier step of a chain, or its result has gone."
            )
        text += " Try its whole id." * is_shortened(why["id"])
        why["summary"] = f"{text} {self._trouble}".strip()


def stored_state(app: Any, task_id: str, timeout: float) -> str | None:
    """None without a backend that can be asked. Reading from rpc:// would take the result from its owner."""
    answer: Future[str | None] = Future()

    def read() -> None:
        try:
            backend = app.backend
            stores = not isinstance(backend, DisabledBackend) and not backend.as_uri().startswith("rpc")
            answer.set_result(backend.get_state(task_id) if stores else None)
        except Exception as error:  # each backend has errors of its own
            answer.set_exception(error)

    threading.Thread(target=read, daemon=True).start()  # backends retry, or wait, for minutes
    try:
        return answer.result(timeout)
    except Exception as error:
        cause = str(error).rstrip(".") or f"no answer in {format_duration(timeout)}"
        raise GpuError(
            f"The result backend is unavailable: {cause}. Start it, or correct result_backend."
        ) from error


def _describe_holding(why: Why, hostname: str, held: Holding) -> None:
    why["id"] = held.get("id", why["id"])
    why["state"], why["task"], why["queue"] = held["state"], held["task"], held["queue"]
    why["project"], why["waited"] = held["project"], held["waited"]
    why["worker"], why["device"] = hostname, held["device"]
    where, spent, usual = f"{held['device']} of {hostname}", format_duration(held["seconds"]), held["usual"]
    usually = "" if usual is None else f", and usually takes {format_duration(usual)}"
    if held["state"] == "running":
        why["summary"] = f"It has been running on {where} for {spent}{usually}."
    elif held["state"] == "loading":
        why["expected_start"] = usual - held["seconds"] if usual and usual > held["seconds"] else None
        model = held["queue"].partition(".")[2]
        why["summary"] = f"{model} has been loading for it on {where} for {spent}{usually}."
    else:
        why["summary"] = f"It is next on {where}."


def _verdict(hostname: str, outlook: StartEstimate | None, queue: QueueStatus) -> Verdict:
    if outlook:
        return {"hostname": hostname, "takes": outlook["takes"], "reason": outlook["reason"]}
    takes = hostname in queue["workers"]
    reason = f"It {'takes' if takes else 'does not take'} from {queue['name']}, and is not answering."
    return {"hostname": hostname, "takes": takes, "reason": reason}


def _expected_start(outlooks: Sequence[StartEstimate], ahead: int) -> float | None:
    """Each worker joins in when it can, and they work through the tasks ahead together."""
    starts = sorted(
        (each["start_in"], each["per_second"] or 0.0) for each in outlooks if each["start_in"] is not None
    )
    if not starts or not ahead:
        return starts[0][0] if starts else None
    times, rate, head_start = [], 0.0, 0.0
    for start_in, per_second in starts:
        rate, head_start = rate + per_second, head_start + start_in * per_second
        if rate:
            times.append((ahead + head_start) / rate)
    return min(times, default=None)


def _prospect(why: Why, queue: QueueStatus) -> str:
    if not queue["workers"] and (queue["task"] or queue["drained"]):
        return unserved([queue])[0] if queue["task"] else resume_advice([queue])
    if not why["workers"]:
        return f"No GPU worker is running. Start one with -Q {queue['lane']}."
    if why["never"]:
        return "None of the running workers can ever take it."
    if why["expected_start"] is None:
        return (
            "Its start depends on a load or a task whose length is not known, or on memory that others hold."
        )
    if why["expected_start"] < 0.1:
        return "It should start at once."
    return f"It should start in about {format_duration(why['expected_start'])}."
