"""`@gpu_model`, and the models declared in this process."""

import inspect
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, overload

from ..core.signatures import signature_of
from ..errors import ConfigurationError, UnknownModel, suggest
from ..hosting import Traits
from ..units import Duration, parse_count, parse_duration, parse_size
from .moving import move
from .where import Condition, Where, parse_where
lazy from ..sizing import estimate

type Variants = Iterable[str] | Callable[[], Iterable[str]]

_NAME = re.compile(r"\w[\w./-]*")
_VARIANT = re.compile(r"[^\s,\x00-\x1f](?:[^,\x00-\x1f]*[^\s,\x00-\x1f])?")
LONGEST_NAME = 100  # bytes; a lane, a model and a variant fit AMQP's 255 together
_RELIST_AFTER = 10.0
_FALLBACK_AFTER = 5.0

models: dict[str, GpuModel[Any]] = {}  # by lower-case name
sets: dict[str, Callable[[], GpuModel[Any]]] = {}  # likewise; each looks up its models when it is called
reloading = ContextVar("reloading", default=False)  # modules that may have been edited are being run again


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


class _Decorator(Protocol):
    @overload
    def __call__[M](self, loader: Callable[..., Iterator[M]], /) -> GpuModel[M]: ...
    @overload
    def __call__[M](self, loader: Callable[..., M], /) -> GpuModel[M]: ...


def gpu_model(
    *misplaced: Any,
    vram: str | None = None,
    name: str | None = None,
    keep_alive: Duration = "10m",
    pin: bool = False,
    preload: bool = False,
    cache: bool = True,
    load_timeout: Duration = "30m",
    variants: Variants | None = None,
    gpus: int | Literal["auto"] = 1,
    concurrency: int = 1,
    max_copies: int | None = None,
    cpu_fallback: bool | Duration = False,
    where: Where | None = None,
    files: str | os.PathLike[str] | None = None,
    to_device: Callable[[Any, str], Any] | None = None,
    switch: Callable[[Any, str], Any] | None = None,
    traits: Traits | None = None,
    **unknown: Any,
) -> _Decorator:
    """Declare a model by its loader. With `variants` and no `switch`, its last argument is the variant.

    `loader()` runs once, and its result is kept in RAM and put on a device by `.to(device)` or `to_device`.
    `loader(device)` runs at every load.

    `vram` is its peak use of each device, without the CUDA context, or "auto". With gpus="auto" it is
    the total, which is divided among the devices.
    """
    for option in unknown:
        known = inspect.signature(gpu_model).parameters.keys() - {"misplaced", "unknown"}
        raise ConfigurationError(f"@gpu_model has no option {option!r}. {suggest(option, known)}")
    if misplaced or (vram is None and not files):
        raise ConfigurationError(
            '@gpu_model needs the model\'s peak memory, by name: @gpu_model(vram="2GB"), or vram="auto".'
        )
    auto = vram is None or _is_auto(vram)
    fallback = _FALLBACK_AFTER if cpu_fallback is True else cpu_fallback

    def declare(loader: Callable[..., Any]) -> GpuModel[Any]:
        called = str(getattr(loader, "__name__", "") if name is None else name).strip()
        _check_name(called, _NAME, "Use letters, digits and _ - . / in name=")
        if pin and not cache:
            raise ConfigurationError(f"The model {called!r} has pin=True and cache=False. Choose one.")
        of = f"of the model {called!r}"
        model: GpuModel[Any] = GpuModel(
            name=called,
            vram=0 if auto else parse_size(vram, f"vram {of}"),
            auto=auto,
            gpus=0 if _is_auto(gpus) else parse_count(gpus, f"gpus {of}", most=64),
            keep_alive=parse_duration(keep_alive, f"keep_alive {of}"),
            pin=pin,
            preload=preload,
            cache=cache,
            load_timeout=parse_duration(load_timeout, f"load_timeout {of}"),
            concurrency=parse_count(concurrency, f"concurrency {of}", most=1024),
            max_copies=None if max_copies is None else parse_count(max_copies, f"max_copies {of}"),
            cpu_fallback=None if fallback is False else parse_duration(fallback, f"cpu_fallback {of}"),
            where=parse_where(where, f"where {of}"),
            files=os.fspath(files).strip() if files else "",
            traits=traits or Traits(),
            loader=loader,
            variants=variants if variants is None or callable(variants) else _fixed(called, variants),
            to_device=to_device,
            switch=switch,
        )
        _check_loader(model)
        earlier = models.get(called.lower())
        if earlier and not reloading.get() and _origin(earlier) != _origin(model):
            raise ConfigurationError(
                f"Two models are named {called!r}: {_where(earlier)} and {_where(model)}. "
                "Give one of them another name=."
            )
        models[called.lower()] = model
        return model

    return declare


def no_model(device: str) -> None:
    """The loader for a task that only reserves memory."""


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def find_model(name: str) -> GpuModel[Any] | None:
    """The model that `name`, with or without a variant, belongs to."""
    with suppress(ConfigurationError):  # a set that can't be made
        return _look_up(name)
    return None


def _look_up(name: str) -> GpuModel[Any] | None:
    key = name.partition(":")[0].strip().lower()
    return models.get(key) or (sets[key]() if (key := key.replace(" ", "")) in sets else None)


def all_models() -> list[GpuModel[Any]]:
    """With the sets that tasks have declared."""
    return [*models.values(), *filter(None, map(find_model, list(sets)))]


def known_names() -> list[str]:
    """Every model, and the variants that can be listed here."""
    names = []
    for model in all_models():
        names.append(model.name)
        if model.variants is not None and _can_list(model, ""):
            names += [f"{model.name}:{variant}" for variant in sorted(model.list_variants())]
    return names


def get_model(name: str) -> GpuModel[Any]:
    if model := _look_up(name):
        return model
    if len(names := name.partition(":")[0].split("+")) > 1:
        listed = ", ".join(get_model(each).name for each in names)
        raise UnknownModel(f"No task is declared with model=[{listed}], so no worker loads those together.")
    hint = suggest(name.partition(":")[0], (model.name for model in models.values()))
    raise UnknownModel(f"There is no model {name!r}. {hint} Is the module with its @gpu_model imported?")


def name_of(given: object) -> str:
    """Of a model, a name, or a list of those."""
    listed = given if isinstance(given, list | tuple) else [given]
    names: list[Any] = [each.name if isinstance(each, GpuModel) else each for each in listed]
    if not names or not all(isinstance(each, str) for each in names):
        raise UnknownModel(f"model= is {given!r}. Give a function decorated with @gpu_model, or its name.")
    if len(names) == 1:
        return str(names[0])
    families, _, variants = zip(*(each.partition(":") for each in names), strict=True)
    return "+".join(map(str.strip, families)) + f":{','.join(variants)}" * any(variants)


def resolve_model(given: object, *, sending: bool = False) -> str:
    """The exact name, "model" or "model:variant", of a model or of a name as someone typed it."""
    text = name_of(given)
    model, variant = get_model(text), text.partition(":")[2].strip()
    if len(model.members) > 1:
        name = model.joined([resolve_model(part, sending=sending) for part in model.parts(text)])
        if len(name.partition(":")[2].encode()) > LONGEST_NAME:
            raise UnknownModel(f"The variants in {name} come to over {LONGEST_NAME} bytes. Shorten them.")
        return name
    if model.variants is None:
        if ":" in text:
            raise UnknownModel(f"The model {model.name!r} has no variants, so there is no {text!r}.")
        return model.name
    if not variant:
        raise missing_variant(model)
    _check_variant(variant)
    if sending and callable(model.variants) and not _can_list(model, variant):
        return f"{model.name}:{variant}"
    return f"{model.name}:{model.resolve_variant(variant)}"


def missing_variant(model: GpuModel[Any]) -> UnknownModel:
    return UnknownModel(f'The model {model.name!r} has variants. Choose one: model="{model.name}:NAME".')


def _can_list(model: GpuModel[Any], wanted: str) -> bool:
    """A sender may not see the files that a worker lists; the worker then decides."""
    try:
        return bool(model.list_variants(wanted))
    except Exception:
        return False


def _fixed(model: str, variants: Iterable[str]) -> tuple[str, ...]:
    names = (
        () if isinstance(variants, str) or not isinstance(variants, Iterable) else tuple(map(str, variants))
    )
    if not names:
        raise ConfigurationError(
            f"variants of the model {model!r} is {variants!r}. "
            "Give a list of names, or a function that lists them."
        )
    for name in names:
        _check_variant(name)
    return names


def _check_variant(name: str) -> None:
    _check_name(
        name, _VARIANT, "A variant's name has no commas, control characters or outer spaces", UnknownModel
    )


def _check_name(
    name: str, pattern: re.Pattern[str], advice: str, error: type[ConfigurationError] = ConfigurationError
) -> None:
    if len(name.encode(errors="replace")) > LONGEST_NAME or not pattern.fullmatch(name):
        raise error(f"{name[:120]!r} can't be part of a queue name. {advice}, up to {LONGEST_NAME} bytes.")


def _accepts(function: Callable[..., Any], count: int) -> bool:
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
    return _accepts(model.loader, 1 + model.takes_variant)


def _check_loader(model: GpuModel[Any]) -> None:
    of, variant = f"of the model {model.name!r}", ["variant"] * model.takes_variant
    for option, function, second in (
        ("to_device", model.to_device, "device"),
        ("switch", model.switch, "variant"),
    ):
        if function is not None and not (callable(function) and _accepts(function, 2)):
            raise ConfigurationError(f"{option} {of} must be a function that takes (model, {second}).")
        if function is not None and (_is_async(function) or inspect.isgeneratorfunction(function)):
            raise ConfigurationError(
                f"{option} {of} is async or yields, so it would not run. Use a plain `def`."
            )
    if model.switch and model.variants is None:
        raise ConfigurationError(f"switch {of} has nothing to switch between. Give variants= too.")
    names = list(signature_of(model.loader).parameters) if model.switch or not model.takes_device else []
    # One argument, under the other's name, is a slip.
    slip = names[:1] == ["variant"] if model.takes_device else "device" in names
    if slip or not (model.takes_device or _accepts(model.loader, len(variant))):
        either = "" if model.to_device else f" or ({', '.join(['device', *variant])})"
        why = " With switch=, one load serves every variant." * bool(model.switch)
        raise ConfigurationError(f"The loader {of} must take ({', '.join(variant)}){either}.{why}")
    if _is_async(model.loader):
        raise ConfigurationError(f"The loader of the model {model.name!r} is async. Use a plain `def`.")


def _is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _origin(model: GpuModel[Any]) -> object:
    """Equal for one declaration run twice, as when its module is reloaded or is also `__main__`."""
    cells = getattr(model.loader, "__closure__", None) or ()
    return _where(model), model.vram, cells, getattr(model.loader, "__defaults__", None)


def _where(model: GpuModel[Any]) -> str:
    code = getattr(model.loader, "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else repr(model.loader)
