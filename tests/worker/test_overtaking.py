"""News between a worker and its runners that comes late, or out of order."""

import contextlib
import fcntl
import os
import signal

import psutil
import pytest
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError

from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import all_of, get, is_alive, started

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def state_of(setup, result):
    [tasks] = setup.app.control.inspect(limit=1, timeout=30).query_task(result.id).values()
    return tasks and tasks[result.id][0]


def test_a_runner_that_dies_just_after_its_load_costs_no_task(launch):
    setup = launch("overtaking")
    results = [setup.tasks.alone.delay(word) for word in "abcde"]
    [loading] = wait_until(lambda: notes("loading"))
    worker = psutil.Process(loading["pid"]).parent().ppid()
    with contextlib.ExitStack() as locks:
        for path in setup.ledger_dir.glob("*/lock"):
            fcntl.flock(locks.enter_context(path.open()), fcntl.LOCK_EX)
        flag("load").touch()
        wait_until(
            lambda: notes("loaded") and psutil.Process(loading["pid"]).status() == psutil.STATUS_SLEEPING
        )
        with frozen(worker):
            os.kill(loading["pid"], signal.SIGKILL)
            wait_until(lambda: not is_alive(loading["pid"]))
            locks.close()
    assert all_of(results) == list("abcde")


def test_a_soft_time_limit_strikes_only_its_own_task_though_the_fork_server_is_late(launch):
    setup = launch("overtaking")
    flag("load").touch()
    get(setup.tasks.alone.delay())
    with frozen(psutil.Process(started("hi")["pid"]).ppid()):
        limited = setup.tasks.alone.apply_async(["wait:never"], soft_time_limit=0.1)
        with pytest.raises(SoftTimeLimitExceeded):
            get(limited)
        later = setup.tasks.alone.delay("wait:go")
        started("wait:go")
    flag("go").touch()
    assert get(later) == "wait:go"


def test_a_revoke_that_overtakes_its_call_stops_it_and_spares_the_other_thread(launch):
    setup = launch("overtaking")
    os.mkfifo(flag("fifo"))
    neighbour = setup.tasks.beside.delay("gil:go")
    wait_until(lambda: notes("holding"))
    revoked = setup.tasks.beside.delay("wait:never")
    wait_until(lambda: state_of(setup, revoked) == "active")
    setup.app.control.revoke(revoked.id, terminate=True, reply=True, limit=1, timeout=30)
    flag("fifo").write_text("!")
    with pytest.raises(TaskRevokedError):
        get(revoked)
    flag("go").touch()
    assert (get(neighbour), len(notes("run", word="gil:go"))) == ("gil:go", 1)


def test_a_retry_that_begins_before_its_first_attempt_has_ended_can_be_terminated(launch):
    setup = launch("overtaking")
    result = setup.tasks.beside.delay("retry:never")
    started("retry:never", 2)
    flag("retried").touch()
    wait_until(lambda: len(*setup.app.control.inspect(limit=1, timeout=30).active().values()) == 1)
    assert state_of(setup, result) == "active"
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        get(result)
