"""A task's arguments, from the words of a command line."""

import ast
import contextlib
import json
import re
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

from ..core.signatures import annotation_texts, signature_of
from ..errors import ConfigurationError, suggest

_KEYWORD = re.compile(r"([^\W\d][\w-]*)=(.*)", re.S)
_PYTHONS = {"True": True, "False": False, "None": None}
_TEXT = re.compile(r"(<class 'str'>|str|str \| None|None \| str|(typing\.)?Optional\[str\])")
_TEXTS = re.compile(r"([\w.]+\.)?(list|List|Sequence)\[str\]")


def read_arguments(task: Any, words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    signature, annotations = signature_of(task.run), annotation_texts(task.run)
    # Celery's wrapper for autoretry_for shows the unbound function's signature.
    parameters = [each for each in signature.parameters.values() if each.name != "_task_"]
    signature = signature.replace(parameters=parameters)
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = {p.kind: p for p in parameters}
    args: list[Any] = []
    kwargs: dict[str, Any] = {}

    def value(text: str, parameter: Parameter | None) -> Any:
        # A batched function is given a list of what each caller sends.
        is_item = parameter is not None and parameter.name == getattr(task, "item_name", "")
        annotation = annotations.get(parameter.name, "") if parameter else ""
        return _value(text, bool((_TEXTS if is_item else _TEXT).fullmatch(annotation)))

    for word in words:
        if not (match := _KEYWORD.fullmatch(word)):
            parameter = (
                positional[len(args)] if len(args) < len(positional) else rest.get(Parameter.VAR_POSITIONAL)
            )
            args.append(value(word, parameter))
            continue
        key = match[1].replace("-", "_")
        if key not in named and Parameter.VAR_KEYWORD not in rest:
            hint = f"Use --{key}." if key in ("lane", "model", "project") else suggest(key, named)
            raise ConfigurationError(
                f"{task.name} has no parameter {key!r}. {hint} If it is text, put double quotes inside the "
                f"shell's: '{json.dumps(word[:40])}'."
            )
        if key in kwargs:
            raise ConfigurationError(f"{key}= is given twice. Remove one.")
        kwargs[key] = value(match[2], named.get(key))
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        shown = ", ".join(map(str, parameters))
        raise ConfigurationError(f"{task.name} takes ({shown}): {error}.") from None
    return args, kwargs


def _value(text: str, wants_text: bool) -> Any:
    word = text.strip()
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(word)
        json.dumps(value, allow_nan=False)  # NaN and Infinity are words
        if isinstance(value, str) or not wants_text:
            return value
    if wants_text or not (word in _PYTHONS or word.startswith(("[", "{"))):
        return text
    try:
        return json.loads(json.dumps(ast.literal_eval(word)))
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        raise ConfigurationError(
            f"{text[:60]!r} starts like JSON, but is not valid. Put it in single quotes, so that the shell "
            "keeps its spaces and double quotes. If it is text, write it as a JSON string: '\"[like this\"'."
        ) from None
