"""Loading: from a decision, or a turn in the ledger's line, to a model that is ready or has failed."""

import functools
import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..core import headers
from ..errors import DeviceError, LoadTimeout, OutOfMemory
from ..hosting import Health
from ..ledger import Reservation
from ..runner.protocol import Failure, Loaded, LoadFailed, LoadModel, Report
from ..scheduling import Load, QueueKey
from ..units import format_duration, format_size
from .catalog import MeasuringRun, ModelEntry
from .device_state import DeviceState
from .job import Job
from .resident import Resident, Site

if TYPE_CHECKING:
    from .engine import Engine

logger = logging.getLogger(__name__)

_FRESH = 0.05  # how old a reading may be when a load is planned on it
_PATIENCE = 5.0  # a shorter spell of failed loads doesn't cost a model its whole backlog


@dataclass
class _Backlog:
    """The tasks that were waiting when their model proved to load nowhere."""

    count: int
    failure: Failure
    reason: str


class Loads:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.backlog_to_fail: dict[QueueKey, _Backlog] = {}
        self.waiting: list[Resident] = []

    def begin(self, decision: Load) -> None:
        engine = self._engine
        card, listing = engine.cards[decision.device], engine.catalog[decision.model]
        if time.monotonic() - card.read_at > _FRESH:
            card.refresh()
            return  # the scheduler is asked again
        if engine.reservations.others_wait(card, listing, decision.queue) or (
            listing.exclusive and card.neighbours()
        ):
            engine.scheduler.load_refused(listing.name, time.monotonic())  # it takes its turn in the line
            return
        job, exact_name = self._prepare(listing, decision.queue, [card], fallback=False)
        if exact_name:
            engine.reservations.leave(listing)
            for victim in decision.evict:
                engine.evictions.evict(card.residents[victim], f"to make room for {listing.name}")
            self._add(listing, exact_name, card, [card], decision.size, job, decision.reason, [])

    def load_reserved(
        self, listing: ModelEntry, key: QueueKey | None, reservations: list[Reservation], fallback: bool
    ) -> None:
        """Load on memory that the ledger's line has granted."""
        engine, exact_name = self._engine, ""
        cards = [next(c for c in engine.all_cards if c.ledger is each.ledger) for each in reservations]
        takes_turns = not (fallback or listing.lodges or listing.exclusive)
        try:
            claims = not (key and takes_turns) or engine.scheduler.may_hold(
                cards[0].id, key, time.monotonic()
            )
            job, exact_name = self._prepare(listing, key, cards, fallback=fallback, claims=claims)
        finally:
            if not exact_name:
                for reservation in reservations:
                    reservation.release()
        if exact_name:
            site = engine.lodgings.open(listing, cards, fallback) if fallback or listing.lodges else cards[0]
            reason = "no GPU was free in time" if fallback else "its turn in the ledger has come"
            size = min(each.entry.size for each in reservations)
            self._add(listing, exact_name, site, cards, size, job, reason, reservations)

    def _prepare(
        self,
        listing: ModelEntry,
        key: QueueKey | None,
        cards: list[DeviceState],
        *,
        fallback: bool,
        claims: bool = True,
    ) -> tuple[Job | None, str]:
        """The message to load for, and the model's exact name; no name if the load is off."""
        engine, job = self._engine, None
        if not engine.catalog.is_prepared(listing) or engine.peers.leaves_to_others(listing, key):
            return None, ""
        if not engine.broker.register_load(listing.name):
            engine.peers.defer(listing, 0.05, "another worker has just begun loading it")
            return None, ""
        if key and claims:
            jobs = engine.messages.claim(key, 1)
            if jobs and fallback and engine.lodgings.too_soon(jobs[0], listing):
                engine.messages.requeue(jobs)
                return None, ""
            job = next(filter(engine.messages.admit, jobs), None)
            if not job or (not (listing.exclusive or fallback) and engine.recovery.wants_device(job)):
                return None, ""
        if listing.found.error:
            self.failed(cards, listing, job, Failure.of(listing.found.error))
            return None, ""
        return job, listing.found.exact_name

    def _add(
        self, listing: ModelEntry, exact_name: str, site: Site, cards: list[DeviceState], size: int,
        job: Job | None, reason: str, reservations: list[Reservation],
    ) -> None:  # fmt: skip
        engine, now, key = self._engine, time.monotonic(), job.key if job else None
        exclusive = listing.exclusive and cards[0] in engine.catalog.cards_for(listing)
        resident = Resident(
            listing, exact_name, site, cards, size, now, exclusive, engine.reservations.rank(key), job
        )
        site.residents[listing.name] = resident
        self._reserved(resident, reservations)
        site.scheduler.load_started(site.id, listing.name, size, key, now)
        engine.peers.count_copies(listing)
        logger.info("Loading %s (%s) on %s: %s", listing.name, format_size(size), resident.where, reason)
        self.waiting.append(resident)
        self.start_waiting()

    @staticmethod
    def _reserved(resident: Resident, reservations: list[Reservation]) -> None:
        listing, resident.reservations = resident.listing, reservations
        for card, reservation in zip(resident.cards, reservations, strict=False):
            card.tenants[resident] = reservation
        resident.note(
            children=True, pinned=listing.pin, evictable=not listing.pin and not listing.model.is_bare
        )

    def start_waiting(self) -> None:
        """Start each load whose memory is there, and whose devices are as quiet as it needs."""
        engine = self._engine
        for resident in list(self.waiting):
            others = [each for card in resident.cards for each in card.tenants if each is not resident]
            changing = any(each.phase in ("loading", "leaving") for each in others)
            if any(card.exclusive_loader for card in resident.cards) or (
                changing and resident.listing.model.traits.quiet_start
            ):
                continue
            if not resident.reservations:
                self._reserve(resident)
            if resident.reservations:
                self._start(resident)
            elif not any(each.phase == "leaving" for each in others):
                engine.evictions.evict(resident, "its room was taken meanwhile")
                engine.scheduler.load_refused(resident.name, time.monotonic())
                resident.card.refresh()

    def _reserve(self, resident: Resident) -> None:
        try:
            reservation = resident.card.ledger.reserve(
                resident.size, resident.name, pid=0, rank=resident.rank, evictable=not resident.listing.pin
            )
        except DeviceError:
            return
        self._reserved(resident, [reservation] if reservation else [])

    def _start(self, resident: Resident) -> None:
        engine, model = self._engine, resident.listing.model
        self.waiting.remove(resident)
        resident.phase = "loading"
        devices = [card.device for card in resident.cards]
        runner = resident.runner = engine.evictions.wake(resident) or engine.launcher.take(
            devices, model.name
        )
        runner.send(
            LoadModel(resident.exact_name, [str(each.path) for each in resident.reservations], resident.size)
        )
        runner.on_message = functools.partial(self._on_message, resident)
        runner.on_exit = functools.partial(engine.evictions.on_exit, resident)
        runner.on_start = lambda: resident.note(pid=runner.pid)
        runner.on_start()
        if model.load_timeout:
            resident.timer = engine.loop.later(model.load_timeout, lambda: self._timed_out(resident))
        if len(devices) == 1 and resident.card.id in engine.cards:
            engine.launcher.prepare(devices[0], model.name)
        if model.traits.quiet_start:
            for card in resident.cards:
                card.tell()

    def _on_message(self, resident: Resident, message: Any) -> None:
        engine = self._engine
        if isinstance(message, Report):
            engine.reports.take(resident, message)
        elif isinstance(message, Health):
            engine.reports.health(resident, message)
        elif resident.phase != "loading":
            engine.evictions.on_message(resident, message)
        elif isinstance(message, LoadFailed):
            self._load_failed(resident, message.failure)
        else:
            self._loaded(resident, message)

    def _loaded(self, resident: Resident, news: Loaded) -> None:
        engine, listing, now = self._engine, resident.listing, time.monotonic()
        resident.timer.cancel()
        listing.starts_alone = False
        resident.load_seconds, resident.since, resident.used_at = now - resident.since, now, now
        resident.phase, resident.threaded, resident.hosted = "ready", news.threaded, news.hosted
        logger.info(
            "Loaded %s on %s in %s.", resident.name, resident.where, format_duration(resident.load_seconds)
        )
        resident.note(pid=news.pid)
        for card, reservation in zip(resident.cards, resident.reservations, strict=True):
            if not card.device.is_gpu:
                reservation.update(held=min(news.host_memory, resident.size))
                resident.peak = news.host_memory
            else:
                try:
                    resident.peak = max(resident.peak, reservation.settle())
                except DeviceError:
                    card.refresh()
            card.runner_memory = max(card.runner_memory, news.host_memory)
            card.read_at = 0.0
            card.tell()
            if not news.hosted:  # a server proves itself by serving
                card.model_worked(resident.name)
        resident.context = max(0, resident.reservations[0].entry.held - news.memory.held)
        if resident.peak > resident.size and resident.card.device.is_gpu:
            self.resize(resident, resident.peak)
        engine.catalog.measured(resident, complete=False)
        measurements = engine.catalog.measurements
        measurements.change(
            listing.name, listing.model, resident.card.device.name
        ).load = resident.load_seconds
        if not listing.model.is_bare:  # its imports come with its task, and are not seen here
            measurements.set_imports(listing.model.name, news.imports)
            engine.launcher.learn({listing.model.name: news.imports})
        engine.catalog.refresh(listing)
        engine.recorder.loaded(resident)
        resident.site.scheduler.load_finished(resident.site.id, resident.name, now)
        engine.reservations.due_at = 0.0
        engine.evictions.after_quiet()

    def resize(self, resident: Resident, size: int) -> None:
        resident.size = size
        resident.note(size=size, exclusive=False)
        resident.site.scheduler.resize(resident.site.id, resident.name, size)

    # Failures

    def _timed_out(self, resident: Resident) -> None:
        limit = format_duration(resident.listing.model.load_timeout)
        error = LoadTimeout(f"The model {resident.name} did not load within {limit}. Raise its load_timeout.")
        self._load_failed(resident, Failure.of(error))

    def _load_failed(self, resident: Resident, failure: Failure) -> None:
        engine, listing = self._engine, resident.listing
        engine.recorder.load_failed(resident, f"{failure.name}: {failure.text}")
        may_grow = failure.out_of_memory and not engine.recovery.has_whole_device(resident)
        job, resident.held = resident.held, None
        engine.evictions.evict(resident, "its load failed", failed=True)
        if resident.disturbed and not listing.starts_alone and failure.name != LoadTimeout.__name__:
            logger.warning("%s failed to start beside other tasks, so it starts again alone.", listing.name)
            listing.starts_alone = True
            engine.messages.requeue([job] if job else [])
            return
        if failure.out_of_memory:
            engine.recorder.out_of_memory(resident)
            if may_grow and resident.card in engine.catalog.cards_for(listing):
                logger.warning(
                    "%s ran out of memory while loading, and gets %s to itself.", listing.name, resident.where
                )
                engine.catalog.set_trial(listing, MeasuringRun(job and job.key, resident.size + 1))
                engine.messages.requeue([job] if job else [])
                return
            error = OutOfMemory(engine.recovery.figures(f"Loading {listing.name}", resident, failure))
            failure = Failure.of(error, failure.traceback)
        elif failure.context_corrupt:
            resident.card.fault(failure.text)
        engine.catalog.set_trial(listing, None)
        self.failed(resident.cards, listing, job, failure)

    def died_loading(self, resident: Resident) -> None:
        """Unlike a loader's error this may be chance, so the task has its usual tries."""
        engine, job = self._engine, resident.held
        if not resident.runner.pid:
            return  # its fork server failed before it began
        cause = f"The runner of {resident.name} ended while loading it: {resident.runner.exit_reason}."
        engine.recorder.load_failed(resident, cause)
        resident.held = None
        if job and job.mark(headers.CRASHES) + 1 < engine.settings.max_crashes:
            engine.messages.requeue([job], {headers.CRASHES: job.mark(headers.CRASHES) + 1})
            job = None
        self.failed(resident.cards, resident.listing, job, Failure.of(engine.recovery.lost(cause)))

    def failed(
        self, cards: list[DeviceState], listing: ModelEntry, job: Job | None, failure: Failure
    ) -> None:
        """Its tasks are left to a device that can load it, or else fail with the loader's error."""
        engine, name, cause = self._engine, listing.name, f"{failure.name}: {failure.text}"
        logger.error("The model %s failed on %s.\n%s", name, cards[0].id, failure.traceback.rstrip())
        breaker, *_ = [card.model_failed(listing, cause) for card in cards]
        engine.reservations.asked_for.discard(listing)
        engine.catalog.refresh(listing)
        reason = f"The model {name} failed to load. {cause}"
        if job and engine.peers.could_run_elsewhere(job.key):
            engine.messages.requeue([job])
        elif job:
            engine.messages.give_up(job, failure.exception(), reason, failure.traceback)
        if breaker.pause and breaker.last_at - breaker.first_at >= _PATIENCE:
            for key in (QueueKey(lane, name) for lane in engine.settings.lanes):
                self.backlog_to_fail[key] = _Backlog(engine.queues.available(key), failure, reason)

    def fail_backlog(self) -> None:
        """A few at a time, so that other work goes on."""
        engine = self._engine
        for key, backlog_to_fail in list(self.backlog_to_fail.items()):
            if engine.messages.failing:
                return
            count = min(backlog_to_fail.count, engine.queues.available(key), 16)
            if not count or engine.peers.could_run_elsewhere(key):
                del self.backlog_to_fail[key]
                continue
            backlog_to_fail.count -= count
            for job in filter(engine.messages.admit, engine.messages.claim(key, count)):
                engine.messages.give_up(
                    job,
                    backlog_to_fail.failure.exception(),
                    backlog_to_fail.reason,
                    backlog_to_fail.failure.traceback,
                )
