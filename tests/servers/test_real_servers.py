"""conda-forge's CPU builds of llama.cpp and Ollama. Their memory is reserved on a simulated card."""

import contextlib
import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest
from celery.exceptions import TaskRevokedError

from celery_gpu import ServerError, stream
from celery_gpu.local import LocalProcess, fetch_package, free_port, wait_until

from ..support import get, is_alive, residents
from .support import launch_served, send, write_talking_gguf

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first run fetches them

LLAMA_FLAGS = ["--threads", "1", "--offline", "--no-ui"]
LONG = 30_000


@contextlib.contextmanager
def running(folder, name, command, port, env):
    process = LocalProcess(name, command, folder / f"{name}.log", {**os.environ, **env})
    process.url = f"http://127.0.0.1:{port}"

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{process.url}/v1/models", trust_env=False).is_success

    with contextlib.closing(process):
        process.start()
        process.wait_for(answers, "answering")
        yield process


@pytest.fixture(scope="module")
def setup(module_launch, tmp_path_factory):
    llama = fetch_package("llama.cpp ==9222 cpu*") / "bin/llama-server"
    ollama = fetch_package("ollama ==0.24.0 cpu*") / "bin/ollama"
    folder = tmp_path_factory.mktemp("servers")
    (folder / "models").mkdir()
    tiny = write_talking_gguf(folder / "models/tiny.gguf")
    (folder / "models/corrupt.gguf").write_bytes(tiny.read_bytes()[:5000])
    (folder / "Modelfile").write_text(f"FROM {tiny}\nPARAMETER num_thread 1\n")
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "store"), "LLAMA_CACHE": str(folder / "cache")}
    port, router_port = free_port(), free_port()
    env = {**own, "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": f"127.0.0.1:{port}"}
    route = [llama, "--models-dir", folder / "models", "--host", "127.0.0.1", "--port", str(router_port)]
    with (
        running(folder, "ollama", [ollama, "serve"], port, env) as theirs,
        running(folder, "router", [*route, *LLAMA_FLAGS], router_port, own) as router,
    ):
        subprocess.run(
            [ollama, "create", "tiny"], cwd=folder, env=theirs.env, check=True, capture_output=True
        )
        big = {"vram": "4GB", "context": 32768}
        as_llama = {"program": llama, "args": LLAMA_FLAGS, "env": own}
        as_ollama = {"program": ollama, "env": own}
        setup = launch_served(
            module_launch,
            ("llama_cpp", "llama", {**as_llama, **big, "path": tiny, "concurrency": 2}),
            ("llama_cpp", "llama-auto", {**as_llama, "path": tiny}),
            ("llama_cpp", "llama-corrupt", {**as_llama, **big, "path": folder / "models/corrupt.gguf"}),
            ("llama_cpp", "router", {"vram": "4GB", "url": router.url, "model": "tiny"}),
            ("llama_cpp", "router-corrupt", {"vram": "4GB", "url": router.url, "model": "corrupt"}),
            ("ollama", "ollama", {**as_ollama, **big, "model": "tiny"}),
            ("ollama", "ollama-auto", {**as_ollama, "model": "tiny"}),
            ("ollama", "ollama-unknown", {**as_ollama, **big, "model": "nothing"}),
            ("ollama", "theirs", {**big, "url": theirs.url, "model": "tiny"}),
            ("ollama", "theirs-auto", {"url": theirs.url, "model": "tiny"}),
        )
        setup.owners = {"theirs": theirs, "router": router}
        yield setup
        setup.worker.stop()


def processes(setup, model):
    """Those that serve `model`, with the one that generates last."""
    owner = setup.owners[model].pid if model in setup.owners else residents(setup)[model]["pid"]
    return [each for each in psutil.Process(owner).children(recursive=True) if is_alive(each.pid)]


def is_letters(text, count):
    return bool(re.fullmatch(rf" ?[a-z]( [a-z]){{{count - 1}}}", text))


def chat(setup, model, tokens=8):
    return send(setup, "chat", model, "a b", max_tokens=tokens)


SERVERS = pytest.mark.parametrize("model", ["llama", "ollama", "theirs", "router"])


@SERVERS
def test_a_model_is_loaded_streamed_and_evicted_for_a_python_model(setup, model):
    result = chat(setup, model)
    chunks = list(stream(result, timeout=120))
    assert is_letters("".join(chunks), 8) and len(chunks) > 1 and get(result) == chunks
    serving = processes(setup, model)
    assert serving and list(residents(setup)) == [model]
    assert get(send(setup, "compute", "python")) == "computed"
    wait_until(lambda: not any(is_alive(each.pid) for each in serving), 5)
    assert list(residents(setup)) == ["python"]


@SERVERS
def test_the_usual_clients_work_and_never_restart_the_model(setup, model):
    get(chat(setup, model))
    serving = processes(setup, model)
    assert is_letters(get(send(setup, "with_clients", model)), 4)
    if model in ("ollama", "theirs"):
        assert is_letters(get(send(setup, "with_clients", model, native=True)), 4)
        assert get(send(setup, "ask", model, "/api/ps"))["models"][0]["context_length"] == 32768
    assert processes(setup, model) == serving


@SERVERS
def test_a_revoke_stops_the_generation_and_keeps_the_server(setup, model):
    result = chat(setup, model, LONG)
    chunks = iter(stream(result, timeout=120))
    next(chunks)
    serving = processes(setup, model)
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        list(chunks)
    wait_until(lambda: serving[-1].cpu_percent(0.3) < 5, 5)
    assert is_letters("".join(get(chat(setup, model))), 8)
    # Ollama sometimes needs its model loaded anew, in a new process.
    kept = slice(-1 if model in ("ollama", "theirs") else None)
    assert processes(setup, model)[kept] == serving[kept]


@pytest.mark.parametrize(
    ("model", "victim"), [("llama", 0), ("ollama", 0), ("ollama", -1), ("theirs", -1), ("router", -1)]
)
def test_an_answer_that_a_crash_cuts_short_is_started_again(setup, model, victim):
    get(chat(setup, model))
    doomed, text = processes(setup, model)[victim], []
    for chunk in stream(chat(setup, model, 3000), timeout=120, on_restart=text.clear):
        if doomed:
            doomed = doomed.kill()
        text.append(chunk)
    assert is_letters("".join(text), 3000)


@SERVERS
def test_a_killed_runner_leaves_no_model_loaded(setup, model):
    get(chat(setup, model))
    serving = processes(setup, model)
    os.kill(residents(setup)[model]["pid"], signal.SIGKILL)
    wait_until(lambda: not any(is_alive(each.pid) for each in serving))
    assert is_letters("".join(get(chat(setup, model))), 8)


@pytest.mark.parametrize("model", ["llama-auto", "ollama-auto", "theirs-auto"])
def test_a_model_is_sized_by_itself(setup, model):
    get(send(setup, "compute", "python"))
    assert is_letters("".join(get(chat(setup, model))), 8)
    assert 0 < residents(setup)[model]["reserved"] < 2**30


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("llama-corrupt", r"(?s)llama\.cpp exited with status 1 .*failed to load model"),
        ("router-corrupt", "can't run 'corrupt'"),
        ("ollama-unknown", r"(?s)has no model 'nothing'.*Its log ends:.*Listening on 127"),
    ],
)
def test_a_model_that_cannot_load_fails_its_task_with_the_cause(setup, model, message):
    with pytest.raises(ServerError, match=message):
        get(chat(setup, model))
