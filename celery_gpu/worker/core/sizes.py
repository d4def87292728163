"""Learning a model's size from what its tasks have needed, and letting old peaks fade."""

from dataclasses import dataclass

from ...units import MIB, format_size
from .catalog import MARGIN, Catalog
from .entry import ModelEntry
from .outbox import Outbox
from .resident import Resident

_PERIOD_TASKS = 20
_PERIOD_SECONDS = 60.0
_LONGEST_PERIOD = 86_400.0


@dataclass(slots=True)
class _Period:
    """A stretch of a model's tasks, at whose end its peak fades if none has come near it."""

    since: float
    seconds: float = _PERIOD_SECONDS  # doubles whenever a peak that had faded comes back
    faded: bool = False
    tasks: int = 0
    most: int = 0
    outlier_at: float = 0.0
    outlier: int = 0  # a need above its size, which counts only if a second one follows


class Sizes:
    """Only sound figures are stored, or lower anything."""

    def __init__(self, out: Outbox, catalog: Catalog) -> None:
        self._out, self._catalog = out, catalog
        self._periods: dict[ModelEntry, _Period] = {}
        self._warned: set[ModelEntry] = set()

    def loaded(self, resident: Resident, sound: bool) -> None:
        if not _is_learnt(resident):
            return
        entry, device, use = resident.entry, resident.device.device, resident.use
        self._raise(resident, max(use.peak, 0 if sound else use.rise), sound, complete=False)
        if sound:
            record = self._catalog.measurements.change(entry, device.name)
            record.loaded = max(0, min(use.rest, resident.granted) - device.context)
            self._catalog.resize(entry, entry.learned)

    def ran(self, resident: Resident, need: int, sound: bool, *, sure: bool) -> bool:
        """`need` is with the context, and counts at once if `sure`. Returns whether a period has ended."""
        if not _is_learnt(resident):
            return False
        entry, context, now = resident.entry, resident.device.device.context, self._out.now
        period = self._periods.get(entry) or self._periods.setdefault(entry, _Period(now))
        is_first = resident.use.settled is None and (
            entry.estimated or not self._catalog.known(entry).complete
        )
        size = max(entry.learned, entry.least) + context
        if sure or (is_first and (entry.model.auto or need <= size)):
            self._raise(resident, max(need, 0 if sound else resident.use.rise), sound, complete=True)
        elif need > size:
            # With calls that overlap, the last observation may have seen this same input.
            is_new = not resident.threaded or resident.use.observed_at > period.outlier_at
            need, period.outlier = min(need, period.outlier * is_new), max(need, period.outlier)
            period.outlier_at = now
            if need > size:
                self._raise(resident, need, sound, complete=True)
        period.tasks, period.most = period.tasks + resident.use.tasks, max(period.most, need - context)
        if period.tasks < _PERIOD_TASKS or now < period.since + period.seconds:
            return False
        if sound:
            self._fade(resident, period)
        period.since, period.tasks, period.most, period.outlier = now, 0, 0, 0
        return True

    def unlearn(self, resident: Resident, need: int) -> None:
        """Whatever it has taught beyond `need` was a leak."""
        entry, device = resident.entry, resident.device.device
        if _is_learnt(resident) and entry.learned > (peak := need - device.context):
            record = self._catalog.measurements.change(entry, device.name)
            record.peak = min(record.peak, peak)
            self._catalog.resize(entry, peak)

    def _raise(self, resident: Resident, need: int, sound: bool, *, complete: bool) -> None:
        """A measurement replaces an estimate, and raises a declaration but never lowers it."""
        entry, device, catalog = resident.entry, resident.device.device, self._catalog
        if not need:
            return
        most = need = max(0, need - device.context)
        if sound:
            record = catalog.measurements.change(entry, device.name)
            most = record.peak = max(need, record.peak * (record.gpus == entry.count))
            record.gpus, record.complete = entry.count, record.complete or complete
        if need > entry.learned and (period := self._periods.get(entry)) and period.faded:
            period.seconds, period.faded = min(2 * period.seconds, _LONGEST_PERIOD), False
        replaces = entry.estimated and complete and sound
        if replaces or need > entry.learned or entry.unknown:
            changes = {"stated": 0, "estimated": False} if replaces else {}
            catalog.resize(entry, _with_margin(entry, most), unknown=False, **changes)
        self._warn(entry, need, most if complete and sound else None)

    def _fade(self, resident: Resident, period: _Period) -> None:
        entry, kind = resident.entry, resident.device.device.name
        if self._catalog.measurements.get(entry, kind).peak > 1.05 * period.most + 32 * MIB:
            record = self._catalog.measurements.change(entry, kind)
            record.peak, period.faded = (record.peak + period.most) // 2, True
            self._catalog.resize(entry, _with_margin(entry, self._catalog.known(entry).peak))

    def _warn(self, entry: ModelEntry, need: int, most: int | None) -> None:
        declared = entry.model.vram if entry.model.gpus else entry.model.vram // entry.count
        too_low, too_high = (
            need > 1.2 * declared + 256 * MIB,
            most is not None and declared > 2 * most + 1024 * MIB,
        )
        if declared and (too_low or too_high) and entry not in self._warned:
            self._warned.add(entry)
            advice = "which it gets from now on. Raise" if too_low else "so far. Consider lowering"
            self._out.log.warning(
                "The model %s declares %s but needs %s, %s its vram=.",
                entry.name, format_size(declared), format_size(need), advice,
            )  # fmt: skip


def _is_learnt(resident: Resident) -> bool:
    model = resident.entry.model
    measurable = resident.device.device.is_gpu or model.auto
    return measurable and not (resident.fallback or model.traits.fixed_size or model.traits.remote)


def _with_margin(entry: ModelEntry, peak: int) -> int:
    return int(peak * MARGIN) if entry.model.auto else peak
