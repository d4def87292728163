"""vLLM."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress

from ... import sizing
from ...errors import ServerError, ServerRefused
from ...hosting import Placement
from ...local import wait_until
from ...sizing.result import DEFAULT_CONTEXT, KV_CACHE
from ...sizing.sources import Repository, parse_source
from ...units import GIB
from ..api import Api
from ..spec import Spec
from .base import FOREVER, PROBE_SECONDS, UNLOAD_SECONDS, Backend, Launch, Probe, Request, by_index, share

_GRAPHS = GIB  # CUDA graphs, and the largest batch that it profiles
# Repositories often hold the same weights in other formats too.
_FETCH = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(
    sys.argv[1], revision=sys.argv[2], ignore_patterns=["*/*", "consolidated*"],
    allow_patterns=["*.safetensors", "*.json", "*.model", "*.txt", "*.jinja"],
)
"""
_REQUESTS = re.compile(rb"^vllm:num_requests_(?:running|waiting)(?:\{.*\})? (\S+)", re.M)
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')


class Vllm(Backend):
    title = "vLLM"
    program = ("vllm",)
    _woken = False

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._sleepless: set[Api] = set()  # those without the routes for it

    def estimate(self) -> int:
        one = sizing.estimate(self.spec.model, context=self.spec.context)
        return one.total + one.parts.get(KV_CACHE, 0) * (self.spec.concurrency - 1) + _GRAPHS

    def fetch(self) -> None:
        """In a process with the server's own environment, which names its cache and its token."""
        spec, source = self.spec, parse_source(self.spec.model)
        own_way = any(word.startswith(("--download-dir", "--load-format")) for word in spec.args)
        if isinstance(source, Repository) and not own_way:
            command = [sys.executable, "-c", _FETCH, source.id, source.revision]
            done = subprocess.run(command, env=os.environ | dict(spec.env), capture_output=True, text=True)
            if done.returncode:
                raise ServerError(done.stderr.strip().rpartition("\n")[2])

    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        spec, devices = self.spec, place.devices
        env = by_index(place)
        source = parse_source(spec.model)
        arguments = ["serve", source.id if isinstance(source, Repository) else str(source)]
        if isinstance(source, Repository) and source.revision != "main":
            arguments += ["--revision", source.revision]
        arguments += ["--served-model-name", spec.model, "--host", "127.0.0.1", "--port", str(port)]
        arguments += ["--gpu-memory-utilization", share(place, lambda device: device.total)]
        arguments += ["--tensor-parallel-size", str(len(devices)), "--max-num-seqs", str(spec.concurrency)]
        arguments += ["--max-model-len", str(spec.context or self._usual_context())]
        if spec.sleep:
            arguments.append("--enable-sleep-mode")
            env["VLLM_SERVER_DEV_MODE"] = "1"
        if spec.api_key:
            env["VLLM_API_KEY"] = spec.api_key
        return Launch(arguments, env)

    def _usual_context(self) -> int:
        """It refuses more than the model's own."""
        with suppress(sizing.SizingError):
            return sizing.estimate(self.spec.model).context or DEFAULT_CONTEXT
        return DEFAULT_CONTEXT

    def probe(self, api: Api) -> Probe:
        try:
            api.read("GET", "/health", timeout=PROBE_SECONDS)
        except ServerRefused as error:
            if error.status in (500, 503):
                return Probe("dead", f"The engine of {api.label} has died.")
            raise
        if self.spec.mode != "managed":
            names = [each["id"] for each in api.get("/v1/models", timeout=PROBE_SECONDS)["data"]]
            self.model = self.model or names[0]
            if self.model not in names:
                return Probe("dead", self.no_such_model(api, names))
        if self._is_asleep(api):  # /health says nothing of that, and a request could crash it
            if self._woken or self.spec.mode == "remote":
                return Probe("dead", f"{api.label} was put to sleep by somebody else.")
            return Probe("idle", "asleep")
        return Probe(requests=self._requests(api))

    def load(self, api: Api) -> None:
        if self.spec.sleep and api in self._sleepless:
            raise ServerError(
                f"{api.label} can't sleep. Start it with --enable-sleep-mode and VLLM_SERVER_DEV_MODE=1, "
                "or remove sleep=True."
            )
        self.wake(api)

    def unload(self, api: Api) -> None:
        if not self._is_asleep(api) and api not in self._sleepless:
            self.sleep(api)

    def heard(self, request: Request, ending: bytes) -> str:
        """A sleep, a pause or a shutdown ends the answers under way as if they were whole."""
        return "it aborted the request" if _ABORTED.search(ending) else ""

    def sleep(self, api: Api) -> None:
        # Sleep during a request can crash it, and a revoked task's takes a moment to stop.
        wait_until(lambda: not self._requests(api), UNLOAD_SECONDS, f"the requests of {api.label} to end")
        self._woken = False
        api.read("POST", "/sleep", params={"level": 1}, timeout=None)  # level 2 would lose the weights
        wait_until(lambda: self._is_asleep(api), UNLOAD_SECONDS, f"{api.label} to sleep")

    def wake(self, api: Api) -> None:
        if self._is_asleep(api):
            api.read("POST", "/wake_up", timeout=None)
            wait_until(lambda: not self._is_asleep(api), FOREVER)
        self._woken = True

    def _is_asleep(self, api: Api) -> bool:
        try:
            return (
                api not in self._sleepless and api.get("/is_sleeping", timeout=PROBE_SECONDS)["is_sleeping"]
            )
        except ServerRefused as error:
            if error.status != 404:
                raise
            self._sleepless.add(api)
            return False

    def _requests(self, api: Api) -> int:
        with suppress(ServerRefused):
            metrics = api.read("GET", "/metrics", timeout=PROBE_SECONDS)
            return round(sum(map(float, _REQUESTS.findall(metrics))))
        return 0


BACKEND = Vllm
