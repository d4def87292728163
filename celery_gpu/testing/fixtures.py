"""The pytest plugin, which is active wherever celery_gpu is installed."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from ..local import LocalRedis
from .cards import SimulatedCards
from .cluster import Cluster
from .environment import private_state, redirected, using

_OPEN_CLUSTERS = pytest.StashKey[list[Cluster]]()
_LOG_LINES = 200


@pytest.fixture
def gpu_redis() -> Iterator[LocalRedis]:
    """A private Redis on loopback."""
    with LocalRedis() as server:
        yield server


@pytest.fixture
def gpu_cards(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[..., SimulatedCards]]:
    """`gpu_cards("8GB", "24GB")` makes simulated cards, and points this process at them."""
    with ExitStack() as stack:

        def create(*sizes: str) -> SimulatedCards:
            folder = tmp_path_factory.mktemp("gpu")
            cards = SimulatedCards(folder / "cards", *sizes)
            stack.enter_context(redirected({**using(cards), **private_state(folder)}))
            return cards

        yield create


@pytest.fixture
def gpu_cluster(pytestconfig: pytest.Config) -> Iterator[Callable[..., Cluster]]:
    """`gpu_cluster("shop", cards=["8GB"])` opens a Cluster until the end of the test."""
    yield from _clusters(pytestconfig)


@pytest.fixture(scope="module")
def module_gpu_cluster(pytestconfig: pytest.Config) -> Iterator[Callable[..., Cluster]]:
    """Like `gpu_cluster`, for a module's own fixture whose workers all of its tests share."""
    yield from _clusters(pytestconfig)


def _clusters(config: pytest.Config) -> Iterator[Callable[..., Cluster]]:
    clusters = config.stash.setdefault(_OPEN_CLUSTERS, [])
    with ExitStack() as stack:

        def create(app: str, **options: Any) -> Cluster:
            cluster = stack.enter_context(Cluster(app, **options))
            clusters.append(cluster)
            stack.callback(clusters.remove, cluster)
            return cluster

        yield create


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any]:
    """Show the workers' logs under a failure."""
    report = (yield).get_result()
    if report.failed:
        for cluster in item.config.stash.get(_OPEN_CLUSTERS, []):
            report.sections += [(f"log of {w.name}", w.log_tail(_LOG_LINES)) for w in cluster.workers]
