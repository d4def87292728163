import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from celery import Celery
from click.testing import CliRunner

from celery_gpu import gpu_model
from celery_gpu.cli import gpu
from celery_gpu.huggingface import pipeline
from celery_gpu.servers import llama_cpp
from celery_gpu.testing import SimulatedCards
from celery_gpu.units import GIB

from ..servers.conftest import own_names  # noqa: F401
from ..tiny_gguf import write_tiny_gguf
from .files import LLAMA_8B, write_model


@pytest.fixture(autouse=True)
def cards(tmp_path, monkeypatch):
    monkeypatch.setenv("CELERY_GPU_DEVICES", SimulatedCards(tmp_path / "cards", "12GB", "12GB").setting)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def llama(tmp_path):
    return str(write_model(tmp_path / "[bold]llama", LLAMA_8B, 15 * GIB, shards=4))


def run(*arguments):
    celery = SimpleNamespace(app=Celery(set_as_current=False))
    return CliRunner().invoke(gpu, ["estimate", *arguments], obj=celery)


def test_it_needs_no_app_and_prints_the_parts_the_kind_and_the_cards(llama):
    output = subprocess.check_output([sys.executable, "-m", "celery", "gpu", "estimate", llama], text=True)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert lines[0] == f"{llama}: LLM, 8.1B parameters, float16, 4,096 tokens"
    assert {"weights 15 GiB", "KV cache 512 MiB", "16 GiB needs 2 GPUs", "24 GiB fits"} <= set(lines)
    assert any(line.endswith("12 GiB (this host has 2) needs 2 GPUs") for line in lines)


def test_json_follows_the_options_and_the_budget(llama, monkeypatch):
    monkeypatch.setenv("CELERY_GPU_VRAM_BUDGET", "50%")
    answer = json.loads(run(llama, "--json", "--dtype", "INT8", "--context", "8192").stdout)
    assert (answer["weights"], answer["parts"]["KV cache"]) == (7.5 * GIB, GIB)
    assert answer["total"] == sum(answer["parts"].values())
    needed = [(card["memory"] // GIB, card["here"], card["needed"]) for card in answer["cards"]]
    assert needed[:3] == [(12, 2, 2), (8, 0, 2), (12, 0, 1)]


def test_a_gguf_model_that_is_too_large_says_how_many_layers_fit(tmp_path):
    path = write_tiny_gguf(tmp_path / "wide.gguf", layers=8, keys={"attention.head_count_kv": 1024})
    assert "needs 2 GPUs; one holds 6 of 9 layers" in run(str(path), "--context", "8192").output


@pytest.mark.usefixtures("own_names")
def test_a_declared_model_is_found_by_its_name_and_variant(llama, tmp_path):
    write_model(tmp_path / "Small", LLAMA_8B, GIB, shards=4)
    gpu_model(name="chat", files=llama)(lambda device: None)
    gpu_model(name="bare", vram="1GB")(lambda device: None)
    gpu_model(name="tuned", files=tmp_path / "{variant}", variants=["Small"])(lambda device, variant: None)
    assert json.loads(run(" Chat", "--json").stdout)["weights"] == 15 * GIB
    assert json.loads(run("tuned:small", "--json").stdout)["weights"] == GIB
    assert "has variants. Name one" in run("tuned").output
    assert "has no variants" in run("chat:small").output
    assert "Add files=" in run("bare").output


@pytest.mark.usefixtures("own_names")
def test_a_server_or_a_helper_gives_the_figure_that_workers_use(llama, tmp_path):
    path = write_tiny_gguf(tmp_path / "tiny.gguf")
    for model in (llama_cpp("served", path, context=8192, concurrency=4), pipeline("x", llama, name="piped")):
        assert json.loads(run(model.name, "--json").stdout)["total"] == model.estimate()
    assert "needs 2 GPUs" in run("piped").output
    assert "sized as it is declared" in run("served", "--context", "8k").output
    llama_cpp("stated", path, vram="1GB")
    assert "weights. Give their path" in run("stated").output


def test_a_bad_file_is_one_line_of_error(tmp_path):
    (path := tmp_path / "x.gguf").write_bytes(b"GGUF")
    done = run(str(path))
    assert done.exit_code == 1
    assert done.output.startswith(f"Error: {path} is truncated")
