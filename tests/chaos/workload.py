"""A seeded mix of jobs, each one task, a chain or a chord, and the result that every step should have."""

import itertools
import zlib
from dataclasses import dataclass, field

from celery import chain, chord

CARD = "8GB"
MODELS = {"small": "1GB", "a": "3GB", "b": "3GB", "c": "4GB", "d": "2GB", "big": "7GB"}
# Only strikes use these. One keeps its leak in a single runner, and one has many tasks in flight.
SPECIAL = {"leaky": {"max_copies": 1}, "wide": {"concurrency": 8}}
LEAK = "500MB"
LANES = ("realtime", "interactive", "batch")
PROJECTS = ("acme", "globex")
_KINDS = {
    "burst": 3,
    "single": 50,
    "batch": 4,
    "chain": 12,
    "chord": 5,
    "countdown": 12,
    "retry": 12,
    "long": 1,
}


def answer(id, model, given=None, ending=""):
    return [id, model, "x" * 2**21 if ending == "large" else given]


@dataclass
class Step:
    id: str
    model: str
    lane: str
    batched: bool = False
    seconds: float = 0.0
    retries: int = 0
    countdown: float = 0.0
    deadly: bool = False  # kills its runner every time, so it must end as a dead letter
    leaks: bool = False  # leaves memory behind in its model
    ending: str = ""  # "large", "raises" or "streams"
    release: int = 0  # the first that has its task
    after: list[Step] = field(default_factory=list)
    joins: bool = False  # a chord's body

    @property
    def expected(self):
        given = [step.expected for step in self.after]
        return answer(self.id, self.model, given if self.joins else next(iter(given), None), self.ending)

    def signature(self, tasks):
        if self.batched:
            call = tasks.batched.s(self.id)
        else:
            task = tasks.app.tasks[f"work-{self.release}"]
            options = ("seconds", "retries", "deadly", "leaks", "ending")
            call = task.s(**{name: getattr(self, name) for name in options})
        if project := (None, None, *PROJECTS)[zlib.crc32(self.id.encode()) % 4]:
            call = call.set(project=project)
        return call.set(task_id=self.id, model=self.model, lane=self.lane, countdown=self.countdown or None)


def canvas(job, tasks):
    calls = [step.signature(tasks) for step in job]
    if job[-1].joins:
        return chord(calls[:-1], calls[-1], task_id=f"group-{job[-1].id}")
    return chain(calls) if len(calls) > 1 else calls[0]


def make_jobs(count, rng):
    """Jobs with exactly `count` steps in all."""
    ids = itertools.count()

    def step(**options):
        usual = {
            "model": rng.choices(list(MODELS), (5, 4, 4, 3, 3, 1))[0],
            "lane": rng.choices(LANES, (1, 2, 5))[0],
            "seconds": rng.choice((0.0, 0.005, 0.02, 0.1)),
        }
        return Step(f"t{next(ids)}", **usual | options)

    def some(kind):
        if kind in ("burst", "batch"):  # a burst's tasks are so short that they are claimed in chunks
            like = step(seconds=0.0, batched=kind == "batch")
            alike = {"model": like.model, "lane": like.lane, "seconds": 0.0, "batched": like.batched}
            return [[like], *([step(**alike)] for _ in range(rng.randint(10, 40)))]
        if kind == "chain":
            steps = [step()]
            for _ in range(rng.randint(1, 3)):
                steps.append(step(after=steps[-1:]))
            return [steps]
        if kind == "chord":
            header = [step(batched=rng.random() < 0.3) for _ in range(rng.randint(2, 8))]
            return [[*header, step(after=header, joins=True)]]
        options = {
            "countdown": {"countdown": rng.uniform(0.5, 15)},
            "retry": {"retries": rng.randint(1, 2)},
            "long": {"seconds": rng.uniform(1, 5)},
        }
        return [[step(**options.get(kind, {}))]]

    first, header = step(deadly=True), [step(), step(deadly=True)]
    doomed = [[first, step(after=[first])], [*header, step(after=header, joins=True)]]
    jobs, left = [], count - sum(map(len, doomed))
    while left > 0:
        for job in some(rng.choices(list(_KINDS), list(_KINDS.values()))[0]):
            if len(job) <= left:
                jobs.append(job)
                left -= len(job)
    for job in doomed:
        jobs.insert(rng.randrange(len(jobs) + 1), job)
    return jobs
