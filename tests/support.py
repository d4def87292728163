import contextlib
import itertools
import threading

import psutil

import celery_gpu
from celery_gpu.broker import open_admin
from celery_gpu.client.plugin import plugin_for
from celery_gpu.testing import wait_until

from .apps.journal import flag, notes

LANES = ("-Q", "realtime,interactive,batch,celery")
_gates = itertools.count()


def get(result, **options):
    return result.get(timeout=60, **options)


def all_of(results):
    return [get(result, propagate=False) for result in results]


class Together:
    """Queues signatures behind the app's `hold` task, so that they are claimed at once."""

    def __init__(self, setup, signatures):
        gate = f"gate-{next(_gates)}"
        self._before = {event: len(notes(event)) for event in ("batch", "step")}
        setup.tasks.hold.delay(gate)
        wait_until(lambda: notes("holding", gate=gate))
        self.results = [signature.delay() for signature in signatures]
        self.ids = [result.id for result in self.results]
        flag(gate).touch()

    @property
    def values(self):
        return all_of(self.results)

    @property
    def batches(self):
        return [each["words"] for each in notes("batch")[self._before["batch"] :]]

    @property
    def steps(self):
        return [(each["name"], each.get("word")) for each in notes("step")[self._before["step"] :]]


def started(word, times=1):
    """The journal's record of the run of `word`."""
    wait_until(lambda: len(notes("run", word=word)) >= times)
    return notes("run", word=word)[times - 1]


def devices(setup):
    return [device for worker in celery_gpu.status(setup.app, 10)["workers"] for device in worker["devices"]]


def residents(setup):
    return {model["name"]: model for device in devices(setup) for model in device["models"]}


def store(setup):
    return contextlib.closing(open_admin(setup.app, plugin_for(setup.app).settings))


def depth(setup, queue):
    with store(setup) as broker:
        return broker.depths([queue])[queue]


def dead_letters(setup, count):
    with store(setup) as broker:
        wait_until(lambda: broker.count_dead_letters() >= count)
        return list(broker.dead_letters())


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def events(app):
    """A list that fills with every event."""
    seen, listening = [], threading.Event()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": seen.append})
        receiver.on_iteration = listening.set
        thread = threading.Thread(target=receiver.capture, daemon=True)
        thread.start()
        listening.wait()
        wait_until(lambda: app.control.heartbeat() or seen)
        yield seen
        receiver.should_stop = True
        app.control.heartbeat()
        thread.join()
