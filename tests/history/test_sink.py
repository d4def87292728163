import contextlib
import os
import signal
import sqlite3
import time

import pytest

from celery_gpu.history import sink as sink_module
from celery_gpu.history.rows import LONGEST_TEXT
from celery_gpu.history.sink import Sink
from celery_gpu.testing import wait_until

from .support import attempts, plan, row, rows_at, writers, written

pytestmark = pytest.mark.usefixtures("without_waiting_for_a_lull")


def ids(rows):
    return [each["task_id"] for each in rows]


def test_whatever_a_sender_calls_its_project_is_stored_as_bounded_text(url):
    projects = ["nul\0", "half\ud800", "'; DROP TABLE x; --", "ü" * 10_000, {"a": [1]}, 7, ""]
    with contextlib.closing(Sink(plan(url))) as sink:
        for number, project in enumerate(projects):
            sink.add(attempts(number, project=project))
    assert [each["project"] for each in rows_at(url)] == [
        "nul\ufffd", "half\ufffd", "'; DROP TABLE x; --", "ü" * LONGEST_TEXT, "{'a': [1]}", "7", None,
    ]  # fmt: skip
    assert not writers()


def test_a_killed_writer_is_replaced_and_old_rows_are_pruned(database, url):
    database.append("earlier", 1, [row(task_id="old", ended_at=time.time() - 7200)], [])
    with contextlib.closing(Sink(plan(url, ttl=3600))) as sink:
        sink.add(attempts("a"))
        wait_until(writers)[0].kill()
        sink.add(attempts("b"))
        wait_until(lambda: ids(rows_at(url)) == ["a", "b"])


def test_while_the_database_is_away_the_newest_rows_are_kept_within_the_bound(tmp_path, caplog):
    blocker, url = tmp_path / "folder", f"{tmp_path}/folder/history.db"
    blocker.touch()
    with contextlib.closing(Sink(plan(url), most_bytes=2000)) as sink:
        sink.add(attempts("first"))
        wait_until(lambda: "can't be used" in caplog.text)
        for number in range(100):
            sink.add(attempts(str(number)))
        blocker.unlink()
        written(url, 1, task_id="99")
    first, *kept = ids(rows_at(url))
    assert first == "first" and 5 < len(kept) < 20
    assert kept == [str(number) for number in range(100 - len(kept), 100)]
    assert f"lacks {100 - len(kept)} rows" in caplog.text and "written again" in caplog.text
    assert caplog.text.count("can't be used") == 1


def test_closing_gives_up_on_a_database_that_stays_locked(tmp_path, caplog):
    file = tmp_path / "history.db"
    with contextlib.closing(sqlite3.connect(file)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        sink = Sink(plan(str(file)))
        sink.add(attempts("a", "b"))
        sink.close(timeout=0.2)
    assert "2 rows of history were not written" in caplog.text
    wait_until(lambda: not writers())


@pytest.mark.slow
def test_closing_replaces_a_writer_that_gets_no_time_to_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sink_module, "_NICENESS", 1)
    url = f"{tmp_path}/history.db"
    sink = Sink(plan(url))
    sink.add(attempts("a"))
    os.kill(wait_until(writers)[0].pid, signal.SIGSTOP)
    sink.close()
    assert ids(rows_at(url)) == ["a"] and not writers()


def test_nothing_is_started_or_created_without_rows(tmp_path):
    Sink(plan(f"{tmp_path}/history.db")).close()
    assert not list(tmp_path.iterdir()) and not writers()


@pytest.mark.slow
def test_rows_outlast_a_restart_of_postgresql(postgresql, postgresql_url, caplog):
    with contextlib.closing(Sink(plan(postgresql_url))) as sink:
        sink.add(attempts("before"))
        written(postgresql_url, 1)
        postgresql.stop()
        try:
            sink.add(attempts("during"))
            wait_until(lambda: "can't be used" in caplog.text)
        finally:
            postgresql.start()
        assert ids(written(postgresql_url, 2)) == ["before", "during"]
    assert postgresql.password not in caplog.text
