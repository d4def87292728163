"""What a worker says about GPU work when it starts."""

import difflib
import logging
from collections.abc import Iterable

from ..core.lanes import Lanes, queue_name
from ..units import format_size
from .core.core import Core
from .core.entry import ModelEntry

logger = logging.getLogger(__name__)

_MOST_MODELS = 30


def banner(core: Core) -> str:
    lines = []
    for each in core.catalog.scheduled:
        device, budget = each.device, format_size(each.budget)
        if device.is_gpu:
            lines.append(f"{device.label}: {device.name}, budget {budget} of {format_size(device.total)}")
        else:
            lines.append(f"CPU: no GPU is in use, so models run on the CPU, with a RAM budget of {budget}")
    selection = core.queues.selection
    ranks = list(core.queues.lanes)
    included = sorted(selection.include, key=lambda name: (ranks.index(name.partition(".")[0]), name))
    excluded = f" (without {', '.join(sorted(selection.exclude))})" if selection.exclude else ""
    lines.append(f"lanes: {', '.join(included)}{excluded}")
    if core.setup.labels:
        lines.append(f"labels: {', '.join(sorted(core.setup.labels))}")
    served = [each for each in core.catalog.entries.values() if not each.variant]
    served = [each for each in served if any(_covers(core, lane, each.name) for lane in ranks)]
    listed = [f"{each.name} ({_size(each)})" for each in served[:_MOST_MODELS]]
    more = f", and {len(served) - len(listed)} more" if len(served) > len(listed) else ""
    lines.append(f"models: {', '.join(listed) or 'none'}{more}")
    for entry in served:
        if reason := core.catalog.refusal(entry):
            verdict = "is too big for" if reason.startswith("it needs") else "can't run on"
            lines.append(f"{entry.name} {verdict} this worker: {reason}. Its tasks stay queued for another.")
    return section(lines)


def _size(entry: ModelEntry) -> str:
    if entry.model.traits.remote:
        return "remote"
    if entry.model.auto and not entry.size:
        return "to be measured"
    size = "a whole device" if entry.exclusive else ("about " * entry.estimated) + format_size(entry.size)
    return f"{entry.count} x {size}" if entry.count > 1 else size


def _covers(core: Core, lane: str, model: str) -> bool:
    selection, variant = core.queues.selection, queue_name(lane, model).lower() + ":"
    return selection.serves(lane, model) or any(name.startswith(variant) for name in selection.include)


def section(lines: Iterable[str]) -> str:
    return "[gpu]\n" + "".join(f"  . {line}\n" for line in lines)


def warn_of_near_misses(queues: Iterable[str], lanes: Lanes) -> None:
    for name in queues:
        lane = name.partition(".")[0]
        if lane not in lanes and (close := difflib.get_close_matches(lane.lower(), lanes, 1, 0.8)):
            logger.warning(
                "-Q %s is not a lane, so no GPU task comes from it. Did you mean %r?", name, close[0]
            )
