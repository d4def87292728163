"""Loading, caching and evicting, within the budget."""

import pytest

from celery_gpu import LoadTimeout, UnknownModel
from celery_gpu.testing import allocate, wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, devices, get, is_alive, residents, started


@pytest.fixture
def setup(launch):
    return launch("lab", *LANES)


def run(setup, model, word="hi", **options):
    return get(setup.tasks.do.apply_async([word], model=model, **options))


def test_a_model_is_loaded_once_and_one_idle_model_makes_room(setup):
    assert [run(setup, model) for model in "abac"] == ["a/hi", "b/hi", "a/hi", "c/hi"]
    assert [load["model"] for load in notes("loaded")][:3] == ["a", "b", "c"]
    # Which one goes depends on their measured load times, which are noise here.
    earlier = [load["pid"] for load in notes("loaded")][:2]
    wait_until(lambda: sum(map(is_alive, earlier)) == 1)


@pytest.mark.parametrize("hidden", [False, True], ids=["per-process figures", "totals only"])
def test_a_backlog_of_twice_the_card_runs_once_each_within_the_budget(launch, hidden):
    setup = launch("lab", workers=0)
    setup.cards[0].hide_processes(hidden)
    calls = [(model, f"{model} {n}") for n in range(10) for model in ("a", "big", "b", "small", "c")]
    results = [setup.tasks.do.apply_async([word], model=model) for model, word in calls]
    setup.start_worker(*LANES, "--vram-budget", "7.5 gb")
    assert all_of(results) == [f"{model}/{word}" for model, word in calls]
    assert len(notes("run")) == len(calls)
    assert setup.cards[0].peak <= 7.5 * 2**30


def test_a_model_in_use_is_not_evicted_and_waiting_work_stays_in_the_broker(setup):
    running = setup.tasks.do.apply_async(["wait:go"], model="big")
    started("wait:go")
    waiting = [setup.tasks.do.apply_async([n], model="a", lane="realtime") for n in range(3)]
    wait_until(lambda: "big" in setup.status()["workers"][0]["waiting"].get("realtime.a", ""))
    assert depth(setup, "realtime.a") == 3
    flag("go").touch()
    assert all_of([running, *waiting]) == ["big/wait:go", "a/0", "a/1", "a/2"]


def test_a_load_holds_one_message_only(setup):
    flag("slow-a").touch()
    results = [setup.tasks.do.apply_async([n], model="a") for n in range(5)]
    wait_until(lambda: notes("loading", model="a"))
    assert depth(setup, "batch.a") == 4
    flag("load-a").touch()
    assert all_of(results) == [f"a/{n}" for n in range(5)]


def test_higher_lanes_go_first(setup):
    first = setup.tasks.do.delay("wait:go")
    started("wait:go")
    rest = [setup.tasks.do.apply_async([lane], lane=lane) for lane in ("batch", "interactive", "realtime")]
    wait_until(lambda: len(setup.status()["workers"][0]["waiting"]) == 3)
    flag("go").touch()
    all_of([first, *rest])
    assert [run["word"] for run in notes("run")][1:] == ["realtime", "interactive", "batch"]


def test_realtime_work_starts_beside_a_running_batch_task(setup):
    setup.tasks.do.apply_async(["wait:never"], model="a")
    started("wait:never")
    assert run(setup, "small", lane="realtime") == "small/hi"


def test_one_worker_drives_every_card(launch):
    setup = launch("lab", *LANES, cards=["8GB", "8GB"])
    for model in ("big", "a"):
        setup.tasks.do.apply_async([f"wait:{model}"], model=model)
        started(f"wait:{model}")
    assert {load["card"] for load in notes("loaded")} == {card.uuid for card in setup.cards}
    assert [device["uuid"] for device in devices(setup)] == [card.uuid for card in setup.cards]


def test_keep_alive_pin_cache_and_cleanup(setup):
    for model in ("pinned", "brief", "tidy", "uncached", "uncached"):
        run(setup, model)
    wait_until(lambda: list(residents(setup)) == ["pinned"])
    assert len(notes("loaded", model="uncached")) == 2
    assert len(notes("cleaned")) == 1
    assert setup.cards[0].used == 2**30
    for model in ("big", "a"):
        run(setup, model)
    assert len(notes("loaded", model="pinned")) == 1
    assert "pinned" in residents(setup)


@pytest.mark.slow
def test_a_preloaded_model_is_loaded_before_any_task(launch):
    setup = launch("lab", *LANES, env={"LAB_PRELOAD": "1"})
    wait_until(lambda: notes("loaded", model="early"))
    run(setup, "early")
    assert len(notes("loaded")) == 1


def test_a_loader_that_raises_fails_the_task_with_its_traceback_and_works_once_mended(setup):
    flag("broken-a").touch()
    result = setup.tasks.do.apply_async(model="a", link_error=setup.tasks.on_error.s())
    with pytest.raises(FileNotFoundError, match="no weights for a"):
        get(result)
    assert 'lab.py", line' in result.traceback
    wait_until(lambda: notes("errback", id=result.id))
    flag("broken-a").unlink()
    assert run(setup, "a") == "a/hi"


def test_a_loader_that_hangs_is_ended_at_its_timeout(setup):
    flag("slow-impatient").touch()
    with pytest.raises(LoadTimeout, match="impatient did not load within 500 ms"):
        run(setup, "impatient")
    wait_until(lambda: not residents(setup))


@pytest.mark.slow
def test_a_model_too_big_is_named_and_its_tasks_wait_for_another_worker(launch):
    setup = launch("lab", *LANES, cards=["8GB", "120GB"], workers=0)
    worker = setup.start_worker(*LANES, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert "huge is too big for this worker: it needs 100 GiB" in worker.log
    result = setup.tasks.do.apply_async(model="huge")
    run(setup, "small")
    assert "no worker for batch.huge" in setup.status()["warnings"][0]
    setup.start_worker(*LANES, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert get(result) == "huge/hi"


@pytest.mark.parametrize("hidden", [False, True], ids=["per-process figures", "totals only"])
@pytest.mark.slow
def test_memory_that_others_use_counts_against_the_budget(setup, hidden):
    setup.cards[0].hide_processes(hidden)
    run(setup, "small")
    with allocate("6GB"):
        result = setup.tasks.do.apply_async(model="a")
        wait_until(lambda: "batch.a" in setup.status()["workers"][0]["waiting"])
        assert devices(setup)[0]["foreign"] == 6 * 2**30
        assert not notes("loading", model="a")
    assert get(result) == "a/hi"
    assert setup.cards[0].out_of_memory_count == 0


def test_a_card_that_cannot_be_read_admits_nothing_and_recovers(setup):
    setup.cards[0].fail("GPU is lost")
    result = setup.tasks.do.delay()
    wait_until(lambda: "GPU is lost" in (devices(setup)[0]["problem"] or ""))
    assert not notes("loading")
    setup.cards[0].recover()
    assert get(result) == "small/hi"


def test_each_variant_is_loaded_and_cached_on_its_own(setup):
    names = ["styled:Anime", "styled:photo", "Styled: anime"]
    assert [run(setup, name) for name in names] == ["styled:Anime/hi", "styled:photo/hi", "styled:Anime/hi"]
    assert len(notes("loaded")) == 2


def test_a_new_variant_needs_no_restart_and_an_unlisted_one_never_reaches_the_loader(setup):
    # With nothing listed, the sender leaves it to the worker.
    with pytest.raises(UnknownModel, match=r"no variant '\.\./secrets'"):
        run(setup, "tuned:../secrets")
    (setup.folder / "tunes" / "My Tune v2").mkdir(parents=True)
    assert run(setup, "tuned:My Tune v2") == "tuned:My Tune v2/hi"
    with pytest.raises(UnknownModel, match="Did you mean 'My Tune v2'"):
        setup.tasks.do.apply_async(model="tuned:My Tune v3")
    assert [load["model"] for load in notes("loading")] == ["tuned:My Tune v2"]


def test_later_loads_find_their_libraries_imported_and_draw_their_own_random_numbers(setup):
    def load():
        return get(setup.tasks.whatever.apply_async(model="numeric"))

    wait_until(lambda: load()[0])
    (imported, first), (_, second) = load(), load()
    assert imported
    assert first != second


@pytest.mark.slow
def test_work_goes_to_the_worker_that_has_its_model(launch):
    setup = launch("lab", cards=["8GB", "8GB"], workers=0)
    for index in "01":
        setup.start_worker(*LANES, env={"CUDA_VISIBLE_DEVICES": index})
    flag("slow-big").touch()
    results = [setup.tasks.do.apply_async([n], model="big") for n in range(2)]
    wait_until(lambda: notes("loading"))
    flag("load-big").touch()
    all_of(results)
    assert len({run["worker"] for run in notes("run")}) == 1


@pytest.mark.slow
def test_a_preemptible_task_gives_way_and_in_the_end_finishes(launch):
    setup = launch("lab", *LANES, env={"CELERY_GPU_MAX_PREEMPTIONS": "2"})
    result = setup.tasks.yielding.delay("wait:go")
    for attempt in (1, 2):
        started("wait:go", attempt)
        assert run(setup, "a", lane="realtime") == "a/hi"
    started("wait:go", 3)
    urgent = setup.tasks.do.apply_async(model="a", lane="realtime")
    wait_until(lambda: "realtime.a" in setup.status()["workers"][0]["waiting"])
    flag("go").touch()
    assert all_of([result, urgent]) == ["big/wait:go", "a/hi"]
    assert len(notes("run", word="wait:go")) == 3
