"""The CPU as a device, whose memory is the RAM that the host and this process's cgroup allow."""

import functools
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from . import amd, selection
from .base import Device, Reading

BUDGET_SHARE = 0.8  # the rest is for the worker, its ordinary tasks and the system

_PROC = Path("/proc/self")


class CpuDevice(Device):
    def read(self) -> Reading:
        if self.unified:
            return as_a_card(self.total)
        # Other programs' RAM lowers what is free, but is not charged to the budget.
        return Reading(used=0, free=available())


def as_a_card(total: int) -> Reading:
    """RAM read as a GPU's memory is, with every program's use counted."""
    free = min(total, available())
    return Reading(used=total - free, free=free)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(group.limit for group in _limited_groups())])


def device() -> Device:
    total = total_memory()
    return CpuDevice(
        uuid="CPU-" + re.sub(r"[^\w.-]", "_", socket.gethostname()),
        label="CPU",
        name=f"{os.cpu_count()} cores",
        total=total,
        default_budget=int(total * BUDGET_SHARE),
        context=0,
        target="cpu",
        env={selection.VISIBLE: "", **amd.hiding()},
        is_gpu=False,
        vendor="cpu",
        combinable=False,
    )


def available() -> int:
    return max(0, min([psutil.virtual_memory().available, *(group.room() for group in _limited_groups())]))


@dataclass(frozen=True)
class _Files:
    limit: str
    usage: str
    cache: tuple[str, ...]  # the fields of memory.stat that the kernel can take back


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Files("memory.max", "memory.current", ("active_file", "inactive_file"))


@dataclass(frozen=True)
class _Group:
    folder: Path
    files: _Files
    limit: int

    def room(self) -> int:
        used = 0
        with suppress(OSError):  # some sandboxes show a limit and little else
            used = int((self.folder / self.files.usage).read_text())
            # Reading model files fills the page cache up to the limit, yet leaves the room there.
            stat = dict(line.split() for line in (self.folder / "memory.stat").read_text().splitlines())
            used -= sum(int(stat.get(field, 0)) for field in self.files.cache)
        return self.limit - max(0, used)


def _limited_groups() -> list[_Group]:
    """Read afresh each time, since a container can be resized while it runs."""
    groups = []
    for folder, files in _cgroup_folders():
        with suppress(OSError):
            limit = (folder / files.limit).read_text().strip()
            if limit != "max" and int(limit) < 2**62:  # v1 writes "no limit" as a huge number
                groups.append(_Group(folder, files, int(limit)))
    return groups


@functools.cache
def _cgroup_folders() -> list[tuple[Path, _Files]]:
    """This process's memory cgroup and its ancestors, any of which may set the limit."""
    try:
        memberships = [line.split(":", 2) for line in (_PROC / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (_PROC / "mountinfo").read_text().splitlines()]
    except OSError:
        return []
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    folders = []
    for _, _, _, root, mount_point, *rest in mounts:
        kind, options = rest[rest.index("-") + 1], rest[-1].split(",")
        if kind == "cgroup2" and "" in paths:
            path, files = paths[""], _V2
        elif kind == "cgroup" and "memory" in options and "memory" in paths:
            path, files = paths["memory"], _V1
        else:
            continue
        inside = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        folders += [(Path(mount_point, part), files) for part in (inside, *inside.parents)]
    return [(folder, files) for folder, files in folders if (folder / files.limit).exists()]
