import contextlib
import subprocess
import sys
import time
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from celery_gpu.errors import ConfigurationError, HistoryUnavailable
from celery_gpu.history import database as database_module
from celery_gpu.history import tables
from celery_gpu.history.database import Database
from celery_gpu.history.location import locate
from celery_gpu.local import free_port

from .support import row, rows_at

RACER = """
import sys
import alembic.command
from celery_gpu.history.database import Database
from celery_gpu.history.location import locate
from tests.history.support import row
database = Database(locate(sys.argv[1], None))
print(flush=True)
sys.stdin.read()
database.append(sys.argv[2], 1, [row(task_id=sys.argv[2])], [])
"""


def test_the_migrations_build_the_tables_that_the_code_uses(database):
    with database.writing() as connection:
        options = {"version_table": tables.VERSION_TABLE, "compare_type": True}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), tables.metadata) == []
    assert ScriptDirectory(Path(tables.__file__).with_name("migrations")).get_heads() == [tables.REVISION]


def test_processes_that_start_together_all_write_at_their_first_try(url):
    racers = [
        subprocess.Popen(
            [sys.executable, "-c", RACER, url, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for name in "abc"
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0, 0, 0]
    assert sorted(each["task_id"] for each in rows_at(url)) == ["a", "b", "c"]


def test_a_batch_that_is_sent_again_is_stored_once(database, url):
    for source, sequence in [("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", 2)]:
        database.append(source, sequence, [row(task_id=f"{source}{sequence}")], [])
    assert [each["task_id"] for each in rows_at(url)] == ["a1", "b1", "a2"]


def test_a_later_versions_schema_still_takes_rows(database, url):
    with database.writing() as connection:
        connection.exec_driver_sql("ALTER TABLE celery_gpu_attempts ADD COLUMN joules float")
        connection.exec_driver_sql("UPDATE celery_gpu_version SET version_num = '0099'")
    database.append("a", 1, [row()], [])
    assert len(rows_at(url)) == 1


def test_an_apps_own_migrations_in_the_same_database_are_left_alone(database):
    with database.writing() as connection:
        assert all(name.startswith("celery_gpu_") for name in sa.inspect(connection).get_table_names())


def test_pruning_goes_in_steps_and_keeps_what_is_newer(database, url, monkeypatch):
    monkeypatch.setattr(database_module, "_PRUNE_STEP", 2)
    database.append("a", 1, [row(ended_at=float(second)) for second in range(10, 15)], [])
    assert [database.prune_some(13)["attempts"] for _ in range(3)] == [2, 1, 0]
    assert [each["ended_at"] for each in rows_at(url)] == [13, 14]


def test_a_file_keeps_its_newest_rows_only_and_shrinks(tmp_path):
    file = tmp_path / "history.db"
    database = Database(locate(str(file), None))
    database.append("a", 1, [row(task_id=str(number)) for number in range(3000)], [])
    size = file.stat().st_size
    database.prune_some(0, most_rows=2)
    assert [each["task_id"] for each in rows_at(str(file))] == ["2998", "2999"]
    assert file.stat().st_size < size / 4


def test_a_deleted_file_is_made_anew(tmp_path):
    file = tmp_path / "history.db"
    database = Database(locate(str(file), None))
    database.append("a", 1, [row()], [])
    file.unlink()
    database.append("a", 2, [row(task_id="after")], [])
    assert [each["task_id"] for each in rows_at(str(file))] == ["after"]


def test_a_file_that_is_no_database_is_named_and_left_as_it_is(tmp_path):
    file = tmp_path / "notes.db"
    file.write_text("my notes " * 100)
    with pytest.raises(HistoryUnavailable, match=r"notes\.db can't be used: file is not a database"):
        Database(locate(str(file), None)).append("a", 1, [row()], [])
    assert file.read_text() == "my notes " * 100


@pytest.mark.parametrize("login", ["me:s3cret@", "me:s3cret@s3cret/s3cret?s3cret=1@", ""])
def test_an_unreachable_server_is_named_without_its_password(login):
    pytest.importorskip("psycopg")
    location = locate(f"postgres://{login}127.0.0.1:{free_port()}/shop?password=s3cret", None)
    with contextlib.closing(Database(location)) as database, pytest.raises(HistoryUnavailable) as caught:
        database.prune_some(time.time())
    assert "127.0.0.1" in str(caught.value) and "refused" in str(caught.value)
    assert "s3cret" not in f"{caught.value} {location!r}"


@pytest.mark.parametrize(
    "scheme", ["postgresql", "postgres", "PostgreSQL", "postgresql+psycopg2", "db+postgresql+asyncpg"]
)
def test_every_spelling_of_postgresql_uses_the_one_driver(scheme):
    pytest.importorskip("psycopg")
    url = sa.make_url(locate(f"{scheme}://me:a%20b@db.local:5433/shop?sslmode=require", None).url)
    assert (url.drivername, url.password, url.host, url.port) == (
        "postgresql+psycopg",
        "a b",
        "db.local",
        5433,
    )
    assert url.query == {"sslmode": "require"}


def test_files_are_found_by_url_by_path_and_by_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    for given in ("sqlite:///h.db", f"sqlite:///{tmp_path}/h.db", "sqlite:///~/h.db", "h.db", "~/h.db"):
        assert locate(given, "shop").file == tmp_path / "h.db"
    assert locate("", "../shop").file == tmp_path / ".local/state/celery_gpu/history-.._shop.db"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert locate("", "shop").file == tmp_path / "celery_gpu/history-shop.db"


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("off", "set gpu_history to off"),
        ("mysql://me:s3cret@db/shop", "names mysql"),
        ("sqlite://", "names no file"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite://history.db", "names no file"),
        ("postgresql://me:s3cret@db:port/shop", "host or port|driver is missing"),
    ],
)
def test_a_url_that_cannot_work_is_refused_with_the_fix(given, advice):
    with pytest.raises(ConfigurationError, match=advice) as caught:
        locate(given, None)
    assert "s3cret" not in str(caught.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigurationError, match=r"pip install 'psycopg"):
        locate("postgresql://db/shop", None)
