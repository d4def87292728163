"""The queues that hold tasks, and who takes from them."""

from collections.abc import Sequence
from typing import TypedDict

from ..core.lanes import Lanes, queue_name
from ..models.model import known_names
from . import notices
from .base import Admin
from .notices import Profile


class QueueStatus(TypedDict):
    name: str
    lane: str
    model: str  # empty for a bare lane
    depth: int
    workers: list[str]  # that take from it
    oldest_wait: float | None  # None on RabbitMQ, and for tasks from senders without the plugin
    reasons: list[str]  # the workers', each once


def profiles_by_id(admin: Admin) -> dict[str, Profile]:
    return {worker: Profile.from_json(notice) for worker, notice in admin.notices(notices.WORKER).items()}


def read_profiles(admin: Admin) -> list[Profile]:
    return list(profiles_by_id(admin).values())


def read_queues(admin: Admin, lanes: Lanes, profiles: Sequence[Profile]) -> list[QueueStatus]:
    """The queues that hold messages, best lane first, and which of the workers take from each."""
    models = ["", *known_names()]
    names = admin.find_queues() | {queue_name(lane, model) for lane in lanes for model in models}
    queues: list[QueueStatus] = []
    for name, depth in admin.depths(names).items():
        lane, _, model = name.partition(".")
        if depth:
            takers = {
                p.hostname
                for p in profiles
                if (p.takes(lane, model) if model else p.selection.serves(lane, ""))
            }
            queues.append(
                {
                    "name": name,
                    "lane": lane,
                    "model": model,
                    "depth": depth,
                    "workers": sorted(takers),
                    "oldest_wait": None,
                    "reasons": [],
                }
            )
    return sorted(queues, key=lambda queue: (list(lanes).index(queue["lane"]), queue["name"]))


def unserved(queues: Sequence[QueueStatus]) -> list[str]:
    """A line for each lane that has tasks which no worker takes."""
    stranded = [queue for queue in queues if not queue["workers"]]
    lines = []
    for lane in dict.fromkeys(queue["lane"] for queue in stranded):
        own = [queue for queue in stranded if queue["lane"] == lane]
        count = sum(queue["depth"] for queue in own)
        names = ", ".join(queue["name"] for queue in own[:5]) + (", ..." if len(own) > 5 else "")
        lines.append(
            f"The lane {lane} has {count} task{'s' * (count != 1)} and no worker for {names}. "
            f"Start one with -Q {lane} that has the model and the memory for it."
        )
    return lines
