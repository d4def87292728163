"""Opening, migrating, appending and pruning, the same on SQLite and PostgreSQL."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc
lazy from alembic import command, config

from ..errors import HistoryUnavailable
from . import tables
from .location import Location

_PATIENCE = 4  # seconds to wait for a lock or a connection
_MIGRATION_LOCK = int.from_bytes(b"celerygp", "big")
_PRUNE_STEP = 20_000


class Database:
    def __init__(self, location: Location) -> None:
        self._location = location
        if location.file:
            # No WAL, which corrupts a file in a home folder that several hosts share; and no pool, so that
            # a file that was deleted is made anew. Transactions are begun below, to cover the schema too.
            self._engine = sa.create_engine(
                sa.URL.create("sqlite", database=str(location.file)),
                connect_args={"timeout": _PATIENCE, "isolation_level": None},
                poolclass=sa.NullPool,
            )
        else:
            url = sa.make_url(location.url)
            defaults = {"connect_timeout": str(_PATIENCE), "application_name": "celery_gpu"}
            self._engine = sa.create_engine(
                url.set(query={**defaults, **url.query}),
                connect_args={"prepare_threshold": None},  # which PgBouncer would not pass on
                pool_pre_ping=True,
            )

    def close(self) -> None:
        self._engine.dispose()

    def exists(self) -> bool:
        """Whether any worker has written here. Asking creates nothing."""
        with self._plainly():
            if self._location.file and not self._location.file.exists():
                return False
            with self._engine.connect() as connection:
                return bool(_revision(connection))

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """All of its queries see the same rows."""
        with self._plainly(), self._engine.connect() as connection:
            self._migrate(connection)
            connection.exec_driver_sql(
                "BEGIN" if self._location.file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            )
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._plainly():
            if self._location.file:
                self._location.file.parent.mkdir(parents=True, exist_ok=True)
            with self._engine.connect() as connection:
                self._migrate(connection)
                self._begin(connection)
                yield connection
                connection.commit()

    def append(
        self,
        source: str,
        sequence: int,
        attempts: Sequence[Mapping[str, Any]],
        loads: Sequence[Mapping[str, Any]],
    ) -> list[str]:
        """Store the batch numbered `sequence`, unless an earlier try did. Says why any row was left out."""
        sources, mark = tables.sources, {"sequence": sequence, "written_at": time.time()}
        with self.writing() as connection:
            ours = sources.c.id == source
            last = connection.scalar(sa.select(sources.c.sequence).where(ours).with_for_update())
            if last is None:
                connection.execute(sources.insert().values(id=source, **mark))
            elif last < sequence:
                connection.execute(sources.update().where(ours).values(**mark))
            else:
                return []
            return _insert(connection, tables.attempts, attempts) + _insert(connection, tables.loads, loads)

    def prune_some(self, before: float, most_rows: int | None = None) -> dict[str, int]:
        """Delete a few of the oldest rows, so that the lock is brief. Call it until it deletes none."""
        deleted = {}
        with self.writing() as connection:
            for name, table in (("attempts", tables.attempts), ("loads", tables.loads)):
                tests = [table.c.ended_at < before]
                if most_rows and self._location.file:  # whose ids have no gaps
                    last = connection.scalar(sa.select(sa.func.max(table.c.id))) or 0
                    tests.append(table.c.id <= max(0, last - most_rows))
                steps = (sa.select(table.c.id).where(test).limit(_PRUNE_STEP) for test in tests)
                deleted[name] = sum(
                    connection.execute(table.delete().where(table.c.id.in_(step))).rowcount for step in steps
                )
            stale = tables.sources.c.written_at < min(before, time.time() - 86400)
            connection.execute(tables.sources.delete().where(stale))
        return deleted

    def _begin(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(
            "BEGIN IMMEDIATE" if self._location.file else f"SET LOCAL lock_timeout = '{_PATIENCE}s'"
        )

    def _migrate(self, connection: sa.Connection) -> None:
        """A later version's schema is left as it is, and still takes this version's rows."""
        if _revision(connection) < tables.REVISION:
            if self._location.file and not self._location.file.stat().st_size:
                connection.exec_driver_sql("PRAGMA auto_vacuum = FULL")  # so that pruning shrinks the file
            connection.rollback()
            if not self._location.file:  # whatever the server's default, see what the lock's last holder did
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            self._begin(connection)
            if not self._location.file:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            if _revision(connection) < tables.REVISION:
                setup = config.Config(attributes={"connection": connection})
                folder = Path(__file__).with_name("migrations")
                setup.set_main_option("script_location", str(folder).replace("%", "%%"))
                command.upgrade(setup, tables.REVISION)
        connection.commit()

    @contextmanager
    def _plainly(self) -> Iterator[None]:
        try:
            yield
        except (exc.SQLAlchemyError, OSError, UnicodeError) as error:
            raise HistoryUnavailable(
                f"The history at {self._location.name} can't be used: {_cause(error)}. "
                "Check that database, or gpu_database_url."
            ) from error


def _insert(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """A refused row, such as one with a letter that the database's encoding lacks, takes no other along."""
    try:
        if rows:
            with connection.begin_nested():
                connection.execute(table.insert(), rows)
    except (exc.DataError, exc.IntegrityError, UnicodeError) as error:
        if not (half := len(rows) // 2):
            return [_cause(error)]
        return _insert(connection, table, rows[:half]) + _insert(connection, table, rows[half:])
    return []


def _cause(error: Exception) -> str:
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0].rstrip(".")


def _revision(connection: sa.Connection) -> str:
    if not sa.inspect(connection).has_table(tables.VERSION_TABLE):
        return ""
    version = sa.table(tables.VERSION_TABLE, sa.column("version_num"))
    return str(connection.scalar(sa.select(version.c.version_num)) or "")
