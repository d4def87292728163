"""Telling a path from a Hugging Face repository."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import SizingError

WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".engine", ".h5")

_NAME = r"\w[\w.-]{0,95}"
_BARE = re.compile(rf"(?P<id>{_NAME}(?:/{_NAME})?)(?:@(?P<revision>\w[\w.-]*))?(?::(?P<choice>.+))?", re.A)
_ADDRESS = re.compile(r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/", re.I)
_INSIDE = re.compile(
    rf"(?P<id>{_NAME}/{_NAME})(?:(?:@|/(?:blob|resolve|tree)/)(?P<revision>\w[\w.-]*))?(?:/(?P<choice>.+))?",
    re.A,
)
# Taken for folders even on a host that lacks them, so that every worker reads them alike.
_USUAL_FOLDERS = frozenset(
    {"artifacts", "assets", "cache", "checkpoint", "checkpoints", "ckpt", "data", "model", "models"}
    | {"out", "output", "outputs", "pretrained", "runs", "saved_models", "weights"}
)


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str = "main"
    choice: str = ""  # one file or folder in it, or a part of a file's name such as "Q4_K_M"


def parse_source(source: str | os.PathLike[str]) -> Path | Repository:
    text = os.fspath(source).strip() if isinstance(source, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise SizingError(f"{source!r} names no model. Give a path or a Hugging Face repository.")
    if isinstance(source, str):
        if address := _ADDRESS.match(text):
            rest = text[address.end() :].partition("?")[0].rstrip("/")
            if match := _BARE.fullmatch(rest) or _INSIDE.fullmatch(rest):
                return _repository(match)
        if address or "://" in text:
            raise SizingError(f"{text!r} is neither a path nor a repository, such as 'hf://owner/name'.")
        if could_be_repository(text) and not os.path.lexists(text):
            owner = text.partition("/")[0]
            if os.path.isdir(owner):
                raise SizingError(
                    f"{text!r} could be a repository, or a path that is missing from the folder "
                    f"{Path(owner).absolute()}. Write 'hf://{text}' or './{text}'."
                )
            if match := _BARE.fullmatch(text):
                return _repository(match)
    return Path(os.path.expanduser(text)).absolute()


def could_be_repository(text: str) -> bool:
    """Whether `text`, with no prefix to say which it is, is a repository wherever no such path exists."""
    match = _BARE.fullmatch(text)
    name = match["id"].lower() if match else ""
    return bool(name) and not name.endswith(WEIGHT_SUFFIXES) and name.partition("/")[0] not in _USUAL_FOLDERS


def _repository(match: re.Match[str]) -> Repository:
    return Repository(match["id"], match["revision"] or "main", (match["choice"] or "").strip())
