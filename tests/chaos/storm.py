"""Push a workload through three workers while faults strike, then count what became of every task."""

import base64
import contextlib
import queue
import random
import threading
import time
from collections import Counter

import redis
from kombu.exceptions import OperationalError

from celery_gpu.errors import BrokerUnavailable
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, format_size

from .faults import Striker, plan
from .judge import Judge
from .rig import WorkersKeepExiting, open_rig
from .workload import canvas, make_jobs

WORKERS = {"one": "0", "two": "1", "both": "0,1"}  # each card is shared by two workers
_PATIENCE = 75  # seconds with no task ending, after which the rest count as lost


def storm(broker, tasks, faults, kinds, seed, keep):
    """Prints the figures, and returns what went wrong."""
    rng, began = random.Random(seed), time.monotonic()
    jobs, strikes = make_jobs(tasks, rng), plan(faults, rng, kinds)
    print(f"{broker}: {tasks:,} tasks, {len(WORKERS)} workers, {faults} faults, seed {seed}", flush=True)
    with open_rig(broker, keep) as rig:
        try:
            problems = _weather(rig, jobs, strikes, rng)
        except WorkersKeepExiting:
            problems = ["Workers keep exiting, so the run was cut short.", *rig.bad_exits]
    print(f"  took {time.monotonic() - began:.0f} s")
    return problems


def _weather(rig, jobs, strikes, rng):
    _start_workers(rig)
    client = Client(rig)
    striker = Striker(rig, client)
    for number, strike in enumerate(strikes):
        gap = rng.uniform(0.3, 3)
        share = jobs[len(jobs) * number // len(strikes) : len(jobs) * (number + 1) // len(strikes)]
        client.send(share, over=1.2 * gap)  # so it is still sending when the fault strikes
        time.sleep(gap)
        striker.strike(*strike)
    striker.wait_for_thaws()
    client.flush()
    steps = [step for job in jobs for step in job]
    stalled = _drain(rig, steps + striker.steps)
    if not stalled and any(step.leaks for step in striker.steps):
        stalled = _outlive_the_leak(rig, striker, rng)
    strays = _lasting(rig.strays)
    problems = [*stalled, *_shut_down(rig), *rig.bad_exits, *rig.unhandled_errors()]
    strays += _lasting(rig.strays)
    judge = Judge(rig.read_journal(), claims_need_connection=rig.broker is not rig.cluster.redis)
    return problems + _count(rig, steps + striker.steps, striker.malformed, strays, judge)


def _start_workers(rig):
    for worker in [rig.start_worker(*each) for each in WORKERS.items()]:
        worker.wait_until_ready()


class Client:
    """Sends from its own thread, and like a careful application sends a job again after an error."""

    def __init__(self, rig):
        self._rig, self._queue, self._error = rig, queue.Queue(), None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, jobs, over):
        if self._error:
            raise self._error
        began = time.monotonic()
        for number, job in enumerate(jobs):
            self._queue.put((began + over * number / len(jobs), job))

    def flush(self):
        self._queue.join()
        if self._error:
            raise self._error

    def _run(self):
        self._rig.stop_listening_for_results()
        for due, job in iter(self._queue.get, None):
            try:
                if not self._error:
                    time.sleep(max(0, due - time.monotonic()))
                    wait_until(lambda job=job: self._try(job), 180, "the broker to take a job")
            except Exception as error:
                self._error = error
            self._queue.task_done()

    def _try(self, job):
        with contextlib.suppress(OperationalError, BrokerUnavailable, redis.RedisError, OSError):
            canvas(job, self._rig.tasks).apply_async()
            return True
        return False


def _unfinished(rig, ids):
    results = rig.results(ids) if ids else {}
    return [id for id in ids if results.get(id, {}).get("status") not in ("SUCCESS", "FAILURE")]


def _drain(rig, steps):
    waiting, state, changed_at = [step.id for step in steps], None, time.monotonic()
    while time.monotonic() - changed_at < _PATIENCE:
        rig.check_workers()
        waiting, messages = _unfinished(rig, waiting), rig.messages()
        if not waiting and not messages:
            return []
        if state != (state := len(waiting)):
            changed_at = time.monotonic()
        time.sleep(0.5)
    # Shutting the workers down may set these tasks free, so the stall is a problem of its own.
    status = rig.cluster.celery("gpu", "status").stdout
    return [
        f"Nothing ended for {_PATIENCE} s, with {len(waiting)} tasks to go and {messages} held:\n{status}"
    ]


def _outlive_the_leak(rig, striker, rng):
    """What a model once leaked must not shut it out after a restart, when others take half of each card."""
    if problems := _shut_down(rig):
        return problems
    with contextlib.ExitStack() as others:
        for card in rig.cluster.cards:
            others.enter_context(card.allocate(4 * GIB))
        _start_workers(rig)
        striker.send(3, 0, rng, ["leaky"])
        return _drain(rig, striker.steps)


def _lasting(look):
    """What `look` still finds after the few seconds that processes need to end."""
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not look(), 8)
    return look()


def _shut_down(rig):
    """Celery's own consumer has to have come back too, and a warm shutdown has to work."""
    problems = []
    for worker in rig.workers.values():
        try:
            wait_until(lambda name=worker.name: rig.app.control.ping([name], timeout=1), 60, "a ping")
        except TimeoutError as error:
            problems.append(f"{worker.life}: {error}")
        if worker.running:
            rig.stop_worker(worker)
    return problems


def _count(rig, steps, malformed, strays, judge):
    results, pending = rig.results([step.id for step in steps]), rig.messages()
    with rig.store() as store:
        dead = list(store.dead_letters())
    letters = {letter.id: letter for letter in dead}
    fates, problems = {}, []
    for step in steps:
        result = results.get(step.id, {})
        fates[step.id] = fate = _fate(step, result, letters.get(step.id), fates, judge)
        if fate in ("lost", "wrong"):
            story = "".join(judge.story(f"{step.id}/{retries}") for retries in range(step.retries + 1))
            problems.append(f"{fate}: {step}, with {str(result or 'no result')[:500]}{story}")
    causes, unexplained = judge.repeats(steps)
    overruns = sum(card.out_of_memory_count for card in rig.cluster.cards) - judge.refusals_by_leaks()
    kept = "".join(f"{each!r} {base64.b64decode(each.message)!r}" for each in dead)
    vanished = [mark for mark in _unfinished(rig, malformed) if mark not in kept]
    problems += [f"the malformed message {mark} left neither a result nor a dead letter" for mark in vanished]
    problems += ["No model leaked."] * (any(step.leaks for step in steps) and not judge.leaks)
    problems += [f"{key} ran again with no fault to account for it:{judge.story(key)}" for key in unexplained]
    problems += [f"left pending in {place}: {count}" for place, count in pending.items()]
    problems += [f"stray {each}" for each in strays]
    problems += [f"{overruns} loads would have taken a card past its budget"] * bool(overruns)

    counts = Counter(fates.values())
    kinds = Counter(fault["kind"] for fault in judge.faults if fault["kind"] != "crash")
    peaks = ", ".join(f"{format_size(card.peak)} of {format_size(card.total)}" for card in rig.cluster.cards)
    loads = sum(entry["event"] == "loading" for entry in rig.journal)
    on_purpose = sum(step.deadly for step in steps)
    for count, what in [
        (kinds.total(), "faults"),
        *((count, f"  {kind}") for kind, count in kinds.most_common()),
        (counts["right"], "tasks with the right result"),
        (sum(fates[step.id] == "right" for step in steps if step.release), "  new in a release"),
        (sum(fates[step.id] == "right" for step in steps if step.leaks), "  that leak"),
        (len(malformed) - len(vanished), f"of {len(malformed)} malformed messages with a visible end"),
        (counts["exhausted"], f"failed with a dead letter, out of tries ({on_purpose} crash on purpose)"),
        (counts["released"], "failed because they follow one of those"),
        (counts["lost"], "lost"),
        (counts["wrong"], "wrong results, early starts or other failures"),
        (sum(pending.values()), "left pending"),
        (overruns, f"budget overruns in {loads:,} loads (peaks: {peaks})"),
        (len(strays), "stray processes or reservations"),
        (len(unexplained), "tasks repeated with no fault to account for it"),
        (causes.total(), "repeats accounted for"),
        *((count, f"  {cause}") for cause, count in causes.most_common()),
    ]:
        print(f"  {count:>6,} {what}")
    return problems


def _fate(step, result, letter, fates, judge):
    status = result.get("status")
    if status == "SUCCESS":
        return (
            "right"
            if result["result"] == step.expected and not letter and not judge.ran_early(step)
            else "wrong"
        )
    if status != "FAILURE":
        return "lost"
    if step.ending == "raises" and not letter and result["result"]["exc_type"] == "ValueError":
        return "right"
    if letter:
        lost_its_process = result["result"]["exc_type"] == "WorkerLostError"
        return "exhausted" if lost_its_process and judge.was_exhausted(step, letter.died_at) else "wrong"
    return "released" if any(fates[each.id] in ("exhausted", "released") for each in step.after) else "wrong"
