"""Whether this host has a model's files."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import SizingError
from . import hub
from .folders import LocalFolder, local
from .layout import Component, Incomplete, find_components
from .sources import WEIGHT_SUFFIXES, Repository, could_be_repository, parse_source

logger = logging.getLogger(__name__)

_warned: set[str] = set()


@dataclass(frozen=True)
class Located:
    path: Path | None  # None for a repository that is not present
    present: bool  # the path exists, or the repository's weights are all in the cache
    required: bool  # a path is; a repository can be downloaded
    weight_files: tuple[Path, ...] = ()


def locate(files: str | os.PathLike[str]) -> Located:
    """Looks only at this host. Raises SizingError only for text that is unclear, or a missing library."""
    place = parse_source(files)
    text = files.strip() if isinstance(files, str) else ""
    weights: tuple[Path, ...] = ()
    if isinstance(place, Repository):
        path = None
        with contextlib.suppress(OSError):
            if path := hub.snapshot(place):
                weights = _weight_files(LocalFolder(path), place.choice)
        if not weights and "/" not in text:
            _warn(text, "a repository, as there is no such path here")
        return Located(path if weights else None, bool(weights), False, weights)
    if could_be_repository(text):
        _warn(text, "a path here, but a worker that lacks it will take it for a repository")
    present = os.path.exists(place)
    with contextlib.suppress(OSError, SizingError):
        weights = _weight_files(*local(place))
    return Located(place, present, True, weights)


def cached(repository: Repository) -> tuple[LocalFolder, list[Component]] | None:
    """The repository's weights, if the cache has all of them."""
    if path := hub.snapshot(repository):
        folder = LocalFolder(path)
        with contextlib.suppress(SizingError):
            return folder, find_components(folder, repository.choice)
    return None


def _weight_files(folder: LocalFolder, choice: str) -> tuple[Path, ...]:
    try:
        names = [name for each in find_components(folder, choice) for name in each.files]
    except Incomplete:
        names = []
    except SizingError:  # a format that can't be sized, or several models: the loader knows which
        names = sorted(n for n in folder.names if n.lower().endswith(WEIGHT_SUFFIXES) and not choice)
    return tuple(folder.path / name for name in names)


def _warn(text: str, reading: str) -> None:
    if text not in _warned:
        _warned.add(text)
        logger.warning("files=%r is %s. Write './%s' or 'hf://%s' to say which.", text, reading, text, text)
