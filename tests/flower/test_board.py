"""The tab's markup, from snapshots that real workers would take minutes to produce."""

import re
import typing

import flower.urls
import pytest
from tornado.escape import xhtml_escape

from celery_gpu.flower import layout
from celery_gpu.flower.site import Templates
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


def board(snapshot):
    template = Templates(flower.urls.settings["template_path"], "").load("gpu-board.html")
    colours = layout.Palette().colours(snapshot)
    return template.generate(snapshot=snapshot, colours=colours, retry_refusal="").decode()


@pytest.fixture
def snapshot():
    return filled(Snapshot, "x")


@pytest.fixture
def worker(snapshot):
    return snapshot["workers"][0]


def test_every_text_of_a_snapshot_is_escaped():
    page = board(filled(Snapshot, markup("any")))
    assert page.count(xhtml_escape(markup("any"))) > 20
    assert "<img" not in page and "'\">" not in page


@pytest.mark.parametrize("state", ["stale", "offline"])
def test_a_silent_worker_is_marked_and_its_tasks_do_not_count(snapshot, worker, state):
    worker.update(state=state, answering=False, last_heard=snapshot["at"] - 45)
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


def test_a_thousand_queues_and_models_give_a_short_page_that_counts_them(snapshot, worker):
    device, names = worker["devices"][0], [f"m{number}" for number in range(1000)]
    snapshot["queues"] = [snapshot["queues"][0] | {"model": name} for name in names]
    device["models"] = [device["models"][0] | {"name": name} for name in names]
    page = re.sub(r"\s+", " ", board(snapshot))
    assert page.count("<tr") < 40 and "with 975 tasks waiting" in page and "988 more models" in page


def test_the_reasons_of_many_devices_fold_behind_the_first(snapshot):
    devices = " ".join(f"GPU {index} has 1.5 GiB of its budget free." for index in range(16))
    snapshot["queues"][0]["reasons"] = [f"x needs 9 GiB. {devices}"]
    shown, _, folded = board(snapshot).partition("</summary>")
    assert "<summary>x needs 9 GiB. GPU 0 has 1.5 GiB of its budget free. <" in shown and "15 more" in shown
    assert "GPU 15 has" in folded
