import json
import time
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pytest
from celery import Celery
from click.testing import CliRunner

import celery_gpu
from celery_gpu.cli import gpu
from celery_gpu.cli.history import parse_moment
from celery_gpu.client.plugin import installed
from celery_gpu.errors import ConfigurationError

from .support import row, rows_at

HOUR = 3600


@pytest.fixture
def run(url):
    app = Celery("shop", set_as_current=False)
    app.conf.gpu_database_url = url
    celery_gpu.install(app)
    celery = SimpleNamespace(app=app, no_color=False)
    yield lambda *words: CliRunner().invoke(gpu, ["history", *words], obj=celery, catch_exceptions=False)
    del installed[app]


@pytest.fixture
def filled(database):
    now = time.time()
    rows = [
        row(task_id="a", project="search", gpu_seconds=2.0, ended_at=now - 40 * 24 * HOUR),
        row(task_id="b", project="search", gpu_seconds=4.0, lane="realtime", ended_at=now - 5 * HOUR),
        row(task_id="c", project="ads_1", model="sdxl:anime", gpu_seconds=8.0, ended_at=now - 3 * HOUR),
        row(task_id="d", project="adsX1", task="shop.draw", worker="celery@two", ended_at=now - HOUR),
        row(task_id="e", state="FAILURE", error="[red]\x1b[2J", gpu_seconds=0.5, ended_at=now),
    ]
    load = {"model": "sdxl", "reserved": 2**33, "started_at": now - 9, "ended_at": now, "state": "SUCCESS"}
    database.append("a", 1, rows, [load | {"seconds": 9, "gpu_seconds": 18}])


def as_json(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_filters_take_words_as_people_type_them(run, filled):
    for words, expected in {
        (): "edcba",
        ("--project", " Search "): "ba",
        ("--project", "ads_1"): "c",
        ("--project", "%"): "",
        ("--project", "' OR 1=1 --"): "",
        ("--project", "", "--project", "ads_1"): "ec",
        ("--model", "SDXL"): "c",
        ("--model", "sd"): "",
        ("--lane", "Realtime, interactive"): "b",
        ("--state", "failed"): "e",
        ("--task", "draw"): "d",
        ("--worker", "two"): "d",
        ("--id", "B"): "b",
        ("--since", "4 hours ago", "--until", "30m"): "dc",
        ("--project", "search", "--since", "1d"): "b",
    }.items():
        found = as_json(run(*words, "--json"))
        assert "".join(each["task_id"] for each in found["attempts"]) == expected, words
        assert found["total"]["count"] == len(expected)


def test_totals_cover_every_match_and_not_only_the_rows_listed(run, filled):
    found = as_json(run("-n", "1", "--json"))
    assert len(found["attempts"]) == 1
    assert found["total"] == {"count": 5, "failures": 1, "crashed": 0, "seconds": 5.0, "gpu_seconds": 15.5}
    totals = [(each["project"], each["gpu_seconds"]) for each in found["groups"]]
    assert totals == [("ads_1", 8), ("search", 6), ("adsX1", 1), (None, 0.5)]
    groups = as_json(run("--by", "Model,lane", "--json"))["groups"]
    assert [(each["model"], each["lane"], each["count"]) for each in groups] == [
        ("sdxl:anime", "batch", 1), ("minilm", "realtime", 1), ("minilm", "batch", 3),
    ]  # fmt: skip
    assert as_json(run("--loads", "--json"))["total"]["gpu_seconds"] == 18


def test_the_table_shows_a_tasks_text_as_text(run, filled):
    output = run().output
    assert r"[red]\x1b[2J" in output and "\x1b" not in output
    assert output.splitlines()[-1].split() == ["Total", "5", "1", "0", "5.00", "15.50"]
    assert "8 GiB" in run("--loads").output
    assert "No attempt" in run("--project", "nobody").output


def test_before_any_worker_has_written_it_says_so_and_creates_nothing(run, database):
    for result in (run(), run("prune")):
        assert result.exit_code == 0 and "No worker has written history" in result.output
    assert as_json(run("--json"))["total"]["count"] == 0
    assert not database.exists()


def test_prune_deletes_by_the_setting_or_by_the_age_given(run, filled, url):
    assert "Would delete 3 attempts and 0 loads" in run("prune", "--older-than", "2h", "--dry-run").output
    assert as_json(run("prune", "--json"))["attempts"] == 1
    assert "Deleted 2 attempts and 0 loads" in run("prune", "--older-than", "2h").output
    assert [each["task_id"] for each in rows_at(url)] == ["d", "e"]


def test_a_mistake_is_named_and_deletes_nothing(run, filled, url):
    for words, advice in {
        ("prune", "--older-than", "7"): "'7d'",
        ("prune", "--older-than", ""): "not a time",
        ("--project", "search", "prune"): "by age alone",
        ("--state", "sucess"): "Did you mean 'SUCCESS'",
        ("--by", "projects"): "Did you mean 'project'",
        ("--since", "1h", "--until", "2h"): "must be earlier",
        ("--loads", "--task", "embed"): "belongs to no task",
    }.items():
        result = run(*words)
        assert result.exit_code and advice in result.output, result.output
    assert len(rows_at(url)) == 5


def test_times_are_local_unless_they_say_otherwise():
    midnight = datetime.combine(date.today(), datetime.min.time())
    for text, moment in {
        "Today": midnight,
        "0:00": midnight,
        "yesterday  9:30": midnight - timedelta(hours=14.5),
        "2027-01-31": datetime(2027, 1, 31),
        "2027-01-31T22:05:07": datetime(2027, 1, 31, 22, 5, 7),
    }.items():
        assert parse_moment(text, "--since") == moment.timestamp(), text
    for text in ("1970-01-02T00:00:00Z", "1970-01-02 00:00 UTC", "1970-01-02 02:00+02:00"):
        assert parse_moment(text, "--since") == 24 * HOUR
    assert time.time() - 25 * HOUR < parse_moment("23:59:59", "--since") <= time.time()
    for text in ("01/02/2027", "25:00", "-1h", "last night"):
        with pytest.raises(ConfigurationError, match="not a time"):
            parse_moment(text, "--since")
