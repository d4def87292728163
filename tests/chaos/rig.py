"""A broker, simulated cards and workers, with the means to look at what they hold."""

import contextlib
import importlib
import itertools
import json
import re
import shutil

import psutil

from celery_gpu.broker import open_admin
from celery_gpu.broker.amqp.channels import channels_of
from celery_gpu.broker.amqp.names import project_queue
from celery_gpu.client.plugin import plugin_for
from celery_gpu.devices import discover
from celery_gpu.ledger import Ledger
from celery_gpu.testing import Cluster, wait_until
from tests.local.rabbitmq import LocalRabbitMQ

from ..support import is_alive
from .workload import CARD, LANES, MODELS, PROJECTS, SPECIAL

APP = "tests.chaos.app"

# Redis then writes every change before it answers, which is enough to outlast its own death.
_DURABLE = ("--appendonly", "yes", "--appendfsync", "no", "--auto-aof-rewrite-percentage", "0")
# Celery logs its failure to set up delayed delivery when the broker dies just then, and carries on.
_UNHANDLED = re.compile(
    r"Exception in thread|Exception ignored|raised outside body|CRITICAL/(?!.*setup delayed delivery)"
)
_MOST_EXITS = 5


class WorkersKeepExiting(Exception):
    """The run is ended, since it would take very long and has failed already."""


@contextlib.contextmanager
def open_rig(broker, keep=None, **env):
    """Results are kept in Redis, which is a second server when the broker is RabbitMQ."""
    with contextlib.ExitStack() as stack:
        rabbit = stack.enter_context(LocalRabbitMQ()) if broker != "redis" else None
        env |= {"CELERY_BROKER_URL": rabbit.url} if rabbit else {}
        env |= {"CHAOS_QUEUES": "quorum"} if broker == "quorum" else {}
        cluster = stack.enter_context(Cluster(APP, cards=[CARD] * 2, env=env, redis_options=_DURABLE))
        if keep:
            stack.callback(_keep_logs, cluster.folder, keep / broker, *([rabbit.log_file] if rabbit else []))
        if broker == "quorum":
            _create_quorum_queues(cluster.app)
        yield Rig(cluster, rabbit or cluster.redis)


def _create_quorum_queues(app):
    """Before the faults, since a crash as one is created leaves it without a leader until it is deleted."""
    named = plugin_for(app).settings.projects
    with app.connection_for_write() as connection:
        channels = channels_of(connection.connection)
        for lane, model, project in itertools.product(LANES, MODELS | SPECIAL, ("", *PROJECTS)):
            queue = project_queue(f"{lane}.{model}", project, named)
            channels.declare(queue, {"x-queue-type": "quorum"})
        wait_until(lambda: not channels.unsafe_for(queue))


def _keep_logs(folder, target, *others):
    target.mkdir(parents=True, exist_ok=True)
    for path in (*folder.glob("*.log"), *folder.glob("journal"), *others):
        shutil.copy(path, target)


class Rig:
    def __init__(self, cluster, broker):
        self.cluster, self.broker, self.app = cluster, broker, cluster.app
        self.tasks = importlib.import_module(APP)
        self.workers = {}  # the latest of each name
        self.journal = []
        self.release = 0  # that workers start with
        self.bad_exits = []
        self._read_to = 0
        self._lives = itertools.count()

    def start_worker(self, name, cards):
        life = f"worker-{next(self._lives)}"  # also the name of its log
        env = {"CUDA_VISIBLE_DEVICES": cards, "CHAOS_WORKER": life, "CHAOS_RELEASE": str(self.release)}
        worker = self.cluster.start_worker("-Q", ",".join(LANES), name=name, env=env, wait=False)
        worker.life, worker.cards = life, cards
        self.workers[name] = worker
        return worker

    def check_workers(self):
        """One that has exited is started again, as by a service manager, so that the rest can be judged."""
        for name, worker in list(self.workers.items()):
            if not worker.running:
                self.bad_exits.append(f"{worker.life} exited by itself:\n{worker.log_tail(25)}")
                if len(self.bad_exits) > _MOST_EXITS:
                    raise WorkersKeepExiting
                self.start_worker(name, worker.cards)

    def stop_worker(self, worker):
        """A warm shutdown, which has to work whatever came before."""
        try:
            if status := worker.stop(60):
                self.bad_exits.append(f"{worker.life} stopped with status {status}:\n{worker.log_tail(25)}")
        except TimeoutError as error:
            self.bad_exits.append(f"{worker.life}: {error}")
            worker.kill()

    def unhandled_errors(self):
        """A thread can die, and the worker do without it for a long time before anything is lost."""
        return [
            f"{worker.life} had an error that nothing handled:\n{worker.log[found.start() :][:1500]}"
            for worker in self.cluster.workers
            if (found := _UNHANDLED.search(worker.log))
        ]

    def stop_listening_for_results(self):
        """For a thread that only sends: results are read from their keys, so nobody would drain these."""
        self.app.backend.result_consumer.consume_from = lambda task_id: None

    def read_journal(self):
        with open(self.cluster.folder / "journal", "ab+") as file:
            file.seek(self._read_to)
            lines = file.read().split(b"\n")[:-1]
        self._read_to += sum(len(line) + 1 for line in lines)
        self.journal += map(json.loads, lines)
        return self.journal

    def results(self, ids):
        backend = self.app.backend
        with self.cluster.redis.client() as client:
            values = client.mget([backend.get_key_for_task(id) for id in ids])
        return {id: json.loads(value) for id, value in zip(ids, values, strict=True) if value}

    def store(self):
        return contextlib.closing(open_admin(self.app, plugin_for(self.app).settings))

    def messages(self):
        """How many the broker holds, by place. RabbitMQ shows claimed ones only once given back."""
        with self.store() as store, self.cluster.redis.client() as client:
            counts = store.depths([f"{lane}.{model}" for lane in LANES for model in MODELS | SPECIAL])
            counts["parked"] = store.delayed()
            counts["claimed"] = sum(map(client.hlen, client.scan_iter("*claims*", 10_000, "hash")))
        return {place: count for place, count in counts.items() if count}

    def strays(self):
        """The processes and reservations that belong to no running worker."""
        owned, known = set(), set()
        for worker in self.cluster.workers:
            family = {process.pid for process in worker.descendants()}
            (owned if worker.running else known).update(family, [worker.pid] if worker.running else [])
        for entry in self.read_journal():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (
                    entry["event"] == "process"
                    and psutil.Process(entry["pid"]).create_time() == entry["born"]
                ):
                    known.add(entry["pid"])
        found = [f"process {pid}" for pid in sorted(known - owned) if is_alive(pid)]
        for device in discover(self.cluster.cards.setting, lanes_named=True):
            entries = Ledger(self.cluster.ledger_dir, device, None).entries()
            found += [f"reservation {each} on {device.label}" for each in entries if each.pid not in owned]
        return found
