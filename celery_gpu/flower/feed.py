"""The latest snapshot, shared by every request. Workers are asked only because a request came."""

import asyncio
import logging
import math
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ..client.plugin import Plugin
from ..errors import GpuError
from ..monitoring.snapshot import LETTERS, Snapshot, take_snapshot

logger = logging.getLogger(__name__)

INTERVAL = 1.5  # from the end of a poll to the next, at the least
ANSWER_WITHIN = 2.0  # for workers
RECENT = 3.0  # how long the API and the metrics take a snapshot for the present
PATIENCE = 8.0  # with a poll; within the 10 s after which Prometheus gives up
_MOST_LETTERS = 500  # while someone has their list open
_MOST_IDS = 50_000

type Format = Callable[[Snapshot | None], bytes]


class Feed:
    """For use on the event loop. It has its own threads, since an outage can occupy all of Flower's."""

    def __init__(self, plugin: Plugin) -> None:
        self.plugin = plugin
        self.snapshot: Snapshot | None = None  # the last good one
        self.ids: OrderedDict[str, None] = OrderedDict()  # of the tasks in recent snapshots
        self._failure = ""
        self._began = self._ended = self._letters_wanted_at = -math.inf
        self._expired = False
        self._poll: asyncio.Future[Snapshot] | None = None
        self._formatter = ThreadPoolExecutor(1, "gpu-format")
        self._formatted: dict[Format, tuple[Snapshot | None, Future[bytes]]] = {}
        self._orders: queue.SimpleQueue[Future[Snapshot]] = queue.SimpleQueue()
        # A daemon, so that a broker which hangs can't delay Flower's exit.
        threading.Thread(target=self._serve, name="gpu-poll", daemon=True).start()

    @property
    def problem(self) -> str:
        """Why there is no newer snapshot, if something is wrong."""
        if self._poll and not self._failure and time.monotonic() - self._began >= PATIENCE:
            return f"The broker has not answered for {PATIENCE:g} s or more."
        return self._failure

    @property
    def age(self) -> float:
        """Since the last poll ended, well or not."""
        return time.monotonic() - self._ended

    def want(self, *, all_letters: bool = False) -> None:
        """Start a poll, if one is due."""
        if all_letters:
            self._letters_wanted_at = time.monotonic()
        if not self._poll and (self._expired or self.age >= INTERVAL):
            order: Future[Snapshot] = Future()
            self._began, self._expired, self._poll = time.monotonic(), False, asyncio.wrap_future(order)
            self._poll.add_done_callback(self._finish)
            self._orders.put(order)

    def expire(self) -> None:
        """Something has changed, so the next poll need not wait for its turn."""
        self._expired = True

    async def present(self) -> Snapshot | None:
        """A recent snapshot, for which it waits after a quiet spell. None if there is a `problem`."""
        outdated = self._expired or self.age >= RECENT
        self.want()
        if outdated and self._poll:
            done, _ = await asyncio.wait([self._poll], timeout=self._began + PATIENCE - time.monotonic())
            if not done:
                return None
        return None if self.problem else self.snapshot

    async def formatted(self, form: Format, snapshot: Snapshot | None) -> bytes:
        """`form(snapshot)`, worked out once and off the event loop."""
        self._formatted = {key: made for key, made in self._formatted.items() if made[0] is snapshot}
        if form not in self._formatted:
            self._formatted[form] = snapshot, self._formatter.submit(form, snapshot)
        return await asyncio.wrap_future(self._formatted[form][1])

    def _serve(self) -> None:
        while order := self._orders.get():
            letters = _MOST_LETTERS if time.monotonic() - self._letters_wanted_at < PATIENCE else LETTERS
            try:
                order.set_result(take_snapshot(self.plugin, ANSWER_WITHIN, self.snapshot, letters=letters))
            except Exception as error:
                order.set_exception(error)

    def _finish(self, poll: asyncio.Future[Snapshot]) -> None:
        self._poll, self._ended = None, time.monotonic()
        try:
            self.snapshot, self._failure = poll.result(), ""
            self._remember_ids(self.snapshot)
        except Exception as error:
            expected = isinstance(error, GpuError)
            failure = str(error) if expected else f"The workers could not be asked: {error!r}"
            if failure != self._failure:
                logger.warning("No GPU snapshot: %s", failure, exc_info=not expected)
            self._failure = failure

    def _remember_ids(self, snapshot: Snapshot) -> None:
        devices = (device for worker in snapshot["workers"] for device in worker["devices"])
        tasks = (task for device in devices for model in device["models"] for task in model["tasks"])
        for task_id in (
            *(each["id"] for each in tasks),
            *(each["id"] for each in snapshot["newest_dead_letters"]),
        ):
            self.ids[task_id] = None
            self.ids.move_to_end(task_id)
        while len(self.ids) > _MOST_IDS:
            self.ids.popitem(last=False)
