"""llama.cpp's `llama-server`."""

import logging
import time
from contextlib import ExitStack, suppress
from typing import Any

import psutil

from ... import sizing
from ...devices import env_for
from ...errors import DeviceError, ServerError, ServerRefused
from ...hosting import Placement
from ...ledger import Ledger
from ...local import wait_until
from ...sizing.result import DEFAULT_CONTEXT
from ...sizing.sources import Repository, parse_source
from ..api import Api
from .base import PROBE_SECONDS, UNLOAD_SECONDS, Backend, Launch, Probe, Request

logger = logging.getLogger(__name__)

_ALL_LAYERS = 9999
_LOAD_TRIES = 3
_STALE_STOP_SECONDS = 0.25
_RUNNING = ("loaded", "sleeping")
_DOWNLOADING = ("downloading", "downloaded")  # the second until the router has listed the files


class LlamaCpp(Backend):
    title = "llama.cpp"
    program = ("llama-server",)
    _borrowed: Ledger | None = None
    _router = False

    @property
    def _tokens(self) -> int:
        """Its slots divide the context among them."""
        return (self.spec.context or DEFAULT_CONTEXT) * self.spec.concurrency

    def estimate(self) -> int:
        return sizing.estimate(self.spec.path, context=self._tokens).total

    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        spec, layers = self.spec, _ALL_LAYERS
        env: dict[str, str] = {}
        if not place.devices[0].is_gpu:
            layers, env = self._borrow(place, cleanup) if spec.cpu_fallback else (0, {})
        arguments = [*self._source(), "--alias", spec.model, "--host", "127.0.0.1", "--port", str(port)]
        arguments += ["--ctx-size", str(self._tokens), "--parallel", str(spec.concurrency)]
        arguments += [
            "--n-gpu-layers",
            str(layers),
            "--fit",
            "off",
            *(() if layers else ("--device", "none")),
        ]
        return Launch(arguments, env | ({"LLAMA_API_KEY": spec.api_key} if spec.api_key else {}))

    def _source(self) -> list[str]:
        found = sizing.locate(self.spec.path)
        if found.weight_files:
            return ["--model", str(found.weight_files[0])]
        if isinstance(source := parse_source(self.spec.path), Repository):
            if source.choice.lower().endswith(".gguf"):
                return ["--hf-repo", source.id, "--hf-file", source.choice]
            return ["--hf-repo", f"{source.id}:{source.choice}".rstrip(":")]
        return ["--model", str(source)]

    def _borrow(self, place: Placement, cleanup: ExitStack) -> tuple[int, dict[str, str]]:
        """As many layers as fit on the GPU with the most room, reserved until somebody waits for it."""
        settings, rooms = place.settings, {}
        for gpu in place.gpus:
            with suppress(DeviceError):
                ledger = Ledger(settings.ledger_dir, gpu, settings.vram_budget)
                usage = ledger.usage()
                rooms[ledger] = 0 if usage.waiters else usage.room - gpu.context
        for ledger in sorted(rooms, key=rooms.__getitem__, reverse=True):
            estimate, gpu = sizing.estimate(self.spec.path, context=self._tokens), ledger.device
            layers = estimate.layers_that_fit(rooms[ledger])
            size = estimate.with_layers(layers) + gpu.context
            label = f"{self.spec.name} ({layers} layers)"
            if layers and (reservation := ledger.reserve(size, label, evictable=True)):
                cleanup.callback(reservation.release)
                cleanup.callback(setattr, self, "_borrowed", None)
                reservation.update(children=True)
                self._borrowed, self._reservation = ledger, reservation
                logger.info(
                    "%s has %d of %d layers on %s.", self.spec.name, layers, len(estimate.layers), gpu.label
                )
                return layers, env_for([gpu])
        return 0, {}

    def should_move(self) -> bool:
        with suppress(DeviceError):
            if (ledger := self._borrowed) and ledger.has_waiters():
                usage = ledger.usage()
                return any(each.size > usage.room and not each.stalled for each in usage.waiters)
        return False

    def probe(self, api: Api) -> Probe:
        """Not /slots, which wakes a sleeping model."""
        try:
            api.get("/health", timeout=PROBE_SECONDS)
        except ServerRefused as error:
            if error.status == 503:
                return Probe("loading")
            raise
        if self.spec.mode == "managed":
            return Probe()
        models = self._models(api)
        if not any("status" in each for each in models.values()):  # only a router's have one
            self.model = self.model or next(iter(models), "")
            return Probe()
        if self.model not in models:
            return Probe("dead", f"{self.no_such_model(api, models)} Give it as model=.")
        status = models[self.model]["status"]
        if status["value"] in _DOWNLOADING:
            return Probe("loading")
        if status["value"] == "loading":  # before its own load, `load` does the waiting
            return Probe("loading" if self._router or self.spec.mode == "remote" else "idle")
        if self._router and status["value"] not in _RUNNING:
            return Probe("dead", self._ended(api, status))
        if status["value"] in _RUNNING:
            try:
                api.get("/props", params={"model": self.model, "autoload": "false"}, timeout=PROBE_SECONDS)
            except ServerRefused as error:
                if error.status >= 500:
                    return Probe("dead", f"The process of {self.model!r} has crashed. {error}")
        return Probe()

    def load(self, api: Api) -> None:
        if self._borrowed:
            self._reservation.settle()
        if self.spec.mode == "managed":
            return
        if not (status := self._status(api)):
            logger.warning("%s is not a router, so %s can't be unloaded.", api.label, self.spec.name)
            return
        # An unload that came after a crash stops the next load instead, even just after it has ended.
        settle = _STALE_STOP_SECONDS if status.get("failed") else 0
        for _ in range(_LOAD_TRIES):
            if status["value"] == "unloaded":
                api.post("/models/load", {"model": self.model})  # succeeds at once, even for a corrupt file
            if (status := self._await_load(api))["value"] in _RUNNING:
                time.sleep(settle)
                status = self._await_load(api)
            if status["value"] in _RUNNING or status.get("failed"):
                break
        if status["value"] not in _RUNNING:
            raise ServerError(self._ended(api, status))
        self._router = True

    def _await_load(self, api: Api) -> dict[str, Any]:
        while True:
            with suppress(TimeoutError):
                wait_until(lambda: self._status(api)["value"] != "loading", 1)
            if (status := self._status(api))["value"] != "loading":
                return status
            if _has_exited(status.get("args")):
                self.unload(api)  # which makes the router notice

    def unload(self, api: Api) -> None:
        def gone() -> bool:
            return bool(self._status(api).get("value", "unloaded") == "unloaded")

        if not gone():
            api.post("/models/unload", {"model": self.model})
            wait_until(gone, UNLOAD_SECONDS, f"{api.label} to unload {self.model}")

    def prepare(self, api: Api, request: Request) -> None:
        if self._router and (body := request.json()) is not None:
            if body.setdefault("model", self.model) != self.model:
                raise self.refuse_other_model(body["model"])
            request.replace(body)

    def _models(self, api: Api) -> dict[str, Any]:
        listed = api.get("/v1/models", timeout=PROBE_SECONDS)["data"]
        return {name: each for each in listed for name in (each["id"], *each.get("aliases", ()))}

    def _status(self, api: Api) -> dict[str, Any]:
        return dict(self._models(api).get(self.model, {}).get("status", {}))

    def _ended(self, api: Api, status: dict[str, Any]) -> str:
        if not status.get("failed"):
            return f"{api.label} has unloaded {self.model!r}."
        return f"{api.label} can't run {self.model!r}: it exited with {status.get('exit_code')}. See its log."


def _has_exited(command: list[str] | None) -> bool:
    """A router can miss its child's exit, and say "loading" for ever. False if it is out of sight."""
    seen = (process.info for process in psutil.process_iter(["exe", "cmdline"]))
    family = [each["cmdline"] or [] for each in seen if command and each["exe"] == command[0]]
    return command not in family and any({"-m", "--model"}.isdisjoint(each) for each in family)


BACKEND = LlamaCpp
