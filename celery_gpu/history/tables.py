"""The schema as it is now. Times are Unix seconds. Any change needs a migration, which may only add."""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, Integer, MetaData, Table, Text

REVISION = "0001"
VERSION_TABLE = "celery_gpu_version"  # the database may be the app's own, with its own alembic_version

metadata = MetaData()


def _record(name: str, *own: Column[Any]) -> Table:
    return Table(
        name,
        metadata,
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("ended_at", Double, nullable=False, index=True),
        Column("started_at", Double),
        Column("seconds", Double, nullable=False),
        Column("gpu_seconds", Double, nullable=False),
        Column("state", Text, nullable=False),
        *(Column(each, Text) for each in ("project", "model", "lane", "worker", "device", "error")),
        *own,
    )


attempts = _record(
    "celery_gpu_attempts",
    Column("task", Text),
    Column("task_id", Text),
    Column("batch_size", Integer),
    Column("queued_at", Double),
)
loads = _record("celery_gpu_loads", Column("reserved", BigInteger))

# The last batch from each run of a worker, so that one which is sent again is not stored twice.
sources = Table(
    "celery_gpu_sources",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("written_at", Double, nullable=False),
)
