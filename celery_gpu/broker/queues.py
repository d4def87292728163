"""The queues that hold tasks, and who takes from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict
from urllib.parse import unquote

from ..core.lanes import Lanes, queue_name
from ..models.registry import known_names
from ..units import format_some
from . import aside, notices
from .base import Admin
from .notices import Profile

SILENCE = 5.0  # a live worker renews its lease more often than this


class QueueStatus(TypedDict):
    name: str
    lane: str
    model: str  # empty for a bare lane
    task: str | None  # if it holds only this task's messages, set aside by a worker that lacks it
    depth: int
    projects: dict[str, int]  # the depths of the ten largest, if any task has one; "" is for those without
    workers: list[str]  # that take from it
    drained: list[str]  # workers that would take from it, once resumed
    oldest_wait: float | None  # None on RabbitMQ, and for tasks from senders without the plugin
    reasons: list[str]  # the workers', each once


def profiles_by_id(admin: Admin) -> dict[str, Profile]:
    """Workers that share a node name get their tags added to it."""
    found = notices.sound(notices.WORKER, admin.notices(notices.WORKER))
    profiles = {worker: Profile.from_json(notice) for worker, notice in found.items()}
    if len({each.hostname for each in profiles.values()}) == len(profiles):
        return profiles
    # A notice outlives a killed worker, whose successor has its name, and a lost lease, after which its
    # worker has a new id.
    silences, live = admin.peek.silences(), dict[tuple[str, str], str]()
    for worker in sorted(profiles, key=lambda worker: silences.get(worker, 0.0)):
        name, tag = profiles[worker].hostname, profiles[worker].tag
        if silences.get(worker, 0.0) < SILENCE or all(name != other for other, _ in live):
            live.setdefault((name, tag), worker)
    counts = Counter(name for name, _ in live)
    return {
        worker: replace(
            profiles[worker], hostname=notices.tagged(name, tag) if tag and counts[name] > 1 else name
        )
        for (name, tag), worker in live.items()
    }


def read_profiles(admin: Admin) -> list[Profile]:
    return list(profiles_by_id(admin).values())


def read_queues(
    admin: Admin, lanes: Lanes, profiles: Sequence[Profile], most_projects: int | None = 10
) -> list[QueueStatus]:
    """The queues that hold messages, best lane first, and which of the workers take from each."""
    models = ["", *known_names()]
    names = admin.find_queues() | {queue_name(lane, model) for lane in lanes for model in models}
    queues: list[QueueStatus] = []
    for name, depths in admin.project_depths(names).items():
        lane, _, rest = name.partition(".")
        task, model = aside.split(rest)
        takers = {
            p.hostname
            for p in profiles
            if (p.takes(lane, model) if model else p.selection.serves(lane, ""))
            and (not task or task in p.tasks or task == aside.UNREADABLE)
        }
        largest = Counter(depths).most_common(most_projects) if any(depths) else []
        queues.append(
            {
                "name": name,
                "lane": lane,
                "model": model,
                "task": task or None,
                "depth": sum(depths.values()),
                "projects": {unquote(label): depth for label, depth in largest},
                "workers": sorted(takers),
                "drained": sorted({p.hostname for p in profiles if p.would_take(lane, model)}),
                "oldest_wait": None,
                "reasons": [],
            }
        )
    return sorted(queues, key=lambda queue: (list(lanes).index(queue["lane"]), queue["name"]))


def unserved(queues: Sequence[QueueStatus]) -> list[str]:
    """A line for each lane that has tasks which no worker takes."""
    stranded = [queue for queue in queues if not (queue["workers"] or queue["task"])]
    lines = [
        f"No worker that takes from {aside.home(queue['name'])} has the task {queue['task']}. Start one that "
        "does: if no worker has it within gpu_unknown_task_wait, its messages fail."
        for queue in queues
        if queue["task"] and not queue["workers"]
    ]
    for lane, is_drained in dict.fromkeys((queue["lane"], bool(queue["drained"])) for queue in stranded):
        own = [queue for queue in stranded if (queue["lane"], bool(queue["drained"])) == (lane, is_drained)]
        own.sort(key=lambda queue: -queue["depth"])
        count, names = sum(queue["depth"] for queue in own), format_some([queue["name"] for queue in own], 5)
        start = f"Start one with -Q {lane} that has the model and the memory for it."
        lines.append(
            f"The lane {lane} has {count} task{'s' * (count != 1)} and no worker for {names}. "
            + (resume_advice(own) or " ".join([*own[0]["reasons"][:1], start]))
        )
    return lines


def resume_advice(queues: Sequence[QueueStatus]) -> str:
    """Empty unless a drain is what keeps workers from these queues."""
    names = sorted({name for queue in queues for name in queue["drained"]})
    return (
        f"A drain keeps {format_some(names, 3)} from this work, and `celery gpu resume` ends it."
        if names
        else ""
    )
