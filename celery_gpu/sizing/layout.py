"""Which of a folder's files get loaded. Folders often hold the same weights several times over."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ..errors import SizingError, suggest
from .folders import Folder

PIPELINE = "model_index.json"

type Format = Literal["safetensors", "pytorch", "gguf"]

_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.)")
_STANDARD = re.compile(
    r"(?:model|pytorch_model|diffusion_pytorch_model)(?:\.(?P<variant>\w+))??\.(?P<suffix>safetensors|bin)"
)
_INDEX = re.compile(r"(.+)\.(safetensors|bin)\.index(\.\w+)?\.json")
_MODULE = re.compile(r"(\d+_\w+)/")  # of sentence-transformers, such as 2_Dense
_WEIGHTLESS = re.compile(r"Tokenizer|Scheduler|Processor|Extractor|Guid")


class Incomplete(SizingError):
    """Some of a model's files are missing, as after an interrupted download."""


@dataclass(frozen=True)
class Component:
    """One network: a whole model, or one of a pipeline's."""

    folder: str  # "" at the top
    files: tuple[str, ...]
    format: Format
    configured: bool = True  # a config.json beside it is its own


def find_components(folder: Folder, choice: str = "") -> list[Component]:
    if choice:
        return [_chosen(folder, choice)]
    if PIPELINE in folder.names:
        found = _pipeline(folder)
    else:
        modules = sorted({match[1] for name in folder.names if (match := _MODULE.match(name))})
        found = [each for place in ("", *modules) if (each := _best(folder, place))]
    if found:
        return found
    if nested := _sets(name for name in folder.names if name.lower().endswith(".gguf")):
        return [_only(folder, nested)]
    raise SizingError(
        f"{folder.label} has no safetensors, GGUF or pytorch_model.bin weights. Give the folder that holds "
        'them, or state the size yourself, as in vram="4GB".'
    )


def _pipeline(folder: Folder) -> list[Component]:
    found = []
    for place, entry in folder.json(PIPELINE).items():
        if not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], str)):
            continue
        if component := _best(folder, place):
            found.append(component)
        elif place != "safety_checker" and not _WEIGHTLESS.search(entry[1]):
            raise Incomplete(f"{folder.describe(place)} has no weights. Finish the download or the copy.")
    return found


def _best(folder: Folder, place: str) -> Component | None:
    """The weights that a loader would take: safetensors before pickles, and plain before variants."""
    here = [name for name in folder.names if posixpath.dirname(name) == place]
    sets = _sets(here)
    standard = sorted(
        (match["suffix"] == "bin", bool(match["variant"]), match["variant"] != "fp16", name)
        for name in {*sets, *filter(None, map(_indexed, here))}
        if (match := _STANDARD.fullmatch(posixpath.basename(name)))
    )
    missing = []
    for *_, name in standard:
        try:
            return _component(folder, name, sets.get(name, []))
        except Incomplete as error:
            missing.append(error)
    if missing:
        raise missing[0]
    others = {name: files for name, files in sets.items() if name.lower().endswith((".safetensors", ".gguf"))}
    return _only(folder, others) if others else None


def _chosen(folder: Folder, choice: str) -> Component:
    if choice in folder.names:
        name = _indexed(choice) or _SHARD.sub("", choice)
        files = [choice] if name == choice else _sets(folder.names).get(name, [])
        return _component(folder, name, files, configured=bool(_STANDARD.match(posixpath.basename(name))))
    if component := _best(folder, choice):
        return component
    sets = _sets(name for name in folder.names if name.lower().endswith((".safetensors", ".gguf")))
    # "Q4_K" names a file that ends so before it names Q4_K_M and Q4_K_S.
    for ending in (r"\.\w+$", r"(?![a-z0-9])"):
        pattern = re.compile(rf"(?<![a-z0-9]){re.escape(choice)}{ending}", re.I)
        if found := {name: files for name, files in sets.items() if pattern.search(name)}:
            return _only(folder, found)
    raise SizingError(f"{folder.label} has no weights named {choice!r}. {suggest(choice, sets)}")


def _only(folder: Folder, sets: dict[str, list[str]]) -> Component:
    # A vision projector or an importance matrix lies beside a model, and is not one.
    names = sorted(name for name in sets if not re.search(r"mmproj|imatrix\.gguf$", name)) or sorted(sets)
    if len(names) > 1:
        raise SizingError(
            f"{folder.label} holds {len(names)} models. Name one: by its path, or in a repository as "
            f"'owner/name:FILE' or 'owner/name:Q4_K_M'. {suggest('', (sets[name][0] for name in names))}"
        )
    return _component(folder, names[0], sets[names[0]])


def _sets(names: Iterable[str]) -> dict[str, list[str]]:
    """Files by the name that they would have if they were not in shards."""
    sets = defaultdict(list)
    for name in sorted(names):
        if not posixpath.basename(name).startswith("._"):  # macOS leaves these beside copies
            sets[_SHARD.sub("", name)].append(name)
    return dict(sets)


def _indexed(name: str) -> str | None:
    """The unsharded name of the weights that `name` is the index of."""
    match = _INDEX.fullmatch(name)
    return f"{match[1]}{match[3] or ''}.{match[2]}" if match else None


def _component(folder: Folder, name: str, files: list[str], configured: bool = True) -> Component:
    place = posixpath.dirname(name)
    if name in files:
        files = [name]
    elif index := next((each for each in folder.names if _indexed(each) == name), None):
        shards = folder.json(index).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise folder.damaged(index, "lists no shards")
        files = sorted({posixpath.join(place, str(shard)) for shard in shards.values()})
        if absent := [each for each in files if each not in folder.names]:
            raise Incomplete(f"{folder.describe(absent[0])} is missing. Finish the download or the copy.")
    elif len(files) < (count := max(int(number) for each in files for number in _SHARD.findall(each))):
        raise Incomplete(
            f"{folder.describe(name)} has only {len(files)} of its {count} parts. "
            "Finish the download or the copy."
        )
    return Component(place, tuple(files), _format(folder, name, files[0]), configured)


def _format(folder: Folder, name: str, first: str) -> Format:
    if name.lower().endswith(".safetensors"):
        return "safetensors"
    if name.endswith(".bin") and _STANDARD.fullmatch(posixpath.basename(name)):
        return "pytorch"
    # Blobs in Ollama's and the Hub's caches have no suffix.
    return "gguf" if name.lower().endswith(".gguf") or folder.read(first, 0, 4) == b"GGUF" else "safetensors"
