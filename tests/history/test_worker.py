import contextlib
import json
import sqlite3
import time
from pathlib import Path

import psutil
import pytest

import celery_gpu
from celery_gpu.testing import wait_until

from ..apps.journal import flag
from ..support import all_of, get, is_alive, started
from .support import ON, rows_at, writers, written

APP = "tests.history.app"


def file_of(setup):
    return str(setup.folder / "history.db")


class TestOneWorkersDay:
    @pytest.fixture(scope="class")
    @staticmethod
    def day(module_launch):
        setup = module_launch(APP, workers=0, cards=["8GB", "8GB"], env=ON)
        tasks, setup.began = setup.tasks, time.time()
        flag("broken-c").touch()
        setup.sent = {
            "plain": tasks.do.apply_async(["sleep:0.05"], lane="realtime", project="search"),
            "wide": tasks.do.apply_async(["sleep:0.05"], model="wide"),
            "retry": tasks.do.delay("retry"),
            "crash": tasks.do.apply_async(["crash:1"], model="a"),
            "expired": tasks.do.apply_async(expires=0.001),
            "private": tasks.refuse.delay("my-private-words"),
            "unloadable": tasks.do.apply_async(model="c"),
            "odd": tasks.do.apply_async(headers={"gpu_sent_at": float("inf")}),
        }
        batch = [tasks.many.apply_async(["sleep:0.01"], model="b", project="bulk") for _ in range(4)]
        worker = setup.start_worker("-Q", "realtime,batch,celery", "--pool=solo")
        all_of([*setup.sent.values(), *batch])
        written(file_of(setup), 14)  # with no shutdown to flush them
        setup.activity = celery_gpu.status(setup.app, 10)["workers"][0]["activity"]
        setup.imported = get(tasks.imported.delay())
        setup.writers = writers(worker.pid)
        setup.sent["last"] = tasks.do.delay()
        get(setup.sent["last"])
        assert worker.stop() == 0
        return setup

    @staticmethod
    def rows(day, name):
        return rows_at(file_of(day), task_id=day.sent[name].id)

    def test_an_attempt_says_what_ran_where_and_when(self, day):
        (row,) = self.rows(day, "plain")
        assert [row[name] for name in ("task", "project", "model", "lane", "worker", "state", "error")] == [
            "do", "search", "small", "realtime", "worker1@test", "SUCCESS", None,
        ]  # fmt: skip
        assert row["device"] in ("GPU 0", "GPU 1") and row["batch_size"] == 1
        assert day.began < row["queued_at"] < row["started_at"] < row["ended_at"] < time.time()
        assert row["gpu_seconds"] == pytest.approx(row["ended_at"] - row["started_at"], abs=1e-4)
        assert row["gpu_seconds"] > 0.01

    def test_why_finds_a_finished_task_by_the_id_that_the_history_prints(self, day):
        found = celery_gpu.why(day.app, day.sent["plain"].id[:8])
        assert (found["id"], found["outcome"]) == (day.sent["plain"].id, "SUCCESS")

    def test_each_attempt_of_a_task_has_its_own_row(self, day):
        assert [row["state"] for row in self.rows(day, "retry")] == ["RETRY", "SUCCESS"]
        crashed, again = self.rows(day, "crash")
        assert (crashed["state"], again["state"]) == ("CRASHED", "SUCCESS")
        assert "ended during this task" in crashed["error"]

    def test_a_task_that_never_started_costs_nothing(self, day):
        for name, state in {"expired": "REVOKED", "unloadable": "FAILURE"}.items():
            (row,) = self.rows(day, name)
            assert (row["state"], row["started_at"], row["device"], row["gpu_seconds"]) == (
                state,
                None,
                None,
                0,
            )

    def test_gpu_seconds_are_shared_within_a_batch_and_multiplied_by_devices(self, day):
        batch = rows_at(file_of(day), project="bulk")
        assert len(batch) == 4 and max(row["batch_size"] for row in batch) > 1
        calls = {row["started_at"]: row["ended_at"] - row["started_at"] for row in batch}
        assert sum(row["gpu_seconds"] for row in batch) == pytest.approx(sum(calls.values()), abs=1e-4)
        (wide,) = self.rows(day, "wide")
        assert wide["device"].count("GPU") == 2 and wide["gpu_seconds"] == 2 * wide["seconds"] > 0

    def test_no_argument_or_result_is_stored_even_where_an_error_quotes_it(self, day):
        assert self.rows(day, "private")[0]["error"] == "ValueError"
        stored = Path(file_of(day)).read_bytes()
        assert b"private" not in stored and b"sleep:" not in stored and b"no weights" not in stored

    def test_loads_have_rows_too(self, day):
        loads = {row["model"]: row for row in rows_at(file_of(day), loads=True)}
        assert (loads["wide"]["state"], loads["wide"]["lane"]) == ("SUCCESS", "batch")
        assert loads["wide"]["reserved"] >= 2**30 and loads["wide"]["seconds"] > 0
        assert (loads["c"]["state"], loads["c"]["error"]) == ("FAILURE", "FileNotFoundError")

    def test_a_shutdown_writes_the_last_rows_and_leaves_no_writer(self, day):
        assert len(self.rows(day, "last")) == 1
        assert len(day.writers) == 1 and not is_alive(day.writers[0].pid)

    def test_the_workers_own_process_imports_no_database_library(self, day):
        assert day.imported == []

    def test_the_activity_agrees_with_the_history(self, day):
        rows = [row for row in rows_at(file_of(day)) if row["task_id"] != day.sent["last"].id]
        series, ran = day.activity["series"], [row for row in rows if row["started_at"]]
        assert sum(sum(each["tasks"].values()) for each in series) == len(rows) == 14
        assert sum(each["gpu_seconds"] for each in series) == pytest.approx(
            sum(r["gpu_seconds"] for r in rows)
        )
        assert sum(each["batch"]["sum"] for each in series) == len(ran)
        assert sum(each["count"] for each in day.activity["recent"]) == len(ran)
        spans = [span for device in day.activity["timeline"].values() for span in device]
        assert (
            sum(span["count"] for span in spans if span["kind"] == "run") == len(ran) + 1
        )  # wide is on both
        assert all(day.began < span["start"] <= span["end"] <= day.activity["at"] for span in spans)
        json.dumps(day.activity, allow_nan=False)

    def test_the_command_reads_what_the_worker_wrote(self, day):
        done = day.celery("gpu", "history", "--project", "search", "--json")
        assert [row["task_id"] for row in json.loads(done.stdout)["attempts"]] == [day.sent["plain"].id]


@pytest.mark.slow
def test_a_locked_database_holds_up_no_task_and_a_killed_worker_leaves_no_writer(launch):
    setup = launch(APP, "-Q", "batch", env=ON)
    with contextlib.closing(sqlite3.connect(file_of(setup))) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        get(setup.tasks.do.delay())
        (writer,) = wait_until(lambda: writers(setup.worker.pid))
        wait_until(lambda: any(file.path.endswith("history.db") for file in writer.open_files()))
        assert all_of([setup.tasks.do.delay() for _ in range(20)]) == ["small/hi"] * 20
    assert len(written(file_of(setup), 21)) == 21
    setup.worker.kill()
    wait_until(lambda: not is_alive(writer.pid))


@pytest.mark.slow
def test_with_history_off_nothing_is_written_but_the_timeline_goes_on(launch):
    setup = launch(APP, "-Q", "batch", env={"CELERY_GPU_HISTORY": "off"})
    result = setup.tasks.do.delay("wait:gate")
    started("wait:gate")
    timeline = celery_gpu.status(setup.app, 10)["workers"][0]["activity"]["timeline"]
    assert [(span["kind"], span["outcome"]) for span in timeline["GPU 0"]] == [
        ("load", "SUCCESS"), ("run", "RUNNING"),
    ]  # fmt: skip
    flag("gate").touch()
    get(result)
    assert setup.worker.stop() == 0
    assert not Path(file_of(setup)).exists()


@pytest.mark.slow
def test_a_worker_refuses_a_url_that_can_never_work(launch):
    setup = launch(APP, workers=0, env=ON | {"CELERY_GPU_DATABASE_URL": "mysql://localhost/shop"})
    worker = setup.start_worker("-Q", "batch", wait=False)
    assert worker.wait() == 1
    assert "names mysql" in worker.log and "Traceback" not in worker.log


@pytest.mark.slow
def test_workers_that_start_together_share_a_new_database(launch, url):
    setup = launch(APP, "-Q", "batch", workers=3, env=ON | {"CELERY_GPU_DATABASE_URL": url})
    results = [setup.tasks.do.apply_async(["sleep:0.002"], model=name) for name in ["small", "a", "b"] * 100]
    all_of(results)
    assert [worker.stop() for worker in setup.workers] == [0, 0, 0]
    assert sorted(row["task_id"] for row in rows_at(url)) == sorted(result.id for result in results)
    assert not any("can't be used" in worker.log for worker in setup.workers)


@pytest.mark.slow
def test_a_full_disk_fails_no_task_and_is_reported(launch):
    setup = launch(APP, "-Q", "batch", env=ON)
    get(setup.tasks.do.delay())
    written(file_of(setup), 1)
    (writer,) = writers(setup.worker.pid)
    limits = writer.rlimit(psutil.RLIMIT_FSIZE)
    writer.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))  # no file of its can grow
    assert all_of([setup.tasks.do.delay() for _ in range(5)]) == ["small/hi"] * 5
    setup.worker.wait_for_log("their history is kept in memory")
    writer.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert len(written(file_of(setup), 6)) == 6


@pytest.mark.slow
def test_crashes_that_end_a_task_or_a_load_count_as_crashes_and_as_failures(launch):
    setup = launch(APP, "-Q", "batch", env=ON | {"CELERY_GPU_MAX_CRASHES": "1"})
    tasks = setup.tasks
    all_of([tasks.end_once.delay(), tasks.pass_on.delay(), tasks.do.apply_async(model="fatal")])
    assert {row["task"]: row["error"] for row in written(file_of(setup), 3)} == {
        "end_once": "WorkerLostError: The runner of small ended during this task: exitcode 1 (try 1).",
        "pass_on": "WorkerLostError",
        "do": "WorkerLostError: The runner of fatal ended while loading it: exitcode 1.",
    }

    def total(*words):
        line = setup.celery("gpu", "history", *words).stdout.splitlines()[-1]
        return [int(figure) for figure in line.split()[1:4]]  # all, failures and crashes

    assert total() == [3, 3, 1]
    loads, failures, crashes = total("--loads", "--model", "fatal")
    assert loads == failures == crashes > 0
    assert total("--loads", "--model", "small")[1:] == [0, 0]
    assert [row["task"] for row in rows_at(file_of(setup), state="CRASHED")] == ["end_once"]


@pytest.mark.slow
def test_the_workers_own_errors_say_what_happened_and_quote_nothing(launch):
    setup = launch(APP, "-Q", "batch", env=ON)
    tasks = setup.tasks
    late, large = tasks.do.apply_async(["sleep:30"], time_limit=0.2), tasks.overflow.delay("my-private-words")
    all_of([late, large, tasks.do.apply_async(model="endless")])
    assert setup.worker.stop() == 0
    errors = {row["model"]: row["error"] for row in rows_at(file_of(setup), state="FAILURE")}
    assert errors["small"] == "TimeLimitExceeded: 0.2"
    assert errors["endless"] == "LoadTimeout: The model endless did not load within 200 ms."
    assert errors["a"].startswith("OutOfMemory: overflow on a ran out of memory with GPU 0 to itself: 8 GiB")
    assert b"private" not in Path(file_of(setup)).read_bytes()
