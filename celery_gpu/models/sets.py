"""Several models that one task uses, declared as one: `whisper+diarizer`.

The variants of those that have any follow in order: `whisper+llama+sdxl:support,anime`.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..errors import ConfigurationError
from ..hosting import Traits
from .model import GpuModel
from .registry import LONGEST_NAME, find_model, get_model, name_of, sets

MOST_MODELS = 8


class Several(tuple[Any, ...]):
    """A set's loaded models."""


@dataclass(eq=False)
class ModelSet(GpuModel[Several]):
    listed: tuple[GpuModel[Any], ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.in_ram = any(each.in_ram for each in self.listed)

    @property
    def members(self) -> tuple[GpuModel[Any], ...]:
        return self.listed

    @property
    def takes_variant(self) -> bool:
        return any(each.takes_variant for each in self.listed)

    def parts(self, name: str) -> dict[str, GpuModel[Any]]:
        given = name.partition(":")[2].split(",", len(self.listed) - 1)
        owners = [each for each in self.listed if each.variants is not None]
        # A declaration has a place for every model, since it may not know yet which have variants.
        variants = dict(zip(owners if len(given) <= len(owners) else self.listed, given, strict=False))
        return {
            f"{each.name}:{variant}" if (variant := variants.get(each, "").strip()) else each.name: each
            for each in self.listed
        }

    def joined(self, parts: Sequence[str]) -> str:
        pairs = zip(self.listed, parts, strict=True)
        variants = [part.partition(":")[2] for each, part in pairs if each.variants is not None]
        name = "+".join(each.name for each in self.listed)
        return f"{name}:{','.join(variants).rstrip(',')}" if any(variants) else name

    def estimate(self, variant: str = "") -> int | None:
        sizes = [
            each.estimate(part.partition(":")[2]) if each.auto else each.vram * (each.gpus or 1)
            for part, each in self.parts(f":{variant}").items()
        ]
        return None if None in sizes else sum(filter(None, sizes))

    @contextmanager
    def loaded(self, device: str, variant: str = "") -> Iterator[Several]:
        with ExitStack() as cleanup:
            yield Several(
                cleanup.enter_context(each.loaded(device, part.partition(":")[2]))
                for part, each in self.parts(f":{variant}").items()
            )


def declare_set(given: object) -> str:
    """Returns its name. Models that are given by name may be declared later."""
    name = name_of(given)
    names = (family := name.partition(":")[0]).split("+")
    folded = [each.lower() for each in names]
    for index, each in enumerate(names):
        if each.lower() in folded[:index]:
            raise ConfigurationError(f"model= lists {each!r} twice. A task gets each model once.")
    if len(names) > 1:
        if len(names) > MOST_MODELS or len(family.encode()) > LONGEST_NAME:
            raise ConfigurationError(
                f"model= lists {family[:120]}, which is too long for a queue's name. A task may have up to "
                f"{MOST_MODELS} models, whose names come to {LONGEST_NAME} bytes."
            )
        if all(map(find_model, names)):
            combine(*map(get_model, names))
        sets[family.lower()] = lambda: combine(*map(get_model, names))
    return name


def for_task(declared: str, chosen: Any) -> Any:
    """A call's choice of model, as its task needs it. One model's variant leaves the others alone."""
    chosen = name_of(chosen) if isinstance(chosen, list | tuple) else chosen
    if not declared or not isinstance(chosen, str | GpuModel):
        return chosen
    name = name_of(chosen)
    if (count := count_in(declared)) == count_in(name):
        return chosen
    parts, one = get_model(declared).parts(declared), find_model(name)
    if one in parts.values():
        return name_of([name if each is one else part for part, each in parts.items()])
    raise ConfigurationError(
        f"model={name!r} won't do: the task takes {declared.partition(':')[0]}. Give "
        + (f"a list of {count} models, or a variant of one of those." if count > 1 else "one model.")
    )


def count_in(name: str) -> int:
    return name.partition(":")[0].count("+") + 1


@functools.cache
def combine(*members: GpuModel[Any]) -> GpuModel[Any]:
    """Where their options differ, it takes the one that suits them all."""

    def variants() -> Iterator[str]:
        lists = (sorted(each.list_variants()) for each in members if each.variants is not None)
        return map(",".join, itertools.product(*lists))

    def fetch() -> None:
        for each in fetches:
            each()

    def values(option: str) -> list[Any]:
        return [getattr(each, option) for each in members]

    if len(members) == 1:
        return members[0]
    name = "+".join(values("name"))
    for each in members:
        if each.traits.server or each.is_bare:
            what = "only memory for a task" if each.is_bare else "a server, which is a process of its own"
            raise ConfigurationError(
                f"{name} can't share a runner: {each.name} is {what}. Use a task for it, in a chain."
            )
    if len(set(values("gpus"))) > 1:
        raise ConfigurationError(f"{name} can't share a runner: give each of them the same gpus=.")
    auto, fetches = any(values("auto")), [each.traits.fetch for each in members if each.traits.fetch]
    return ModelSet(
        name=name,
        vram=0 if auto else sum(values("vram")),
        auto=auto,
        gpus=members[0].gpus,
        keep_alive=max(values("keep_alive")),
        pin=any(values("pin")),
        preload=False,
        cache=all(values("cache")),
        load_timeout=sum(values("load_timeout")) if all(values("load_timeout")) else 0,
        concurrency=min(values("concurrency")),
        max_copies=min(filter(None, values("max_copies")), default=None),
        cpu_fallback=None if None in values("cpu_fallback") else max(values("cpu_fallback")),
        where=tuple(itertools.chain(*values("where"))),
        files="",
        traits=Traits(fetch=fetch if fetches else None),
        loader=lambda device: Several(each(device) for each in members),
        variants=variants if any(each.variants is not None for each in members) else None,
        listed=members,
    )
