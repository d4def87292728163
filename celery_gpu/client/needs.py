"""What a model must reserve when a direct or eager call loads it."""

import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..core import fit
from ..core.settings import Settings
from ..devices import discover
from ..errors import GpuError
from ..ledger.ledger import Ledger
from ..models.model import GpuModel
from .reserve import combinable, runner_devices

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Need:
    ledgers: list[Ledger]
    count: int
    size: int  # on each device
    whole: bool  # its size is not known


def need_of(model: GpuModel[Any], variant: str, settings: Settings, contexts: Collection[str]) -> Need:
    """The first devices, since nothing pins this process and a loader counts on from the one it is given."""
    devices = runner_devices or discover("cpu" if model.traits.remote else settings.devices, lanes_named=True)
    ledgers = [Ledger(settings.ledger_dir, device, settings.vram_budget) for device in combinable(devices)]
    if model.traits.remote:
        return Need(ledgers[:1], 1, 0, whole=False)
    total = _estimate(model, variant) if model.auto else model.vram * (model.gpus or 1)
    if not devices[0].is_gpu:
        return Need(ledgers, 1, total, whole=False)
    # A model with an estimate of its own is a server, whose process needs another context.
    has_context = model.gpus == 1 and devices[0].uuid in contexts and not model.traits.estimate
    context = 0 if has_context or model.traits.attached else devices[0].context
    rooms = itertools.accumulate((ledger.budget - context for ledger in ledgers), min)  # it can't skip one
    count = fit.count_for(total, model.gpus, list(rooms))
    whole = not total and (model.auto or model.is_bare)
    return Need(ledgers[:count], count, fit.share(total, count) + context, whole)


def _estimate(model: GpuModel[Any], variant: str) -> int:
    try:
        return model.estimate(variant) or 0
    except GpuError as error:
        if model.traits.estimate:
            raise  # a server that can't size its model can't load it either
        logger.warning("The size of %s can't be estimated, so it takes a whole device. %s", model.name, error)
        return 0
