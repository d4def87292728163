import json
import signal
import subprocess

import pytest

import celery_gpu
from celery_gpu.testing import wait_until
from celery_gpu.units import GIB, MIB

from ..apps.journal import flag, notes
from ..support import all_of, dead_letters, get, started, store
from .support import gpu, gpu_json, resident, steer, why, worker_status


def test_the_snapshot_shows_models_reservations_and_reasons(setup):
    get(setup.tasks.work.apply_async(kwargs={"seconds": 0.05}, model="left"))
    wait_until(lambda: resident(setup)["left"]["state"] == "idle")  # the run's report follows its result
    setup.cards[0].set_utilization(37)
    with celery_gpu.reserve(vram="2GB", label="notebook"):
        setup.tasks.work.apply_async(model="most")
        wait_until(lambda: worker_status(setup)["devices"][0]["waiters"])
        snapshot, text = gpu_json("status", "-t", "20"), gpu("status", "-t", "20")
    [worker], [queue] = snapshot["workers"], snapshot["queues"]
    [device] = worker["devices"]
    assert (worker["state"], worker["labels"], device["utilization"]) == ("online", ["zone=eu"], 37)
    assert [each["label"] for each in device["reservations"]] == ["notebook"]
    assert [(each["label"], each["size"]) for each in device["waiters"]] == [("most", 7 * GIB)]
    assert worker["activity"]["series"]
    assert (queue["name"], queue["depth"], queue["oldest_wait"] > 0) == ("batch.most", 1, True)
    assert "notebook" in queue["reasons"][0]
    known = {each["name"]: each for each in worker["models"]}
    assert (known["left"]["declared"], known["left"]["measured"]) == (3 * GIB, 3 * GIB)
    assert known["left"]["run_seconds"]["commands.work"] >= 0.05
    assert known["left"]["load_seconds"] > 0
    assert "it needs 100 GiB" in known["vast"]["refusal"]
    for part in ("37% busy", "zone=eu", "reserved by process", "for memory"):
        assert part in text


def test_why_follows_a_task_from_its_load_to_its_end(setup):
    flag("slow-left").touch()
    result = setup.tasks.work.apply_async(["go"], model="left", project="search")
    wait_until(lambda: notes("loading", model="left"))
    found = why(setup, result)
    assert (found["state"], found["device"], found["project"]) == ("loading", "GPU 0", "search")
    flag("load-left").touch()
    started("go")
    assert "running on GPU 0 of worker1@test" in gpu("why", f" {result.id.upper()} ", "-t", "20")
    behind = setup.tasks.work.apply_async(model="left")
    for each, state in ((result, "running"), (behind, "queued")):
        found = celery_gpu.why(setup.app, each.id[:8].upper(), 20)
        assert (found["id"], found["state"]) == (each.id, state)
    flag("go").touch()
    get(result), get(behind)
    wait_until(lambda: why(setup, result)["state"] == "finished")
    assert why(setup, result)["outcome"] == "SUCCESS"


def test_why_gives_a_place_and_a_start_from_measured_times(setup):
    def send(model, count):
        return [setup.tasks.work.apply_async(kwargs={"seconds": 0.3}, model=model) for _ in range(count)]

    def forecast(result):
        """There is none while a task is overdue, and one claim can come between its depth and its place."""
        found = why(setup, result)
        return found["expected_start"] is not None and found["place"] == found["depth"] and found

    def run_seconds():
        [row] = gpu_json("models", "right", "-t", "20")
        return row["run_seconds"].get("commands.work")

    def measured():
        """One late task can move the mean by more than the tolerance."""
        before, found = run_seconds(), forecast(results[-1])
        return before and found and run_seconds() == pytest.approx(before, rel=0.05) and (found, before)

    all_of(send("most", 1) + send("right", 1))
    results, blocked = send("right", 100), send("most", 1)
    found, seconds = wait_until(measured)
    assert (found["state"], found["queue"], found["place"]) == ("queued", "batch.right", found["depth"])
    assert found["expected_start"] == pytest.approx(found["place"] * seconds, rel=0.2)
    assert f"{found['place'] - 1} tasks are ahead of it in batch.right." in found["summary"]
    assert "on GPU 0" in found["workers"][0]["reason"]
    # It is first in its own queue, but its memory is held by a model with work to do.
    assert wait_until(lambda: forecast(blocked[0]))["expected_start"] > 15


def test_why_says_when_no_worker_can_ever_take_a_task(setup):
    result = setup.tasks.work.apply_async(model="vast")
    assert (why(setup, result)["never"], why(setup, result)["expected_start"]) == (True, None)
    text = gpu("why", result.id, "-t", "20")
    assert "None of the running workers can ever take it" in text
    assert "it needs 100 GiB, and GPU 0's budget is 8 GiB" in text
    assert "vast can't run on worker1@test" in gpu("models", "-t", "20")


def test_why_finds_scheduled_and_dead_tasks_and_admits_what_it_cannot_find(setup):
    later = setup.tasks.work.apply_async(countdown=3600, task_id='odd [id]* "é"')
    wait_until(lambda: why(setup, later)["state"] == "scheduled")
    assert why(setup, later)["expected_start"] == pytest.approx(3600, abs=60)
    flag("broken-fleeting").touch()
    doomed = setup.tasks.work.apply_async(["x" * MIB], model="fleeting")
    dead_letters(setup, 1)
    assert why(setup, doomed)["state"] == "dead"
    [letter] = celery_gpu.status(setup.app, 20)["newest_dead_letters"]
    assert (letter["id"], "no weights" in letter["reason"]) == (doomed.id, True)
    with store(setup) as broker:
        assert broker.peek.letter(doomed.id).message == ""
    assert gpu_json("why", "no-such-id", "-t", "20")["state"] == "unknown"


def test_queues_lists_tasks_in_the_order_in_which_they_will_run(setup):
    steer("drain")
    sent = [setup.tasks.work.apply_async(project="a\x1b[2Jb", priority=5) for _ in range(7)]
    sent.insert(0, setup.tasks.work.delay())
    setup.tasks.work.apply_async(lane="realtime")
    [queue] = gpu_json("queues", "Batch", "--tasks", "--limit", "6", "-t", "20")
    assert [each["id"] for each in queue["tasks"]] == [each.id for each in sent[:6]]
    assert [why(setup, each)["place"] for each in sent] == list(range(1, 9))
    text = gpu("queues", "--tasks", "--limit", "6", "-t", "20")
    assert r"commands.work (a\x1b[2Jb)" in text
    assert "and 2 more" in text
    assert "Did you mean 'batch'?" in gpu("queues", "bach", status=1)


def test_a_task_is_found_anywhere_in_a_deep_queue_and_nothing_changes(setup):
    steer("drain")
    first = setup.tasks.work.delay()
    with store(setup) as broker:
        call = broker.link.call
        [message] = call("LRANGE", "batch.tiny", 0, -1)
        # Each of these names the first as its root, as the later steps of a canvas do.
        own_id = b'"id": "%b"' % first.id.encode()
        call(
            "LPUSH",
            "batch.tiny",
            b"junk",
            *(message.replace(own_id, b'"id": "n%d"' % n) for n in range(3, 6001)),
        )
        before = call("LRANGE", "batch.tiny", 0, -1)
        for task_id, place in {first.id: 1, "n30": 30, "n1001": 1001, "n3000": 3000, "n6000": 6000}.items():
            assert celery_gpu.why(setup.app, task_id, 20)["place"] == place
        assert call("LRANGE", "batch.tiny", 0, -1) == before
    assert "(not a task)" in gpu("queues", "--tasks", "-t", "20")


def test_the_output_file_is_always_whole_and_follows_changes(setup, tmp_path):
    path = tmp_path / "gpu.json"
    command = setup.command("gpu", "status", "--output", str(path), "--interval", "10ms")
    with subprocess.Popen(command, env=setup.environ()) as process:
        try:
            wait_until(path.exists, 30)
            setup.tasks.work.apply_async(model="vast")
            wait_until(lambda: json.loads(path.read_text())["queues"], 30)
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, list(tmp_path.iterdir())) == (0, [path])
    assert "can't be written" in gpu("status", "--output", str(tmp_path / "no" / "gpu.json"), status=1)
