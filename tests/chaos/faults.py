"""The strikes, which record in the journal what was hit and when."""

import contextlib
import functools
import itertools
import random
import signal
import threading
import time

import psutil
import redis

from celery_gpu.testing import wait_until

from ..apps.journal import note, notes
from .malformed import send_malformed
from .workload import LANES, MODELS, Step

# A kind's share of the faults, and the range of its length in seconds. A lease lasts 12 s.
KINDS = {
    "kill runner": (30, (0, 0)),
    "kill worker": (20, (0, 0)),
    "restart broker": (12, (0, 2)),
    "freeze runner": (14, (1, 15)),
    "freeze worker": (14, (0.5, 4)),
    "freeze worker past its lease": (8, (16, 24)),
    "stop broker past the leases": (2, (13, 16)),
    "fill redis": (7, (2, 15)),
    "rolling deploy": (3, (1, 3)),  # between one worker and the next
    "leaking model": (5, (2, 4)),
    "malformed messages": (5, (0, 0)),
}


def plan(count, rng, kinds=KINDS):
    """(kind, seconds, a number that picks the victim) for each fault. Every kind comes before any repeats."""
    turns = sorted((turn / KINDS[kind][0], kind) for kind in kinds for turn in range(count))
    kinds = [kind for _, kind in turns[:count]]
    rng.shuffle(kinds)
    return [(kind, rng.uniform(*KINDS[kind][1]), rng.randrange(1 << 30)) for kind in kinds]


class Striker:
    def __init__(self, rig, client):
        self.rig, self._client = rig, client
        self.steps, self.malformed = [], []  # that the strikes have sent
        self._ids = itertools.count()
        self._thaws = []
        self._frozen = set()

    def strike(self, kind, seconds, pick):
        self.rig.check_workers()
        if kind == "fill redis":
            self._fill_redis(kind, seconds)
        elif kind == "rolling deploy":
            self._deploy(kind, seconds, random.Random(pick))
        elif kind == "leaking model":
            with self._recording(kind):  # two cards' worth, in the top lane so that the model stays
                self.send(32, seconds, random.Random(pick), ["leaky"], LANES[:1], leaks=True, seconds=0.1)
        elif kind == "malformed messages":
            rng = random.Random(pick)
            with self._recording(kind):
                queue = rng.choice(LANES), rng.choice(list(MODELS))
                self.malformed += send_malformed(self.rig, *queue, f"bad{next(self._ids)}")
        elif "broker" in kind:
            self._restart_broker(kind, seconds)
        elif "runner" in kind:
            runner = self._choose(self._runners, pick, "a runner")
            if kind == "kill runner":
                with self._recording(kind, runners=[runner.pid]):
                    _signal([runner], signal.SIGKILL)
            else:
                self._freeze(kind, [runner], seconds, runners=[runner.pid])
        else:
            name = self._choose(self._awake_workers, pick, "a worker")
            worker = self.rig.workers[name]
            if kind == "kill worker":
                with self._recording(kind, worker=worker.life):
                    worker.kill()
                self.rig.start_worker(name, worker.cards)
            else:
                # As a suspended machine, or as one stuck process whose runners go on.
                family = worker.descendants() if pick // 7 % 2 else []
                self._freeze(kind, [psutil.Process(worker.pid), *family], seconds, worker=worker.life)

    def send(self, count, over, rng, models, lanes=LANES, **options):
        steps = [self._step(rng.choice(list(models)), rng.choice(lanes), **options) for _ in range(count)]
        self._send([[step] for step in steps], over)

    def _step(self, model, lane, **options):
        return Step(f"s{next(self._ids)}", model, lane, **options)

    def _send(self, jobs, over):
        """Tasks beyond the workload, which are judged with it. Returns once the broker has them."""
        self.steps += itertools.chain(*jobs)
        self._client.send(jobs, over)
        self._client.flush()

    def wait_for_thaws(self):
        for timer in self._thaws:
            timer.join()

    def _choose(self, candidates, pick, what):
        def some():
            self.rig.check_workers()
            return candidates()

        found = wait_until(some, 120, f"{what} to strike")
        return found[pick % len(found)]

    def _awake_workers(self):
        workers = self.rig.workers.items()
        return [name for name, each in workers if each.pid not in self._frozen and " ready." in each.log]

    def _runners(self):
        """Those that are loading or running something if there are any, since an idle one risks little."""
        latest = {
            each["pid"]: each["event"]
            for each in self.rig.read_journal()
            if each["event"] in ("loading", "run", "ran")
        }
        family = [process for worker in self.rig.workers.values() for process in worker.descendants()]
        runners = [process for process in family if process.pid in latest.keys() - self._frozen]
        return [process for process in runners if latest[process.pid] != "ran"] or runners

    @contextlib.contextmanager
    def _recording(self, kind, **victim):
        since = time.time()
        yield
        note("fault", kind=kind, since=since, until=time.time(), **victim)

    def _restart_broker(self, kind, seconds):
        with self._recording(kind, broker=True):
            self.rig.broker.kill()
            time.sleep(seconds)
            self.rig.broker.start()

    def _fill_redis(self, kind, seconds):
        """The broker's, or beside RabbitMQ the backend's. Tasks end meanwhile, in every way."""
        step = functools.partial(self._step, "wide", LANES[0], seconds=1.5)
        link, header = step(), step()
        jobs = [[step(ending=ending)] for ending in ("", "large", "raises", "streams")]
        jobs += [[step(retries=1)], [link, step(after=[link])], [header, step(after=[header], joins=True)]]
        self._send(jobs, 0)
        with contextlib.suppress(TimeoutError):  # its runner may be frozen
            wait_until(lambda: notes("run", keys=[f"{header.id}/0"]), 30)
        with self._recording(kind, full=True), self.rig.cluster.redis.client() as client:
            client.config_set("maxmemory", 1)
            with contextlib.suppress(redis.OutOfMemoryError):
                client.set("probe", "")
                raise AssertionError("Redis took a write while it should be full.")
            time.sleep(seconds)
            client.config_set("maxmemory", 0)

    def _deploy(self, kind, seconds, rng):
        """The new release's task is sent from when the first worker has it, while the others lack it."""
        rig = self.rig
        self.wait_for_thaws()
        with self._recording(kind):
            self._wait_until_all_are_ready()
            rig.release += 1
            for name in rng.sample(list(rig.workers), len(rig.workers)):
                rig.stop_worker(rig.workers[name])
                rig.start_worker(name, rig.workers[name].cards)
                self._wait_until_all_are_ready()
                self.send(20, seconds, rng, MODELS, release=rig.release, seconds=0.02)

    def _wait_until_all_are_ready(self):
        def ready():
            self.rig.check_workers()
            return len(self._awake_workers()) == len(self.rig.workers)

        wait_until(ready, 120, "every worker to be ready")

    def _freeze(self, kind, processes, seconds, **victim):
        processes = [process for process in processes if process.pid not in self._frozen]
        pids, since = {process.pid for process in processes}, time.time()
        self._frozen |= pids
        _signal(processes, signal.SIGSTOP)

        def thaw():
            _signal(processes, signal.SIGCONT)
            note("fault", kind=kind, since=since, until=time.time(), **victim)
            self._frozen -= pids

        self._thaws.append(threading.Timer(seconds, thaw))
        self._thaws[-1].daemon = True
        self._thaws[-1].start()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
