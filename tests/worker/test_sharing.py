"""Cards shared between workers, tasks without models, and models on several cards or none."""

import json
import time

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded, WorkerLostError

import celery_gpu
from celery_gpu.testing import allocate, wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, get, is_alive, residents, started

pytestmark = pytest.mark.slow

GIB = 2**30


def send(setup, model, word="hi", **options):
    return setup.tasks.do.apply_async([word], model=model, **options)


def reasons(setup, queue):
    workers = celery_gpu.status(setup.app, 10)["workers"]
    return " ".join(worker["waiting"].get(queue, "") for worker in workers)


@pytest.mark.parametrize("hidden", [False, True], ids=["per-process figures", "totals only"])
def test_two_workers_take_turns_on_one_card(launch, hidden):
    setup = launch("lab", workers=0)
    setup.cards[0].hide_processes(hidden)
    setup.start_worker("-Q", "batch"), setup.start_worker("-Q", "realtime")
    for model, lane in [("big", "batch"), ("a", "realtime"), ("big", "batch")]:
        assert get(send(setup, model, lane=lane)) == f"{model}/hi"
    running = send(setup, "big", "wait:go")
    started("wait:go")
    urgent = send(setup, "a", lane="realtime")
    wait_until(lambda: "big" in reasons(setup, "realtime.a"))
    backlog = [send(setup, "big", "sleep:0.05") for _ in range(20)]
    flag("go").touch()
    all_of([running, urgent, *backlog])
    assert notes("run", model="a")[-1]["at"] < notes("run", word="sleep:0.05")[-1]["at"]
    assert setup.cards[0].out_of_memory_count == 0


def test_a_load_from_the_ledgers_line_claims_nothing_behind_a_long_task(launch):
    setup = launch("lab", *LANES)
    running = send(setup, "small", "wait:go")
    started("wait:go")
    with celery_gpu.reserve(vram="6GB"):
        behind = send(setup, "a")
        wait_until(lambda: "reserv" in reasons(setup, "batch.a"))
    setup.worker.wait_for_log("Loaded a")
    assert depth(setup, "batch.a") == 1
    flag("go").touch()
    assert all_of([running, behind]) == ["small/wait:go", "a/hi"]


def test_a_reservation_makes_a_worker_evict_only_what_it_must(launch):
    setup = launch("lab", *LANES)
    for model in ("a", "b", "pinned"):
        get(send(setup, model))
    with celery_gpu.reserve(vram="3GB", timeout=30):
        assert set(residents(setup)) == {"b", "pinned"}


def test_an_idle_model_leaves_when_others_take_the_memory_of_its_peak(launch):
    setup = launch("lab", *LANES)
    get(send(setup, "modest"))
    with allocate("5GB"):
        wait_until(lambda: not residents(setup))


def test_tasks_without_a_model_run_side_by_side_up_to_their_cap_and_beside_inference(launch):
    setup = launch("lab", *LANES, cards=["16GB"])
    results = [setup.tasks.training.delay("wait:go") for _ in range(5)]
    started("wait:go", 3)
    assert get(send(setup, "a")) == "a/hi"
    wait_until(lambda: "max_copies of 3" in reasons(setup, "batch.training"))
    assert depth(setup, "batch.training") == 2
    flag("go").touch()
    assert all_of(results) == ["none/wait:go"] * 5
    assert len({run["pid"] for run in notes("run", word="wait:go")}) == 5
    wait_until(lambda: list(residents(setup)) == ["a"])


def test_a_task_that_asks_only_for_gpus_gets_them_whole(launch):
    setup = launch("lab", *LANES, cards=["8GB", "8GB"])
    get(send(setup, "small"))
    result = setup.tasks.whole.delay("wait:go")
    assert started("wait:go")["device"] == "GPU 0, GPU 1"
    behind = send(setup, "small")
    wait_until(lambda: "whole" in reasons(setup, "batch.small"))
    flag("go").touch()
    assert all_of([result, behind]) == ["none/wait:go", "small/hi"]


def test_a_model_on_several_cards_waits_for_them_and_gives_them_back(launch):
    setup = launch("lab", *LANES, cards=["8GB"] * 4)
    get(send(setup, "pair"))
    assert sorted(card.used for card in setup.cards) == [0, 0, 6 * GIB, 6 * GIB]
    running = send(setup, "pair", "wait:go")
    started("wait:go")
    giant = send(setup, "giant")
    wait_until(lambda: "on each of 4 devices" in reasons(setup, "batch.giant"))
    flag("go").touch()
    assert all_of([running, giant]) == ["pair/wait:go", "giant/hi"]
    assert [card.used for card in setup.cards] == [5 * GIB] * 4
    assert get(send(setup, "big")) == "big/hi"
    assert not any(card.out_of_memory_count for card in setup.cards)


def test_where_keeps_a_model_to_the_right_worker_and_card(launch):
    setup = launch("lab", cards=["8GB"] * 3, workers=0)
    for card, *kind in zip(
        setup.cards, ["NVIDIA A10", "NVIDIA A100-SXM4", "A100"], [(8, 6), (8, 0), (7, 5)], strict=True
    ):
        card.describe(*kind)
    result = send(setup, "picky")
    setup.start_worker(*LANES, "--gpu-label", "zone=us")
    wait_until(lambda: "no label zone=eu" in reasons(setup, "batch.picky"))
    setup.start_worker(*LANES, "--gpu-label", "fast", "--gpu-label", "Zone = EU")
    get(result)
    assert (started("hi")["worker"], started("hi")["device"]) == ("worker2@test", "GPU 1")


def test_a_worker_without_a_models_files_leaves_it_until_they_arrive(launch, tmp_path):
    setup = launch("lab", *LANES, env={"LAB_FILES": str(tmp_path / "weights"), "CELERY_GPU_LEASE": "2s"})
    result = send(setup, "local")
    wait_until(lambda: f"this host has no {tmp_path}/weights" in reasons(setup, "batch.local"))
    (tmp_path / "weights").mkdir()
    assert get(result) == "local/hi"


@pytest.mark.parametrize(("placement", "cards"), [("spread", 3), ("Bin-Pack", 1)])
def test_placement_spreads_or_packs(launch, placement, cards):
    setup = launch("lab", *LANES, cards=["8GB"] * 3, env={"CELERY_GPU_PLACEMENT": placement})
    for model in ("a", "b", "small"):
        get(send(setup, model))
        # A result is stored before its runner reports, and until then the GPU counts as busy.
        wait_until(lambda: all(each["state"] == "idle" for each in residents(setup).values()))
    assert len({load["card"] for load in notes("loaded")}) == cards


def test_max_copies_holds_across_workers(launch):
    setup = launch("lab", cards=["8GB", "8GB"], workers=0)
    results = [send(setup, "single", "sleep:0.1") for _ in range(20)]
    setup.wait_until_ready(
        *[setup.start_worker(*LANES, env={"CUDA_VISIBLE_DEVICES": n}, wait=False) for n in "01"]
    )
    all_of(results)
    assert len(notes("loading")) == 1


def test_an_automatic_size_is_measured_and_kept_across_a_restart(launch):
    setup = launch("lab", *LANES)
    get(send(setup, "unsized"))
    wait_until(lambda: residents(setup)["unsized"]["reserved"] == int(2.2 * GIB))
    get(send(setup, "modest"))
    setup.worker.wait_for_log("modest declares 5 GiB but needs 1 GiB")
    setup.worker.stop()
    stored = json.loads(next(setup.ledger_dir.glob("measurements-*.json")).read_text())
    assert all(record["load"] and record["runs"]["do"] for record in stored["models"].values())
    assert "unsized (2.2 GiB)" in setup.start_worker(*LANES).log
    assert "modest (5 GiB)" in setup.workers[-1].log


def test_a_task_that_has_waited_long_enough_falls_back_to_the_cpu(launch):
    setup = launch("lab", *LANES, env={"CELERY_GPU_RAM_BUDGET": "8GB"})
    get(send(setup, "roomy", "first"))
    blocker = send(setup, "big", "wait:go")
    started("wait:go")
    for word in ("second", "third"):
        sent = time.time()
        get(send(setup, "roomy", word))
        assert started(word)["at"] >= sent + 1
    flag("go").touch()
    get(blocker)
    # Until its runner reports, the GPU counts as busy, and a second of that is a reason to fall back.
    wait_until(lambda: residents(setup).get("big", {}).get("state") == "idle")
    get(send(setup, "roomy", "fourth"))
    devices = [started(word)["device"] for word in ("first", "second", "third", "fourth")]
    assert devices == ["GPU 0", "CPU", "CPU", "GPU 0"]


def test_a_fallback_is_no_copy_and_happens_whenever_the_gpu_stays_out_of_reach(launch):
    setup = launch("lab", *LANES, env={"CELERY_GPU_RAM_BUDGET": "8GB", "CELERY_GPU_LEASE": "1s"})
    with celery_gpu.reserve(timeout=30):
        get(send(setup, "scarce", "first"))
    get(send(setup, "scarce", "second"))
    with celery_gpu.reserve(timeout=30):
        get(send(setup, "scarce", "third"))
    assert [started(word)["device"] for word in ("first", "second", "third")] == ["CPU", "GPU 0", "CPU"]


def test_a_limited_copy_passes_to_the_worker_whose_lane_needs_it(launch):
    setup = launch("lab", "-Q", "batch")
    setup.start_worker("-Q", "realtime")
    assert [get(send(setup, "single", lane=lane)) for lane in ("batch", "realtime", "batch")] == [
        "single/hi"
    ] * 3


def test_a_preemptible_training_run_gives_way_to_a_higher_lane(launch):
    setup = launch("lab", *LANES)
    result = setup.tasks.background.delay("wait:go")
    started("wait:go")
    assert get(send(setup, "a", lane="realtime")) == "a/hi"
    started("wait:go", 2)
    flag("go").touch()
    assert get(result) == "none/wait:go"


def test_after_running_out_of_memory_a_task_waits_for_what_others_hold(launch):
    setup = launch("lab", "-Q", "batch")
    setup.start_worker("-Q", "realtime")
    get(send(setup, "a", lane="realtime"))
    assert get(send(setup, "small", "use:6GB")) == "small/use:6GB"
    assert setup.cards[0].out_of_memory_count == 1


def test_a_pinned_model_does_not_keep_a_training_run_from_failing(launch):
    setup = launch("lab", *LANES)
    get(send(setup, "pinned"))
    outcomes = all_of([setup.tasks.training.delay("use:7GB"), setup.tasks.training.delay("use:3GB")])
    assert [type(outcome) for outcome in outcomes] == [celery_gpu.OutOfMemory, str]


def test_a_long_task_does_not_keep_a_breaker_from_closing(launch):
    setup = launch("lab", *LANES)
    setup.tasks.training.delay("wait:never")
    started("wait:never")
    all_of([send(setup, "small", f"spoil:{n}") for n in range(3)])
    assert get(send(setup, "small")) == "small/hi"


def test_an_app_that_sets_cuda_visible_devices_does_not_unpin_its_runners(launch):
    setup = launch("lab", cards=["8GB", "8GB"], workers=0)
    setup.start_worker(*LANES, env={"LAB_VISIBLE": "0,1"})
    for model in ("big", "a"):
        get(send(setup, model))
    assert sorted(card.used for card in setup.cards) == [3 * GIB, 7 * GIB]


class TestConcurrency:
    @pytest.fixture
    def setup(self, launch):
        return launch("lab", *LANES)

    def test_it_keeps_that_many_tasks_in_flight_on_one_resident(self, setup):
        results = [send(setup, "parallel", "wait:fill", lane=lane) for lane in ("batch", "realtime") * 3]
        started("wait:fill", 3)
        assert depth(setup, "batch.parallel") + depth(setup, "realtime.parallel") == 3
        flag("fill").touch()
        assert set(all_of(results)) == {"parallel/wait:fill"}
        assert len(notes("loaded", model="parallel")) == 1

    def test_stopping_one_task_leaves_the_others_running(self, setup):
        survivor, revoked = send(setup, "parallel", "wait:survive"), send(setup, "parallel", "wait:revoke")
        started("wait:revoke")
        revoked.revoke(terminate=True)
        limited = [
            send(setup, "parallel", "wait:never", **{limit: 0.3})
            for limit in ("time_limit", "soft_time_limit")
        ]
        errors = [type(error) for error in all_of([revoked, *limited])]
        assert errors == [TaskRevokedError, TimeLimitExceeded, SoftTimeLimitExceeded]
        flag("survive").touch()
        assert get(survivor) == "parallel/wait:survive"
        assert len(notes("run", word="wait:survive")) == 1

    def test_a_thread_that_cannot_be_stopped_costs_the_runner_and_nothing_else(self, setup):
        mate = send(setup, "parallel", "wait:mate")
        pid = started("wait:mate")["pid"]
        with pytest.raises(TimeLimitExceeded):
            get(send(setup, "parallel", "sleep:300", time_limit=0.3))
        assert not is_alive(pid)
        flag("mate").touch()
        assert get(mate) == "parallel/wait:mate"

    def test_only_the_task_that_crashes_is_charged(self, setup):
        mate = send(setup, "parallel", "sleep:0.5")
        started("sleep:0.5")
        outcomes = all_of([mate, send(setup, "parallel", "crash:99")])
        assert [type(outcome) for outcome in outcomes] == [str, WorkerLostError]
        assert len(notes("run", word="crash:99")) == 3

    def test_a_message_that_is_not_due_leaves_the_free_places_open(self, setup):
        send(setup, "parallel", "wait:never")
        started("wait:never")
        send(setup, "parallel", countdown=3600)
        assert get(send(setup, "parallel")) == "parallel/hi"

    def test_tasks_that_do_not_fit_together_run_fewer_at_once(self, setup):
        assert set(all_of([send(setup, "parallel", "use:3GB") for _ in range(12)])) == {"parallel/use:3GB"}
        assert (setup.cards[0].out_of_memory_count, len(notes("loaded"))) == (1, 1)
