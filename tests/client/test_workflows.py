"""Chains, chords, errbacks and maps of GPU tasks, and tasks that decide their own ends."""

import json

import pytest
from celery import Celery, chain, chord, group
from celery.exceptions import WorkerLostError

import celery_gpu
from celery_gpu.metrics import collector
from celery_gpu.testing import wait_until

from ..apps.journal import notes
from ..support import LANES, dead_letters, get


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("workflows", *LANES, env={"CELERY_GPU_HISTORY": "on"})


@pytest.fixture(params=["on a worker", "eager"])
def run(request):
    if request.param == "eager":
        return lambda canvas, **options: canvas.apply(**options).get()
    return lambda canvas, **options: get(canvas.apply_async(**options))


def test_lane_and_project_on_a_chain_reach_every_step_without_its_own(setup, run):
    w = setup.tasks
    steps = w.step.s().set(project="own") | w.relay.s() | w.urgent.s() | w.step.s().set(lane="batch")
    assert run(steps, lane=" Interactive", project="acme") == [
        "net:base interactive own",
        "other interactive acme",
        "net:base batch acme",
    ]
    assert run(steps) == ["net:base batch own", "other realtime None", "net:base batch None"]


def test_model_on_a_chain_reaches_the_steps_declared_like_the_first(setup, run):
    w = setup.tasks
    steps = (
        w.relay.s() | w.step.s() | w.urgent.s() | w.judge.s() | w.step.s().set(model="net:base") | w.step.s()
    )
    models = [each.split()[0] for each in run(steps, model="net:tuned")]
    assert models == ["net:tuned", "other", "net:critic", "net:base", "net:tuned"]


def test_choices_on_a_chord_reach_its_header_and_its_body(setup, run):
    w = setup.tasks
    whole = chord([w.step.s(), w.step.s().set(lane="batch") | w.step.s()], w.urgent.s() | w.step.s())
    assert run(whole, lane="interactive", model="net:tuned", project=7) == [
        "net:tuned interactive 7",
        "net:tuned batch 7",
        "net:tuned interactive 7",
        "other interactive 7",
        "net:tuned interactive 7",
    ]


def test_a_chord_that_is_called_with_its_body(setup):
    w = setup.tasks
    assert get(chord([w.step.s()])(w.step.s(), project="acme")) == ["net:base batch acme"] * 2


def test_choices_on_a_group_reach_the_members_of_a_generator(setup, run):
    w = setup.tasks
    members = group(task.s() for task in (w.step, w.urgent, w.step))
    assert run(members, model="net:tuned", lane="batch") == [
        ["net:tuned batch None"],
        ["other batch None"],
        ["net:tuned batch None"],
    ]


def test_an_inner_canvas_keeps_its_choices_and_a_later_choice_replaces_an_earlier(setup, run):
    step = setup.tasks.step
    inner = (step.s() | step.s()).set(project="old").set(project="inner")
    built = chain(step.s(), step.s(), project="built")
    whole = (step.s() | inner | built).set(project="earlier", lane="realtime")
    projects = [each.split(None, 1)[1] for each in run(whole, project="outer")]
    assert projects == [f"realtime {name}" for name in ("outer", "inner", "inner", "built", "built")]


@pytest.mark.parametrize("name", ["swap", "swap_in_batch"])
def test_a_replacement_keeps_the_lane_project_and_model_as_a_later_step_would(setup, run, name):
    w, swap = setup.tasks, getattr(setup.tasks, name)
    options = {"lane": "interactive", "project": "acme", "model": "net:tuned"}
    kept = "net:tuned interactive acme"
    assert run(swap.s(w.step.s()), **options) == [kept]
    assert run(swap.s(w.step.s())) == ["net:base batch None"]
    assert run(swap.s(w.step.map([[]])), **options) == [[kept]]
    assert run(swap.s(group(w.step.s(), w.urgent.s())), **options) == [[kept], ["other interactive acme"]]
    steps = w.urgent.s() | w.relay.s() | w.judge.s() | w.step.s().set(lane="batch") | w.step.s()
    assert run(swap.s(steps.set(project="own")), **options) == [
        "other interactive own",
        "net:critic interactive own",
        "net:tuned batch own",
        "net:tuned interactive own",
    ]
    # The steps that follow the replaced task are not part of its replacement.
    assert run(swap.s(w.step.s() | w.step.s()).set(**options) | w.step.s()) == [
        kept,
        kept,
        "net:base batch None",
    ]


def test_a_task_without_a_model_gives_none_to_its_replacement(setup, run):
    w = setup.tasks
    assert run(w.swap_bare.s(w.step.s()), lane="realtime") == ["net:base realtime None"]


def test_an_ordinary_task_passes_its_lane_and_project_to_its_replacement(setup, run):
    w, options = setup.tasks, {"lane": "interactive", "project": "acme"}
    kept = "net:base interactive acme"
    assert run(w.dispatch.s(w.step.s()), **options) == [kept]
    for retry in ({}, {"headers": {"x": 1}}, {"project": "acme"}):
        assert run(w.dispatch.s(w.step.s(), retry), **options) == [kept]
    assert run(w.dispatch.s(w.step.s()), project=0) == ["net:base batch 0"]
    assert run(w.dispatch.s(w.dispatch.si(w.step.s())) | w.step.s(), **options) == [kept, kept]
    assert run(w.dispatch.s(w.step.s().set(lane="batch")), **options) == ["net:base batch acme"]
    assert run(w.dispatch.s(w.step.s())) == ["net:base batch None"]
    assert run(w.dispatch.s(w.step.s()) | w.step.s(), model="net:tuned") == [
        "net:base batch None",
        "net:tuned batch None",
    ]


def test_a_sender_without_the_tasks_code_chooses_for_the_whole_chain(setup):
    with celery_gpu.install(Celery("sender", set_as_current=False)) as sender:
        sender.tasks.clear()
        steps = chain([sender.signature(name) for name in ("step", "relay", "urgent", "step")])
        result = steps.apply_async(lane="interactive", model="net:tuned")
    assert get(setup.app.AsyncResult(result.id)) == [
        "net:tuned interactive None",
        "other interactive None",
        "net:tuned interactive None",
    ]


@pytest.mark.parametrize("lane", ["interactive", None])
def test_a_sender_without_the_tasks_code_chooses_for_a_replacement_too(setup, lane):
    options = {"project": "acme"} | ({"lane": lane} if lane else {})
    with celery_gpu.install(Celery("sender", set_as_current=False)) as sender:
        sender.tasks.clear()
        sent = [
            sender.send_task(*call, **options) for call in (["dispatch", [setup.tasks.step.s()]], ["step"])
        ]
    assert [get(setup.app.AsyncResult(each.id)) for each in sent] == [
        [f"net:base {lane or 'batch'} acme"]
    ] * 2


def test_a_slip_on_a_chain_is_refused_before_any_step_is_sent(setup):
    steps = setup.tasks.relay.s() | setup.tasks.step.s()
    with pytest.raises(celery_gpu.UnknownLane, match="Did you mean 'realtime'"):
        steps.apply_async(lane="realtim")
    with pytest.raises(celery_gpu.UnknownModel, match="Did you mean 'tuned'"):
        steps.apply_async(model="net:tund")


def test_map_starmap_and_chunks_follow_another_step(setup, run):
    step, own = setup.tasks.step, ["x", "net:tuned realtime acme"]
    options = {"model": "net:tuned", "lane": "realtime", "project": "acme"}
    assert run(step.s() | step.map([["x"]]), **options) == [own]
    assert run(step.s() | step.starmap([[["x"]]]), **options) == [own]
    assert run(step.s() | step.chunks([[["x"]]] * 3, 2), **options) == [[own, own], [own]]
    assert run(step.s() | setup.tasks.bare.map([1, 2])) == [2, 4]
    assert run(setup.tasks.urgent.map([[]])) == [["other realtime None"]]


@pytest.mark.parametrize("failing", ["fail", "fail_on_cpu"])
def test_an_errback_runs_on_its_own_model_which_does_not_fit_beside_the_failed_tasks(setup, failing):
    w = setup.tasks
    errbacks = [
        w.on_error.s("given").set(model="net:tuned"),
        w.on_error_bound.s(),
        w.on_error_by_id.s("by id"),
    ]
    failed = getattr(w, failing).apply_async([1, "two"], link_error=errbacks)
    wait_until(lambda: len(notes("errback", id=failed.id)) == 3)
    for tag, model in (("given", "net:tuned"), ("bound", "other")):
        [seen] = notes("errback", id=failed.id, tag=tag)
        assert (seen["model"], seen["args"], seen["error"]) == (model, [1, "two"], "KeyError")
        assert 'raise KeyError("lost", object)' in seen["traceback"]


def test_an_errback_of_a_chord_and_of_an_eager_call(setup):
    w = setup.tasks
    whole = chord([w.step.s(), w.fail_on_cpu.s()], w.relay.s().on_error(w.on_error.s("chord"))).delay()
    wait_until(lambda: notes("errback", id=whole.id, tag="chord", error="ChordError"))
    eager = w.fail_on_cpu.apply(link_error=w.on_error.s("eager"))
    assert notes("errback", id=eager.id, tag="eager", error="KeyError")


@pytest.mark.parametrize("name", ["decides", "decides_in_batch"])
def test_retry_reject_and_ignore_are_never_device_faults(setup, name):
    task = getattr(setup.tasks, name)
    _, runner = get(task.delay("first"))
    assert get(task.delay(f"retry {name}")) == [3, runner]
    for word in (f"ignore {name}", f"reject {name}"):
        task.delay(word)
        wait_until(lambda word=word: notes("decided", word=word))
        assert get(task.delay("next"))[1] == runner
        assert len(notes("decided", word=word)) == 1


@pytest.mark.slow
def test_a_crash_shows_its_stack_and_is_counted_everywhere(setup):
    w = setup.tasks
    crashed = w.crash.apply_async([8], link_error=w.on_error.s())
    with pytest.raises(WorkerLostError, match="SIGSEGV"):
        get(crashed)
    wait_until(lambda: notes("errback", id=crashed.id, error="WorkerLostError"))
    frame = 'workflows.py", line'
    assert setup.worker.log.count("Fatal Python error: Segmentation fault") == 3
    assert frame in setup.worker.log.partition("Fatal Python error")[2]
    [letter] = wait_until(lambda: [each for each in dead_letters(setup, 1) if each.id == crashed.id])
    assert frame in letter.traceback

    shown = " ".join(setup.celery("gpu", "status", "-t", "20").stdout.split())
    assert "The runner of other has crashed 3 times, most recently" in shown
    snapshot = celery_gpu.status(setup.app, 10)
    assert snapshot["workers"][0]["counts"]["crashes"] == 3
    [metric] = (each for each in collector(lambda: snapshot).collect() if each.name == "celery_gpu_crashes")
    assert {each.labels["model"]: each.value for each in metric.samples if each.value} == {"other": 3}

    def total():
        return json.loads(setup.celery("gpu", "history", "--task", "crash", "--json").stdout)["total"]

    wait_until(lambda: total()["count"] == 3)
    assert (total()["crashed"], total()["failures"]) == (3, 1)
