"""A folder per device, and in it a file per reservation and per waiter.

A file counts for as long as some process holds a lock on it, so `kill -9` needs no clean-up.
Files are reused and never deleted: a lock on a deleted file protects nothing.
"""

import fcntl
import itertools
import json
import os
import secrets
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ConfigurationError, DeviceError, GpuError

MUTEX_SECONDS = 3.0
RESTORE_EVERY = 0.25  # how soon a file that something has deleted is written anew
RESTORE_SECONDS = 2.0  # how long the others wait for that
# Not TMPDIR, XDG_RUNTIME_DIR or HOME, which differ between one user's services and shells.
DEFAULT_PARENT = Path("/tmp")

_RECORD_BYTES = 4096  # always written whole
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


class Busy(Exception):
    """Another process has the mutex, and has not had it for long."""


@dataclass(frozen=True)
class Kind:
    suffix: str
    hold: int
    probe: int


ENTRY = Kind(".entry", fcntl.LOCK_SH, fcntl.LOCK_EX)  # several processes may keep one alive
WAITER = Kind(".waiter", fcntl.LOCK_EX, fcntl.LOCK_SH)  # probed without the mutex

_slots: set[LockedFile] = set()
_guards: dict[Path, int] = {}
_changing = threading.RLock()  # of a file's descriptor
_restorer: threading.Thread | None = None


class LockedFile:
    """A file that this process has locked. Made under the page's mutex."""

    def __init__(self, page: DeviceFolder, kind: Kind, record: dict[str, Any]) -> None:
        self.page, self._kind, self.record = page, kind, record
        self._open()
        _keep_restored(self)

    def _open(self) -> None:
        for number in itertools.count():
            path = self.page.folder / f"{number}{self._kind.suffix}"
            try:
                fd = self.page.open(path)
            except OSError:
                if os.path.lexists(path):
                    continue  # junk, or a file that its maker died before sharing
                raise
            if stat.S_ISREG(os.fstat(fd).st_mode) and _try_lock(fd, fcntl.LOCK_EX):
                break
            os.close(fd)
        try:
            fcntl.flock(fd, self._kind.hold)
            os.ftruncate(fd, 0)
            os.pwrite(fd, _encode(self.record), 0)
        except OSError:
            os.close(fd)
            raise
        self.path, self.fd = path, fd

    def write(self, record: dict[str, Any]) -> None:
        self.record = record
        with _changing, suppress(OSError):  # on a full disk, the earlier record stands
            if self in _slots:
                os.pwrite(self.fd, _encode(record), 0)

    @property
    def is_deleted(self) -> bool:
        with _changing:
            return self in _slots and not os.fstat(self.fd).st_nlink

    def restore(self) -> None:
        with _changing, suppress(OSError):
            if self.is_deleted:
                deleted = self.fd
                self._open()
                os.close(deleted)

    def close(self) -> None:
        with _changing:
            if self in _slots:
                _slots.remove(self)
                os.ftruncate(self.fd, 0)
                fcntl.flock(self.fd, fcntl.LOCK_UN)  # a command may have inherited the descriptor
                os.close(self.fd)


def _keep_restored(slot: LockedFile) -> None:
    global _restorer
    with _changing:
        _slots.add(slot)
        if not _restorer:
            _restorer = threading.Thread(target=_restore, name="gpu-ledger", daemon=True)
            _restorer.start()


def _restore() -> None:
    global _restorer
    while True:
        time.sleep(RESTORE_EVERY)
        with _changing:
            if not _slots:
                _restorer = None
                return
            pages = {slot.page for slot in _slots if slot.is_deleted}
        for page in pages:
            with suppress(GpuError), page.locked():
                pass


def _disown() -> None:
    """A forked child must neither keep its parent's files alive nor release them."""
    global _changing, _restorer
    _changing, _restorer = threading.RLock(), None
    while _slots:
        os.close(_slots.pop().fd)


os.register_at_fork(after_in_child=_disown)


class DeviceFolder:
    """One device's folder."""

    def __init__(self, root: Path | None, name: str, label: str) -> None:
        self._private, self._label = root is None, label
        self.folder = (root or DEFAULT_PARENT / f"celery-gpu-{os.getuid()}") / name
        self._busy_since: float | None = None
        self._holder = 0  # the thread that has the mutex
        self._seen: set[tuple[str, int]] = set()  # its files, with their inodes
        self._whole_at = 0.0
        try:
            os.close(self._open_mutex())
            self.is_whole()
        except OSError as error:
            raise ConfigurationError(self._unusable(error)) from error

    def now(self) -> float:
        return time.time()

    def new_id(self) -> str:
        return secrets.token_hex(6)

    def keep(self, kind: Kind, record: dict[str, Any]) -> LockedFile:
        return LockedFile(self, kind, record)

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Without `wait`, this raises Busy rather than sleep. A thread that has the mutex may ask again."""
        try:
            if self._holder == threading.get_ident():
                yield
                return
            fd = self._open_mutex()
            try:
                self._acquire(fd, wait)
                for slot in list(_slots):
                    if slot.page.folder == self.folder:
                        slot.restore()
                self._holder = threading.get_ident()
                try:
                    yield
                finally:
                    self._holder = 0
            finally:
                fcntl.flock(fd, fcntl.LOCK_UN)
                os.close(fd)
        except OSError as error:
            raise DeviceError(self._unusable(error)) from error

    def is_whole(self) -> bool:
        """False for a moment after files were deleted, in which their owners write them anew."""
        with os.scandir(self.folder) as found:
            seen, self._seen = self._seen, {(each.name, each.inode()) for each in found}
        if not seen <= self._seen:
            self._whole_at = time.monotonic() + RESTORE_SECONDS
        return time.monotonic() >= self._whole_at

    def records(self, kind: Kind) -> Iterator[dict[str, Any]]:
        """What the live files of this kind say."""
        for name in os.listdir(self.folder):
            if name.endswith(kind.suffix) and (record := _read(f"{self.folder}/{name}", kind)):
                yield record

    def open(self, path: Path) -> int:
        try:
            return os.open(path, os.O_RDWR | _FLAGS)  # O_CREAT is refused on others' files in sticky folders
        except FileNotFoundError:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | _FLAGS, 0o600)
        self._share(fd, 0o666)
        return fd

    def _share(self, target: int | Path, bits: int) -> None:
        """Whoever may use the ledger's folder may use all that is in it, whatever the umask."""
        root = self.folder.parent.stat()
        for owner in (-1, root.st_uid):
            with suppress(OSError):
                os.chown(target, owner, root.st_gid)
        with suppress(OSError):  # some file systems have no modes
            os.chmod(target, root.st_mode & bits)

    def _open_mutex(self) -> int:
        if self._private:
            _keep_private(self.folder.parent)
        if not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            # Made aside, so that another user never finds it before it is shared.
            draft = Path(tempfile.mkdtemp(prefix=".new-", dir=self.folder.parent))
            os.close(self.open(draft / "lock"))
            self._share(draft, 0o2777)
            try:
                draft.rename(self.folder)
            except OSError:
                shutil.rmtree(draft)  # another process was first
        return self.open(self.folder / "lock")

    def _acquire(self, fd: int, wait: bool) -> None:
        pause = 0.0002
        while not _try_lock(fd, fcntl.LOCK_EX):
            now = time.monotonic()
            self._busy_since = self._busy_since or now
            if now > self._busy_since + MUTEX_SECONDS:
                holder = os.pread(fd, 16, 0).decode(errors="replace").strip() or "unknown"
                raise DeviceError(
                    f"The ledger of {self._label} is locked by process {holder}, which has not let go for "
                    f"{MUTEX_SECONDS:g} s: it is stopped, paused or stuck in the driver. Resume or end it."
                )
            if not wait:
                raise Busy
            time.sleep(pause)
            pause = min(2 * pause, 0.002)
        self._busy_since = None
        os.pwrite(fd, str(os.getpid()).ljust(16).encode(), 0)

    def _unusable(self, error: OSError) -> str:
        return (
            f"The ledger can't be kept in {self.folder.parent}: {error.strerror}. "
            "Set gpu_ledger_dir to a local folder that this user can write to."
        )


def keep_alive(path: str) -> None:
    """Keep a reservation counted until this process ends, even if its maker dies first."""
    with suppress(FileNotFoundError):  # something has deleted it, and its maker writes another
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)


def _keep_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise ConfigurationError(f"{folder} is not this user's own folder. Remove it, or set gpu_ledger_dir.")
    if folder not in _guards or not os.path.samestat(os.fstat(_guards[folder]), found):
        # systemd-tmpfiles leaves a locked folder alone, however old its files are.
        _guards[folder] = os.open(folder, os.O_RDONLY)
        _try_lock(_guards[folder], fcntl.LOCK_SH)


def _encode(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode().ljust(_RECORD_BYTES)


def _read(path: str, kind: Kind) -> dict[str, Any] | None:
    try:
        fd = os.open(path, os.O_RDONLY | _FLAGS)
    except PermissionError, FileNotFoundError:
        return None
    except OSError:
        if os.path.isfile(path) and not os.path.islink(path):
            raise  # out of descriptors, say: a live file must not go uncounted
        return None
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or not found.st_size:
            return None
        if _try_lock(fd, kind.probe):
            fcntl.flock(fd, fcntl.LOCK_UN)
            return None
        text = b""
        while (again := os.pread(fd, 16 * _RECORD_BYTES, 0)) != text:  # a read can overlap a write
            text = again
        record = json.loads(text)
    except ValueError:
        return None
    finally:
        os.close(fd)
    return record if isinstance(record, dict) else None


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
