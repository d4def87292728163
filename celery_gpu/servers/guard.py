"""Unloading an attached server's model when its last user on this host has gone, even by `kill -9`.

Each user holds a shared lock, and whoever can then take it alone unloads. Beside each user waits a shell,
which runs this module if its pipe closes with no goodbye.
"""

import fcntl
import hashlib
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO

from ..errors import ServerError
from .backends import open_backend
from .spec import Spec
lazy from .backends.base import Backend

logger = logging.getLogger(__name__)

_SPEC = "GUARDED_SERVER"  # not an argument, since it may hold a key
# No exec: the fork server spares a guard by its command line, which is empty for a moment during one.
_WAIT = 'trap "" TERM INT HUP; read goodbye || "$@"; exit'


@contextmanager
def guarded(backend: Backend) -> Iterator[None]:
    with _lock_file(backend.spec) as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # waits for a predecessor's unload
        guard = subprocess.Popen(
            ["/bin/sh", "-c", _WAIT, "guard", sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, _SPEC: json.dumps(asdict(backend.spec))},
            start_new_session=True,
        )
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)
            _unload_if_unused(backend, lock)
            guard.communicate(b"goodbye\n")


def _lock_file(spec: Spec) -> IO[bytes]:
    digest = hashlib.sha256(f"{spec.urls[0]} {spec.model}".encode()).hexdigest()[:16]
    path = Path(tempfile.gettempdir()) / f"celery-gpu-{os.getuid()}-{digest}.lock"
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")


def _unload_if_unused(backend: Backend, lock: IO[bytes]) -> None:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        api = backend.connect(backend.spec.urls[0])
        try:
            backend.unload(api)
            backend.detach(api)
        except (ServerError, TimeoutError) as error:
            logger.warning(
                "%s may still be loaded, and now counts as another program's: %s", backend.spec.name, error
            )


if __name__ == "__main__":
    left = Spec(**json.loads(os.environ[_SPEC]))
    with _lock_file(left) as file:
        _unload_if_unused(open_backend(left), file)
