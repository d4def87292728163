"""The details of Flower, Tornado and Celery that the tab relies on, and that none of them promises."""

import inspect
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace

import flower
import pytest
from celery import Celery, states
from celery.events.state import Task
from flower import command, urls
from flower.api import BaseApiHandler
from flower.api.tasks import GetQueueLengths
from flower.app import Flower
from flower.options import default_options
from flower.views import BaseHandler, broker, monitor
from tornado.template import Loader

from celery_gpu.client.plugin import installed
from celery_gpu.compat.flower import forget_old_failures, patched_template
from celery_gpu.flower import extend

TEMPLATES, STATIC = Path(urls.settings["template_path"]), Path(urls.settings["static_path"])


def test_the_command_looks_up_its_application_class_when_it_runs():
    assert entry_points(group="celery.commands")["flower"].value == "flower.command:flower"
    assert "Flower" in inspect.unwrap(command.flower.callback).__code__.co_names


@pytest.mark.parametrize(
    ("path", "handler"),
    [("/broker", broker.BrokerView), ("/api/queues/length", GetQueueLengths), ("/metrics", monitor.Metrics)],
)
def test_the_routes_that_are_taken_over_have_the_handlers_that_are_extended(path, handler):
    pairs = (each if isinstance(each, tuple) else (each.regex.pattern, each.target) for each in urls.handlers)
    assert {pattern.rstrip("$"): target for pattern, target, *_ in pairs}[path] is handler
    assert inspect.iscoroutinefunction(inspect.unwrap(handler.get))


@pytest.mark.parametrize("handler", [broker.BrokerView, GetQueueLengths])
def test_queues_come_from_get_broker(handler):
    assert {"get_broker", "queues"} <= set(inspect.unwrap(handler.get).__code__.co_names)


def test_the_base_handlers_hold_flowers_rules():
    assert {"get_current_user", "check_xsrf_cookie"} <= vars(BaseHandler).keys()
    assert "prepare" in vars(BaseApiHandler) and urls.settings["xsrf_cookies"]
    assert all(name in default_options for name in ("read_only", "auth", "basic_auth", "auto_refresh"))
    assert "blocking_runner" in Flower.__init__.__code__.co_names


def test_the_templates_have_the_places_that_are_patched():
    for name in ("navbar.html", "task.html"):
        assert 'include "gpu-' in patched_template(name, (TEMPLATES / name).read_text(), ["gpu_lane"])
    assert "Broker</a>" in (TEMPLATES / "navbar.html").read_text().partition("</ul>")[0]
    for block in ("title", "navbar", "container", "extra_scripts"):
        assert f"{{% block {block} %}}" in (TEMPLATES / "base.html").read_text()
    assert "_create_template" in Loader.load.__code__.co_names


def test_the_style_sheet_has_the_names_that_the_tab_borrows():
    names = ".metric-card .detail-card .broker-table .refresh-status .status-dot-error --flower-text-muted"
    assert [name for name in names.split() if name not in (STATIC / "css/flower.css").read_text()] == []


def test_celery_keeps_the_fields_that_a_task_class_lists():
    class Wider(Task):
        _fields = (*Task._fields, "extra")

    task = Wider("id")
    task.event("received", 1.0, fields={"extra": 7})
    assert task.as_dict()["extra"] == 7 and "name" in Task.merge_rules[states.RECEIVED]


def test_a_gpu_task_that_runs_again_is_no_longer_shown_as_failed(monkeypatch):
    monkeypatch.setattr(Task, "event", Task.event)
    forget_old_failures("gpu_lane")
    seen = {}
    for name, fields in (("ours", {"gpu_lane": "batch"}), ("ordinary", {})):
        task, seen[name] = Task(name, **fields), []
        task.event("failed", 2.0, fields={"traceback": "old"})
        for kind, at in (("received", 1.0), ("started", 3.0), ("succeeded", 4.0)):  # the first comes late
            task.event(kind, at)
            seen[name].append((task.state, task.traceback))
    assert seen["ours"] == [("FAILURE", "old"), ("STARTED", "old"), ("SUCCESS", None)]
    assert seen["ordinary"] == [("FAILURE", "old"), ("FAILURE", "old"), ("SUCCESS", "old")]


def test_a_command_whose_app_lacks_the_plugin_is_left_as_it_is():
    code = """if True:
        import sys
        sys.argv += ["purge", "control", "flower"]
        from celery import Celery, Task, canvas
        from celery.backends.base import Backend
        from celery.bin.celery import celery
        from celery.worker.control import Panel
        from flower import command

        def stock():
            places = [
                celery.commands["purge"].callback, command.Flower, Panel.data["active_queues"],
                canvas.group.apply_async, Backend._call_task_errbacks, Task.replace,
            ]
            ours = ("celery_gpu" in getattr(each, "__code__", stock.__code__).co_filename for each in places)
            return [not (mine or hasattr(each, "func")) for mine, each in zip(ours, places)] + [
                "gpu_status" not in Panel.data
            ]

        print(set(stock()))
        import celery_gpu
        celery_gpu.install(Celery())
        print(set(stock()))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["{True}", "{False}"]


def test_the_gpu_command_works_without_flower():
    code = """if True:
        import sys, importlib.metadata as metadata
        stock, sys.modules["flower"] = metadata.entry_points, None
        metadata.entry_points = lambda **k: [each for each in stock(**k) if each.name != "flower"]
        from celery.bin.celery import celery
        print(celery.commands["gpu"].help)
    """
    assert "GPU workers" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_app_without_the_plugin_and_an_old_flower_are_left_alone(monkeypatch, caplog):
    app = Celery(set_as_current=False)
    application = SimpleNamespace(capp=app)
    assert vars(extend(application)) == {"capp": app}
    monkeypatch.setitem(installed, app, None)
    monkeypatch.setattr(flower, "VERSION", (2, 0, 1))
    assert vars(extend(application)) == {"capp": app}
    assert "pip install 'flower" in caplog.text
