"""Servers on this host that belong to somebody else."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from celery_gpu.errors import ServerError, ServerLost
from celery_gpu.servers import comfyui, llama_cpp, ollama, vllm
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, MIB

from .doubles import Comfy, Llama, Ollama, Vllm


def test_ollama_is_asked_again_until_the_model_is_seen_to_have_gone(load, serve):
    double = serve(Ollama(lost_unloads=2))
    with load(ollama("tiny", url=double.url)):
        assert load.cards[0].used == GIB
    assert load.cards[0].used == 0


def test_no_request_makes_ollama_restart_the_model_at_another_size(load, serve):
    double = serve(Ollama())
    with load(ollama("m", "TINY:latest", url=double.url, context=8192)) as resident:
        with resident.for_task("t") as server:
            httpx.post(f"{server.url}/api/generate", json={"model": "tiny", "prompt": "hi", "keep_alive": 0})
            server.post("/api/generate", {"prompt": "hi", "options": {"num_ctx": 2048}})
            assert list(server.chat("by another route")) == ["by", "another", "route"]
            with pytest.raises(ServerError, match="declared for 8192 tokens"):
                server.post("/api/generate", {"options": {"num_ctx": 9000}})
            with pytest.raises(ServerError, match="wrong kind"):
                server.post("/api/generate", {"options": {"num_ctx": "many"}})
            with pytest.raises(ServerError, match="loading 'embedder' would go past its reservation"):
                server.post("/api/embed", {"model": "embedder"})
        assert (double.loads, double.loaded["context_length"]) == (1, 8192)
    assert list(double.models) == ["Tiny:latest", "embedder:latest"]


def test_arrays_in_a_request_are_sent_as_lists(load, serve):
    numpy, double = pytest.importorskip("numpy"), serve(Ollama())
    with load(ollama("tiny", url=double.url)) as resident, resident.for_task("t") as server:
        server.post("/api/generate", {"prompt": "hi", "context": numpy.arange(2), "seed": numpy.int64(7)})
    body = double.sent_to("/api/generate")
    assert [(each["context"], each["seed"]) for each in body if "seed" in each] == [([0, 1], 7)]


def test_an_ollama_model_is_held_by_a_lease_that_never_loads_it(load, serve, monkeypatch):
    monkeypatch.setattr("celery_gpu.servers.backends.ollama.RENEW_EVERY", 0)
    double = serve(Ollama())
    with load(ollama("tiny", url=double.url)) as resident:
        resident.health()
        assert [body["keep_alive"] for body in double.sent_to("/api/generate")] == [300, 300]
        double.drop()
        resident.health()
        assert double.loaded is None


@pytest.mark.parametrize(("stuck", "loads"), [(False, 1), (True, 2)])
def test_ollama_is_reloaded_only_if_an_abandoned_answer_has_left_it_stuck(
    load, serve, monkeypatch, stuck, loads
):
    monkeypatch.setattr("celery_gpu.servers.backends.ollama.PROBE_SECONDS", 0.5 if stuck else 30)
    double = serve(Ollama())
    with load(ollama("tiny", url=double.url)) as resident:
        with resident.for_task("revoked") as server:
            answer = server.chat("forever")
            next(answer)
        double.stuck = stuck
        for task in ("next", "later"):
            with resident.for_task(task) as server:
                assert server.post("/api/generate", {"prompt": task})["response"] == task
        prompts = [body["prompt"] for body in double.sent_to("/api/generate") if "prompt" in body]
        assert (double.loads, prompts) == (loads, [".", "next", "later"])


def test_an_embedding_model_is_loaded_by_its_own_route(load, serve):
    double = serve(Ollama())
    with load(ollama("embedder", url=double.url)):
        assert double.loaded["name"] == "embedder:latest"
    assert double.loaded is None


def test_a_spill_to_the_cpu_is_an_error_unless_fallback_is_allowed(load, serve):
    double = serve(Ollama(spilled=256 * MIB))
    with (
        pytest.raises(ServerError, match="256 MiB of tiny's 1 GiB on the CPU"),
        load(ollama("tiny", url=double.url)),
    ):
        pass
    assert double.loaded is None
    with load(ollama("slow", "tiny", url=double.url, cpu_fallback=True)) as resident:
        assert resident.health().state == "idle"


def test_a_model_left_on_the_cpu_is_moved_and_a_later_spill_is_noticed(load, serve):
    double = serve(Ollama())
    double.schedule({"model": "tiny", "options": {"num_ctx": 4096, "num_gpu": 0}})
    double.loaded["size_vram"] = 1
    with load(ollama("tiny", url=double.url)) as resident:
        assert double.loaded["size_vram"] == GIB
        double.loaded["size_vram"] = MIB
        assert resident.health().state == "dead"


def test_ollama_may_not_keep_more_than_is_reserved_or_use_a_gpu_from_the_cpu(load, serve):
    double = serve(Ollama())
    model = ollama("tiny", url=double.url)
    with pytest.raises(ServerError, match=r'set vram="1\.1GB"'), load(model, "512MB"):
        pass
    with load(model, on="cpu"):
        assert double.loaded["size_vram"] == 0


def test_an_attached_ollama_model_is_sized_through_its_api(own_names, serve):
    double = serve(Ollama())
    small, large = (ollama(f"m{n}", "tiny", url=double.url, context=n).estimate() for n in (4096, 12288))
    assert large - small == pytest.approx(1.1 * GIB, rel=0.05)  # 32 layers x 8 heads x 256 x 8192 x 2 bytes
    assert double.loads == 0


def test_a_crash_that_ollama_reports_under_status_200_is_not_taken_for_an_answer(load, serve):
    with load(ollama("tiny", url=serve(Ollama()).url)) as resident:
        with pytest.raises(ServerLost, match="unexpectedly stopped"), resident.for_task("t") as server:
            httpx.post(f"{server.url}/api/generate", json={"prompt": "crash"})
        assert resident.health().state == "idle"


def test_a_model_stays_until_its_last_user_on_this_host_leaves(load, serve):
    double = serve(Ollama())
    model = ollama("tiny", url=double.url)
    with load(model):
        with load(model):
            pass
        assert double.loaded
    assert not double.loaded


@pytest.mark.parametrize(
    ("double", "declare", "message"),
    [
        (
            Ollama,
            lambda url: ollama("m", "tinny:latest", url=url),
            r"Did you mean 'tiny:latest'\? Run `ollama pull",
        ),
        (Comfy, lambda url: ollama("tiny", url=url), "answered GET /api/ps with 404"),
        (Vllm, lambda url: vllm("m", "other", url=url), "has no model 'other'. Choose from: tiny"),
        (Vllm, lambda url: vllm("m", url=url, sleep=True, vram="1GB"), "VLLM_SERVER_DEV_MODE=1"),
        (lambda: Llama(router=True), lambda url: llama_cpp("m", url=url), "Give it as model="),
        (
            lambda: Llama(router=True),
            lambda url: llama_cpp("m", url=url, model="corrupt", vram="1GB"),
            "can't run 'corrupt': it exited with 1",
        ),
    ],
)
def test_a_server_that_cannot_serve_the_model_says_why(load, serve, double, declare, message):
    with pytest.raises(ServerError, match=message), load(declare(serve(double()).url)):
        pass


def test_a_router_is_polled_until_its_model_has_come_and_gone(load, serve):
    double = serve(Llama(router=True))
    with load(llama_cpp("m", url=double.url, model="good", vram="1GB")) as resident:
        assert (double.states["good"]["value"], resident.health().state) == ("loaded", "idle")
        with resident.for_task("t") as server, pytest.raises(ServerError, match="past its reservation"):
            server.post("/completion", {"model": "corrupt"})
    assert double.states["good"]["value"] == "unloaded"
    assert not double.sent_to("/slots")


@pytest.mark.parametrize("looks", [0, 1, 2, 3])
def test_a_load_that_a_routers_stale_stop_ends_is_made_again(load, serve, looks):
    class AfterCrash(Llama):
        """Its first load is stopped once it has been seen as loaded `looks` times."""

        loads, left = 0, looks

        def on_models_load(self, body):
            self.loads += 1
            self.states["good"] = {"value": "loaded"}
            return {"success": True}

        def on_v1_models(self, body):
            if self.loads == 1:
                if not self.left:
                    self.states["good"] = {"value": "unloaded"}
                self.left -= 1
            return super().on_v1_models(body)

    double = AfterCrash(router=True)
    double.states = {"good": {"value": "unloaded", "failed": True, "exit_code": 1}}
    with load(llama_cpp("m", url=serve(double).url, model="good", vram="1GB")) as resident:
        assert (double.loads, resident.health().state) == (2, "idle")


def test_a_router_that_missed_its_childs_exit_is_not_waited_for(load, serve):
    double = serve(Llama(router=True))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as router:
        child = [psutil.Process(router.pid).exe(), "--model", "corrupt.gguf"]
        double.states = {"corrupt": {"value": "loading", "args": child}}
        model = llama_cpp("m", url=double.url, model="corrupt", vram="1GB")
        with pytest.raises(ServerError, match="can't run 'corrupt'"), load(model):
            pass


def test_an_attached_vllm_is_woken_and_put_back_to_sleep(load, serve):
    double = serve(Vllm(dev_mode=True, asleep=True))
    model = vllm("m", url=double.url, sleep=True, vram="1GB")
    with load(model) as resident, resident.for_task("t") as server:
        assert (server.model, list(server.chat("hi"))) == ("tiny", ["hi"])
    assert double.asleep and not double.engine_dead


def test_an_answer_that_vllm_aborts_is_not_taken_for_whole(load, serve):
    with load(vllm("m", url=serve(Vllm()).url)) as resident:
        with resident.for_task("t") as server:
            assert list(server.chat('"finish_reason":"abort" quoted')) == [
                '"finish_reason":"abort"',
                "quoted",
            ]
        with pytest.raises(ServerLost, match="aborted the request"), resident.for_task("t") as server:
            list(server.chat("half abort"))


@pytest.mark.parametrize(
    "crash", ["llama-server process no longer running: -1", "error reading llama-server chat response: reset"]
)
def test_a_crash_is_known_in_the_words_of_an_ollama_that_runs_llama_server(load, serve, crash):
    lost = pytest.raises(ServerLost, match=crash)
    with (
        load(ollama("tiny", url=serve(Ollama(crash=crash)).url)) as resident,
        lost,
        resident.for_task("t") as server,
    ):
        list(server.stream("/api/generate", {"prompt": "crash"}))


def test_a_model_that_a_router_is_still_downloading_is_waited_for(load, serve):
    double = serve(Llama(router=True, loading_probes=0))
    double.states = {"good": {"value": "downloading"}}
    answer = double.on_v1_models

    def on_v1_models(body):
        if len(double.sent_to("/v1/models")) == 8:
            double.states["good"] = {"value": "unloaded"}
        return answer(body)

    double.on_v1_models = on_v1_models
    with load(llama_cpp("m", url=double.url, model="good", vram="1GB")):
        assert double.states["good"]["value"] == "loaded"


def test_a_server_that_goes_away_loses_its_task_and_is_dead_at_once(load, serve):
    double = serve(Ollama())
    with load(ollama("tiny", url=double.url)) as resident:
        double.stop()
        with pytest.raises(ServerLost, match="can't be reached"), resident.for_task("t") as server:
            server.get("/api/tags")
        assert resident.health().state == "dead"


def workflow(kind):
    return {"1": {"class_type": kind, "inputs": {}}}


def drawing(load, double):
    return load(comfyui("m", url=double.url, vram="2GB"))


def test_comfyui_runs_a_workflow_gives_its_files_and_is_seen_to_free_its_memory(load, serve):
    with drawing(load, serve(Comfy())) as resident, resident.for_task("t") as server:
        assert server.files(server.run(workflow("Draw"))) == {"out/a b&c.png": b"PNG out/a b&c.png"}
        assert load.cards[0].used == GIB
    assert load.cards[0].used == 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (workflow("Nonsense"), "400: .*no node Nonsense"),
        (workflow("Fail"), r"failed at node 1 \(Fail\): ValueError: bad size$"),
        ({"nodes": [], "links": []}, r"Export \(API\)"),
    ],
)
def test_a_workflow_that_fails_says_where(load, serve, given, message):
    with drawing(load, serve(Comfy())) as resident:
        with pytest.raises(ServerError, match=message) as raised, resident.for_task("t") as server:
            server.run(given)
        assert not isinstance(raised.value, ServerLost)


def test_a_job_that_comfyui_has_forgotten_is_not_waited_for(load, serve):
    forgotten = pytest.raises(ServerLost, match="has no job gone")
    with drawing(load, serve(Comfy())) as resident, forgotten, resident.for_task("t") as server:
        server.wait("gone")


@pytest.mark.parametrize("old", [False, True])
def test_a_revoke_stops_only_its_own_job_whether_waiting_or_running(load, serve, old):
    double = serve(Comfy(old=old))

    def task(task_id):
        with resident.for_task(task_id) as server:
            server.run(workflow("Hang"))

    with drawing(load, double) as resident, ThreadPoolExecutor() as pool:
        first = pool.submit(task, "first")
        [running] = wait_until(lambda: double.running)
        second = pool.submit(task, "second")
        wait_until(lambda: double.pending and double.sent_to(f"/history/{double.pending[0][1]}"))
        resident.interrupt("second")
        assert isinstance(second.exception(30), ServerError)
        assert (double.running, double.pending, resident.health().state) == ([running], [], "busy")
        resident.interrupt("first")
        assert isinstance(first.exception(30), ServerError)
        assert double.running == []
