"""Ollama."""

import json
import math
import os
import re
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ... import sizing
from ...errors import ServerError, ServerRefused, SizingError, suggest
from ...hosting import Placement
from ...local import wait_until
from ...sizing import llama
from ...sizing.result import DEFAULT_CONTEXT, LIBRARIES_SIZE
from ...units import GIB, MIB, format_size
from ..api import Api
from ..spec import Spec
from .base import PROBE_SECONDS, UNLOAD_SECONDS, Backend, Launch, Probe, Request, beyond_reservation

# An attached model is kept this long at a time, so it goes even if its worker's whole container is killed.
LEASE = 300
RENEW_EVERY = 60.0
_MARGIN = 1.1  # Ollama plans with larger buffers than llama.cpp, and spills if they don't fit
_NATIVE = ("/api/generate", "/api/chat", "/api/embed", "/api/embeddings")
_LIBRARY = "registry.ollama.ai/library/"
_DONE = re.compile(rb'"done": ?true|data: \[DONE\]')
_CRASH = re.compile(
    rb'"(?:error|message)": ?"([^"]*(?:runner has unexpectedly stopped|error reading llama-server'
    rb"|(?:runner|llama-server) process (?:has term|no longer)"
    rb'|error was encountered while running the model)[^"]*)'
)


class Ollama(Backend):
    title = "Ollama"
    program = ("ollama",)
    _renewed_at = float("inf")
    _route = "/api/generate"
    _own_context: int | None = None  # what a request that states none gets, if that is known

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._may_be_stuck: set[str] = set()  # URLs
        self._checking = threading.Lock()

    @property
    def _context(self) -> int:
        return self.spec.context or DEFAULT_CONTEXT

    def estimate(self) -> int:
        spec = self.spec
        tokens = self._context * spec.concurrency
        if spec.mode == "managed":
            weights, *others = self._blobs()
            size = sizing.estimate(weights, context=tokens).total + sum(
                each.stat().st_size for each in others
            )
            return round(size * _MARGIN)
        api = self.connect(spec.urls[0])
        listed = self._listed(api, "/api/tags")
        if _full(self.model) not in listed:
            raise SizingError(self._not_pulled(api, listed))
        info = api.post("/api/show", {"model": self.model}).get("model_info") or {}
        name = info.get("general.architecture", "")
        keys = {key.removeprefix(f"{name}."): value for key, value in info.items()}
        cache = sum(
            llama.block_cache(name, keys, n, {"attn_k"}, tokens, 2) for n in range(keys.get("block_count", 0))
        )
        working = cache + llama.compute_buffer(keys, tokens) + LIBRARIES_SIZE
        return round((int(listed[_full(self.model)]["size"]) + working) * _MARGIN)

    def _blobs(self) -> list[Path]:
        """The model's weights, and then any projector or adapter."""
        store = {**os.environ, **dict(self.spec.env)}.get("OLLAMA_MODELS") or "~/.ollama/models"
        manifests = Path(store).expanduser() / "manifests"
        found = {
            _full(":".join(str(path.relative_to(manifests)).rsplit("/", 1))): path
            for path in manifests.glob("*/*/*/*")
        }
        if _full(self.model) not in found:
            raise SizingError(
                f"Ollama has no model {self.model!r} in {manifests.parent}. {suggest(self.model, found)} "
                f"Run `ollama pull {self.model}`, or set OLLAMA_MODELS to the folder that has it."
            )
        layers = json.loads(found[_full(self.model)].read_text())["layers"]
        blobs = [
            manifests.parent / "blobs" / layer["digest"].replace(":", "-")
            for part in (".model", ".projector", ".adapter")
            for layer in layers
            if layer["mediaType"].endswith(part)
        ]
        if not blobs:
            raise SizingError(f'Ollama\'s {self.model!r} is not a GGUF model. State its size: vram="8GB".')
        return blobs

    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        env = {
            "OLLAMA_HOST": f"127.0.0.1:{port}",
            "OLLAMA_CONTEXT_LENGTH": str(self._context),
            "OLLAMA_NUM_PARALLEL": str(self.spec.concurrency),
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",  # another Ollama may be pulling into the same folder
            "OLLAMA_SCHED_SPREAD": str(int(len(place.devices) > 1)),
            "OLLAMA_VULKAN": "0",  # Vulkan sees every card, whichever the process is pinned to
        }
        if place.devices[0].is_gpu:
            # From 0.30 llama.cpp places the layers, and goes by its own variables.
            spare = beyond_reservation(place)
            env["OLLAMA_GPU_OVERHEAD"] = str(spare)
            env |= {"LLAMA_ARG_FIT": "on", "LLAMA_ARG_FIT_TARGET": str(math.ceil(spare / MIB))}
        return Launch(["serve"], env)

    def probe(self, api: Api) -> Probe:
        if self.spec.mode == "remote":
            listed = self._listed(api, "/api/tags")
            return Probe() if _full(self.model) in listed else Probe("dead", self._not_pulled(api, listed))
        # One that was unloaded comes back with the next request, into the same reservation.
        loaded = self._loaded(api)
        problem = self._misplaced(api, loaded) if loaded and self._renewed_at < float("inf") else ""
        return Probe("dead", problem) if problem else Probe()

    def load(self, api: Api) -> None:
        if _full(self.model) not in (listed := self._listed(api, "/api/tags")):
            raise ServerError(self._not_pulled(api, listed))
        shown = api.post("/api/show", {"model": self.model})
        if "completion" not in shown.get("capabilities", ["completion"]):
            self._route = "/api/embed"
        if stated := re.search(r"^num_ctx\s+(\d+)", shown.get("parameters", ""), re.M):
            self._own_context = int(stated[1])
        elif self.spec.mode == "managed":
            self._own_context = self._context
        if (loaded := self._loaded(api)) and self._misplaced(api, loaded):
            self.unload(api)  # a model that was put on the CPU stays there until then
        api.post(self._route, self._held({"model": self.model}), timeout=None)
        if not (loaded := self._loaded(api)):
            raise ServerError(f"{api.label} accepted {self.model!r}, but does not list it as loaded.")
        if problem := self._misplaced(api, loaded):
            raise ServerError(problem)
        self._renewed_at = time.monotonic()

    def renew(self, api: Api) -> None:
        if time.monotonic() - self._renewed_at >= RENEW_EVERY and self._loaded(api):
            self._renewed_at = time.monotonic()
            api.post(self._route, self._held({"model": self.model}), timeout=PROBE_SECONDS)

    def unload(self, api: Api) -> None:
        def gone() -> bool:
            if not self._loaded(api):
                return True
            # Answered at once, and lost if a load is under way.
            api.post("/api/generate", {"model": self.model, "keep_alive": 0})
            return False

        wait_until(gone, UNLOAD_SECONDS, f"{api.label} to unload {self.model}")

    def detach(self, api: Api) -> None:
        if _full(self._alias) in self._listed(api, "/api/tags"):
            with suppress(ServerRefused):
                api.ask("DELETE", "/api/delete", json={"model": self._alias})

    def prepare(self, api: Api, request: Request) -> None:
        """A request with another context, or none, would restart the model at another size."""
        native, remote = request.path in _NATIVE, self.spec.mode == "remote"
        if not (native or request.path.startswith("/v1/")) or (body := request.json()) is None:
            return
        if _full(str(body.setdefault("model", self.model))) != _full(self.model):
            if remote:
                return
            raise self.refuse_other_model(body["model"])
        self._unload_if_stuck(api)
        if remote and not self.spec.context:
            pass
        elif native:
            body = self._held(body)
        elif self._own_context != self._context:
            # OpenAI's routes can't state a context. A model derived with one shares the loaded weights.
            if _full(self._alias) not in self._listed(api, "/api/tags"):
                derived = {"model": self._alias, "from": self.model, "parameters": {"num_ctx": self._context}}
                api.post("/api/create", {**derived, "stream": False})
            body["model"] = self._alias
        request.replace(body)

    def heard(self, request: Request, ending: bytes) -> str:
        """Ollama outlives the process that runs its model, and reports that one's end under status 200."""
        request.answered |= bool(_DONE.search(ending))  # a client may hang up as soon as it has read this
        return crash[1].decode(errors="replace") if (crash := _CRASH.search(ending)) else ""

    def abandoned(self, api: Api, request: Request) -> None:
        if self._route == "/api/generate" and request.method == "POST":
            self._may_be_stuck.add(api.url)

    def _unload_if_stuck(self, api: Api) -> None:
        """Ollama can lose a model's slot for good when a reader hangs up (ollama/ollama#17131).

        It then looks healthy, but no request is answered until the model has been loaded anew.
        """
        with self._checking:
            if api.url not in self._may_be_stuck:
                return
            self._may_be_stuck.remove(api.url)
            if not (loaded := self._loaded(api)):
                return
            options = {"num_predict": 1, "num_ctx": loaded.get("context_length")}
            body = {"model": self.model, "prompt": ".", "stream": False, "options": options}
            try:
                api.post(self._route, self._held(body) if self.place else body, timeout=PROBE_SECONDS)
            except ServerError:
                with suppress(TimeoutError):  # it goes once the requests that it is still answering end
                    self.unload(api)

    @property
    def _alias(self) -> str:
        name = re.sub(r"[^a-z0-9_.-]", "-", _full(self.model))
        return f"celery-gpu/{name[-70:].lstrip('.-')}:{self._context}"

    def _held(self, body: dict[str, Any]) -> dict[str, Any]:
        """`body`, asking for the model as it was reserved."""
        options = dict(body.get("options") or {})
        if int(options.get("num_ctx") or 0) > self._context:
            raise ServerError(
                f"This request has num_ctx={options['num_ctx']}, but {self.spec.name} was declared for "
                f"{self._context} tokens. Raise its context=."
            )
        options["num_ctx"] = self._context
        if self.spec.mode == "remote":
            return {**body, "options": options}
        if self.place and not self.place.devices[0].is_gpu:
            options["num_gpu"] = 0
        return {**body, "options": options, "keep_alive": -1 if self.spec.mode == "managed" else LEASE}

    def _misplaced(self, api: Api, loaded: dict[str, Any]) -> str:
        place, size, on_gpu = self.place, loaded["size"], loaded.get("size_vram", 0)
        if not place or not place.devices[0].is_gpu:
            return ""
        simulated = place.devices[0].target == "cpu" and not on_gpu  # a real Ollama can't see those cards
        if on_gpu < size and not simulated and not self.spec.cpu_fallback:
            return (
                f"{api.label} put {format_size(size - on_gpu)} of {self.model}'s {format_size(size)} on the "
                "CPU, where it is far slower. Raise its vram=, lower its context=, or set cpu_fallback=True."
            )
        if on_gpu > (reserved := place.size * len(place.devices)):
            enough = on_gpu / len(place.devices) / GIB + 0.05
            return (
                f"{api.label} took {format_size(on_gpu)} for {self.model}, but {format_size(reserved)} is "
                f'reserved. Lower its context=, or set vram="{enough:.1f}GB".'
            )
        return ""

    def _listed(self, api: Api, path: str) -> dict[str, Any]:
        return {_full(each["name"]): each for each in api.get(path, timeout=PROBE_SECONDS)["models"] or ()}

    def _loaded(self, api: Api) -> dict[str, Any] | None:
        loaded = self._listed(api, "/api/ps")
        return loaded.get(_full(self.model)) or loaded.get(_full(self._alias))

    def _not_pulled(self, api: Api, listed: dict[str, Any]) -> str:
        return f"{self.no_such_model(api, listed)} Run `ollama pull {self.model}`."


def _full(name: str) -> str:
    """As Ollama compares names."""
    name = name.strip().lower().removeprefix(_LIBRARY).removeprefix("registry.ollama.ai/")
    name = name.removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


BACKEND = Ollama
