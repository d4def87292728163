"""Tasks with several models."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import celery_gpu
from celery_gpu import ConfigurationError, gpu_model, gpu_task, servers
from celery_gpu.cli.status import _not_superseded
from celery_gpu.models.registry import get_model, models, sets
from celery_gpu.models.switching import Switcher
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, Together, get, residents


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("studio", *LANES)


def loaded(setup):
    return {name for name, each in residents(setup).items() if each["state"] in ("idle", "running")}


def test_a_set_replaces_its_models_copy_and_then_runs_that_models_tasks(setup):
    tasks = setup.tasks
    assert get(tasks.one.delay())["names"] == ["speech"]
    assert loaded(setup) == {"speech"}
    both = get(tasks.both.delay("hello"))
    assert (both["names"], both["word"]) == (["speech", "speakers"], "hello")
    alone = [get(tasks.one.apply_async(model=name)) for name in ("speech", "speakers")]
    assert [(each["pid"], *each["ids"]) for each in alone] == [(both["pid"], each) for each in both["ids"]]
    backwards = get(tasks.backwards.delay())
    assert (backwards["ids"], backwards["task"]) == (both["ids"][::-1], "studio.reversed")
    assert loaded(setup) == {"speech+speakers"}
    assert [len(notes("read", model=name)) for name in both["names"]] == [1, 1]


def test_a_set_is_evicted_whole_and_comes_back_from_ram_in_the_same_runner(setup):
    tasks = setup.tasks
    first = get(tasks.both.delay())
    assert get(tasks.one.apply_async(model="video"))["pid"] == first["pid"]
    assert loaded(setup) == {"video"}
    assert get(tasks.both.delay())["pid"] == first["pid"]
    assert len(notes("read", model="speech")) == 1
    assert setup.cards[0].out_of_memory_count == 0


def test_a_set_may_mix_a_copy_in_ram_with_a_plain_loader(setup):
    assert get(setup.tasks.mixed.delay())["names"] == ["speakers", "faces"]
    get(setup.tasks.one.apply_async(model="video"))
    assert [
        len(notes(*each, model=name)) for *each, name in [("read", "speakers"), ("cleaned", "faces")]
    ] == [1, 1]


def test_batches_and_maps_get_every_model(setup):
    sent = Together(setup, [setup.tasks.batched.s(word) for word in "abcde"])
    assert sent.values == [f"speech speakers {word}" for word in "abcde"]
    assert sent.batches == [[*"abcd"], ["e"]]
    assert get(setup.tasks.batched.map("xy").delay()) == ["speech speakers x", "speech speakers y"]
    assert [each["word"] for each in get(setup.tasks.both.map("xy").delay())] == ["x", "y"]


def test_each_model_has_its_own_variant_and_a_switch_needs_no_load(setup):
    def edit(model):
        return get(setup.tasks.edit.apply_async(model=model))

    first, switched = edit(None), edit("Writer: Y")
    assert first["names"] == ["speakers", "grammar:en", "writer:x"]
    assert (switched["names"], switched["ids"]) == (["speakers", "grammar:en", "writer:y"], first["ids"])
    alone = get(setup.tasks.one.apply_async(model="writer:x"))
    assert (alone["names"], alone["ids"]) == (["writer:x"], first["ids"][2:])
    other = edit([setup.tasks.speakers, "grammar:de", "writer:y"])
    assert other["names"] == ["speakers", "grammar:de", "writer:y"]


def test_a_variant_on_a_chain_reaches_its_model_inside_and_outside_sets(setup):
    def names(steps, model):
        last = steps.apply_async(model=model)
        return [get(each)["names"] for each in (last.parent, last)]

    edit, write = setup.tasks.edit.si(), setup.tasks.write.si()
    in_set = ["speakers", "grammar:en", "writer:y"]
    assert names(write | edit, "writer:y") == [["writer:y"], in_set]
    assert names(edit | write, "writer:y") == [in_set, ["writer:y"]]
    assert names(edit | write, in_set) == [in_set, ["writer:y"]]
    assert names(edit | write, "grammar:de") == [["speakers", "grammar:de", "writer:x"], ["writer:x"]]


def test_calls_inside_a_runner_reuse_its_models_and_load_only_the_others(setup):
    own, one, backwards, mixed = get(setup.tasks.nested.delay())
    speech, speakers = own["ids"]
    assert (one["ids"], backwards["ids"], mixed["ids"][0]) == ([speech], [speakers, speech], speakers)
    assert mixed["names"] == ["speakers", "faces"]


def test_a_set_that_can_never_fit_is_named_at_the_start_and_by_why(setup):
    assert "speech+video is too big for this worker: it needs 9" in setup.worker.log
    waiting = setup.tasks.too_big.delay()
    assert "speech+video can never run on this worker" in str(celery_gpu.why(setup.app, waiting.id))


def test_cancelling_by_model_reaches_the_sets_that_have_it(setup):
    waiting = setup.tasks.too_big.delay()
    with pytest.raises(celery_gpu.NothingToCancel):
        celery_gpu.cancel(setup.app, model="speakers")
    assert celery_gpu.cancel(setup.app, model="Video") >= 1
    assert waiting.state == "REVOKED"
    setup.tasks.too_big.delay()
    assert celery_gpu.cancel(setup.app, model="Video + speech") == 1


def test_why_says_that_a_models_task_waits_for_its_set(setup):
    held = setup.tasks.hold.delay("why")
    wait_until(lambda: notes("holding", gate="why"))
    waiting = setup.tasks.one.delay()
    wait_until(lambda: "On GPU 0, speech+speakers" in str(celery_gpu.why(setup.app, waiting.id)))
    flag("why").touch()
    get(held), get(waiting)


@pytest.mark.slow
def test_commands_reach_a_model_inside_a_set(setup):
    assert "speech+video needs 9" in " ".join(setup.celery("gpu", "doctor").stdout.split())
    assert setup.celery("gpu", "unload", "speakers", "--wait").returncode == 0
    assert not any("speakers" in name for name in loaded(setup))
    assert setup.celery("gpu", "load", "Speech + Speakers", "--wait").returncode == 0
    assert "speech+speakers is loaded" in setup.celery("gpu", "load", "speech", "--wait").stdout
    assert "idle" in setup.celery("gpu", "models", "speakers").stdout


@pytest.mark.slow
def test_a_direct_call_loads_a_set_together_and_keeps_one_copy_of_each(gpu_cluster):
    script = """
import json
from tests.apps.studio import both, edit, one, too_big
from celery_gpu.client import direct
one()
answers = [both(), one(), both.apply().get(), [*direct._loaded], edit.apply(model="writer:y").get()]
try:
    too_big()
except Exception as error:
    print(json.dumps([*answers, str(error)]))
"""
    env = gpu_cluster("tests.apps.studio").environ()
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, timeout=60)
    both, one, eager, held, edit, error = json.loads(printed)
    assert (one["ids"], eager["ids"], held) == (both["ids"][:1], both["ids"], ["speech+speakers"])
    assert edit["names"] == ["speakers", "grammar:en", "writer:y"]
    assert "speech+video needs 9" in error


@pytest.mark.parametrize(
    ("task", "model", "message"),
    [
        ("both", "video", "the task takes speech\\+speakers. Give a list of 2 models"),
        ("both", ["speech", "faces"], r"No task is declared with model=\[speech, faces\]"),
        ("both", ["speech", "speekers"], "There is no model 'speekers'. Did you mean"),
        ("both", "speech:x", "has no variants"),
        ("one", ["speech", "speakers"], "the task takes speech. Give one model"),
        ("edit", "grammar:fr", "has no variant 'fr'"),
        ("edit", ["speakers", "grammar", "writer:x"], "'grammar' has variants"),
    ],
)
def test_a_slip_in_a_call_is_named(setup, task, model, message):
    with pytest.raises(ConfigurationError, match=message):
        getattr(setup.tasks, task).apply_async(model=model)


def test_models_without_an_order_are_refused():
    with pytest.raises(ConfigurationError, match="model= is a set, which has no order"):
        gpu_task(model={"speech", "speakers"})


@pytest.mark.parametrize(
    ("reloads", "shown"),
    [
        (["a", "a+b"], ["a+b"]),
        (["a+b", "a"], ["a+b", "a"]),
        (["a+b", "a", "b"], ["a", "b"]),
        (["a:x", "a:y", "a:x"], ["a:y", "a:x"]),
        (["a:x", "a"], ["a"]),
    ],
)
def test_status_drops_a_reload_whose_models_have_been_reloaded_since(reloads, shown):
    assert [each["model"] for each in _not_superseded([{"model": name} for name in reloads])] == shown


@pytest.fixture
def left():
    before = dict(models), dict(sets)
    gpu_model(name="right", vram="2GB", keep_alive="1h", concurrency=4)(lambda: None)
    gpu_model(name="wide", vram="1GB", gpus=2)(lambda: None)
    servers.ollama("served", url="http://127.0.0.1:1", vram="1GB")
    yield gpu_model(name="left", vram="1GB", max_copies=2)(lambda: None)
    for table, was in zip((models, sets), before, strict=True):
        table.clear()
        table.update(was)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (["right", " LEFT"], "lists 'LEFT' twice"),
        (["left:x"], "lists 'left' twice"),
        ([None], "Give a function decorated with @gpu_model"),
        (["served"], "served is a server"),
        (["wide"], "the same gpus="),
        ([f"m{n}" for n in range(8)], "up to 8 models"),
        (["right"], r"must start with the parameters \(left, right\)"),
    ],
)
def test_a_slip_in_the_list_is_named(left, others, message):
    with pytest.raises(ConfigurationError, match=message):
        gpu_task(model=[left, *others])(lambda only: None)


def test_an_empty_list_is_refused():
    with pytest.raises(ConfigurationError, match=r"model= is \[\]"):
        gpu_task(model=[])


def test_a_set_takes_the_options_that_suit_all_of_its_models(left):
    gpu_task(model=[left, "right"])
    both = get_model("left+right")
    assert (both.vram, both.keep_alive, both.concurrency, both.max_copies) == (3 * left.vram, 3600, 1, 2)


def test_a_direct_call_may_be_the_first_to_switch_a_model(setup):
    switcher = Switcher("writer", get_model("writer"), model := SimpleNamespace())
    with switcher.selected("writer:y"):
        pass
    assert model.adapter == ":y"
