import contextlib
import select
import time

from celery_gpu.broker import open_consumer
from celery_gpu.client.plugin import plugin_for
from celery_gpu.errors import BrokerUnavailable
from celery_gpu.testing import wait_until

from ..apps.journal import notes


class Hand:
    """An intake that a test drives in a worker's place."""

    def __init__(self, app):
        self.intake = open_consumer(app, plugin_for(app).settings)
        self.depths, self.notices = {}, {}
        self.closed = False
        self.intake.connect(["batch.a", "batch.b"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(BrokerUnavailable):
            self.close()

    def close(self):
        if not self.closed:
            self.closed = True
            self.intake.close()

    def reconnects(self):
        with contextlib.suppress(BrokerUnavailable):
            self.intake.connect(["batch.a", "batch.b"])
            return True
        return False

    def listen(self):
        """As a worker does: only when the intake asks for it."""
        self.intake.flush()
        fd = self.intake.fileno()
        if time.monotonic() >= self.intake.due_at() or (fd and select.select([fd], [], [], 0)[0]):
            changes = self.intake.changes()
            self.depths |= changes.depths
            self.notices |= changes.notices
        return self

    def claim(self, count, queue="batch.a"):
        claims = []

        def enough():
            if self.listen().depths.get(queue):
                more, self.depths[queue] = self.intake.claim(queue, count - len(claims))
                claims.extend(more)
            return len(claims) == count

        wait_until(enough, what=f"{count} messages in {queue}")
        return claims


def words(claims):
    return [claim.message.payload[0][0] for claim in claims]


def runs(word):
    """The workers that have begun the task."""
    return [entry["worker"] for entry in notes("run", word=word)]


def waiting(setup, queue="batch.a"):
    with setup.store() as store:
        return store.depths([queue])[queue]


def nothing_is_left(setup):
    """What a stopped worker had not acked would be back in its queue."""
    for worker in setup.workers:  # in turn, since one may hold a message that another has just finished
        assert not worker.running or worker.stop() == 0
    return waiting(setup) == 0
