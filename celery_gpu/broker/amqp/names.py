"""What the plugin keeps in RabbitMQ besides the lanes' queues."""

import zlib
from typing import Any

from ...core.projects import Projects
from .. import aside

NEWS = "celery_gpu.news"  # a direct exchange, with these two routing keys
TO_WORKERS, NEW_QUEUES = "workers", "queues"

CATALOGUE = "celery_gpu.queues"
DUE = "celery_gpu.due"  # where delays end; its consumers are the workers
DEAD = "celery_gpu.dead"
ACKED = "celery_gpu.acked"  # JSON lists of the keys of messages that workers have acked
STARTED = "celery_gpu.started"  # and of those with acks_late=False that are running
REVOKED = "celery_gpu.revoked"
INBOX = "celery_gpu.inbox."
LOADING = "celery_gpu.loading."
FRONT = "celery_gpu.front."  # messages that were put back changed, and go before the rest of their queue
DELAY = "celery_gpu.delay."  # and the milliseconds that it holds a message
DELAYS = [16 * 4**power for power in range(12)]  # up to 18 hours
BUCKETS = 32  # queues for the projects that gpu_projects doesn't name, for each lane and model

# Headers, which tasks never see.
COPY = "gpu_copy"  # its key, which differs for each message, unlike the task's id
REDELIVERED = "gpu_redelivered"
PARKED = "gpu_parked"  # JSON: the queue, when it is due there, and its key then
LETTER = "gpu_dead_letter"

KEPT: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": -1}


def lane_queue(name: str) -> str:
    return name.removeprefix(FRONT)


def waits_as(project: str, named: Projects) -> str:
    return project if not project or project in named else f"#{zlib.crc32(project.encode()) % BUCKETS}"


def project_queue(queue: str, project: str, named: Projects) -> str:
    """`batch.@acme@sdxl` for `batch.sdxl`, unless that name would be too long."""
    lane, _, model = queue.partition(".")
    name = f"{lane}.@{waits_as(project, named)}@{model}"
    return name if project and model and len(name.encode()) <= aside.LONGEST else queue


def split_project(name: str) -> tuple[str, str]:
    """The reverse: the lane's queue, and the label."""
    lane, _, rest = name.partition(".")
    if not rest.startswith("@"):
        return name, ""
    label, _, model = rest[1:].partition("@")
    return f"{lane}.{model}", label


def shared_queue(name: str) -> str:
    """The lane's queue that any of RabbitMQ's is a part of."""
    return split_project(lane_queue(name))[0]


def expiration(seconds: float) -> str:
    """RabbitMQ takes ten years at most."""
    return str(min(int(seconds * 1000), 315_360_000_000))


def stand_in(name: str) -> str:
    """Another queue that will do, if less well."""
    if name.startswith(DELAY):
        return f"{DELAY}{int(name.removeprefix(DELAY)) * 3 // 4}"
    return lane_queue(name)


def arguments(app: Any, name: str) -> dict[str, Any]:
    """Of one of the plugin's durable queues. A lane's follow the app's settings."""
    if name.startswith(DELAY):
        return KEPT | {
            "x-message-ttl": int(name.removeprefix(DELAY)),
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": DUE,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
    # A classic front would mark all of its tasks redelivered at each restart, and each would be charged.
    if name.startswith(FRONT):
        return {"x-queue-type": "quorum"}  # with no delivery limit, returns would go to the back
    if name in (ACKED, STARTED):
        return {"x-queue-type": "classic", "x-max-length": 4000, "x-max-length-bytes": 1 << 20}
    if name == REVOKED:
        return {"x-queue-type": "classic", "x-max-length": 100_000}
    if name in (DUE, DEAD):
        return KEPT
    # Celery's table of queues belongs to its own thread, so nothing is added to it here.
    queues, name = app.amqp.queues, shared_queue(name)
    if name in queues:
        return dict(queues[name].queue_arguments or {})
    found = dict(queues.new_missing(name).queue_arguments or {})
    return found if queues.max_priority is None else {"x-max-priority": queues.max_priority} | found
