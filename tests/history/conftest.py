import contextlib
import uuid

import pytest
import sqlalchemy as sa

from celery_gpu.errors import ProgramError
from celery_gpu.history import sink as sink_module
from celery_gpu.history.database import Database
from celery_gpu.history.location import locate
from tests.local.postgresql import LocalPostgreSQL

from ..harness import missing


@pytest.fixture(scope="session")
def postgresql():
    with contextlib.ExitStack() as stack:
        try:
            import psycopg  # noqa: F401

            server = stack.enter_context(LocalPostgreSQL(password="p@ss/w?rd=:1"))
        except (ImportError, ProgramError) as error:
            missing(f"PostgreSQL ({error})")
        yield server


@pytest.fixture
def postgresql_url(postgresql):
    """Of an empty database."""
    name = f"test_{uuid.uuid4().hex}"
    engine = sa.create_engine(locate(postgresql.url, None).url, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return postgresql.url.removesuffix("postgres") + name


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/new folder/history.db"
    return request.getfixturevalue("postgresql_url")


@pytest.fixture
def database(url):
    with contextlib.closing(Database(locate(url, None))) as opened:
        yield opened


@pytest.fixture
def without_waiting_for_a_lull(monkeypatch):
    monkeypatch.setattr(sink_module, "_QUIET", 0)
    monkeypatch.setattr(sink_module, "_NICENESS", 0)
