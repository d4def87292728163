import os
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from celery import Celery

from celery_gpu.errors import ProgramError
from celery_gpu.testing import Cluster, wait_until
from celery_gpu.units import GIB
from tests.apps import stock


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_pytest(folder):
    command = [sys.executable, "-m", "pytest", "-p", "no:celery"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture(scope="module")
def shared(module_launch):
    return module_launch("stock", env={"COLOUR": "red"})


def test_an_app_imported_earlier_is_sent_to_the_private_redis(shared):
    assert stock.variable.delay("CELERY_BROKER_URL").get(timeout=30) == shared.redis.url
    assert shared.app.control.ping([shared.worker.hostname()], timeout=30) == [
        {"worker1@test": {"ok": "pong"}}
    ]


def test_commands_run_against_the_cluster(shared):
    assert shared.celery("call", stock.variable.name, "--args", '["COLOUR"]').returncode == 0
    shared.worker.wait_for_log("'red'")


def test_an_inner_cluster_leaves_nothing_behind_and_hands_back_to_the_outer_one(shared):
    before = dict(os.environ)
    with Cluster("tests.apps.stock") as inner:
        worker = inner.start_worker("--loglevel=ERROR", env={"COLOUR": "blue"})
        assert stock.variable.delay("COLOUR").get(timeout=30) == "blue"
        stray = stock.start_stray.delay().get(timeout=30)
        assert stray in [process.pid for process in worker.descendants()]
    assert all(map(gone, [stray, worker.pid, inner.redis.pid]))
    assert not inner.folder.exists()
    assert dict(os.environ) == before
    assert stock.variable.delay("COLOUR").get(timeout=30) == "red"


def test_a_pending_result_that_outlives_its_cluster_does_not_redial_it():
    with Cluster("tests.apps.stock"), Celery(set_as_current=False) as app:
        result = app.send_task("nobody.has.this")
        assert (consumer := result.backend.result_consumer)._pubsub
    assert consumer._pubsub is None


@pytest.mark.launch("stock", cards=["2GB", "4GB"], workers=0)
def test_a_workers_memory_is_on_its_own_card_until_it_stops(celery_setup):
    worker = celery_setup.start_worker(env={"CUDA_VISIBLE_DEVICES": "1"})
    pid = stock.hold.delay("3GB").get(timeout=30)
    assert [card.by_pid for card in celery_setup.cards] == [{}, {pid: 3 * GIB}]
    assert celery_setup.ready()
    worker.kill("SIGTERM")
    assert worker.wait() == 0
    assert celery_setup.cards[1].used == 0


@pytest.mark.slow
def test_a_worker_may_be_named_by_celerys_own_flag(shared):
    worker = shared.start_worker("-n", "celery@gpu-box-1")
    assert shared.app.control.ping(["celery@gpu-box-1"], timeout=30)
    assert worker.stop() == 0


def test_a_worker_that_cannot_start_raises_with_its_log(gpu_cluster):
    with pytest.raises(ProgramError, match=r"(?s)exited with status 2.*No such option"):
        gpu_cluster("tests.apps.stock").start_worker("--no-such-flag")


@pytest.mark.slow
def test_a_users_failing_test_shows_the_workers_log(tmp_path):
    (tmp_path / "shop.py").write_text("import celery; app = celery.Celery('shop')")
    (tmp_path / "test_shop.py").write_text(
        "def test_it(gpu_cluster):\n    assert not gpu_cluster('shop').start_worker().running"
    )
    done = run_pytest(tmp_path)
    assert done.returncode == 1
    assert "worker1@test ready." in done.stdout.partition("log of worker1@test")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent-death signal")
def test_servers_end_when_their_owner_is_killed(tmp_path):
    script = """
        import os, pathlib, sys
        from celery_gpu.testing import LocalRedis
        with LocalRedis(folder=pathlib.Path(sys.argv[1])) as server:
            print(server.pid, flush=True)
            os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script), tmp_path], capture_output=True)
    assert done.returncode == -signal.SIGKILL
    wait_until(lambda: gone(int(done.stdout)))


@pytest.mark.slow
def test_the_manuals_example_passes_as_written(tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/testing.md").read_text()
    _, app, test = re.findall(r"(?s)```python\n(.*?)```", manual)
    (tmp_path / "stand_ins.py").write_text(app)
    (tmp_path / "test_stand_ins.py").write_text(test)
    done = run_pytest(tmp_path)
    assert "1 passed" in done.stdout, done.stdout


def test_a_cluster_on_real_devices_has_no_simulated_cards():
    with Cluster("tests.apps.stock", cards=[]) as cluster:
        assert list(cluster.cards) == []
