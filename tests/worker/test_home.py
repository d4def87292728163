"""A runner is as good a home for a task as one of Celery's own pool processes."""

import gzip
import http.server
import importlib.util
import os
import threading
import time

import pytest

from celery_gpu.testing import wait_until

from ..apps.journal import notes
from ..harness import missing
from ..support import LANES, get, is_alive

MODELS = pytest.mark.parametrize("model", ["plain", "threaded"])


@pytest.fixture(scope="module")
def sentry():
    """A server that is a little slow, as a distant one is."""
    if not importlib.util.find_spec("sentry_sdk"):
        missing("Sentry's SDK")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(0.1)
            server.received += gzip.decompress(body).decode()
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.env = "", {"COLLECTOR": f"http://key@127.0.0.1:{server.server_port}/1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def assert_flushed(sentry, text, runner):
    wait_until(lambda: not is_alive(runner["pid"]))
    assert f'"message":"{text}"' in sentry.received
    assert notes("span", name=text)
    [clean_up], [at_exit] = notes("clean-up", pid=runner["pid"]), notes("atexit", pid=runner["pid"])
    assert clean_up["at"] <= at_exit["at"]
    assert not os.path.exists(runner["folder"])


@pytest.mark.parametrize("end", ["max_tasks_per_child", "shutdown"])
@pytest.mark.slow
def test_everything_is_flushed_at(launch, sentry, end):
    setup = launch("home", *LANES, *["--max-tasks-per-child=1"] * (end != "shutdown"), env=sentry.env)
    runner = get(setup.tasks.report.delay(end))
    if end == "shutdown":
        setup.workers[0].stop()
    assert_flushed(sentry, end, runner)


class TestOnOneWorker:
    @pytest.fixture(scope="class")
    @staticmethod
    def setup(module_launch, sentry):
        flags = ("--region=eu", "--precision=fp16", f"--prompts={__file__}")
        return module_launch("home", *LANES, *flags, env=sentry.env)

    @pytest.mark.parametrize(("model", "other"), [("plain", "threaded"), ("threaded", "plain")])
    def test_everything_is_flushed_at_an_eviction(self, setup, sentry, model, other):
        runner = get(setup.tasks.report.apply_async([model], model=model))
        get(setup.tasks.look.apply_async(model=other))
        assert_flushed(sentry, model, runner)

    def test_a_collector_that_is_away_holds_an_eviction_up_only_briefly(self, setup):
        runner = get(setup.tasks.report.delay("unsendable"))
        get(setup.tasks.look.apply_async(model="threaded"))
        assert time.time() - notes("clean-up", pid=runner["pid"])[0]["at"] < 8
        assert "OpenTelemetry had not sent everything" in setup.workers[0].log

    def test_process_pools_and_shared_memory_that_a_task_keeps_end_with_its_runner(self, setup, sentry):
        answer, memory = get(setup.tasks.keep_helpers.delay())
        runner = get(setup.tasks.report.delay("helpers"))
        get(setup.tasks.look.apply_async(model="threaded"))
        assert_flushed(sentry, "helpers", runner)
        assert (answer, os.path.exists(f"/dev/shm/{memory}")) == (1, False)

    def test_what_a_failing_loader_reported_is_sent(self, setup, sentry):
        with pytest.raises(ValueError, match="no weights"):
            get(setup.tasks.look.apply_async(model="broken"))
        assert '"message":"from the loader"' in sentry.received
        assert notes("span", name="from the loader")

    @MODELS
    def test_a_fork_ends_where_it_leaves_the_task(self, setup, model):
        runner = get(setup.tasks.look.apply_async(model=model))["pid"]
        before = notes("clean-up"), notes("atexit")
        for how, status in {"exit": 3, "plain exit": 0, "return": 0, "raise": 1}.items():
            assert get(setup.tasks.fork.apply_async([how], model=model)) == status
        assert (notes("clean-up"), notes("atexit")) == before
        assert get(setup.tasks.look.apply_async(model=model))["pid"] == runner

    def test_a_fork_ends_where_it_leaves_the_loader(self, setup):
        assert get(setup.tasks.look.apply_async(model="forking"))["model"] == 7

    @MODELS
    def test_orphans_are_reaped_and_a_task_keeps_its_own_childrens_statuses(self, setup, model):
        assert get(setup.tasks.orphans.apply_async(model=model)) == [5, 6]

    @MODELS
    def test_a_task_sees_what_the_command_line_and_the_loader_set(self, setup, model):
        seen = get(setup.tasks.look.apply_async(model=model))
        assert seen.items() >= {"region": "eu", "precision": "fp16", "late": "set", "variable": True}.items()

    def test_other_bootsteps_are_not_built_again_and_none_is_started(self, setup):
        get(setup.tasks.look.delay())
        assert [each["pid"] for each in notes("step started") + notes("other step built")] == [
            setup.workers[0].pid
        ] * 2

    def test_an_option_that_cannot_reach_runners_is_named(self, setup):
        assert "The value of the option prompts can't be pickled" in setup.workers[0].log
