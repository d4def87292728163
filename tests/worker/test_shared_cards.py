"""Two apps, a job and a foreign process on the same cards, read through pynvml on the stand-in driver."""

import contextlib
import itertools
import random
import sys
import time
from collections import Counter

import psutil
import pytest
from celery import Celery

from celery_gpu.devices import nvidia
from celery_gpu.local import LocalProcess, wait_until

from ..apps.journal import notes
from ..apps.tenant import GIB, MODELS
from ..devices.stand_in import behind_driver

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SEED = 5
KILLS = 30
ROUNDS = 2  # that every queue and every kind of job must complete while the others keep asking
JOBS = {"one-card": ("--vram", "6GB"), "two-cards": ("--gpus", "2", "--vram", "4GB")}
TENANT = "tests.apps.tenant"


class Host:
    """Each app has a broker of its own, so that only the ledger joins them."""

    def __init__(self, setup, driver, stack):
        self.cluster, self.cards, self._stack = setup.cluster, setup.cards, stack
        self.env = behind_driver(driver, self.cards) | {
            "CELERY_GPU_DEVICES": "auto",
            "CELERY_GPU_LEASE": "3s",
            "CELERY_GPU_MAX_CRASHES": "100",  # here a crash is never the task's fault
            "CELERY_GPU_MAX_WORKERS_LOST": "100",
        }
        server = setup.redis.url.rpartition("/")[0]
        self.brokers = {tenant: f"{server}/{db}" for db, tenant in enumerate(MODELS, 1)}
        self.sender = stack.enter_context(Celery(set_as_current=False))
        self.sent = Counter()
        self._numbers = itertools.count()

    def start_worker(self, tenant):
        urls = {f"CELERY_BROKER_{name}": self.brokers[tenant] for name in ("URL", "READ_URL", "WRITE_URL")}
        env = self.env | urls | {"TENANT": tenant}
        return self.cluster.start_worker("--pool=solo", env=env, wait=False)

    def start(self, name, *command, **env):
        log = self.cluster.folder / f"{name}-{next(self._numbers)}.log"
        process = LocalProcess(name, [sys.executable, *command], log, self.cluster.environ(self.env | env))
        self._stack.callback(process.close)
        process.start()
        return process

    def start_job(self, name):
        flags = JOBS[name]
        work = [sys.executable, "-m", TENANT, name, flags[-1].removesuffix("GB"), "0.3"]
        return self.start(name, "-m", "celery", "gpu", "run", *flags, "--label", name, "--", *work)

    def send(self, tenant, model):
        queue = f"{MODELS[tenant][model][0]}.{model}"
        self.sent[model] += 1
        with self.sender.connection_for_write(self.brokers[tenant]) as connection:
            self.sender.send_task(
                model, [self.sent[model]], queue=queue, connection=connection, ignore_result=True
            )

    def done(self):
        return Counter(name for name, _ in {(each["name"], each["number"]) for each in notes("done")})

    def reserved(self):
        """What keeps a job from having both cards' whole budgets, if anything does."""
        done = self.start(
            "all", "-m", "celery", "gpu", "run", "--gpus=2", "--vram=7GB", "--timeout=5", "true"
        )
        return done.log if done.wait() else ""


@pytest.fixture
def host(launch, nvidia_driver):
    def open_host(cards):
        return Host(launch(TENANT, workers=0, cards=["8GB"] * cards), nvidia_driver, stack)

    with contextlib.ExitStack() as stack:
        yield open_host


class Storm:
    """Keeps a task in every queue and a job in line, and kills one of the processes every second or so."""

    def __init__(self, host):
        self.host, self.random = host, random.Random(SEED)
        self.workers = [(tenant, host.start_worker(tenant)) for tenant in [*MODELS] * 2]
        for _, worker in self.workers:
            worker.wait_for_log("ready.", 60)
        self.kinds = itertools.cycle(JOBS)
        self.job, self.job_was_hit = host.start_job(next(self.kinds)), False
        self.jobs_done, self.kills = Counter(), Counter()
        self.victims = ["worker", "runner", "runner", "runner", "job"] * (KILLS // 5)
        self.random.shuffle(self.victims)
        self.kill_at = time.monotonic() + 1

    def step(self):
        done = self.host.done()
        for tenant, models in MODELS.items():
            for model in models:
                if done[model] == self.host.sent[model] and self.random.random() < 0.2:
                    self.host.send(tenant, model)
        if not self.job.running:
            status = self.job.wait()
            assert self.job_was_hit or status == 0, self.job.log
            self.jobs_done[self.job.name] += status == 0
            self.job, self.job_was_hit = self.host.start_job(next(self.kinds)), False
        for _, worker in self.workers:
            assert worker.running, worker.log_tail()
        if self.victims and time.monotonic() >= self.kill_at and getattr(self, f"kill_{self.victims[-1]}")():
            self.kills[self.victims.pop()] += 1
            self.kill_at = time.monotonic() + self.random.uniform(0.3, 2)
        return Counter({**done, **self.jobs_done})

    def kill_worker(self):
        tenant, worker = self.workers.pop(self.random.randrange(len(self.workers)))
        worker.kill()
        self.workers.append((tenant, self.host.start_worker(tenant)))
        return True

    def kill_runner(self):
        on_cards = {pid for card in self.host.cards for pid in card.by_pid}
        ours = [each for _, worker in self.workers for each in worker.descendants() if each.pid in on_cards]
        if ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.random.choice(ours).kill()
        return bool(ours)

    def kill_job(self):
        """Its command, if that has started, goes on and keeps the reservation."""
        self.job_was_hit = True
        self.job.kill()
        return True

    def run_until(self, condition, what):
        deadline = time.monotonic() + 200
        while not condition(progress := self.step()):
            assert time.monotonic() < deadline, f"No {what}, after {progress}. The job says: {self.job.log}"
            time.sleep(0.05)
        return progress


def test_two_apps_a_job_and_a_foreign_process_share_two_cards_under_random_kills(host):
    host = host(cards=2)
    host.cards[1].hide_processes()  # as in a container
    foreign = host.start("foreign", "-m", TENANT, "foreign", "2", "600", CUDA_VISIBLE_DEVICES="0")
    wait_until(lambda: notes("holding", name="foreign"))
    storm = Storm(host)
    everyone = [*JOBS, *itertools.chain(*MODELS.values())]

    before = storm.run_until(lambda _: not storm.victims, "end to the kills")
    storm.run_until(lambda now: all(now[name] >= max(ROUNDS, before[name] + 1) for name in everyone), "turn")
    assert storm.kills.total() == KILLS
    assert foreign.running
    foreign.kill()
    assert storm.job.wait(60) == 0, storm.job.log
    wait_until(lambda: host.done() == host.sent, 60, "every task to end")

    assert [card.out_of_memory_count for card in host.cards] == [0, 0]
    assert all(6 * GIB < card.peak <= card.total - nvidia.HEADROOM for card in host.cards)
    for _, worker in storm.workers:
        worker.kill()
    assert not host.reserved()
    assert not [process for worker in host.cluster.workers for process in worker.descendants()]


def test_a_realtime_task_gets_the_memory_of_another_workers_idle_model(host):
    host = host(cards=1)
    shop, news = host.start_worker("shop"), host.start_worker("news")
    host.send("shop", "paint")
    idle = wait_until(lambda: notes("done", name="paint"), 60)[0]["pid"]
    assert list(host.cards[0].by_pid) == [idle]

    host.send("news", "speech")
    urgent = wait_until(lambda: notes("done", name="speech"), 60)[0]["pid"]
    assert list(host.cards[0].by_pid) == [urgent]
    assert urgent in [process.pid for process in news.descendants()]
    assert "Evicting paint from GPU 0: speech waits for its memory" in shop.log
    assert host.cards[0].out_of_memory_count == 0
