"""A PostgreSQL server on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys

from celery_gpu.errors import ProgramError
from celery_gpu.local.programs import find_program
from celery_gpu.local.server import LocalServer

# Changing the user clears the signal that ends a server with its owner, so it is set again.
_AS_USER = """\
import ctypes, os, sys
prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else lambda *_: 0
os.chdir("/")
os.setgroups([])
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[1]))
prctl(1, 9)
os.execv(sys.argv[3], sys.argv[3:])
"""


class LocalPostgreSQL(LocalServer):
    """A server for a `with` block. After `kill()` or `stop()`, `start()` uses the same port and data.

    PostgreSQL refuses to run as root, so under root it runs as nobody.
    """

    def __init__(self, password: str = "") -> None:
        programs = find_program("postgres", package="postgresql>=16").resolve().parent
        self._take_place("postgresql")
        self.password = password or secrets.token_hex(16)
        self.url = f"postgresql://celery:{self.password}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(self.password)
        as_user: list[str] = []
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            as_user = [sys.executable, "-c", _AS_USER, str(nobody.pw_uid), str(nobody.pw_gid)]
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            if (programs.parent / "conda-meta").is_dir():  # in root's cache, which others can't read
                shutil.copytree(programs.parent, self.folder / "programs", symlinks=True, copy_function=_link)
                programs = self.folder / "programs" / "bin"
        self._data = self.folder / "data"
        self._initdb = [
            *as_user, str(programs / "initdb"), f"--pgdata={self._data}", "--username=celery", "--no-sync",
            f"--pwfile={self.folder / 'password'}", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale",
        ]  # fmt: skip
        options = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off"]
        command = [*as_user, str(programs / "postgres"), "-D", str(self._data), *(f"--{o}" for o in options)]
        super().__init__(f"PostgreSQL on port {self.port}", command, self.folder / "postgresql.log")

    def start(self) -> None:
        if not self._data.exists():
            done = subprocess.run(self._initdb, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if done.returncode:
                raise ProgramError(f"initdb failed with status {done.returncode}:\n{done.stderr}")
        super().start()
        self.wait_for_log("ready to accept connections", timeout=60)

    def stop(self, timeout: float = 30) -> int:
        """With SIGINT, since after SIGTERM it would wait for its clients to leave."""
        self.signal(signal.SIGINT)
        return self.wait(timeout)

    def close(self) -> None:
        if self.running:
            self.stop()  # or its shared memory would be left behind
        super().close()


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copy2(source, target)
