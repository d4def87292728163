"""A row for each attempt and each load, in SQLite or PostgreSQL.

A worker imports only `errors`, `location`, `rows` and `sink`, which need no SQLAlchemy.
Its `writer` is a process.
"""
