"""The tab's markup, from snapshots that real workers would take minutes to produce."""

import re
import typing

import flower.urls
import pytest
from tornado.escape import xhtml_escape

from celery_gpu.flower import layout
from celery_gpu.flower.site import Board, Templates
from celery_gpu.flower.usage import chart
from celery_gpu.monitoring.snapshot import Snapshot

from .names import markup

GIB = 2**30


def filled(kind, text):
    """A value of this type in which every field is there, and every text is `text`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        return {name: filled(each, text) for name, each in typing.get_type_hints(kind).items()}
    if origin is typing.Literal:
        return arguments[0]
    if origin is dict:
        return {text: filled(arguments[1], text)}
    if arguments:
        return [filled(arguments[0], text)] if origin is list else filled(arguments[0], text)
    return text if kind is str else kind(1)


def board(snapshot, *opened):
    templates = Templates(flower.urls.settings["template_path"], "")
    return Board(templates, layout.Palette(), opened=frozenset(opened))(snapshot).decode()


@pytest.fixture
def snapshot():
    return filled(Snapshot, "x")


@pytest.fixture
def worker(snapshot):
    return snapshot["workers"][0]


@pytest.mark.parametrize("drained", [False, True])
def test_every_text_of_a_snapshot_is_escaped(drained):
    snapshot = filled(Snapshot, markup("any"))
    [worker] = snapshot["workers"]
    worker.update(drained=drained, outdated=worker["outdated"] * drained)
    worker["devices"][0].update(drained=drained)
    worker["devices"][0]["models"][0].update(pinned=drained)
    page = board(snapshot)
    assert page.count(xhtml_escape(markup("any"))) > 20
    assert "<img" not in page and "'\">" not in page


@pytest.mark.parametrize("state", ["stale", "offline"])
def test_a_silent_worker_is_marked_and_its_tasks_do_not_count(snapshot, worker, state):
    worker.update(state=state, answering=False, missed_at=None, last_heard=snapshot["at"] - 45)
    if state == "offline":
        worker.update(devices=[], activity=None)
    page = board(snapshot)
    assert f">{state}<" in page and "last heard 45 s ago" in page and 'id="gpu-running">0<' in page


def test_the_bar_accounts_for_the_whole_card(worker):
    device = worker["devices"][0]
    device.update(total=24 * GIB, reserved_by_others=3 * GIB, foreign=2 * GIB, free=9 * GIB)
    device["models"][0]["reserved"] = 8 * GIB
    sizes = {each.label: each.size // GIB for each in layout.memory(device, {"x": ""})}
    assert sizes == {"x": 8, "Reservations": 3, "Foreign use": 2, "Free": 9, "Off limits": 2}


def test_the_timeline_goes_by_the_workers_clock_and_joins_close_runs(snapshot, worker):
    span = worker["activity"]["timeline"]["x"][0] | {"kind": "run", "outcome": "SUCCESS", "detail": ""}
    times = [(9970, 9973), (9973.1, 9976), (9994, 10000)]
    spans = [span | {"start": start, "end": end} for start, end in times]
    worker["activity"].update(at=10000, timeline={"x": spans})
    marks = layout.timeline(worker, "x", snapshot, layout.window(snapshot))["x"]
    assert [(mark.left, mark.width, mark.words) for mark in marks] == [
        (50, 10, "2 tasks from x, 6 s"),
        (90, 10, "1 task from x, 6 s"),
    ]


def test_a_model_keeps_its_colour_when_others_come_and_go(snapshot, worker):
    palette, device, worker["activity"] = layout.Palette(), worker["devices"][0], None
    seen = []
    for names in ("ab", "cb"):
        device["models"] = [{"name": name} for name in names]
        seen.append(palette.colours(snapshot))
    assert seen[0]["b"] == seen[1]["b"] != seen[1]["c"]


def test_of_a_thousand_queues_and_models_the_worst_show_and_all_can_be_opened(snapshot, worker):
    device, names = worker["devices"][0], [f"m{number}" for number in range(1000)]
    queue, model = snapshot["queues"][0], device["models"][0] | {"state": "idle", "tasks": []}
    snapshot["queues"] = [
        *(queue | {"model": name} for name in names),
        queue | {"model": "deep", "depth": 500},
    ]
    device["models"] = [
        *(model | {"name": name} for name in names),
        model | {"name": "busy", "state": "running"},
    ]
    for opened, queues, models in (([], 20, 18), (["lanes"], 1002, 18), (["models x x"], 20, 1001)):
        page = board(snapshot, *opened)
        shown = re.findall(r'<tr data-key="x\.(\w+)', page), re.findall(r'data-key="model (\w+)', page)
        assert [(each[0], len(each)) for each in shown] == [("deep", queues), ("busy", models)]
        assert page.count("Show fewer") == len(opened)


def test_the_memory_that_is_taken_and_what_is_free_add_up_to_the_budget(snapshot, worker):
    sizes = {"reserved": 20 * GIB, "reserved_by_others": 3 * GIB, "foreign": GIB, "free": 0, "used": 18 * GIB}
    worker["devices"][0].update(sizes, budget=24 * GIB, total=24 * GIB)
    page = board(snapshot)
    assert ">24 GiB of 24 GiB taken<" in page and "Free 0 B" in page


def test_the_reasons_of_other_workers_fold_behind_the_first(snapshot):
    snapshot["queues"][0]["reasons"] = ["One.", "Two.", "Three."]
    shown, _, folded = board(snapshot).partition("</summary>")
    assert "<summary>One. <" in shown and "Two." not in shown and "Three." in folded


def test_only_a_project_that_can_be_named_can_be_cancelled(snapshot):
    snapshot["projects"] = {"a&b": 3, "": 2, "#17": 1}
    assert re.findall(r"cancel\?project=([^\"]*)", board(snapshot)) == ["a%26b"]


def test_a_chart_keeps_every_second_though_it_colours_only_the_largest():
    made = chart([{f"p{number}": number for number in range(1, 13)}, {}, {"p1": 99}])
    assert [(each.name, each.seconds) for each in made.shares[:2]] == [("p1", 100), ("p12", 12)]
    assert [sum(seconds for _, seconds in column) for column in made.columns] == [78, 0, 99]
    assert (len(made.shares), len(made.columns[0]), made.total, made.peak) == (12, 11, 177, 99)
