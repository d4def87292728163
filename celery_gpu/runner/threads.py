"""Calls on threads: for `concurrency`, and for a server that has to outlive any one task."""

import contextlib
import contextvars
import ctypes
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from ..hosting import Health, Hosted
from .calls import Executor
from .children import exit_if_forked
from .outbox import Outbox
from .protocol import STOP_SECONDS, Call, End, Failure, Interrupt, Loaded, LoadFailed, LoadModel, Sleep
from .torch_modes import torch_modes

logger = logging.getLogger(__name__)

_HEALTH_EVERY = 2.0


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    """Takes effect at the thread's next line of Python. None takes it back."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(error) if error else None
    )


class _Thread:
    def __init__(
        self, make: Callable[[], Executor], set_up: Callable[[contextlib.ExitStack], None],
        when_idle: Callable[[_Thread], None],
    ) -> None:  # fmt: skip
        self.calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._make, self._set_up, self._when_idle = make, set_up, when_idle
        self._made = threading.Event()
        threading.Thread(target=contextvars.copy_context().run, args=[self._run], daemon=True).start()
        self._made.wait()

    def _run(self) -> None:
        def on_return() -> None:
            _raise_in(self.id, None)
            exit_if_forked(runner)

        runner, self.id, self.executor = os.getpid(), threading.get_ident(), self._make()
        self.executor.on_return = on_return
        try:
            with contextlib.ExitStack() as modes:
                self._set_up(modes)
                self._made.set()
                while True:
                    self.executor.finish(self.calls.get())
                    self._when_idle(self)
        except SystemExit as leaving:
            os._exit(leaving.code if isinstance(leaving.code, int) else 1)
        except BaseException:
            logger.exception("A task's thread has failed.")
            os._exit(1)


class Threads:
    """The worker sends no more calls than the model allows at once, so each starts at once."""

    def __init__(
        self, new_executor: Callable[[], Executor], model: Any, outbox: Outbox, send: Callable[[object], None]
    ) -> None:
        self._new_executor, self._outbox, self._send = new_executor, outbox, send
        self._hosted = model if isinstance(model, Hosted) else None
        self._set_up = torch_modes()  # as the loader left them
        self._all: list[_Thread] = []
        self._idle: list[_Thread] = []
        self._latest_ticket = -1
        self._early: list[Interrupt] = []  # those that came ahead of their calls
        self._closed = threading.Event()
        self._asleep = False

    def start(self, loaded: Loaded) -> None:
        self._loaded = loaded
        if self._hosted:
            threading.Thread(target=self._watch_health, args=[self._hosted], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def run(self, call: Call) -> None:
        if self._idle:
            thread = self._idle.pop()
        else:
            thread = _Thread(self._new_executor, self._set_up, self._idle.append)
            self._all.append(thread)
        thread.executor.begin(call)
        busy = [each.executor for each in self._all if each.executor.ticket is not None]
        for executor in busy:
            executor.shared |= len(busy) > 1
        self._latest_ticket, early, self._early = call.ticket, self._early, []
        for order in early:
            self._interrupt(order)
        thread.calls.put(call._replace(report=True))

    def obey(self, order: Interrupt | Sleep | LoadModel) -> None:
        if isinstance(order, Interrupt):
            self._interrupt(order)
        elif self._hosted and isinstance(order, Sleep):
            self._asleep = True
            self._hosted.sleep()
            self._send(order)
        elif self._hosted:
            try:
                self._hosted.wake()
            except Exception as error:
                self._send(LoadFailed(Failure.of(error)))
            else:
                self._asleep = False
                self._send(self._loaded)

    def _interrupt(self, order: Interrupt) -> None:
        if order.ticket > self._latest_ticket:
            self._early.append(order)
        for thread in self._all:
            executor = thread.executor
            with executor.lock:
                if executor.ticket != order.ticket:
                    continue
                if error := executor.interrupt(order.soft):
                    _raise_in(thread.id, error)
                ids = [item.id for item in executor.items]
            if self._hosted:
                threading.Thread(
                    target=self._cut_off, args=[self._hosted, executor, order, ids], daemon=True
                ).start()

    def _cut_off(self, model: Hosted, executor: Executor, order: Interrupt, ids: list[str]) -> None:
        try:
            for task_id in ids:
                model.interrupt(task_id)
        except Exception:
            logger.exception("Interrupting a task raised.")
        if order.soft or self._closed.wait(STOP_SECONDS):
            return
        # The server is worth more than the thread, which can store nothing now that it is marked stopped.
        with executor.lock:
            if executor.ticket != order.ticket:
                return
            executor.ticket = None
        self._outbox.add(
            Call(order.ticket, "", [], True), executor.started, [(End.STOPPED, None, 0.0)] * len(ids)
        )

    def _watch_health(self, model: Hosted) -> None:
        told: Health | None = None
        while True:
            try:
                health = None if self._asleep else model.health()
            except Exception:
                logger.exception("A health check raised.")
            else:
                if health and health != told and not (self._asleep or self._closed.is_set()):
                    told = health
                    with contextlib.suppress(OSError):
                        self._send(health)
            if self._closed.wait(_HEALTH_EVERY):
                return
