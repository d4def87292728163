"""No value in one row stops the writer or costs another row, and no message of a user's is kept."""

import contextlib
import enum
import functools
import json
import math
import random

import pytest
import sqlalchemy as sa

from celery_gpu.history.errors import kept_of
from celery_gpu.history.location import locate
from celery_gpu.history.queries import Question, ask
from celery_gpu.history.rows import LONGEST_TEXT, Load
from celery_gpu.history.sink import Sink

from .support import attempts, plan, row, rows_at

pytestmark = pytest.mark.usefixtures("without_waiting_for_a_lull")


class Unprintable:
    def __str__(self):
        raise RuntimeError


class Seconds(float):
    pass


TEXTS = ["", "nul\0", "\ud800", "file-\udcff", "\U0001f600", "%s :x ?", enum.StrEnum("Name", "acme").acme]
NUMBERS = [0, -1, 2**31, 2**63, -(10**400), 10**5000, 1e308, math.inf, -math.inf, math.nan, Seconds(2)]
DEEP = functools.reduce(lambda inner, _: [inner], range(3000), [])
ANYTHING = (*TEXTS, *NUMBERS, None, True, b"\xff", ["a"], {"a": {1}}, DEEP, Unprintable(), "x" * 2**21)
ODD = {
    **dict.fromkeys(("task_ids", "projects", "project"), ANYTHING),
    **dict.fromkeys(("lane", "model", "device", "tasks", "errors", "error"), TEXTS),
    **dict.fromkeys(("queued", "starts", "ends", "started_at", "ended_at"), NUMBERS),
    **dict.fromkeys(("batch_sizes", "reserved"), NUMBERS[:6]),
}


def spoilt(rows, rng):
    """With odd values in a few fields. Of several attempts, the first stays as it was."""
    changes = {}
    for name in rng.sample([name for name in rows._fields if name in ODD], 3):
        odd, usual = rng.choice(ODD[name]), getattr(rows, name)
        changes[name] = [usual[0], odd] if isinstance(usual, list | tuple) else odd
    return rows._replace(**changes)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
def test_every_row_is_stored_whatever_its_neighbours_hold(url, database, seed, caplog):
    rng, count = random.Random(seed), 150
    load = Load("batch", "minilm", "SUCCESS", "GPU 0", 1, None, 2**30, 1.8e9, 2e9, "")
    with contextlib.closing(Sink(plan(url, ttl=1e10), most_bytes=2**20)) as sink:
        for number in range(count):
            sink.add(spoilt(attempts(f"good-{number}", "odd", project="acme"), rng))
            sink.add(spoilt(load, rng))
    stored, loads = rows_at(url), rows_at(url, loads=True)
    assert (len(stored), len(loads), caplog.text) == (2 * count, count, "")
    good = [each for each in stored if (each["task_id"] or "").startswith("good-")]
    assert sorted(each["task_id"] for each in good) == sorted(f"good-{number}" for number in range(count))
    assert {(each["task"], each["project"], each["seconds"]) for each in good} == {("shop.embed", "acme", 1)}
    texts = [value for each in stored + loads for value in each.values() if isinstance(value, str)]
    assert max(map(len, texts)) == LONGEST_TEXT
    json.dumps([stored, loads, ask(database, Question()), ask(database, Question(True))], allow_nan=False)
    assert rows_at(url, project="nul\0\udcff") == []


def test_a_row_that_the_database_refuses_is_left_out_alone(database, url):
    rows = [row(task_id=str(number), state=None if number == 3 else "SUCCESS") for number in range(6)]
    (cause,) = database.append("worker", 1, rows, [])
    assert "state" in cause and [each["task_id"] for each in rows_at(url)] == list("01245")


@pytest.mark.slow
def test_a_letter_that_postgresqls_encoding_lacks_costs_only_its_own_row(postgresql, caplog):
    engine = sa.create_engine(locate(postgresql.url, None).url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    engine.dispose()
    url = postgresql.url.removesuffix("postgres") + "latin"
    with contextlib.closing(Sink(plan(url))) as sink:
        sink.add(attempts("before", "\U0001f600", "after"))
    assert [each["task_id"] for each in rows_at(url)] == ["before", "after"]
    assert "lacks 1 rows that its database refused" in caplog.text


CRASH = "The runner of sdxl:anime ended during this task"


@pytest.mark.parametrize(
    ("error", "kept"),
    [
        ("ValueError", "ValueError"),
        ("ValueError: secret: more\nsecrets", "ValueError"),
        (f"ValueError: {CRASH}: exitcode 1.", "ValueError"),
        ("ServerLost: vLLM exited with status 1. Its log ends:\nsecret", "ServerLost"),
        ("WorkerLostError: The server of phi is dead. secret", "WorkerLostError: The server of phi is dead"),
        (f"{CRASH}: signal 9 (SIGKILL) (try 2).", f"{CRASH}: signal 9 (SIGKILL) (try 2)."),
        (f"WorkerLostError: {CRASH}: secret.", f"WorkerLostError: {CRASH}"),
        ("signal 11 (SIGSEGV)", "signal 11 (SIGSEGV)"),
        ("a secret: with no type", ""),
    ],
)
def test_only_a_type_or_the_workers_own_words_are_kept(error, kept):
    assert kept_of(error) == kept
