"""Servers that the worker starts."""

import dataclasses
import json
import os
import signal

import pytest

from celery_gpu.errors import ServerError, ServerLost, SizingError
from celery_gpu.ledger import Ledger, Waiter
from celery_gpu.servers import comfyui, llama_cpp, ollama, vllm
from celery_gpu.sizing import estimate
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, MIB

from ..support import is_alive
from .support import DOUBLES, double, value_of, write_talking_gguf


def told(resident):
    with resident.for_task("look") as server:
        return server.get("/double")


def tiny_vllm(model="./tiny", **options):
    return vllm("m", model, vram="2GB", program=double("vllm"), **options)


def test_vllm_takes_its_share_of_each_reserved_card_and_ends_with_its_children(load):
    with load(tiny_vllm(context=512, concurrency=3, args="--seed 1"), on=load.gpus) as resident:
        seen = told(resident)
        flags = ("--host", "--tensor-parallel-size", "--max-model-len", "--max-num-seqs", "--seed")
        assert [value_of(flag, seen["argv"]) for flag in flags] == ["127.0.0.1", "2", "512", "3", "1"]
        assert [card.used for card in load.cards] == [2 * GIB, 2 * GIB]
        assert "VLLM_SERVER_DEV_MODE" not in seen["env"]
    assert not is_alive(seen["pid"]) and not is_alive(seen["child"])
    assert [card.used for card in load.cards] == [0, 0]


def test_vllm_gets_nvidia_cards_by_index_and_a_share_without_the_context(load):
    card = dataclasses.replace(load.gpus[1], vendor="nvidia", uuid="GPU-1", context=GIB)
    with load(tiny_vllm(env={"CELERY_GPU_DEVICES": "1"}), "3GB", on=[card]) as resident:
        seen = told(resident)
    assert seen["env"] == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}
    assert value_of("--gpu-memory-utilization", seen["argv"]) == "0.2500"


def test_vllm_sleeps_only_once_a_revoked_request_has_stopped_and_probes_leave_it_asleep(load):
    with load(tiny_vllm(sleep=True)) as resident:
        pid = told(resident)["pid"]
        with pytest.raises(ServerError), resident.for_task("t") as server:
            for _ in server.chat("forever"):
                resident.interrupt("t")
        resident.sleep()
        assert load.cards[0].used < 200 * MIB
        assert resident.health()[:2] == ("idle", "asleep")
        resident.wake()
        with resident.for_task("t") as server:
            assert list(server.chat("good morning")) == ["good", "morning"]
        assert (told(resident)["pid"], load.cards[0].used) == (pid, 2 * GIB)


def test_a_server_that_dies_at_start_gives_the_end_of_its_log(load):
    expected = r"(?s)vLLM exited with status 1 .*not a valid model identifier"
    with pytest.raises(ServerError, match=expected), load(tiny_vllm("./nothing")):
        pass


def test_a_missing_program_says_how_to_name_it(load):
    with (
        pytest.raises(ServerError, match=r"'no-llama' is missing .* program="),
        load(llama_cpp("m", "m.gguf", program="no-llama")),
    ):
        pass


def test_a_crash_under_a_task_loses_the_server_and_leaves_no_child(load):
    with load(tiny_vllm()) as resident:
        child = told(resident)["child"]
        with pytest.raises(ServerLost, match="illegal memory access"), resident.for_task("t") as server:
            list(server.chat("one die"))
        assert resident.health().state == "dead"
    assert not is_alive(child)


def test_an_idle_server_that_is_killed_is_dead_at_the_next_look(load):
    with load(llama_cpp("m", "m.gguf", program=double("llama"))) as resident:
        assert resident.health().state == "idle"
        os.kill(told(resident)["pid"], signal.SIGKILL)
        wait_until(lambda: "exited with status -9" in resident.health().detail)
        assert resident.health().state == "dead"


def test_llama_cpp_is_given_a_context_for_each_slot_and_may_not_fit_itself(load, tmp_path):
    path = write_talking_gguf(tmp_path / "m.gguf")
    model = llama_cpp("m", path, context=1024, concurrency=4, program=double("llama"))
    with load(model) as resident:
        argv = told(resident)["argv"]
    flags = ("--model", "--ctx-size", "--parallel", "--fit", "--n-gpu-layers")
    assert [value_of(flag, argv) for flag in flags] == [str(path), "4096", "4", "off", "9999"]
    assert model.estimate() == estimate(path, context=4096).total


def test_llama_cpp_on_the_cpu_borrows_room_for_some_layers_until_somebody_waits(load, tmp_path):
    path = write_talking_gguf(tmp_path / "m.gguf", layers=8)
    ledger = Ledger(load.settings.ledger_dir, load.gpus[0], None)
    three = estimate(path, context=4096).with_layers(3)
    other = ledger.reserve(ledger.budget - three - 1, "other", evictable=True)
    with load(llama_cpp("m", path, cpu_fallback=True, program=double("llama")), on="cpu") as resident:
        seen = told(resident)
        assert value_of("--n-gpu-layers", seen["argv"]) == "3"
        assert seen["env"]["CUDA_VISIBLE_DEVICES"] == load.cards[0].uuid
        assert ledger.usage().room == 1

        waiter = Waiter([ledger], three, rank=0, label="urgent")
        assert resident.health().state == "idle"
        [taken] = wait_until(waiter.try_reserve)
        assert value_of("--device", told(resident)["argv"]) == "none"
    taken.release()
    other.release()
    assert ledger.entries() == []


def test_ollama_is_told_to_leave_what_is_not_reserved_and_not_to_call_out(load):
    with load(ollama("m", "tiny", context=2048, concurrency=2, program=double("ollama"))) as resident:
        env = told(resident)["env"]
        assert load.cards[0].used == GIB
    names = ("GPU_OVERHEAD", "CONTEXT_LENGTH", "NUM_PARALLEL", "NO_CLOUD", "NOPRUNE")
    assert [env[f"OLLAMA_{name}"] for name in names] == [str(6 * GIB), "2048", "2", "1", "1"]
    assert [env[name] for name in ("OLLAMA_VULKAN", "LLAMA_ARG_FIT", "LLAMA_ARG_FIT_TARGET")] == [
        "0",
        "on",
        "6144",
    ]
    assert env["OLLAMA_HOST"].startswith("127.0.0.1:")


def test_a_managed_ollama_model_is_sized_from_its_files_without_a_server(own_names, tmp_path):
    (tmp_path / "blobs").mkdir()
    blob = write_talking_gguf(tmp_path / "blobs/sha256-ab")
    manifest = tmp_path / "manifests/registry.ollama.ai/library/qwen3/8b"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    env = {"OLLAMA_MODELS": tmp_path}
    assert ollama("a", " Qwen3:8B", env=env).estimate() == round(1.1 * estimate(blob, context=4096).total)
    with pytest.raises(SizingError, match=r"Did you mean 'qwen3:8b'\? Run `ollama pull qwen3:8`"):
        ollama("b", "qwen3:8", env=env).estimate()


@pytest.mark.parametrize("flags", ["--reserve-vram", "--reserve-vram --disable-dynamic-vram"])
def test_comfyui_is_told_to_keep_free_what_is_not_reserved(load, tmp_path, flags):
    (tmp_path / "comfy").mkdir()
    (tmp_path / "comfy/cli_args.py").write_text(f"# {flags}")
    (tmp_path / "main.py").write_text(
        f"import runpy, sys; runpy.run_path({str(DOUBLES)!r})['main']('comfy', *sys.argv[1:])"
    )
    with load(comfyui("m", tmp_path, vram="3GB"), "3GB") as resident:
        argv = told(resident)["argv"]
    assert (value_of("--reserve-vram", argv), value_of("--listen", argv)) == ("5.000", "127.0.0.1")
    assert ("--disable-dynamic-vram" in argv) == ("dynamic" in flags)
