"""What the shared machinery asks of each kind of server."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from ...devices.base import Device
from ...errors import ServerError, suggest
from ...hosting import Placement
from ..api import Api
from ..client import Server
from ..spec import Spec

PROBE_SECONDS = 3.0
UNLOAD_SECONDS = 60.0
FOREVER = float("inf")  # the worker enforces load_timeout


class Probe(NamedTuple):
    state: Literal["idle", "loading", "dead"] = "idle"
    detail: str = ""
    requests: int = 0  # under way, from anybody, where the server says


class Launch(NamedTuple):
    arguments: list[str]
    env: dict[str, str]
    own_args: list[str] | None = None  # the user's, if they need changing


@dataclass
class Request:
    """A task's request, which a kind may change on its way."""

    method: str
    path: str
    body: bytes
    jobs: list[str] = field(default_factory=list)  # the task's work that outlives its requests
    answered: bool = False  # to the end

    def json(self) -> dict[str, Any] | None:
        try:
            value = json.loads(self.body)
        except ValueError:
            return None  # the server says what is wrong with it
        return value if isinstance(value, dict) else None

    def replace(self, value: dict[str, Any]) -> None:
        self.body = json.dumps(value).encode()


class Backend(ABC):
    title: str
    program: ClassVar[tuple[str, ...]]
    client: ClassVar[type[Server]] = Server

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.model = spec.model
        self.place: Placement | None = None  # none in a guard, or for an estimate

    def connect(self, url: str) -> Api:
        return Api(url, f"{self.title} at {url}", self.spec.api_key)

    def estimate(self) -> int:
        raise NotImplementedError

    def fetch(self) -> None:
        """Download what a managed server would otherwise download as it starts."""
        raise NotImplementedError

    @abstractmethod
    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        """How to start it on loopback, inside its reservation. `cleanup` runs once it has gone."""

    @abstractmethod
    def probe(self, api: Api) -> Probe:
        """Never wakes or loads a model. Raises ServerError when there is no good answer."""

    def load(self, api: Api) -> None:
        """Return once the model is ready."""
        return

    @abstractmethod
    def unload(self, api: Api) -> None:
        """Return once an attached server shows that the memory is free."""

    def renew(self, api: Api) -> None:
        """Called after each good probe of an attached server."""
        return

    def detach(self, api: Api) -> None:
        """Remove whatever was left on a server for this model's tasks."""
        return

    def prepare(self, api: Api, request: Request) -> None:
        """Change a task's request, or raise ServerError to refuse it."""
        return

    def heard(self, request: Request, ending: bytes) -> str:
        """Sees the end of each answer so far. Returns what it says of a crash, if anything."""
        return ""

    def abandoned(self, api: Api, request: Request) -> None:
        """The request's connection has been closed in mid-answer."""
        return

    def cancel(self, api: Api, jobs: list[str]) -> None:
        """Stop what a task began, where closing its connections doesn't."""
        return

    def should_move(self) -> bool:
        """Whether it holds borrowed memory that is wanted back, and must be started again."""
        return False

    def sleep(self, api: Api) -> None:
        raise NotImplementedError

    def wake(self, api: Api) -> None:
        raise NotImplementedError

    def no_such_model(self, api: Api, names: Iterable[str]) -> str:
        return f"{api.label} has no model {self.model!r}. {suggest(self.model, names)}"

    def refuse_other_model(self, other: object) -> ServerError:
        return ServerError(
            f"This task's server holds {self.model!r}, and loading {other!r} would go past its reservation. "
            "Send server.model, or declare the other model too."
        )


def beyond_reservation(place: Placement) -> int:
    """How much of the free memory is not this server's to take."""
    return max(0, min(device.read().free for device in place.devices) - place.size)


def share(place: Placement, whole: Callable[[Device], int]) -> str:
    """The reservation, less the CUDA context, as a fraction of `whole` on each of its devices."""
    least = min((place.size - each.context) / max(1, whole(each)) for each in place.devices)
    return f"{math.floor(min(1.0, least) * 10**4) / 10**4:.4f}"


def by_index(place: Placement) -> dict[str, str]:
    """Pins a server that may reject UUIDs."""
    if not all(each.vendor == "nvidia" and each.uuid.startswith("GPU-") for each in place.devices):
        return {}
    indexes = ",".join(str(device.index) for device in place.devices)
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indexes}
