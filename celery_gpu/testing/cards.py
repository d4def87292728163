"""Make simulated cards in a test, and take memory on them in a loader or task."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..devices import selection, simulated
from ..devices.simulated import Allocation, Card
from ..errors import ConfigurationError
from ..units import parse_size


class SimulatedCards:
    """New cards of the given sizes, kept in `folder`. Index or iterate to get each `Card`."""

    def __init__(self, folder: str | Path, *sizes: str) -> None:
        self.folder = Path(folder).resolve()
        totals = [parse_size(size, "A simulated card's size") for size in sizes]
        if not totals or not all(totals):
            raise ConfigurationError("Give each simulated card a size above zero, such as '8GB'.")
        if (self.folder / "0").exists():
            raise ConfigurationError(f"{self.folder} holds simulated cards already. Use a new folder.")
        self._cards = [Card.create(self.folder / str(index), total) for index, total in enumerate(totals)]

    @property
    def setting(self) -> str:
        """The value of `gpu_devices`, `CELERY_GPU_DEVICES` or `--gpu-devices` that selects these cards."""
        return f"{simulated.PREFIX}{self.folder}"

    def __getitem__(self, index: int) -> Card:
        return self._cards[index]

    def __iter__(self) -> Iterator[Card]:
        return iter(self._cards)

    def __len__(self) -> int:
        return len(self._cards)


def allocate(size: str, device: int = 0) -> Allocation:
    """Take memory on the simulated card that "cuda:<device>" would mean in this process.

    Keep the result for as long as the memory should be held. Raises OutOfMemoryError on a full card.
    """
    folder = simulated.folder_in(os.environ.get(simulated.SETTING, ""))
    if folder is None:
        raise ConfigurationError(
            "allocate() needs simulated cards, and this process has none. Use the `gpu_cards` or "
            f"`gpu_cluster` fixture, or set {simulated.SETTING} to SimulatedCards(...).setting."
        )
    cards = [] if selection.all_hidden() else simulated.visible_cards(folder)
    if not 0 <= device < len(cards):
        raise ConfigurationError(
            f"allocate() was asked for device {device}, but this process sees {len(cards)} simulated "
            f"card(s), with {selection.variable()}. Devices count from 0 within each runner."
        )
    return cards[device].allocate(parse_size(size, "allocate()'s size"))
