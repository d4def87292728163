"""The GPU thread. It connects a core to the real broker, runners and ledger, and decides nothing itself."""

import logging
import math
import secrets
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from celery.worker import state

from ..broker import Consumer, aside
from ..client.task import GpuTask
from ..core.lanes import queue_name
from ..core.selection import Selection
from ..devices import cpu_beside, host_memory_available
from ..ledger import Ledger
from ..models.registry import find_model, known_names, models
from ..runner.imports import is_common
from ..runner.protocol import Boot
from ..runner.release import declarations
from ..scheduling import LaneSpec
from .core import events
from .core.core import Core
from .core.instructions import Record, RecordRead
from .core.setup import Setup
from .driver import Driver
from .io.connection import Connection
from .io.events import Events
from .io.launcher import Launcher
from .io.lookups import Lookups
from .io.loop import Loop
from .io.measurements import MeasurementsFile
from .io.messages import Messages
from .io.readers import Readers
from .io.release import ReleaseWatch
from .io.reservations import Reservations
from .io.runners import Runners
from .io.tasks import Tasks
from .io.threads import Threads
from .telemetry.recorder import Recorder
lazy from .telemetry.metrics_server import serve
lazy from .telemetry.status import own_snapshot

logger = logging.getLogger(__name__)
_state: Any = state

_SAVE_EVERY = 10.0


class Engine:
    """Its public methods are for other threads. Once it has started, only `ask` may reach `core`."""

    def __init__(self, worker: Any, boot: Boot, selection: Selection, broker: Consumer) -> None:
        app, settings = worker.app, boot.settings
        self.settings, self.selection = settings, selection
        self.tag = secrets.token_hex(3)
        self.warmed_up, self._announced = threading.Event(), threading.Event()
        self.celery_consumer: Any = None  # set once it has learnt the other workers' revokes
        self._app, self._boot = app, boot
        self._loop = loop = Loop()
        self._file = MeasurementsFile(settings.ledger_dir)
        ledgers, ram = list(_ledgers(boot)), _ram_ledger(boot)
        setup = Setup(
            worker.hostname,
            [LaneSpec(lane.name, lane.starve_after) for lane in settings.lanes.values()],
            selection,
            [(each.device, each.budget) for each in ledgers],
            find_model,
            known_names(),
            logger,
            self._file.read(app.main or ""),
            frozenset(settings.labels),
            ram=(ram.device, ram.budget) if ram else None,
            tag=self.tag,
            tasks=_task_labels(app),
            unknown_task_wait=settings.unknown_task_wait,
            binpack=settings.placement == "binpack",
            max_crashes=settings.max_crashes,
            max_preemptions=settings.max_preemptions,
            max_tasks_per_child=worker.max_tasks_per_child or math.inf,
            max_memory_per_child=worker.max_memory_per_child or math.inf,
        )
        self.core = Core(setup, time.monotonic())
        self._driver = driver = Driver(self.core, time.monotonic)
        self.recorder = Recorder(settings, app.main, worker.hostname, loop)
        self._events, self._threads = Events(app, worker.hostname, loop), Threads(app, loop)
        self._connection = Connection(loop, broker, settings, self._queues, driver.report)
        self._messages = Messages(
            worker, settings, loop, self._threads, self._connection, self._events, driver.report
        )
        self._tasks = Tasks(
            worker, self._threads, broker, self._messages, self.recorder.attempt, driver.report
        )
        self._reservations = Reservations(
            [*ledgers, *filter(None, [ram])], loop.later, host_memory_available, driver.report
        )
        lookups = Lookups(Threads(app, loop), driver.report)
        for part in (self._connection, self._messages, self._tasks, self._reservations, lookups):
            driver.handlers |= part.handlers
        driver.handlers |= {Record: self.recorder.record, RecordRead: self.recorder.record_read}
        with lookups.at_once():  # the banner shows what they find
            driver.report(events.Refresh())
            driver.settle()
        self._stop_serving = serve(settings.metrics_port, self._metrics) if settings.metrics_port else None
        self._thread = threading.Thread(target=self._run, name="gpu", daemon=True)
        self._stop: events.Stop | None = None

    def start(self) -> None:
        setup, driver = self.core.setup, self._driver
        self._location, self._declared = self._boot.app.updated(self._app), declarations(self._app)
        self._release = release = ReleaseWatch(
            self._loop, self._outdated, lambda: self._launcher.drop_spares()
        )
        self._launcher = Launcher(
            self._loop, replace(self._boot, app=self._location), release, self.warmed_up.set
        )
        remembered = setup.measurements.imports
        self._launcher.learn(
            {
                each.name: [*each.traits.imports, *filter(is_common, remembered(each.name))]
                for each in models.values()
            }
        )
        readers = Readers(self._launcher, driver.report)
        driver.handlers |= readers.handlers | Runners(
            self._loop, self._launcher, release, self._reservations.path, self._tasks.receive,
            self._messages.mark_started, driver.report, measure_rss=setup.max_memory_per_child < math.inf,
            files=readers.files,
        ).handlers  # fmt: skip
        release.start()
        self._thread.start()

    def take_work(self, celery_consumer: Any) -> None:
        """Returns once others can see this worker, unless the broker is slow."""
        self.celery_consumer = celery_consumer
        self._loop.post(lambda: None)
        self._announced.wait(1.0)

    def tell(self, event: events.Event) -> None:
        self._loop.call(self._driver.report, event)

    def restart(self, *, reload: bool) -> None:
        """Follows Celery's `pool_restart`. With `reload`, runners take the files as they are now."""

        def replace_runners() -> None:
            self._launcher.relocate(location)
            if reload:
                self._launcher.renew()
            self._driver.report(events.Restart(tasks))
            done.set()

        self._declared = declarations(self._app) | self._declared
        location = self._location.updated(self._app)
        self._location = location = replace(location, declared=self._declared) if reload else location
        tasks, done = _task_labels(self._app), threading.Event()
        (self._release.adopt if reload else self._loop.post)(replace_runners)
        done.wait(1.0)  # so that a task sent after the reply gets a new runner

    def ask[T](self, action: Callable[[Core], T]) -> Future[T]:
        """Run `action` on the GPU thread, with fresh readings."""
        answer: Future[T] = Future()

        def run() -> None:
            self._driver.report(events.Refresh())
            self._driver.settle()
            try:
                answer.set_result(action(self.core))
            except Exception as error:  # which would end the thread
                answer.set_exception(error)

        self._loop.post(run)
        return answer

    def stop(self, *, abort: bool = False) -> None:
        """Take no more work. With `abort`, running tasks go back to their queues too."""
        if not self._stop or abort > self._stop.abort:
            self._stop = events.Stop(abort)
            self.tell(self._stop)

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _metrics(self) -> Future[dict[str, Any]]:
        return self.ask(lambda core: own_snapshot(core, self.recorder))

    # The GPU thread

    def _run(self) -> None:
        core, failed, wake_at = self.core, False, 0.0
        try:
            self._app.set_current()
            self._save_regularly()
            while not core.stopping or core.residents or (self._threads.pending and not self._aborting()):
                self._loop.run_once(wake_at)
                wake_at = self._turn()
        except BaseException:
            logger.critical("The GPU thread has failed, so the worker is stopping.", exc_info=True)
            _state.should_stop, failed = 1, True
        finally:
            self.warmed_up.set()
            self._reservations.leave_line()
            self._release.close()
            self._launcher.close()
            self._save()
            self._events.flush()
            self._events.close()
            if self.celery_consumer:
                self._connection.reconnect(give_up=self._aborting)
            # Claims left to expire count as lost, so a message that caused a failure can't go round for ever.
            self._connection.close(give_back=not failed)
            self.recorder.close()
            if self._stop_serving:
                self._stop_serving()
            self._loop.close()

    def _turn(self) -> float:
        """Returns when the next turn is due, if nothing happens first."""
        if _is_set(_state.should_stop) or _is_set(_state.should_terminate):
            self.stop(abort=_is_set(_state.should_terminate))
        if not self.celery_consumer:
            return self._driver.turn()
        self._events.follow(self.celery_consumer)
        self._messages.adopt(self._connection.poll())
        wake_at = self._driver.turn()
        self._events.flush()
        wake_at = min(wake_at, self._connection.flush())
        if not self._announced.is_set():
            self._announced.set()
        return wake_at

    def _outdated(self, reason: str) -> None:
        if not reason:
            self._launcher.renew()
        self._driver.report(events.Outdated(reason))

    def _aborting(self) -> bool:
        return bool(self._stop and self._stop.abort) or _is_set(_state.should_terminate)

    def _queues(self) -> list[str]:
        queues = self.core.queues
        keys = [*(key for name in self.core.catalog.entries for key in queues.of(name)), *queues.depths]
        keys += queues.set_aside
        return [queue_name(*key) for key in keys]

    def _save_regularly(self) -> None:
        self._save()
        self._loop.later(_SAVE_EVERY, self._save_regularly)

    def _save(self) -> None:
        self.core.paces.remember()
        self._file.save(self.core.setup.measurements)


def _task_labels(app: Any) -> frozenset[str]:
    return frozenset(aside.label(name) for name, task in app.tasks.items() if isinstance(task, GpuTask))


def _ledgers(boot: Boot) -> Iterator[Ledger]:
    settings = boot.settings
    folder, vram, ram = settings.ledger_dir, settings.vram_budget, settings.ram_budget
    yield from (Ledger(folder, each, vram if each.is_gpu else vram or ram) for each in boot.devices)
    needs_cpu = any(each.cpu_fallback is not None or each.traits.remote for each in models.values())
    if needs_cpu and all(each.is_gpu for each in boot.devices):
        yield Ledger(folder, cpu_beside(boot.devices), ram)


def _ram_ledger(boot: Boot) -> Ledger | None:
    """Where a GPU's memory is the host's RAM, a copy there would only take its room."""
    if sys.platform != "linux" or any(each.unified for each in boot.devices):
        return None
    if not any(each.in_ram for each in models.values()):
        return None
    host = cpu_beside(())
    ram = replace(host, uuid=host.uuid.replace("CPU", "RAM", 1), label="RAM")
    return Ledger(boot.settings.ledger_dir, ram, boot.settings.ram_budget)


def _is_set(flag: object) -> bool:
    """Celery keeps an exit status in its shutdown flags, and 0 is one."""
    return flag is not None and flag is not False
