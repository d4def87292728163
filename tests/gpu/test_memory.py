import random

import psutil
import pytest

import celery_gpu
from celery_gpu.errors import OutOfMemory
from celery_gpu.testing import wait_until

from ..support import all_of, residents

TIMEOUT = 40


def expected(tasks, name, seed):
    # Cards may multiply with fewer digits than the CPU does.
    return pytest.approx(tasks.forward(name, tasks.random_layer(name), seed), abs=0.02)


def test_a_runner_sees_exactly_its_card_and_the_worker_holds_no_context(start, card):
    tasks = start().tasks
    assert card.empty
    seen = tasks.look.delay().get(TIMEOUT)
    assert seen == {"uuids": [card.device.uuid], "device": card.device.target}


def test_the_driver_gets_memory_back_after_an_eviction(start, card):
    tasks = start().tasks
    large = tasks.answer.apply_async([0], model="large").get(TIMEOUT)
    assert card.used_mib >= tasks.mib(0.7)

    tasks.answer.apply_async([0], model="brief").get(TIMEOUT)
    assert tasks.mib(0.35) <= card.used_mib < tasks.mib(0.7)
    wait_until(lambda: not psutil.pid_exists(large["pid"]), 10, "the evicted runner to end")

    card.wait_until_empty()  # once brief's keep_alive has passed


def test_models_of_twice_the_cards_size_answer_rightly_and_never_run_out_of_memory(start, errors):
    tasks = start().tasks
    rng, runners = random.Random(1), set()
    assert sum(tasks.MIXED.values()) == pytest.approx(2)
    for _ in range(2):  # the second round needs the evicted models again
        calls = [(name, rng.randrange(1000)) for name in rng.sample([*tasks.MIXED] * 4, 4 * len(tasks.MIXED))]
        sent = [
            tasks.answer.apply_async([seed], model=name, lane=rng.choice(["interactive", "batch", "batch"]))
            for name, seed in calls
        ]
        for (name, seed), result in zip(calls, sent, strict=True):
            answer = result.get(TIMEOUT)
            assert answer["values"] == expected(tasks, name, seed), name
            runners.add(answer["pid"])
    assert errors.read_text() == ""
    assert len(runners) > len(tasks.MIXED)


def test_a_task_that_runs_out_of_memory_gets_the_card_to_itself_and_it_happens_once(start, errors):
    tasks = start().tasks
    for _ in range(2):
        tasks.answer.apply_async([0], model="large").get(TIMEOUT)
        assert tasks.overreach.delay(0.5).get(TIMEOUT) == expected(tasks, "scratch", 0)
        assert errors.read_text().count("out of memory") == 1


def test_a_batch_that_runs_out_of_memory_is_halved(start, errors):
    tasks = start().tasks
    sent = [tasks.overreach_together.delay(seed) for seed in range(4)]
    assert [result.get(TIMEOUT) for result in sent] == [expected(tasks, "scratch", seed) for seed in range(4)]
    assert errors.read_text().count("out of memory") == 1


def test_an_out_of_memory_error_inside_a_batch_fails_only_the_item_that_cannot_fit(start, errors):
    setup = start()
    shares = [0, 0, 0.3, 0, 0, 0, 1.5, 0]
    values = all_of([setup.tasks.attend.delay(share) for share in shares])
    assert type(values.pop(6)) is OutOfMemory
    assert values == [1.0] * 7
    assert "out of memory" in errors.read_text()
    assert celery_gpu.status(setup.app, 10)["workers"][0]["counts"]["crashes"] == 0


def test_the_allocators_cache_after_an_outlier_input_costs_no_other_model_an_error(
    start, card, errors, report
):
    setup, lines = start(), []
    tasks = setup.tasks

    def look(when):
        in_use, held = tasks.allocator.delay().get(TIMEOUT)
        reserved = residents(setup)["small"]["reserved"] >> 20
        lines.append(
            f"{when:24} {in_use:6} MiB in use, {held:6} held by PyTorch, {card.used_mib:6} by the driver's "
            f"count, {reserved:6} reserved"
        )
        return max(held, reserved)

    tasks.answer.delay(0).get(TIMEOUT)
    before = look("before")
    assert tasks.attend.apply_async([0.4]).get(TIMEOUT) == 1.0
    after = look("after the outlier")
    assert tasks.answer.apply_async([2], model="large").get(TIMEOUT)["values"] == expected(tasks, "large", 2)
    look("after another model")
    report("An input that takes 40% of the card for a moment", lines)
    assert after <= 1.1 * before + 256
    assert errors.read_text() == ""


def test_a_task_too_big_for_the_card_fails_and_the_next_one_works(start):
    tasks = start().tasks
    with pytest.raises(OutOfMemory):
        tasks.overreach.delay(1.5).get(TIMEOUT)
    assert tasks.answer.delay(1).get(TIMEOUT)["values"] == expected(tasks, "small", 1)


def test_a_device_side_assert_fails_only_its_own_task(start, errors):
    tasks = start().tasks
    before = tasks.answer.delay(1).get(TIMEOUT)
    bad, after = tasks.index_out_of_range.delay(), [tasks.answer.delay(seed) for seed in range(3)]
    with pytest.raises(Exception, match="device-side assert"):
        bad.get(TIMEOUT)
    for seed, result in enumerate(after):
        assert result.get(TIMEOUT)["values"] == expected(tasks, "small", seed)
    assert after[-1].get()["pid"] != before["pid"]
    assert len(errors.read_text().splitlines()) == 1, "the task ran again, or another met its spoilt context"


def test_a_device_side_assert_in_a_batch_fails_only_its_own_item(start):
    tasks = start().tasks
    values = all_of([tasks.index_together.delay(row) for row in (0, 10**6, 0, 0)])
    assert "device-side assert" in str(values.pop(1))
    assert values == [1, 1, 1]


def test_a_task_that_retries_after_a_device_side_assert_gets_a_working_context(start, errors):
    assert start().tasks.index_and_retry.delay().get(TIMEOUT) == 1
    assert len(errors.read_text().splitlines()) == 1


def test_nothing_holds_memory_after_the_worker_is_killed(start, card, tmp_path):
    setup = start()
    tasks, worker = setup.tasks, setup.worker
    tasks.answer.apply_async([0], model="large").get(TIMEOUT)
    tasks.spin.delay(str(tmp_path / "started"))
    worker.wait_for((tmp_path / "started").exists, "starting the task", TIMEOUT)
    assert card.used_mib >= tasks.mib(0.7)

    worker.kill()
    card.wait_until_empty()
    wait_until(lambda: not worker.descendants(), 10, "the worker's processes to end")


def test_a_reused_runner_gives_its_models_memory_back_and_answers_rightly(start, card, errors, report):
    setup, pids, used = start(), set(), []
    tasks = setup.tasks
    for seed, model in enumerate(("linear-kept", "attention-kept") * 3):
        answer = tasks.answer.apply_async([seed], model=model).get(TIMEOUT)
        assert answer["values"] == expected(tasks, model, seed)
        pids.add(answer["pid"])
        used.append(card.used_mib)
    report("MiB in use after each swap in one runner", [" ".join(map(str, used))])
    assert (len(pids), errors.read_text()) == (1, "")
    assert used[-1] <= used[1] + 64
