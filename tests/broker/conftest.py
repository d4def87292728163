"""`start` gives a setup on each broker in turn. Results go to another Redis, which nothing disturbs."""

import contextlib
import json
from types import SimpleNamespace

import kombu
import pytest

from celery_gpu.broker import open_admin
from celery_gpu.broker.amqp import names
from celery_gpu.broker.amqp.channels import Channels
from celery_gpu.client.plugin import plugin_for
from celery_gpu.local import LocalRedis
from celery_gpu.testing import wait_until
from tests.local.rabbitmq import LocalRabbitMQ

from .proxy import Proxy
from .support import Hand

QUORUM = {"task_create_missing_queue_type": "quorum", "task_default_queue_type": "quorum"}
LASTING = {names.DUE, names.DEAD, *(f"{names.DELAY}{each}" for each in names.DELAYS)}


@pytest.fixture(scope="session")
def rabbitmq():
    with LocalRabbitMQ() as server:
        # Made in advance, since a crash while the server creates a quorum queue leaves it with no leader.
        with kombu.Connection(server.url) as connection:
            channels = Channels(connection.connection)
            for queue in LASTING:
                channels.declare(queue, names.arguments(None, queue))
            wait_until(lambda: not any(map(channels.unsafe_for, LASTING)))
        yield server


def empty(server):
    with kombu.Connection(server.url) as connection:
        channels = Channels(connection.connection)
        lanes = ("realtime", "interactive", "batch")
        unlisted = [f"{lane}{model}" for lane in lanes for model in ("", ".a", ".b", ".tuned")]
        unlisted += [names.CATALOGUE, names.STARTED, names.ACKED, names.REVOKED, "celery"]
        for queue in {*channels.catalogue(), *unlisted} - LASTING:
            channels.query_channel.queue_delete(queue)
        for queue in LASTING:
            channels.query_channel.queue_purge(queue)
        channels.list_queues(LASTING)


@pytest.fixture(
    params=["redis", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("classic", "quorum"))]
)
def broker(request):
    if request.param == "redis":
        with LocalRedis("--appendfsync", "always", persist=True) as server:
            yield SimpleNamespace(kind="redis", server=server, url=server.url, conf={})
        return
    server = request.getfixturevalue("rabbitmq")
    if not server.running:
        server.start()
    empty(server)
    yield SimpleNamespace(
        kind=request.param, server=server, url=server.url, conf=QUORUM if request.param == "quorum" else {}
    )


@pytest.fixture
def start_on(launch):
    """`start_on(url, conf, *flags, lease=...)`. The setup also has `store()` and `hand()`."""
    with contextlib.ExitStack() as stack:

        def start_on(url, conf, *flags, workers=1, lease=None, env=None):
            env = {
                "CELERY_BROKER_URL": url,
                "BROKER_TEST_CONF": json.dumps(conf),
                "CELERY_GPU_HISTORY": "off",
                **(env or {}),
            }
            setup = launch(
                "tests.broker.app", workers=0, env=env | {"CELERY_GPU_LEASE": lease and str(lease)}
            )
            setup.tasks.configure()
            app = setup.app
            setup.store = lambda: contextlib.closing(open_admin(app, plugin_for(app).settings))
            setup.hand = lambda: stack.enter_context(Hand(app))
            setup.wait_until_ready(*[setup.start_worker(*flags, wait=False) for _ in range(workers)])
            return setup

        yield start_on


@pytest.fixture
def start(broker, start_on):
    def start(*flags, conf=None, **options):
        return start_on(broker.url, broker.conf | (conf or {}), *flags, **options)

    return start


@pytest.fixture
def proxy(broker):
    """Its `env` makes a worker reach the broker through it."""
    with contextlib.closing(Proxy(broker.server.port)) as proxy:
        url = broker.url.replace(f":{broker.server.port}/", f":{proxy.port}/")
        proxy.env = {f"CELERY_BROKER_{name}URL": url for name in ("", "READ_", "WRITE_")}
        yield proxy
