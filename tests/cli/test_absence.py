"""With no worker, a silent or a dead one, or no broker."""

import json
import subprocess
import time

import pytest

import celery_gpu
from celery_gpu.client.plugin import plugin_for
from celery_gpu.local.process import free_port
from celery_gpu.monitoring import explain
from celery_gpu.monitoring.snapshot import describe_silence, take_snapshot
from celery_gpu.testing import wait_until

from ..apps.journal import flag
from ..broker.conftest import empty
from ..support import all_of, get, started, store
from .support import APP, LANES, gpu, gpu_json, why

COMMANDS = (
    "status,why x,models,queues --tasks,load left,unload left,pin left,unpin left,drain,resume,budget 4GB,"
    "doctor,submit work"
)


def test_every_command_answers_without_workers_and_fails_plainly_without_a_broker(launch):
    setup = launch(APP, workers=0)
    result = setup.tasks.work.delay()
    assert "No GPU worker is running. Start one with -Q batch." in gpu("why", result.id)
    for command in COMMANDS.split(","):
        assert gpu(*command.split()).strip()
        gpu_json(*command.split())
    assert [row["declared"] for row in gpu_json("models", "most")] == [7 * 2**30]
    del result
    setup.redis.stop()
    for command in COMMANDS.split(","):
        assert "is unavailable" in gpu(*command.split(), status=1)


@pytest.mark.slow
def test_the_doctor_finds_faults_and_says_how_to_fix_them(launch):
    setup = launch(APP, workers=0, redis_options=["--maxmemory-policy", "allkeys-lru"])
    setup.tasks.work.apply_async(lane="realtime", ignore_result=True)
    (setup.folder / "file").touch()
    env = {
        "COMMANDS_SERVER": f"http://127.0.0.1:{free_port()}",
        "CELERY_RESULT_BACKEND": f"redis://127.0.0.1:{free_port()}",
        "CELERY_GPU_LEDGER_DIR": str(setup.folder / "file" / "ledger"),
    }
    done = setup.celery("gpu", "doctor", "--json", "--vram-budget", "4GB", env=env)
    assert done.returncode == 0, done.stderr
    found = [" | ".join(each.values()) for each in json.loads(done.stdout)]
    for start, fix in {
        "driver | ok | GPU 0": "",
        "ledger | problem": "Set gpu_ledger_dir",
        "broker | warning | Its maxmemory-policy is allkeys-lru": "noeviction",
        "broker | warning | If it crashes": "appendonly yes",
        "lanes | problem | No worker takes realtime.tiny": "-Q realtime",
        "backend | problem": "correct result_backend",
        "servers | problem | chat": "correct url=",
        "servers | problem | 'no-such-server' is missing": "program=",
        "models | warning | most needs 7 GiB": "Raise the budget",
        "servers | problem | coder needs ./missing.gguf": "correct its path",
    }.items():
        assert any(line.startswith(start) and fix in line for line in found), (start, found)
    strict = setup.celery("gpu", "doctor", "--strict")
    assert (strict.returncode, "1 problem" in strict.stdout + strict.stderr) == (1, True), strict.stdout


def test_a_solo_worker_with_an_ordinary_task_is_shown_as_busy(launch):
    setup = launch(APP, *LANES, "-P", "solo")
    running = setup.tasks.work.delay("go")
    started("go")
    result = setup.tasks.ordinary.delay("free")
    started("free")
    [worker] = celery_gpu.status(setup.app, 0.1)["workers"]
    assert (worker["state"], worker["answering"]) == ("online", False)
    assert "-P solo" in gpu("status", "-t", "0.1")
    found = celery_gpu.why(setup.app, running.id, 0.1)
    assert (found["state"], found["worker"]) == ("claimed", "worker1@test")
    assert "it will still do this" in gpu("drain", "-t", "0.1", status=1)
    flag("free").touch()
    flag("go").touch()
    all_of([result, running])
    wait_until(lambda: celery_gpu.status(setup.app, 20)["workers"][0]["drained"])


@pytest.mark.slow
def test_watching_goes_on_through_an_outage_that_begins_while_it_waits_for_a_worker(launch):
    setup = launch(APP, "-Q", "batch", env={"CELERY_GPU_LEASE": "600"})
    wait_until(lambda: celery_gpu.status(setup.app, 20)["workers"])
    setup.workers[0].kill()
    command = setup.command("gpu", "status", "--watch", "--json", "--interval", "1ms", "--timeout", "0.5")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=setup.environ(), **pipes) as process:
        try:
            assert json.loads(process.stdout.readline())["workers"]
            with store(setup) as broker:
                wait_until(lambda: b"cmd=brpop" in broker.link.call("CLIENT", "LIST"))
            setup.redis.stop()
            assert "is unavailable" in process.stderr.readline()
            back_at = time.time()
            setup.redis.start()
            assert any(json.loads(line)["at"] > back_at for line in process.stdout)
        finally:
            process.kill()


@pytest.fixture(params=["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)])
def broker_env(request):
    if request.param == "redis":
        return {}
    empty(server := request.getfixturevalue("rabbitmq"))
    return {"CELERY_BROKER_URL": server.url}


def snapshot_of_both(setup):
    """Under a short lease, a worker that is held up for a moment is missing from one."""

    def complete():
        snapshot = take_snapshot(plugin_for(setup.app), 20)
        return [each["answering"] for each in snapshot["workers"]] == [True, True] and snapshot

    return wait_until(complete)


@pytest.mark.slow
def test_a_killed_worker_turns_stale_then_offline_and_a_stopped_one_goes(launch, broker_env, monkeypatch):
    setup = launch(APP, "-Q", "batch", workers=2, env={"CELERY_GPU_LEASE": "2", **broker_env})
    plugin = plugin_for(setup.app)
    snapshot = snapshot_of_both(setup)
    setup.workers[1].stop()
    setup.workers[0].kill()
    wait_until(lambda: not celery_gpu.status(setup.app, 0.05)["workers"])
    seen = []
    for limit in ("", "STALE_AFTER", "OFFLINE_AFTER", "_FORGET_AFTER"):
        if limit:
            monkeypatch.setattr(f"celery_gpu.monitoring.snapshot.{limit}", 0)
        snapshot = take_snapshot(plugin, 0.05, snapshot)
        seen.append([(each["hostname"], each["state"], len(each["devices"])) for each in snapshot["workers"]])
    name = "worker1@test"
    assert seen == [[(name, "online", 1)], [(name, "stale", 1)], [(name, "offline", 0)], []]


@pytest.mark.slow
def test_the_time_in_which_nobody_looked_is_not_taken_for_a_workers_silence(launch, broker_env):
    setup = launch(APP, "-Q", "batch", workers=2, env={"CELERY_GPU_LEASE": "1", **broker_env})
    before = snapshot_of_both(setup)
    for worker in before["workers"]:
        worker["last_heard"] -= 900
    for left, worker in zip((1, 0), setup.workers, strict=True):  # the second takes over the first's lease
        worker.kill()
        wait_until(lambda left=left: len(celery_gpu.status(setup.app, 0.05)["workers"]) == left)
        if left and not broker_env:
            with store(setup) as broker:
                wait_until(lambda: before["workers"][0]["id"] not in broker.peek.silences())
    after = take_snapshot(plugin_for(setup.app), 0.05, before)
    told = [describe_silence(each, after["at"]) for each in after["workers"]]
    if broker_env:  # RabbitMQ keeps no trace of when a worker went
        assert told == ["The worker has gone, at some time in the last 15 min."] * 2
    else:
        assert [after["at"] - each["last_heard"] < 100 for each in after["workers"]] == [True, True]
        assert "was last heard" in told[0]


@pytest.mark.slow
def test_on_rabbitmq_waiting_tasks_are_left_alone_and_said_to_be_unknown(launch, rabbitmq):
    empty(rabbitmq)
    setup = launch(APP, "-Q", "batch", env={"CELERY_BROKER_URL": rabbitmq.url})
    flag("broken-fleeting").touch()
    dead = setup.tasks.work.apply_async(model="fleeting")
    wait_until(lambda: celery_gpu.status(setup.app, 20)["newest_dead_letters"])
    running = setup.tasks.work.delay("go")
    started("go")
    waiting = setup.tasks.work.delay()
    assert [why(setup, each)["state"] for each in (dead, running, waiting)] == ["dead", "running", "unknown"]
    assert "RabbitMQ can't show a waiting message" in why(setup, waiting)["summary"]
    [queue] = gpu_json("queues", "--tasks", "-t", "20")
    assert (queue["depth"], queue["oldest_wait"], queue["tasks"]) == (1, None, None)
    assert "can't be listed" in gpu("queues", "--tasks", "-t", "20")
    flag("go").touch()
    get(waiting)
    assert "left is loaded on GPU 0" in gpu("load", "left", "--wait", "-t", "20")
    with store(setup) as broker:
        assert broker.count_dead_letters() == 1


def test_a_search_of_long_queues_is_cut_short_unless_it_is_thorough(launch, monkeypatch):
    setup = launch(APP, workers=0)
    sent = [setup.tasks.work.apply_async(ignore_result=True) for _ in range(3)]
    monkeypatch.setattr(explain, "_SEARCH_FOR", -1)
    assert why(setup, sent[1])["place"] == 2
    monkeypatch.setattr(explain, "_ALWAYS_SEARCHED", 2)
    found = why(setup, sent[1])
    assert found["state"] == "unknown"
    assert "among the 3 of 3 queued tasks that were not read" in found["summary"]
    assert gpu_json("why", sent[1].id, "--thorough")["place"] == 2
