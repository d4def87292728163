"""Any program that serves a model over HTTP."""

import math
import os
import time
from contextlib import ExitStack

from ...errors import ServerRefused
from ...hosting import Placement
from ..api import Api
from ..placeholders import fill
from ..spec import Spec
from .base import PROBE_SECONDS, Backend, Launch, Probe, by_index, share

_WRONG_REQUEST = (301, 302, 307, 308, 401, 403, 404, 405)
_ROUTE_WITHIN = 10.0  # some servers add their routes after they begin to listen


class Custom(Backend):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.title = os.path.basename(spec.program[0])
        self._refused_since = math.inf

    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        values = {
            "port": port,
            "gpus": len(place.devices),
            "concurrency": self.spec.concurrency,
            "share_of_card": share(place, lambda device: device.total),
            "share_of_free": share(place, lambda device: device.read().free - device.context),
        }
        self._refused_since = math.inf
        env = {name: filled for name, value in self.spec.env if (filled := fill(value, values)) != value}
        return Launch([], env | by_index(place), [fill(word, values) for word in self.spec.args])

    def probe(self, api: Api) -> Probe:
        try:
            api.read("GET", self.spec.ready, timeout=PROBE_SECONDS)
        except ServerRefused as error:
            now = time.monotonic()
            self._refused_since = (
                min(self._refused_since, now) if error.status in _WRONG_REQUEST else math.inf
            )
            if now - self._refused_since >= _ROUTE_WITHIN:
                return Probe("dead", f"{error}\nCheck ready= and api_key= of the server {self.spec.name!r}.")
            raise
        self._refused_since = math.inf
        return Probe()

    def unload(self, api: Api) -> None:
        raise NotImplementedError  # it is never attached


BACKEND = Custom
