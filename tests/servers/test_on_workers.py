"""Doubles of the servers, under real workers."""

import os
import signal

import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded

from celery_gpu import ServerError, stream
from celery_gpu.sizing import estimate
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, MIB

from ..apps.journal import notes
from ..support import get, is_alive, residents
from . import doubles
from .support import double, launch_served, send, value_of, write_talking_gguf


@pytest.fixture(scope="module")
def others():
    with doubles.running(doubles.Comfy()) as comfy, doubles.running(doubles.Vllm()) as far:
        yield comfy, far


@pytest.fixture(scope="module")
def setup(module_launch, others):
    managed = {"model": "./tiny", "vram": "4GB", "program": double("vllm")}
    return launch_served(
        module_launch,
        ("vllm", "llm", {**managed, "concurrency": 3}),
        ("vllm", "sleepy", {**managed, "sleep": True}),
        ("vllm", "missing", {**managed, "program": "no-vllm"}),
        ("vllm", "far", {"url": others[1].url, "remote": True}),
        ("comfyui", "comfy", {"url": others[0].url, "vram": "4GB"}),
    )


def inside(setup, model):
    return get(send(setup, "ask", model, "/double"))


@pytest.mark.slow
def test_a_server_and_a_python_model_take_turns_in_one_budget(setup):
    assert list(stream(send(setup, "chat", "llm", "good day"), timeout=60)) == ["good", "day"]
    server = inside(setup, "llm")
    assert get(send(setup, "compute", "python")) == "computed"
    assert not is_alive(server["pid"]) and not is_alive(server["child"])
    assert get(send(setup, "chat", "llm", "again")) == ["again"]
    assert (setup.cards[0].peak, setup.cards[0].out_of_memory_count) == (5 * GIB, 0)


def test_a_revoke_and_a_time_limit_stop_their_own_generations_only(setup):
    pid = inside(setup, "llm")["pid"]
    kept, revoked = (send(setup, "chat", "llm", "forever") for _ in range(2))
    readers = [iter(stream(each, timeout=60)) for each in (kept, revoked)]
    assert [next(reader) for reader in readers] == [".", "."]
    with pytest.raises(TimeLimitExceeded):
        get(send(setup, "chat", "llm", "forever", time_limit=0.3))
    revoked.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        list(readers[1])
    wait_until(lambda: inside(setup, "llm")["busy"] == 1)
    assert (inside(setup, "llm")["pid"], kept.ready()) == (pid, False)
    kept.revoke(terminate=True)
    wait_until(lambda: not inside(setup, "llm")["busy"])


def test_a_task_may_handle_its_soft_time_limit(setup):
    assert get(send(setup, "impatient", "llm")) == "out of time"
    wait_until(lambda: not inside(setup, "llm")["busy"])


def test_a_task_whose_server_crashes_runs_again_on_a_new_one(setup):
    before, word = inside(setup, "llm"), f"die-once:{setup.folder}/died"
    assert get(send(setup, "chat", "llm", f"a {word}")) == ["a", word]
    assert len(notes("chat", prompt=f"a {word}")) == 2
    assert inside(setup, "llm")["pid"] != before["pid"] and not is_alive(before["child"])


def test_a_sleeping_vllm_gives_up_its_memory_but_not_its_process(setup):
    pid = inside(setup, "sleepy")["pid"]
    assert get(send(setup, "compute", "python")) == "computed"
    assert get(send(setup, "chat", "sleepy", "awake")) == ["awake"]
    assert (inside(setup, "sleepy")["pid"], setup.cards[0].out_of_memory_count) == (pid, 0)


def test_status_shows_how_each_server_is_doing(setup):
    result = send(setup, "chat", "llm", "forever")
    wait_until(lambda: residents(setup).get("llm", {}).get("health") == "busy")
    result.revoke(terminate=True)


def test_a_missing_program_fails_the_task_with_the_fix(setup):
    with pytest.raises(ServerError, match="program="):
        get(send(setup, "chat", "missing", "hi"))


def test_a_remote_server_evicts_nothing(setup):
    get(send(setup, "compute", "python"))
    assert get(send(setup, "chat", "far", "hi")) == ["hi"]
    assert {"python", "far"} <= residents(setup).keys()


@pytest.mark.slow
def test_an_attached_server_is_freed_on_eviction_and_when_its_runner_or_worker_is_killed(setup, others):
    comfy = others[0]

    def draw():
        assert get(send(setup, "draw", "comfy", "Draw")) == {"out/a b&c.png": b"PNG out/a b&c.png"}
        assert comfy.held

    draw()
    get(send(setup, "compute", "python"))
    assert (comfy.held, setup.cards[0].out_of_memory_count) == (0, 0)
    draw()
    wait_until(lambda: residents(setup)["comfy"]["state"] == "idle")  # or the task would run again
    os.kill(residents(setup)["comfy"]["pid"], signal.SIGKILL)
    wait_until(lambda: not comfy.held)
    draw()
    setup.worker.kill()
    wait_until(lambda: not comfy.held)
    setup.start_worker("-Q", "realtime,batch")


def test_llama_cpp_that_fits_no_card_puts_the_layers_that_do_fit_on_one(launch, tmp_path):
    path = write_talking_gguf(tmp_path / "m.gguf", layers=8)
    three = estimate(path, context=4096).with_layers(3)
    options = {"path": path, "cpu_fallback": 0, "program": double("llama")}
    setup = launch_served(launch, ("llama_cpp", "partial", options), cards=[f"{three + MIB // 10}B"])
    assert value_of("--n-gpu-layers", inside(setup, "partial")["argv"]) == "3"


def test_an_eager_call_starts_its_server_from_this_process(launch):
    options = {"model": "./tiny", "vram": "1GB", "program": double("vllm")}
    setup = launch_served(launch, ("vllm", "eager", options), workers=0)
    assert list(stream(setup.tasks.chat.apply(["in here"], model="eager"))) == ["in", "here"]
    assert setup.cards[0].used == GIB
