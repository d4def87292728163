"""`servers.custom`: around Python's own HTTP server, and around conda-forge's llama-server."""

import re
import sys

import psutil
import pytest

from celery_gpu import ConfigurationError, ServerError, stream
from celery_gpu.local import fetch_package, wait_until
from celery_gpu.servers import custom

from ..support import get, is_alive, residents
from .support import launch_served, send, write_talking_gguf

# Serves its folder, in which it has left what it was started with. It is ready a moment after it listens.
FILES = """
import http.server, json, os, pathlib, sys, threading
os.chdir(sys.argv[1])
told = {"argv": sys.argv[2:], "env": dict(os.environ), "pid": os.getpid()}
threading.Timer(0.1, pathlib.Path("told.json").write_text, [json.dumps(told)]).start()
address = "127.0.0.1", int(os.environ["PORT"])
http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
"""


def files(folder, *words, ready="/told.json", env=None, **options):
    command = [sys.executable, "-c", FILES, folder, *words]
    return custom("files", command, ready=ready, vram="2GB", env={"PORT": "{port}", **(env or {})}, **options)


def test_the_command_gets_its_port_and_share_and_other_braces_stay(load, tmp_path, caplog):
    text = ['{"rope": {"a": 1}}', "${PORT}", "{{ port }}", "{prompt}", "a b; c"]
    words = ["--port={ PORT }", "{gpus}", "{concurrency}", "{share_of_card}", "{share-of-free}", *text]
    model = files(tmp_path, *words, ready=" told.json ", concurrency=3, env={"CUDA_VISIBLE_DEVICES": "9"})
    card = load.gpus[0]
    with caplog.at_level("INFO"), load(model, f"{2 * 2**30 + card.context}B") as resident:
        with resident.for_task("id") as server:
            told = server.get("/told.json")
        assert resident.health().state == "idle"
    of_free = 2 * 2**30 / (card.total - card.context)
    assert told["argv"][:4] == [f"--port={told['env']['PORT']}", "1", "3", "0.2500"]
    assert float(told["argv"][4]) == pytest.approx(of_free, abs=1e-4) and told["argv"][5:] == text
    assert card.env.items() <= told["env"].items()
    assert not is_alive(told["pid"])
    assert "Started" in caplog.text and "rope" not in caplog.text  # a command may hold a key


def test_a_server_that_cannot_start_says_why(load, tmp_path, monkeypatch):
    monkeypatch.setattr("celery_gpu.servers.backends.custom._ROUTE_WITHIN", 0.05)
    dies = [sys.executable, "-c", "exit('no weights')", "{port}"]
    for model, cause in [
        (files(tmp_path, ready="/helth"), r"(?s)GET /helth with 404.*Check ready="),
        (custom("dies", dies, vram="1GB"), r"(?s)exited with status 1.*no weights"),
        (custom("absent", "no-such-server --port {port}", vram="1GB"), "'no-such-server' is missing"),
    ]:
        with pytest.raises(ServerError, match=cause), load(model):
            pass


@pytest.mark.parametrize(
    ("command", "options", "cause"),
    [
        ("serve --port 8000", {}, r"Put \{port\} in its command"),
        ("serve --port {prot}", {}, r"Did you mean \{port\}"),
        ("serve '{port}", {}, "can't be split into words"),
        (None, {}, "Give a list"),
        ([], {}, "needs a command"),
        ("serve {port}", {"ready": "http://localhost/health"}, "must be a path"),
        ("serve {port}", {"ready": print}, "must be a path"),
        ("serve {port}", {"url": "localhost"}, "no option 'url'"),
        ("serve {port}", {"concurency": 2}, "Did you mean 'concurrency'"),
        ("serve {port}", {"vram": "auto"}, "State its peak"),
    ],
)
def test_a_bad_declaration_is_refused_with_its_cause(own_names, command, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        custom("m", command, **{"vram": "1GB", **options})


@pytest.mark.slow
@pytest.mark.timeout(900)  # the first run fetches it
def test_a_real_server_is_loaded_stopped_restarted_and_evicted(launch, tmp_path):
    command = [fetch_package("llama.cpp ==9222 cpu*") / "bin/llama-server", "--port", "{port}"]
    command += ["--model", write_talking_gguf(tmp_path / "tiny.gguf"), "--parallel", "{concurrency}"]
    command += ["--ctx-size", "32768", "--threads", "1", "--offline", "--no-ui", "--api-key", "key"]
    options = {"command": command, "ready": "/health", "vram": "4GB", "api_key": "key"}
    setup = launch_served(launch, ("custom", "own", options))

    def chat(tokens):
        return send(setup, "chat", "own", "a b", max_tokens=tokens)

    def server():
        [process] = psutil.Process(residents(setup)["own"]["pid"]).children()
        return process

    def letters(chunks):
        return len(re.findall("[a-z]", "".join(chunks)))

    assert letters(stream(chat(8), timeout=120)) == 8
    assert letters(get(send(setup, "with_clients", "own"))) == 4
    first = server()
    for _ in stream(chat(30_000), timeout=120, cancel_on_close=True):
        break
    wait_until(lambda: first.cpu_percent(0.3) < 5, 10)
    assert letters(get(chat(8))) == 8 and server() == first

    first.kill()
    assert letters(get(chat(8))) == 8
    second = server()
    assert "own is started with" in setup.celery("gpu", "doctor").stdout
    assert get(send(setup, "compute", "python")) == "computed"
    assert list(residents(setup)) == ["python"] and not is_alive(second.pid)
