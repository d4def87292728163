"""`{port}` and its kin in a custom server's command. Other braces, as in JSON or `${X}`, are text."""

import re
from collections.abc import Iterable, Mapping
lazy import difflib

from ..errors import ConfigurationError

NAMES = ("port", "gpus", "concurrency", "share_of_card", "share_of_free")
_PLACEHOLDER = re.compile(r"(?<![${])\{\s*([\w-]+)\s*\}")


def used_in(words: Iterable[str], server: str) -> set[str]:
    found = {_name(match) for word in words for match in _PLACEHOLDER.finditer(word)}
    for name in found.difference(NAMES):
        if close := difflib.get_close_matches(name, NAMES, 1, 0.75):
            raise ConfigurationError(
                f"The server {server!r} has the unknown placeholder {{{name}}}. Did you mean {{{close[0]}}}?"
            )
    return found


def fill(word: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values.get(_name(match), match[0])), word)


def _name(match: re.Match[str]) -> str:
    return match[1].lower().replace("-", "_")
