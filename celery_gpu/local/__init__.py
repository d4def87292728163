"""Programs run on this machine without root: found on PATH, or else fetched from conda-forge."""

from .process import LocalProcess, free_port, wait_until
from .programs import fetch_package, find_program
from .redis import LocalRedis

__all__ = [
    "LocalProcess",
    "LocalRedis",
    "fetch_package",
    "find_program",
    "free_port",
    "wait_until",
]
