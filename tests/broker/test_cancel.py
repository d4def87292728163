"""`celery_gpu.cancel` and `celery gpu cancel`, on each broker."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import chord, group, signals
from celery.exceptions import ChordError, TaskRevokedError

import celery_gpu
from celery_gpu import ConfigurationError, GpuError, NothingToCancel
from celery_gpu.client import cancel
from celery_gpu.client.plugin import plugin_for
from celery_gpu.testing import wait_until

from ..apps.journal import flag, folder, notes
from .support import waiting, words

only_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)


@pytest.fixture
def setup(start):
    return start(workers=0)


def test_each_filter_removes_only_its_tasks_and_the_rest_keep_their_order(setup):
    do, once, app = setup.tasks.do, setup.tasks.once, setup.app
    results = [(once if n % 3 else do).apply_async([n], project="keep") for n in range(30)]
    plain = [do.delay(f"plain{n}") for n in range(2)]
    others = [
        do.apply_async(project="Acme"),
        do.apply_async(project="acme", model="b", priority=9),
        do.apply_async(lane="realtime"),
        do.apply_async(model="b"),
        app.send_task("brokers.do", lane="interactive"),  # which has no model yet
    ]
    assert celery_gpu.cancel(app, project=" ACME", model="a") == 1
    assert celery_gpu.cancel(app, project=["acme", "nobody"]) == 1
    assert celery_gpu.cancel(app, lane="Realtime") == 1
    assert celery_gpu.cancel(app, model="B") == 1
    assert celery_gpu.cancel(app, lane="interactive", model="a", task=do) == 1
    assert celery_gpu.cancel(app, task="once") == 20
    assert {each.state for each in others} == {"REVOKED"}
    assert [each.state for each in results[:3] + plain] == ["PENDING", *["REVOKED"] * 2, *["PENDING"] * 2]
    wait_until(lambda: waiting(setup) == 12)
    claims = setup.hand().claim(12)
    assert [word for word in words(claims) if isinstance(word, int)] == list(range(0, 30, 3))
    assert [word for word in words(claims) if isinstance(word, str)] == ["plain0", "plain1"]
    assert not any("gpu_workers_lost" in claim.message.headers for claim in claims)


@pytest.mark.slow
def test_callers_chains_and_chords_are_released_and_running_tasks_go_on(start):
    setup = start("-Q", "batch,celery")
    do, ordinary = setup.tasks.do, setup.tasks.ordinary
    later = do.apply_async(["later"], project="acme", countdown=3600)
    retrying = do.apply_async(["retrying"], project="acme", countdown=3600)
    setup.app.backend.mark_as_retry(retrying.id, ValueError())
    soon = do.apply_async(["soon"], project="other", countdown=2)
    with setup.store() as store:
        wait_until(lambda: store.delayed() >= 2 and not waiting(setup))
    running = do.apply_async(["wait:go"], project="acme")
    wait_until(lambda: notes("run", word="wait:go"))
    chained = (do.s("first") | ordinary.s() | do.s()).apply_async(project="acme")
    joined = chord([do.s("part").set(project="acme"), do.s("kept")], ordinary.s())()
    fanned = (do.s("fan") | group(do.s(), ordinary.s())).apply_async(project="acme")
    revoked = []

    def on_revoked(request, **_):
        revoked.append(request.args[0])

    signals.task_revoked.connect(on_revoked)
    assert celery_gpu.cancel(setup.app, project="acme") == 5
    signals.task_revoked.disconnect(on_revoked)
    assert sorted(revoked) == ["fan", "first", "later", "part", "retrying"]
    flag("go").touch()
    for result in (later, retrying, chained):
        with pytest.raises(TaskRevokedError, match="cancelled"):
            result.get(timeout=30)
    wait_until(joined.ready)
    assert isinstance(joined.result, ChordError)
    assert [each.state for each in fanned.results] == ["REVOKED"] * 2
    assert [running.get(timeout=30), soon.get(timeout=30)] == ["a/wait:go", "a/soon"]
    assert sorted(entry["word"] for entry in notes("run")) == ["kept", "soon", "wait:go"]


@only_redis
def test_a_group_that_follows_a_chord_is_released(setup):
    do = setup.tasks.do
    for whole in (
        chord([do.s(), do.s()], do.s()) | group(do.s(), do.s()),
        chord([do.s() | do.s(), do.s() | do.s()], do.s()) | group(do.s(), do.s()),
        chord([do.s(), do.s()], do.s() | group(do.s(), do.s())),
    ):
        last = whole.delay()
        assert celery_gpu.cancel(setup.app, lane="batch") == 2
        assert [each.state for each in last.results] == ["REVOKED"] * 2


@pytest.mark.slow
def test_the_command_asks_first_and_says_when_nothing_matches(setup, broker):
    for _ in range(3):
        setup.tasks.do.apply_async(project="acme")
    unanswered = setup.celery("gpu", "cancel", "--project", "acme")
    assert unanswered.returncode == 1
    assert (
        f"Cancel {'up to ' * (broker.kind != 'redis')}3 waiting tasks with the project 'acme'?"
        in unanswered.stderr
    )
    missed = setup.celery("gpu", "cancel", "--project", "acme", "--task", "brokers.doo", "--yes")
    assert missed.returncode == 1
    assert "No waiting task has the project 'acme' and the task 'brokers.doo'" in missed.stderr
    assert "Did you mean 'brokers.do'?" in missed.stderr
    done = setup.celery("gpu", "cancel", "--project", "acme", "--yes")
    assert (done.returncode, done.stdout, done.stderr) == (0, "Cancelled 3 tasks.\n", "3 so far...\n")
    assert waiting(setup) == 0


@only_redis
def test_bad_filters_remove_nothing_and_ordinary_tasks_are_left_alone(setup):
    result = setup.tasks.do.apply_async(project="acme", chain=[7], chord="no signature", group_id="g")
    for queue in ("batch", "batch.emails"):
        setup.tasks.ordinary.apply_async(queue=queue)
    with setup.store() as store:
        store.link.call("LPUSH", "batch.a", "not a message")
    for filters, cause in [
        ({}, "Say which tasks"),
        ({"project": " "}, "project to cancel is empty"),
        ({"task": []}, "task to cancel is empty"),
        ({"lane": "bach"}, "Did you mean 'batch'"),
    ]:
        with pytest.raises(ConfigurationError, match=cause):
            celery_gpu.cancel(setup.app, **filters)
    with pytest.raises(NothingToCancel, match=r"no model 'tunned'\. Did you mean 'tuned'"):
        celery_gpu.cancel(setup.app, model="tunned")
    assert result.state == "PENDING"
    assert celery_gpu.cancel(setup.app, lane="batch") == 1
    assert [waiting(setup, queue) for queue in ("batch", "batch.emails", "batch.a")] == [1, 1, 1]


def test_a_backend_that_fails_loses_no_task(setup, monkeypatch):
    def refuse(*_):
        raise ConnectionError("refused")

    results = [setup.tasks.do.apply_async([n], project="acme") for n in range(6)]
    with monkeypatch.context() as patch:
        patch.setattr(cancel, "mark_revoked", refuse)
        with pytest.raises(GpuError, match="backend failed after 0 tasks were cancelled: refused"):
            celery_gpu.cancel(setup.app, project="acme")
    wait_until(lambda: waiting(setup) == 6)
    assert celery_gpu.cancel(setup.app, project="acme") == 6
    assert {each.state for each in results} == {"REVOKED"}


@only_redis
def test_a_full_redis_refuses_a_projects_tasks_and_lets_them_be_cancelled(setup):
    for _ in range(20):
        setup.tasks.do.apply_async(project="acme")
    with setup.store() as store:
        store.link.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(Exception, match="maxmemory"):
        setup.tasks.do.apply_async(project="acme", retry=False)
    hand = setup.hand()
    hand.intake.release(hand.claim(2))
    hand.close()
    assert celery_gpu.cancel(setup.app, project="acme") == 20


@pytest.mark.parametrize("cancelled", [7, 6], ids=["every part", "all but one"])
def test_a_chord_fails_once_its_last_part_has_ended(setup, cancelled):
    do = setup.tasks.do
    parts = [do.s(n).set(project="acme" if n < cancelled else "other") for n in range(7)]
    joined = [chord([each.clone() for each in parts], setup.tasks.ordinary.s())() for _ in range(2)]
    assert celery_gpu.cancel(setup.app, project="acme") == 2 * cancelled
    if cancelled < 7:
        assert [each.state for each in joined] == ["PENDING"] * 2
        assert celery_gpu.cancel(setup.app, project="other") == 2
    assert [type(each.result) for each in joined] == [ChordError] * 2


def test_a_variant_with_a_space_is_cancelled_and_its_namesake_without_one_stays(setup):
    (folder() / "tunes").mkdir()
    for name in ("oil painting", "oilpainting"):
        (folder() / "tunes" / name).touch()
    results = [setup.tasks.do.apply_async(model=f"tuned:{name}") for name in ("oil painting", "oilpainting")]
    assert celery_gpu.cancel(setup.app, model="Tuned : Oil painting") == 1
    assert [each.state for each in results] == ["REVOKED", "PENDING"]


def test_the_later_steps_of_a_task_that_stores_no_result_are_released(setup):
    do = setup.tasks.do
    result = (do.s().set(ignore_result=True) | do.s()).delay()
    assert celery_gpu.cancel(setup.app, model="a") == 1
    assert result.state == "REVOKED"


@only_redis
def test_two_cancels_at_once_leave_nothing(setup):
    for _ in range(200):
        setup.tasks.do.delay(), setup.tasks.once.delay()
    with ThreadPoolExecutor() as pool:
        counts = pool.map(lambda name: celery_gpu.cancel(setup.app, task=name), ["do", "once"])
    assert (list(counts), waiting(setup)) == ([200, 200], 0)


@only_redis
def test_tasks_that_an_interrupted_cancel_has_marked_do_not_run(setup):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    result = setup.tasks.do.delay("cancelled")
    plugin = plugin_for(setup.app)
    with setup.store() as store, pytest.raises(KeyboardInterrupt):
        cancel.Cancellation(plugin, store, model="a").run(interrupt)
    setup.start_worker()
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"
    assert (result.state, [each["word"] for each in notes("run")]) == ("REVOKED", ["hi"])
