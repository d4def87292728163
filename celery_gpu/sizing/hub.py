"""The Hugging Face Hub, and its cache on this host."""

import contextlib
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import SizingError
from .folders import Folder
from .sources import Repository

_TIMEOUT = 20.0


def snapshot(repository: Repository) -> Path | None:
    """The repository's folder in the cache, however few of its files are there."""
    cache = Path(_library(repository, ".constants").HF_HUB_CACHE)
    root = cache / "--".join(["models", *repository.id.split("/")])
    reference = root / "refs" / repository.revision
    commit = reference.read_text().strip() if reference.is_file() else repository.revision
    path = root / "snapshots" / commit
    return path if commit and path.is_dir() else None


class HubFolder(Folder):
    """Reads by range requests, so that no weights are downloaded."""

    def __init__(self, repository: Repository) -> None:
        self.label, self._repository = repository.id, repository
        self._hub, self._utils = _library(repository), _library(repository, ".utils")
        self._sizes: dict[str, int] = {}
        with self._asking():
            info = self._hub.model_info(repository.id, revision=repository.revision, timeout=_TIMEOUT)
        self.names = frozenset(each.rfilename for each in info.siblings or ())

    def read(self, name: str, start: int, length: int) -> bytes:
        if length <= 0 or start >= self._sizes.get(name, start + 1):
            return b""
        url = self._hub.hf_hub_url(self._repository.id, name, revision=self._repository.revision)
        wanted = {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        headers, data = self._utils.build_hf_headers(headers=wanted), bytearray()
        with (
            self._asking(),
            self._utils.get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT) as response,
        ):
            self._utils.hf_raise_for_status(response)
            if response.status_code == 206:
                self._sizes[name] = int(response.headers["Content-Range"].rpartition("/")[2])
            elif start:
                raise OSError("the server sends only whole files")
            elif "Content-Length" in response.headers:
                self._sizes[name] = int(response.headers["Content-Length"])
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > length:
                    break
        return bytes(data[:length])

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self.read(name, 0, 1)
        if name not in self._sizes:
            raise OSError(f"the server doesn't say how large {name} is")
        return self._sizes[name]

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        repository, errors = self._repository, _library(self._repository, ".errors")
        try:
            yield
        except errors.GatedRepoError as error:
            raise SizingError(
                f"The repository {repository.id!r} is gated. Accept its terms on the Hub, and set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise SizingError(
                f"The repository {repository.id!r} has no branch, tag or commit {repository.revision!r}."
            ) from error
        except Exception as error:  # the library's HTTP client, and so its errors, vary with its version
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise SizingError(
                    f"{repository.id!r} is neither a path here nor a repository that the Hugging Face Hub "
                    "lets you read. Check the spelling, or set HF_TOKEN if it is private."
                ) from error
            cause = " ".join(str(error).split()).rstrip(".")
            raise SizingError(
                f"{repository.id!r} is not in the local cache, and can't be read from the Hugging Face Hub: "
                f'{cause}. Download it first, or state the size, as in vram="4GB".'
            ) from error


def _library(repository: Repository, module: str = "") -> Any:
    try:
        return importlib.import_module(f"huggingface_hub{module}")
    except ImportError as error:
        raise SizingError(
            f"The repository {repository.id!r} needs the `huggingface` extra: pip install huggingface_hub. "
            f"If it is a path, write './{repository.id}'."
        ) from error
