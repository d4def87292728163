"""A model's files, read in pieces wherever they are."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import SizingError
from ..units import MIB

LONGEST_HEADER = 128 * MIB
_DEPTH = 2  # of folders below a model's own


class Folder(ABC):
    label: str  # for messages
    names: frozenset[str]  # of the files, with "/" between folders

    @abstractmethod
    def read(self, name: str, start: int, length: int) -> bytes:
        """Fewer bytes than `length` only at the end of the file."""

    @abstractmethod
    def size(self, name: str) -> int: ...

    def describe(self, name: str) -> str:
        return f"{self.label}/{name}"

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if name not in self.names:
            return {}
        try:
            value = json.loads(self.read(name, 0, LONGEST_HEADER))
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, f"is not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise self.damaged(name, "holds no JSON object")
        return value

    def damaged(self, name: str, how: str) -> SizingError:
        return SizingError(f"{self.describe(name)} {how}. Download or copy it again.")

    def require(self, name: str, size: int) -> None:
        if (actual := self.size(name)) < size:
            raise self.damaged(name, f"is truncated: it has {actual:,} bytes, and needs at least {size:,}")

    def foreign(self, name: str, expected: str) -> SizingError:
        if self.read(name, 0, 64).startswith(b"version https://git-lfs"):
            return SizingError(f"{self.describe(name)} is only a Git LFS pointer. Run `git lfs pull`.")
        return SizingError(
            f"{self.describe(name)} is not {expected}. Give a safetensors or GGUF file or a model's folder, "
            'or state the size yourself, as in vram="4GB".'
        )


class LocalFolder(Folder):
    def __init__(self, path: Path, depth: int = _DEPTH) -> None:
        self.path, self.label = path, str(path)
        self.names = frozenset(_list(path, depth))

    def read(self, name: str, start: int, length: int) -> bytes:
        with open(self.path / name, "rb") as file:
            file.seek(start)
            return file.read(max(0, min(length, self.size(name) - start)))

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size


def local(path: Path) -> tuple[LocalFolder, str]:
    """The folder, and the name of the file in it if `path` is one."""
    if path.is_dir():
        return LocalFolder(path), ""
    if path.is_file():
        return LocalFolder(path.parent, depth=0), path.name
    raise SizingError(
        f"There is no file or folder {path}. Check the path, or write a repository as 'hf://owner/name'."
    )


def _list(path: Path, depth: int) -> Iterator[str]:
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file():
                yield entry.name
            elif depth and entry.is_dir() and entry.name[0] != "." and os.access(entry, os.R_OK | os.X_OK):
                yield from (f"{entry.name}/{name}" for name in _list(Path(entry), depth - 1))
