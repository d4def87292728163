"""Workers of two releases, restarts, and node names that are not unique."""

import json

import pytest
from celery import Celery, group
from celery.exceptions import NotRegistered, TaskRevokedError

import celery_gpu
from celery_gpu.broker import revokes
from celery_gpu.core import headers
from celery_gpu.testing import wait_until
from celery_gpu.worker.io.revokes import Revokes

from ..apps.journal import flag, notes
from .support import nothing_is_left, runs, waiting

slow = pytest.mark.slow
one_queue_type = pytest.mark.parametrize(
    "broker", ["redis", pytest.param("classic", marks=slow)], indirect=True
)
OLD = {"OLD_RELEASE": "1"}


@pytest.mark.parametrize("copies", ["0", pytest.param("1", marks=slow)], ids=["any", "one copy"])
@pytest.mark.slow
def test_an_old_worker_leaves_a_new_task_to_a_worker_that_starts_later(start, broker, copies):
    setup = start(workers=0, lease=3, env={"MAX_COPIES": copies})
    old = setup.start_worker(env=OLD)
    words = ["first", "retry", *map(str, range(8))]
    results = [setup.tasks.added.delay(word) for word in words]
    bare = setup.app.send_task("brokers.added", ["bare"], queue="batch", task_type=setup.tasks.ordinary)
    assert setup.tasks.do.delay().get(timeout=30) == "a/hi"  # from behind them
    wait_until(lambda: waiting(setup, "batch.~brokers.added~a") == len(words))
    wait_until(lambda: waiting(setup, "batch.~brokers.added~"))
    assert "No worker that takes from batch.a has the task brokers.added" in str(celery_gpu.status(setup.app))
    if broker.kind == "redis":
        assert celery_gpu.why(setup.app, results[0].id)["workers"] == [
            {"hostname": "worker1@test", "takes": False, "reason": "It has no GPU task named brokers.added."}
        ]

    setup.start_worker()
    words += ["bare", "later"]
    results += [bare, setup.tasks.added.delay("later")]
    assert [each.get(timeout=30) for each in results] == [f"a/{word}" for word in words]
    if broker.kind == "redis":  # where a task that is given back keeps its place
        assert [each["word"] for each in notes("done") if each["word"].isdigit()] == words[2:10]
    assert nothing_is_left(setup)
    assert old.log.count("This worker has no GPU task named") == 2


@one_queue_type
@pytest.mark.slow
def test_an_old_worker_sends_a_later_step_that_it_lacks_to_its_lane(start):
    setup = start(workers=0)
    setup.start_worker(env=OLD)
    do, added, ordinary = setup.tasks.do, setup.tasks.added, setup.tasks.ordinary
    linked, errback = added.si("link"), setup.tasks.added_errback.s()
    results = [
        (do.s() | added.si("chain")).delay(),
        (group(do.s(), do.s()) | added.si("chord")).delay(),
        (ordinary.s() | added.si("ordinary")).delay(),
        linked.freeze(),
        errback.freeze(),
    ]
    do.apply_async(link=linked)
    do.apply_async(["fail"], link_error=errback)
    wait_until(lambda: waiting(setup, "batch.~brokers.added~a") == 4)
    wait_until(lambda: waiting(setup, "batch.~brokers.added_errback~a"))
    setup.start_worker()
    assert [each.get(timeout=30) for each in results] == [
        "a/chain",
        "a/chord",
        "a/ordinary",
        "a/link",
        "ValueError",
    ]


@one_queue_type
@pytest.mark.slow
def test_a_task_fails_when_no_worker_has_it_but_not_while_one_that_has_it_is_busy(start):
    setup = start(workers=0, lease=2, env={"CELERY_GPU_UNKNOWN_TASK_WAIT": "1s"})
    setup.wait_until_ready(setup.start_worker(env=OLD, wait=False), setup.start_worker(wait=False))
    setup.tasks.added.delay("wait:go")
    wait_until(lambda: runs("wait:go"))
    known = setup.tasks.added.delay()
    unknown = [setup.app.send_task("nobody é", queue=queue) for queue in ("batch.a", "batch")]
    for result in unknown:
        with pytest.raises(NotRegistered):
            result.get(timeout=30)
    flag("go").touch()
    assert known.get(timeout=30) == "a/hi"
    with setup.store() as store:
        wait_until(lambda: sorted(each.queue for each in store.dead_letters()) == ["batch", "batch.a"])


@one_queue_type
@pytest.mark.slow
def test_revokes_outlast_every_worker(start, broker):
    setup = start("-Q", "realtime")
    do, control = setup.tasks.do, setup.app.control
    unaided, unheard = do.delay("unaided"), do.delay("unheard")
    stamped = do.s("stamped").stamp(tenant="acme").delay()
    with Celery(set_as_current=False) as stock:
        assert stock.control.revoke(unaided.id, reply=True, limit=1, timeout=30)
    assert setup.worker.stop() == 0
    unheard.revoke()
    control.revoke_by_stamped_headers({"tenant": "acme"})
    setup.start_worker()
    assert do.s("new work").stamp(tenant="acme").delay().get(timeout=30) == "a/new work"
    for result in (unaided, unheard, stamped):
        with pytest.raises(TaskRevokedError):
            result.get(timeout=30)

    # One that Celery's own consumer misses, as when it is reconnecting.
    control.revoke("missed", destination=["nobody@test"])
    assert do.delay("between").get(timeout=30) == "a/between"
    missed = do.apply_async(task_id="missed")
    with pytest.raises(TaskRevokedError):
        missed.get(timeout=30)
    assert [each["word"] for each in notes("run")] == ["new work", "between"]


def test_a_stamp_covers_what_follows_from_a_task_sent_before_its_revoke():
    known = Revokes(kept_for=1e10)
    known.learn([json.dumps(revokes.Revoked(at=1e9, ids=[], stamps={"job": ["j"]})).encode()])
    step = {"id": "a", headers.SENT_AT: 1e9 + 1}
    assert not known.cover(step, {"job": "j"})
    assert known.cover({**step, headers.BEGAN_AT: 1e9 - 1}, {"job": "j"})


@pytest.mark.parametrize(
    ("hours_later", "fields", "revoked"),
    [
        (-1, {}, True),
        (1, {}, True),
        (4, {}, False),
        (4, {"parent_id": "an ordinary task"}, True),
        (4, {"parent_id": "p", headers.BEGAN_AT: 1e9 - 1}, True),
        (5, {"parent_id": "p", headers.BEGAN_AT: 1e9 + 4 * 3600}, False),
    ],
)
def test_an_old_revoke_spares_new_work_that_uses_its_id_again(hours_later, fields, revoked):
    known, at = Revokes(kept_for=1e10), 1e9
    known.learn([b"{", json.dumps(revokes.Revoked(at=at, ids=["a"], stamps={})).encode()])
    assert known.cover({"id": "a", headers.SENT_AT: at + 3600 * hours_later, **fields}, {}) is revoked


@one_queue_type
@pytest.mark.slow
def test_workers_with_one_node_name_are_each_shown_and_steered(start):
    setup = start(workers=0)
    twins = [setup.start_worker("-Q", lane, name="same", wait=False) for lane in ("batch", "realtime")]
    for twin in twins:
        twin.wait_for_log("same@test ready.")

    def workers():
        return {each["queues"][0]: each for each in celery_gpu.status(setup.app, 10)["workers"]}

    wait_until(lambda: len(workers()) == 2)  # "ready" waits only a second for a worker's notice
    names = {lane: each["hostname"] for lane, each in workers().items() if each["answering"]}
    assert [name.partition("#")[0] for name in set(names.values())] == ["same@test"] * 2
    result = setup.tasks.do.apply_async(["wait:go"], lane="realtime")
    wait_until(lambda: runs("wait:go"))
    assert celery_gpu.why(setup.app, result.id, 10)["worker"] == names["realtime"]
    flag("go").touch()
    assert setup.celery("gpu", "drain", "-d", names["batch"], "-t", "20").returncode == 0
    assert {lane: each["drained"] for lane, each in workers().items()} == {"batch": True, "realtime": False}
    done = setup.celery("gpu", "drain", "-d", "same@test", "--wait", "--json", "-t", "20")
    assert json.loads(done.stdout) == {name: {"ok": "drained"} for name in names.values()}
