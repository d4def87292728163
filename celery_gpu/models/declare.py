"""`@gpu_model`, and the checks of its options."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Protocol, overload

from ..core.signatures import signature_of
from ..errors import ConfigurationError, suggest
from ..hosting import Traits
from ..units import Duration, parse_count, parse_duration, parse_size
from .model import GpuModel, accepts
from .registry import check_name, check_variant, models, reloading
from .where import Where, parse_where

type Variants = Iterable[str] | Callable[[], Iterable[str]]

_NAME = re.compile(r"\w[\w./-]*")
_FALLBACK_AFTER = 5.0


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
        check_name(called, _NAME, "Use letters, digits and _ - . / in name=")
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


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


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
        check_variant(name)
    return names


def _check_loader(model: GpuModel[Any]) -> None:
    of, variant = f"of the model {model.name!r}", ["variant"] * model.takes_variant
    for option, function, second in (
        ("to_device", model.to_device, "device"),
        ("switch", model.switch, "variant"),
    ):
        if function is not None and not (callable(function) and accepts(function, 2)):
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
    if slip or not (model.takes_device or accepts(model.loader, len(variant))):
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
