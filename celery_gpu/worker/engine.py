"""The GPU thread: events in, the scheduler's decisions out."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from celery.worker import state

from ..broker import Consumer, LeaseLost, notices
from ..core.selection import Selection
from ..devices import Device, cpu_beside
from ..errors import BrokerUnavailable
from ..ledger import Ledger
from ..models.model import known_names, models
from ..runner.imports import is_common
from ..runner.protocol import Boot
from ..scheduling import LaneSpec, Load, Run, Scheduler
from .catalog import Catalog
from .controls import Controls
from .device_state import DeviceState
from .evictions import Evictions
from .io.events import Events
from .io.launcher import Launcher
from .io.loop import Loop
from .loads import Loads
from .lodgings import Lodgings
from .messages import Messages
from .peers import Peers
from .queues import Queues
from .recovery import Recovery
from .reports import Reports
from .reservations import Reservations
from .resident import Resident, Site
from .runs import Runs
from .telemetry.recorder import Recorder

logger = logging.getLogger(__name__)
_state: Any = state

_DECISIONS_PER_TURN = 32
_RECONNECT_EVERY = 0.25
_GLANCE_EVERY = 0.25  # for waiters in the ledger
_SAVE_EVERY = 10.0


class Engine:
    launcher: Launcher

    def __init__(self, worker: Any, boot: Boot, selection: Selection, broker: Consumer) -> None:
        self.worker, self.app, self.hostname, self.settings = (
            worker,
            worker.app,
            worker.hostname,
            boot.settings,
        )
        self.celery_consumer: Any = None  # set once it has learnt the other workers' revokes
        self.broker = broker
        self.stopping = False
        self.warmed_up = threading.Event()
        self.loop = Loop()
        self.lane_specs = [LaneSpec(lane.name, lane.starve_after) for lane in self.settings.lanes.values()]
        self.scheduler = Scheduler(self.lane_specs, binpack=self.settings.placement == "binpack")
        self.catalog = Catalog(self)
        self.events = Events(self.app, self.hostname)
        self.peers = Peers(self)
        self.queues = Queues(self, selection)
        self.messages = Messages(self)
        self.recovery = Recovery(self)
        self.lodgings = Lodgings(self)
        self.reservations = Reservations(self)
        self.loads = Loads(self)
        self.evictions = Evictions(self)
        self.runs = Runs(self)
        self.reports = Reports(self)
        self.controls = Controls(self)
        self._open_cards(boot.devices)
        self.recorder = Recorder(self)
        self._boot = boot
        self._thread = threading.Thread(target=self._run, name="gpu", daemon=True)
        self._aborting = self._failed = self._online = self._has_news = False
        self._offline_since: float | None = None
        self._listening: int | None = None
        self._connect_at = self._upkeep_at = self._glance_at = self._save_at = 0.0
        for name in known_names():
            if (listing := self.catalog.get(name, wait=True)) and listing.preload and listing.lodges:
                self.reservations.asked_for.add(listing)

    def _open_cards(self, devices: Sequence[Device]) -> None:
        folder, vram, ram = self.settings.ledger_dir, self.settings.vram_budget, self.settings.ram_budget
        self.all_cards = [
            DeviceState(self, Ledger(folder, each, vram if each.is_gpu else vram or ram)) for each in devices
        ]
        self.cards = {card.id: card for card in self.all_cards}  # those that the scheduler drives
        self.cpu = next((card for card in self.all_cards if not card.device.is_gpu), None)
        if not self.cpu and any(
            each.cpu_fallback is not None or each.traits.remote for each in models.values()
        ):
            self.cpu = DeviceState(self, Ledger(folder, cpu_beside(devices), ram), scheduled=False)
            self.all_cards.append(self.cpu)

    # For Celery's thread

    def start(self) -> None:
        self.launcher = Launcher(self.loop, self._boot, self.warmed_up.set)
        remembered = self.catalog.measurements.imports
        self.launcher.learn(
            {
                each.name: [*each.traits.imports, *filter(is_common, remembered(each.name))]
                for each in models.values()
            }
        )
        self._thread.start()

    def stop(self, *, abort: bool = False) -> None:
        """Take no more work. With `abort`, running tasks go back to their queues too."""
        self.stopping, self._aborting = True, self._aborting or abort
        self.loop.post(lambda: None)

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    # The GPU thread

    def residents(self) -> Iterator[Resident]:
        sites: list[Site] = [*self.cards.values(), *self.lodgings.all]
        return iter([*(each for site in sites for each in site.residents.values()), *self.evictions.asleep])

    def restart_runners(self) -> None:
        """For Celery's `pool_restart`."""
        self.launcher.drop_spares()
        for resident in self.residents():
            if self.runs.recall(resident):
                resident.retiring = "the pool is restarting"
            else:
                self.evictions.evict(resident, "the pool is restarting", for_good=True)

    def _run(self) -> None:
        try:
            self.app.set_current()
            wake_at = 0.0
            while (
                not self.stopping or any(self.residents()) or (self.messages.failing and not self._aborting)
            ):
                self.loop.run_once(wake_at)
                wake_at = self._turn()
        except BaseException:
            logger.critical("The GPU thread has failed, so the worker is stopping.", exc_info=True)
            _state.should_stop = 1
            self._failed = True
        finally:
            self.warmed_up.set()
            self.reservations.leave()
            self.launcher.close()
            self._save()
            self._hand_back()
            self.recorder.close()
            self.loop.close()

    def _turn(self) -> float:
        """Returns when the next turn is due, if nothing happens first."""
        self._aborting |= _is_set(_state.should_terminate)
        self.stopping |= self._aborting or _is_set(_state.should_stop)
        if self.stopping:
            self._wind_down()
        wake_at = min(self._usage(), time.monotonic() + 0.1 if self.stopping else math.inf)
        if not self.celery_consumer:
            return wake_at
        try:
            return min(wake_at, self._work())
        except LeaseLost as error:
            logger.warning("%s Its tasks have gone to other workers, so it is stopping them here.", error)
            for resident in self.residents():
                self.runs.drop_held(resident)
                if self.runs.recall(resident):
                    self.evictions.evict(resident, "the lease was lost", self.recovery.requeue_uncounted)
            self._disconnected()
        except BrokerUnavailable as error:
            if self._offline_since is None:
                logger.warning("%s Running GPU tasks go on, and models stay loaded.", error)
                self._offline_since = time.monotonic()
            self._disconnected()
            self._connect_at = time.monotonic() + _RECONNECT_EVERY
        return min(wake_at, self._connect_at)

    def _work(self) -> float:
        broker, now = self.broker, time.monotonic()
        if not self._online:
            if now < self._connect_at:
                return self._connect_at
            self._connect()
        self.events.follow(self.celery_consumer)
        if now >= self._upkeep_at:
            self._upkeep()
        if self._has_news or now >= broker.due_at():
            self._has_news = False
            changes = broker.changes()
            self.queues.update(changes.depths)
            if changes.notices:
                self.peers.hear(changes.notices)
        wake_at = math.inf if self.stopping or not self.launcher.ready else self._decide()
        broker.flush()
        self.peers.publish()
        self.events.flush()
        return min(wake_at, self._upkeep_at, broker.due_at())

    def _decide(self) -> float:
        self.runs.feed()
        self.loads.fail_backlog()
        wake_at = self._follow(self.scheduler, self.cards)
        if time.monotonic() >= self.reservations.due_at:
            self.reservations.poll()
        for lodging in list(self.lodgings.all):
            wake_at = min(wake_at, self._follow(lodging.scheduler, {lodging.id: lodging}))
        return (
            0.0
            if self.loads.backlog_to_fail and not self.messages.failing
            else min(wake_at, self.reservations.due_at)
        )

    def _follow(self, scheduler: Scheduler, sites: Mapping[str, Site]) -> float:
        for _ in range(_DECISIONS_PER_TURN):
            decision = scheduler.decide(time.monotonic())
            if decision is None:
                wake_at = scheduler.wake_at(time.monotonic())
                return math.inf if wake_at is None else wake_at
            if isinstance(decision, Run):
                self.runs.start(sites[decision.device].residents[decision.queue.model], decision.queue)
                self.runs.feed()
            elif not isinstance(decision, Load):
                resident = sites[decision.device].residents[decision.model]
                self.evictions.evict(resident, decision.reason)
            elif scheduler is self.scheduler:
                self.loads.begin(decision)
            else:
                return math.inf  # a lodging whose resident has gone
        return 0.0

    def _usage(self) -> float:
        """Devices are read often only while that could change something."""
        now = time.monotonic()
        every = 0.25 if self.queues.depths or self.runs.busy else 2.0
        glance, due = now >= self._glance_at, math.inf
        if glance:
            self._glance_at = now + _GLANCE_EVERY
        for card in self.all_cards:
            measuring = any(
                each.exclusive and (each.listing.trial or each.listing.unknown) for each in card.tenants
            )
            pause = 0.025 if measuring else 0.05 if card.usage.waiters and card.tenants else every
            if now >= card.read_at + pause or (glance and card.tenants and card.ledger.has_waiters()):
                card.refresh()
            if card.tended_at != card.read_at:  # others refresh it too
                card.tended_at = card.read_at
                self._tend(card)
            due = min(due, card.read_at + pause, self._glance_at if card.tenants else math.inf)
        return due

    def _tend(self, card: DeviceState) -> None:
        self.reservations.give_way(card)
        for resident in list(card.tenants):
            if resident.phase == "ready" and not resident.held:
                self.peers.pass_on(resident)
            if resident.phase == "ready" and not resident.calls:
                if card.closed and not card.exclusive_loader:
                    self.runs.drop_held(resident)
                if resident.exclusive and not resident.held:
                    self.recovery.ran_exclusively(resident, None)
        for listing in list(self.catalog.trials):
            trial = listing.trial
            wanted = trial and (trial.queue in self.queues.depths or time.monotonic() - trial.since < 1)
            if not wanted and not any(each.listing is listing for each in self.residents()):
                self.catalog.set_trial(listing, None)  # another worker took its task

    def _upkeep(self) -> None:
        now = time.monotonic()
        self._upkeep_at = now + self.settings.lease / 6
        if orphans := self.broker.upkeep():
            logger.warning("A worker was lost. Its %d GPU tasks go back to their queues.", len(orphans))
            self.messages.adopt(orphans)
        self.runs.flag_slow()
        for key in list(self.queues.depths):
            if (listing := self.catalog.listings.get(key.model)) and listing.found.missing:
                self.catalog.refresh(listing)
        self.runs.remember_paces()
        if now >= self._save_at:
            self._save()
        seconds = self.runs.seconds_per_task()
        self.broker.publish(notices.PACE, {"devices": len(self.cards), "seconds": seconds})

    def _save(self) -> None:
        self._save_at = time.monotonic() + _SAVE_EVERY
        self.runs.remember_paces()
        self.catalog.measurements.save()

    def _connect(self) -> None:
        keys = [*self.queues.of(self.catalog.listings), *self.queues.depths]
        self.peers.forget()
        self.broker.connect(map(self.queues.name, keys))
        self._online = self._has_news = True
        self._listening = self.broker.fileno()
        if self._listening is not None:
            self.loop.watch(self._listening, self._on_news)
        if self._offline_since is not None:
            logger.warning("The broker is back.")
            self._offline_since = None

    def _on_news(self, _: int) -> None:
        self._has_news = True

    def _disconnected(self) -> None:
        self._online = False
        if self._listening is not None:
            self.loop.unwatch(self._listening)
            self._listening = None

    def _wind_down(self) -> None:
        self.reservations.leave()
        for resident in self.residents():
            if resident.phase != "leaving" and (not self.runs.recall(resident) or self._aborting):
                self.evictions.evict(resident, "the worker is stopping", self.recovery.requeue_uncounted)

    def _hand_back(self) -> None:
        """Acks that can't be sent would make finished tasks run again, so a warm shutdown waits a little."""
        deadline = time.monotonic() + (0 if self._aborting else self.settings.lease)
        while self.celery_consumer and not self._online:
            with contextlib.suppress(BrokerUnavailable, LeaseLost):
                self._connect()
            if time.monotonic() >= deadline or _is_set(_state.should_terminate):
                break
            time.sleep(0 if self._online else _RECONNECT_EVERY)
        self.events.flush()
        self.events.close()
        try:
            # Claims left to expire count as lost, so a message that caused this can't go round for ever.
            self.broker.flush() if self._failed else self.broker.close()
        except BrokerUnavailable as error:
            logger.warning(
                "%s Tasks that this worker holds go back to their queues when its lease ends.", error
            )


def _is_set(flag: object) -> bool:
    """Celery keeps an exit status in its shutdown flags, and 0 is one."""
    return flag is not None and flag is not False
