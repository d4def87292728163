import subprocess
import sys
from types import SimpleNamespace

import pytest

from celery_gpu import ConfigurationError
from celery_gpu.errors import ServerLost
from celery_gpu.servers import ComfyUI, comfyui, llama_cpp, ollama, vllm
from celery_gpu.servers.spec import parse_urls

pytestmark = pytest.mark.usefixtures("own_names")


@pytest.mark.parametrize(
    ("typed", "urls"),
    [
        (" HTTP://LocalHost:11434/ ", ["http://localhost:11434"]),
        ("localhost", ["http://localhost:11434"]),
        ("0.0.0.0:9", ["http://127.0.0.1:9"]),
        ("https://llm.example/team/v1/", ["https://llm.example/team"]),
        ("http://[::1]:8", ["http://[::1]:8"]),
        ("a:1 , b:2,a:1,", ["http://a:1", "http://b:2"]),
    ],
)
def test_an_address_is_read_as_people_type_it(typed, urls):
    assert list(parse_urls(typed, 11434)) == urls


@pytest.mark.parametrize(
    ("declare", "mode"),
    [
        (lambda: ollama("m"), "managed"),
        (lambda: ollama("m", url="localhost"), "attached"),
        (lambda: ollama("m", url="http://gpu2:11434"), "remote"),
        (lambda: ollama("m", url="http://ollama:11434", remote=False), "attached"),
        (lambda: ollama("m", url=["127.0.0.1:1", "127.0.0.1:2"]), "remote"),
        (lambda: vllm("m", url="localhost", vram="4GB"), "remote"),
        (lambda: vllm("m", url="localhost", vram="4GB", sleep=True), "attached"),
        (lambda: llama_cpp("m", url="localhost"), "remote"),
        (lambda: llama_cpp("m", url="localhost", model="a", vram="4GB"), "attached"),
    ],
)
def test_only_what_can_be_unloaded_from_this_host_takes_a_reservation(declare, mode):
    model = declare()
    assert (model.traits.remote, model.traits.attached) == (mode == "remote", mode == "attached")
    assert bool(model.vram or model.auto) == (mode != "remote")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ollama("m", contxt=8192), "Did you mean 'context'"),
        (lambda: ollama("m", context="lots"), "whole number"),
        (lambda: ollama("m", url=""), "url= is empty"),
        (lambda: ollama("m", url="ftp://host"), "not a server's address"),
        (lambda: ollama("m", url="host:port"), "not a server's address"),
        (lambda: ollama("m", url="http://me:secret@host"), "^url= holds a password, which status"),
        (lambda: ollama("m", url="host", args=["-v"]), "not started here"),
        (lambda: ollama("m", url="host", api_key="a\nb"), "a header can't carry"),
        (lambda: llama_cpp("m"), "needs path="),
        (lambda: llama_cpp("m", "m.gguf", args="-t 1 -c 99999"), "has -c, which .* Use context="),
        (lambda: vllm("m", "a/b", args=["--gpu_memory_utilization=1"]), "Use vram="),
        (lambda: vllm("m", "a/b", args=["--host", "0.0.0.0"]), "has --host"),
        (lambda: comfyui("m", "/opt/ComfyUI"), "State its peak"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_fix(declare, message):
    with pytest.raises(ConfigurationError, match=message):
        declare()


def test_a_module_that_is_imported_twice_may_declare_its_server_twice():
    assert ollama("m", context="8k").name == ollama("m", context=8192).name
    with pytest.raises(ConfigurationError):
        ollama("m", context=4096)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with pytest.raises(ConfigurationError, match=r"pip install httpx h11"):
        ollama("m").estimate()


def test_declaring_imports_nothing_that_only_a_worker_needs():
    code = """
import sys
from celery_gpu import huggingface, stream
from celery_gpu.servers import ollama, vllm
ollama("a", context=8192), vllm("b", "owner/name"), huggingface.pipeline("summarization", "owner/name")
heavy = {"httpx", "h11", "psutil", "redis", "numpy", "torch", "transformers", "huggingface_hub"}
print(*heavy & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_args_with_an_open_quote_are_refused_with_the_fix():
    with pytest.raises(ConfigurationError, match="Give a list"):
        llama_cpp("chat", "chat.gguf", args="--chat-template 'open")


def test_a_jobs_id_stays_one_part_of_the_path():
    paths = []
    answer = {"queue_running": [], "queue_pending": []}
    api = SimpleNamespace(url="", label="ComfyUI", get=lambda path: paths.append(path) or answer)
    with pytest.raises(ServerLost, match="has no job"):
        ComfyUI(api, "", "").wait("a/b?c#d")
    assert paths[-1] == "/history/a%2Fb%3Fc%23d"
