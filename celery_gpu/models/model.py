"""A declared model: its options, and how it is loaded."""

import inspect
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from ..core.signatures import signature_of
from ..errors import UnknownModel, suggest
from ..hosting import Traits
from .moving import move
from .where import Condition
lazy from ..sizing import estimate

_RELIST_AFTER = 10.0


@dataclass(eq=False)
class GpuModel[M]:
    """A declared model. Calling it calls its loader."""

    name: str
    vram: int  # 0 when `auto`
    auto: bool  # its size is estimated, then measured
    gpus: int  # 0 for the fewest that fit
    keep_alive: float
    pin: bool
    preload: bool
    cache: bool
    load_timeout: float
    concurrency: int
    max_copies: int | None
    cpu_fallback: float | None  # after this many seconds
    where: tuple[Condition, ...]
    files: str
    traits: Traits = field(repr=False)
    loader: Callable[..., Any] = field(repr=False)
    variants: tuple[str, ...] | Callable[[], Iterable[str]] | None = field(repr=False)
    to_device: Callable[[Any, str], Any] | None = field(default=None, repr=False)
    switch: Callable[[Any, str], Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.takes_device = self.to_device is None and _takes_device(self)
        self.in_ram = not self.takes_device or self.traits.read is not None
        self._listed: tuple[float, frozenset[str]] = (-_RELIST_AFTER, frozenset())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.loader(*args, **kwargs)

    @property
    def is_bare(self) -> bool:
        """It stands for the memory of a task that has no model."""
        return self.loader is no_model

    @property
    def members(self) -> tuple[GpuModel[Any], ...]:
        """Itself, unless it is a set of models."""
        return (self,)

    def parts(self, name: str) -> dict[str, GpuModel[Any]]:
        """Its members, each under the name that `name` gives it, with any variant."""
        return {name: self}

    def joined(self, parts: Sequence[str]) -> str:
        """The reverse of `parts`."""
        return parts[0]

    def resident_name(self, name: str) -> str:
        """With `switch`, one resident serves all variants."""
        return self.joined([each.name if each.switch else part for part, each in self.parts(name).items()])

    def files_of(self, variant: str) -> str:
        return self.files.replace("{variant}", variant)

    def estimate(self, variant: str = "") -> int | None:
        """For vram="auto": the bytes it needs in all, or None if there is nothing to go by."""
        if self.traits.estimate:
            return self.traits.estimate()
        if not self.files:
            return None
        return estimate(self.files_of(variant)).total

    # In a signature's options, a model travels as its name.
    def __json__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)

    @property
    def takes_variant(self) -> bool:
        return self.variants is not None and self.switch is None

    def read(self, variant: str = "") -> Any:
        """What is kept in RAM."""
        return self.traits.read() if self.traits.read else self.loader(*[variant] * self.takes_variant)

    def moved(self, value: M, device: str) -> M:
        result: M | None = self.to_device(value, device) if self.to_device else move(value, device)
        return value if result is None else result

    @contextmanager
    def loaded(self, device: str, variant: str = "") -> Iterator[M]:
        """The model on `device`; leaving the context runs what follows the loader's `yield`."""
        # Judged by what it gives, since a decorator hides what it is.
        made: Any = self.loader(*[device] * self.takes_device, *[variant] * self.takes_variant)
        if inspect.isgenerator(made):
            made = contextmanager(lambda steps: steps)(made)
        elif not (
            inspect.isgeneratorfunction(inspect.unwrap(self.loader))
            and isinstance(made, AbstractContextManager)
        ):
            made = nullcontext(made)
        with ExitStack() as cleanup:
            value = cleanup.enter_context(made)
            del made  # or it would keep the copy that is in RAM
            value = value if self.takes_device else self.moved(value, device)
            if self.switch and variant:
                self.switch(value, variant)
            yield value

    def list_variants(self, wanted: str = "") -> frozenset[str]:
        """A function's list is kept for a few seconds, but asked again at once if it lacks `wanted`."""
        at, names = self._listed
        if time.monotonic() - at > _RELIST_AFTER or (wanted and wanted not in names):
            names = frozenset(map(str, self.variants() if callable(self.variants) else self.variants or ()))
            self._listed = (time.monotonic(), names)
        return names

    def resolve_variant(self, variant: str) -> str:
        names = self.list_variants(variant)
        if variant in names:
            return variant
        alike = sorted(name for name in names if name.lower() == variant.lower())
        if len(alike) == 1:
            return alike[0]
        raise UnknownModel(f"The model {self.name!r} has no variant {variant!r}. {suggest(variant, names)}")


def no_model(device: str) -> None:
    """The loader for a task that only reserves memory."""


def accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        signature_of(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        pass
    return True


def _takes_device(model: GpuModel[Any]) -> bool:
    with suppress(ValueError):  # a built-in without a signature
        if model.takes_variant and list(signature_of(model.loader).parameters)[:1] == ["variant"]:
            return False  # and any further parameter has a default
    return accepts(model.loader, 1 + model.takes_variant)
