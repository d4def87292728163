"""Which cards CUDA_VISIBLE_DEVICES and `gpu_devices` name."""

import os
import re
from collections.abc import Callable, Mapping, Sequence

from ..errors import ConfigurationError

VISIBLE = "CUDA_VISIBLE_DEVICES"

_ENTRY = re.compile(r"\d+(:\d+)?|(gpu-|mig-)?[\da-f]{8}[\da-f-]*|(gpu|mig)-[\da-f]+")

# Cards are given as {index: UUID}, numbered as nvidia-smi and the devices' labels number them.
type Cards = Mapping[int, str]


def variable(name: str = VISIBLE) -> str:
    return f"{name}={os.environ.get(name)!r}"


def all_hidden(name: str = VISIBLE) -> bool:
    """Whether the environment says, on purpose, that there is no GPU. Slurm writes NoDevFiles."""
    first = os.environ.get(name, "0").split(",")[0].strip().lower()
    return first in ("", "none", "nodevfiles") or re.fullmatch(r"-\d+", first) is not None


def visible(cards: Cards, cuda_order: Callable[[], Sequence[int]]) -> list[int]:
    """The cards that CUDA would see. `cuda_order` is called only if the variable holds numbers."""
    if VISIBLE not in os.environ:
        return list(cards)
    entries = [entry.strip() for entry in os.environ[VISIBLE].split(",")]
    by_uuid = entries[0].startswith("GPU-")
    order = () if by_uuid else cuda_order()
    found: list[int] = []
    for entry in entries:
        if by_uuid:
            matches = with_prefix(entry, cards) if entry.startswith("GPU-") else []
        else:
            number = re.match(r"\+?\d+", entry)  # CUDA ignores whatever follows the digits
            matches = list(order[int(number[0]) :][:1]) if number else []
        if len(matches) != 1:
            break  # CUDA keeps the cards before the first invalid entry
        if matches[0] in found:
            raise ConfigurationError(
                f"{variable()} names GPU {matches[0]} twice, so CUDA sees no GPU at all. Name each once."
            )
        found += matches
    if not found:
        raise ConfigurationError(
            f"{variable()} does not start with the index or UUID of one GPU, so CUDA sees none. "
            f"This host has {_listing(cards)}. Correct the variable, or pass --gpu-devices cpu."
        )
    return found


def parse(setting: str) -> list[str]:
    """The indexes and UUID prefixes in a `gpu_devices` list."""
    text = re.sub(r"\b(?:gpu|cuda)[\s:]*(?=\d)", "", setting.lower())
    entries = re.findall(r"""[^\s,;'"\[\]()]+""", text)
    if not entries or not all(map(_ENTRY.fullmatch, entries)):
        raise ConfigurationError(
            f"gpu_devices is {setting!r}. Give 'auto', 'cpu', or GPUs as `nvidia-smi -L` lists them: "
            "indexes or UUIDs with commas between, such as '0,2'."
        )
    return entries


def choose(wanted: Sequence[str], cards: Cards, allowed: Sequence[int], hider: str) -> list[int]:
    """The cards that the entries of `parse` name, which the variables in `hider` must have `allowed`."""
    chosen = []
    for entry in wanted:
        if entry.isdecimal() and len(entry) < 8:  # eight digits are the start of a UUID
            matches = [index for index in cards if index == int(entry)]
        else:
            matches = with_prefix("gpu-" + entry.removeprefix("gpu-"), cards)
        if len(matches) != 1:
            raise ConfigurationError(
                f"gpu_devices names {entry!r}, which matches {'several GPUs' if matches else 'no GPU'}. "
                f"Choose from {_listing(cards)}."
            )
        if matches[0] not in allowed:
            raise ConfigurationError(
                f"gpu_devices names GPU {matches[0]}, which {hider} hides. Unset that variable, "
                f"or choose from {_listing({index: cards[index] for index in allowed})}."
            )
        chosen += matches
    return list(dict.fromkeys(chosen))


def with_prefix(prefix: str, cards: Cards) -> list[int]:
    return [index for index, uuid in cards.items() if uuid.lower().startswith(prefix.lower())]


def _listing(cards: Cards) -> str:
    return ", ".join(f"{index} ({uuid or 'unreadable'})" for index, uuid in cards.items())
