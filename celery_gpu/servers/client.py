"""What a task gets as its model."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ..errors import ServerError, ServerLost

if TYPE_CHECKING:
    from .api import Api

type Json = Mapping[str, Any]


class Server:
    """`url` works with any HTTP client until the task ends. `model` is the name to put in requests."""

    def __init__(self, api: Api, model: str, api_key: str) -> None:
        self.url, self.model = api.url, model
        self.api_key = api_key or "none"  # OpenAI's client insists on one
        self._api = api

    def get(self, path: str) -> Any:
        return self._api.get(path)

    def post(self, path: str, body: Json) -> Any:
        """The server's JSON answer. `body` gets this server's model if it names none."""
        return self._api.post(path, self._with_model(body))

    def stream(self, path: str, body: Json) -> Iterator[Any]:
        """Each JSON event of a streamed answer, whether server-sent or one to a line."""
        with self._api.open("POST", path, json={**self._with_model(body), "stream": True}) as response:
            for line in _lines(response.iter_bytes()):
                line = line.removeprefix(b"data:").strip()
                if line.startswith(b"error:"):
                    raise ServerError(
                        f"{self._api.label} failed in mid-answer: {line.decode(errors='replace')}"
                    )
                if line.startswith(b"{"):
                    event = self._api.parse(line)
                    if event.get("error"):  # too late for the status to say so
                        raise ServerError(f"{self._api.label} failed in mid-answer: {event['error']}")
                    yield event

    def chat(self, messages: str | Sequence[Json], **options: Any) -> Iterator[str]:
        """The answer's text as it comes. `options` are those of OpenAI's API, such as `max_tokens`."""
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        finished = False
        for event in self.stream("/v1/chat/completions", {"messages": listed, **options}):
            for choice in event.get("choices", ())[:1]:
                finished |= bool(choice.get("finish_reason"))
                if text := choice["delta"].get("content"):
                    yield text
        if not finished:  # all that Ollama shows of a crash on this route
            raise ServerLost(f"{self._api.label} stopped in mid-answer.")

    def _with_model(self, body: Json) -> Json:
        return {"model": self.model, **body} if self.model else body


def _lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """httpx's own would also split at U+2028, which models do write."""
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n")
        yield from whole
    yield rest


class ComfyUI(Server):
    """If the task fails or is revoked, the jobs that it submitted are stopped."""

    def run(self, workflow: Json) -> dict[str, Any]:
        """The outputs of `workflow`, by node, once it has run."""
        return self.wait(self.submit(workflow))

    def submit(self, workflow: Json) -> str:
        if not isinstance(workflow, Mapping) or isinstance(workflow.get("nodes"), list):
            raise ServerError("ComfyUI runs a workflow as a dict in its API format: File > Export (API).")
        answer = self._api.post("/prompt", {"prompt": workflow})
        if answer.get("node_errors"):  # it would run the valid outputs, and report success
            raise ServerError(f"{self._api.label} refused part of the workflow: {answer['node_errors']}")
        return str(answer["prompt_id"])

    def wait(self, job: str) -> dict[str, Any]:
        pause = 0.01
        while True:
            # The history is empty for unfinished and unknown jobs alike, so the queue is read first.
            queued = any(job in ids for ids in queued_jobs(self._api))
            if record := self._api.get(f"/history/{quote(job, safe='')}").get(job):
                break
            if not queued:
                raise ServerLost(f"{self._api.label} has no job {job}: it was restarted, or the job deleted.")
            time.sleep(pause)
            pause = min(1.5 * pause, 0.25)
        if record["status"]["status_str"] != "success":
            cause = dict(record["status"]["messages"]).get("execution_error")
            if not cause:
                raise ServerError(f"{self._api.label} interrupted the job {job}.")
            raise ServerError(
                f"{self._api.label} failed at node {cause.get('node_id')} ({cause.get('node_type')}): "
                f"{cause.get('exception_type')}: {str(cause.get('exception_message')).strip()}"
            )
        outputs: dict[str, Any] = record["outputs"]
        return outputs

    def files(self, outputs: Json) -> dict[str, bytes]:
        """The content of each file in `outputs`, by its subfolder and name."""
        groups = (group for node in outputs.values() for group in node.values() if isinstance(group, list))
        files = (each for group in groups for each in group if isinstance(each, dict) and "filename" in each)
        return {
            f"{each.get('subfolder', '')}/{each['filename']}".lstrip("/"): self.fetch(each) for each in files
        }

    def fetch(self, file: Json) -> bytes:
        """`file` is an entry of the outputs, such as `outputs["9"]["images"][0]`."""
        where = {key: file[key] for key in ("filename", "subfolder", "type") if key in file}
        return self._api.read("GET", "/view", params=where)


def queued_jobs(api: Api, **options: Any) -> tuple[list[str], list[str]]:
    """The ids of ComfyUI's running jobs, and of its waiting ones."""
    queue = api.get("/queue", **options)
    return [job[1] for job in queue["queue_running"]], [job[1] for job in queue["queue_pending"]]
