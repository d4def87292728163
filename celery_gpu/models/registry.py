"""The models declared in this process, and finding them by name."""

import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ..errors import ConfigurationError, UnknownModel, suggest
from .model import GpuModel

_VARIANT = re.compile(r"[^\s,\x00-\x1f](?:[^,\x00-\x1f]*[^\s,\x00-\x1f])?")
LONGEST_NAME = 100  # bytes; a lane, a model and a variant fit AMQP's 255 together

models: dict[str, GpuModel[Any]] = {}  # by lower-case name
sets: dict[str, Callable[[], GpuModel[Any]]] = {}  # likewise; each looks up its models when it is called
reloading = ContextVar("reloading", default=False)  # modules that may have been edited are being run again


def find_model(name: str) -> GpuModel[Any] | None:
    """The model that `name`, with or without a variant, belongs to."""
    with suppress(ConfigurationError):  # a set that can't be made
        return _look_up(name)
    return None


def _look_up(name: str) -> GpuModel[Any] | None:
    key = name.partition(":")[0].strip().lower()
    return models.get(key) or (sets[key]() if (key := key.replace(" ", "")) in sets else None)


def as_typed(name: str) -> str:
    """For comparing names: in lower case, and with no spaces around their parts."""
    return re.sub(r"\s*([:+,])\s*", r"\1", name.strip().lower())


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
    check_variant(variant)
    if sending and callable(model.variants) and not _can_list(model, variant):
        return f"{model.name}:{variant}"
    return f"{model.name}:{model.resolve_variant(variant)}"


def missing_variant(model: GpuModel[Any]) -> UnknownModel:
    return UnknownModel(f'The model {model.name!r} has variants. Name one, as in "{model.name}:NAME".')


def _can_list(model: GpuModel[Any], wanted: str) -> bool:
    """A sender may not see the files that a worker lists; the worker then decides."""
    try:
        return bool(model.list_variants(wanted))
    except Exception:
        return False


def check_variant(name: str) -> None:
    check_name(
        name, _VARIANT, "A variant's name has no commas, control characters or outer spaces", UnknownModel
    )


def check_name(
    name: str, pattern: re.Pattern[str], advice: str, error: type[ConfigurationError] = ConfigurationError
) -> None:
    if len(name.encode(errors="replace")) > LONGEST_NAME or not pattern.fullmatch(name):
        raise error(f"{name[:120]!r} can't be part of a queue name. {advice}, up to {LONGEST_NAME} bytes.")
