"""ComfyUI."""

import json
import sys
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from ...errors import ServerError
from ...hosting import Placement
from ...local import wait_until
from ...units import GIB, MIB
from ..api import Api
from ..client import ComfyUI, queued_jobs
from .base import PROBE_SECONDS, UNLOAD_SECONDS, Backend, Launch, Probe, Request, beyond_reservation

_STATIC = "--disable-dynamic-vram"  # older versions refuse it
_LEFT_OVER = 256 * MIB  # PyTorch's workspaces, which no unload frees


class Comfy(Backend):
    title = "ComfyUI"
    program = (sys.executable,)
    client = ComfyUI

    def launch(self, port: int, place: Placement, cleanup: ExitStack) -> Launch:
        path = Path(self.spec.path).expanduser()
        if not (main := path if path.is_file() else path / "main.py").is_file():
            raise ServerError(f"There is no {main}. Set path= of {self.spec.name!r} to ComfyUI's folder.")
        arguments = [str(main), "--listen", "127.0.0.1", "--port", str(port), "--disable-auto-launch"]
        if not place.devices[0].is_gpu:
            return Launch([*arguments, "--cpu"], {})
        # Its dynamic VRAM counts --reserve-vram from the whole card, and so takes too much of a shared one.
        flags = main.parent / "comfy/cli_args.py"
        if flags.is_file() and _STATIC.encode() in flags.read_bytes():
            arguments.append(_STATIC)
        return Launch([*arguments, "--reserve-vram", f"{beyond_reservation(place) / GIB:.3f}"], {})

    def probe(self, api: Api) -> Probe:
        return Probe(requests=sum(map(len, queued_jobs(api, timeout=PROBE_SECONDS))))

    def unload(self, api: Api) -> None:
        def freed() -> bool:
            gpus = [each for each in api.get("/system_stats")["devices"] if each.get("type") != "cpu"]
            return all(each["torch_vram_total"] <= _LEFT_OVER for each in gpus)

        api.read("POST", "/free", json={"unload_models": True, "free_memory": True})  # only sets flags
        wait_until(freed, UNLOAD_SECONDS, f"{api.label} to free its memory")

    def prepare(self, api: Api, request: Request) -> None:
        """The job is named here, so that it can be stopped even if the answer never comes."""
        if _submits(request) and (body := request.json()) is not None:
            request.jobs.append(str(body.setdefault("prompt_id", str(uuid.uuid4()))))
            request.replace(body)

    def heard(self, request: Request, ending: bytes) -> str:
        if _submits(request):  # older versions choose the name themselves
            with suppress(ValueError, KeyError):
                request.jobs.append(json.loads(ending)["prompt_id"])
        return ""

    def cancel(self, api: Api, jobs: list[str]) -> None:
        api.read("POST", "/queue", json={"delete": jobs})
        # Older versions ignore the id and stop whatever runs.
        for job in set(jobs) & set(queued_jobs(api)[0]):
            api.read("POST", "/interrupt", json={"prompt_id": job})


def _submits(request: Request) -> bool:
    return request.method == "POST" and request.path in ("/prompt", "/api/prompt")


BACKEND = Comfy
