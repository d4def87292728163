"""Projects take turns, on each broker."""

import json
import random
from collections import Counter

import pytest
from celery import group
from celery.exceptions import WorkerLostError

import celery_gpu
from celery_gpu.client.plugin import plugin_for
from celery_gpu.core.projects import label_of, parse_projects
from celery_gpu.errors import ConfigurationError, LaneFull
from celery_gpu.testing import wait_until

from ..apps.journal import notes
from .support import waiting, words
from .test_consumer import letter

only_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)
NAMED = {"gold": {"weight": 3}, "small": {"max_depth": 2}}


@pytest.fixture
def setup(start):
    return start(workers=0, env={"CELERY_GPU_PROJECTS": json.dumps(NAMED)})


def send(setup, project, count=1, **options):
    return [setup.tasks.do.apply_async([f"{project}{n}"], project=project, **options) for n in range(count)]


def hand_for(setup, depth):
    hand = setup.hand()
    wait_until(lambda: hand.listen().depths.get("batch.a") == depth)
    return hand


def serve(hand, count, seconds=lambda project: 1.0):
    """The projects of the next tasks, each of which is said to have taken its time."""
    served = []
    for _ in range(count):
        (claim,) = hand.claim(1)
        served.append(claim.message.headers.get("gpu_project"))
        hand.intake.ack(claim)
        hand.intake.charge(claim, seconds(served[-1]))
    return served


def test_a_newcomer_is_next_and_gains_nothing_by_having_been_idle(setup):
    send(setup, "flood", 30)
    hand = hand_for(setup, 30)
    serve(hand, 10)
    send(setup, "new", 6)
    send(setup, None, 6)
    wait_until(lambda: hand.listen().depths["batch.a"] == 32)
    served = serve(hand, 11)
    assert set(served[:2]) == {"new", None}
    assert Counter(served) == {"flood": 3, "new": 4, None: 4}


def test_gpu_time_is_shared_by_weight_however_long_the_tasks_are(setup):
    seconds = {"gold": 1.0, "slow": 4.0, "quick": 0.5}
    for project in seconds:
        send(setup, project, 40)
    served = Counter(serve(hand_for(setup, 120), 63, seconds.get))
    assert served == {"gold": 36, "slow": 3, "quick": 24}


def test_a_project_that_sends_one_long_task_at_a_time_gets_only_its_share(setup):
    send(setup, None, 25)
    hand, served = hand_for(setup, 25), ["long"]
    for _ in range(22):
        if served[-1] == "long":
            send(setup, "long")
            wait_until(lambda: hand.listen().depths["batch.a"] == waiting(setup))
        served += serve(hand, 1, {"long": 9.5, None: 1.0}.get)
    assert served[1:].count("long") in (2, 3)


def test_running_tasks_count_and_what_is_given_back_does_not(setup):
    send(setup, "a", 3)
    send(setup, "b", 3)
    hand = hand_for(setup, 6)
    held = [*hand.claim(1), *hand.claim(1)]
    assert sorted(words(held)) == ["a0", "b0"]
    hand.intake.release(held)
    wait_until(lambda: hand.listen().depths["batch.a"] == 6)
    # One claim takes all that a project has, and fills up from the next.
    assert "".join(words(hand.claim(6))) in ("a0a1a2b0b1b2", "b0b1b2a0a1a2")


def test_messages_return_to_their_project_by_every_way(setup):
    send(setup, "gold", 4)
    hand = hand_for(setup, 4)
    marked, delayed, dead, moved = hand.claim(4)
    assert (marked.queue, marked.message.delivery_info["routing_key"]) == ("batch.a", "batch.a")
    hand.intake.release([marked], {"gpu_crashes": 1})
    hand.intake.delay(delayed, 0.05)
    hand.intake.dead_letter(dead, letter(dead))
    hand.intake.move(moved, "batch.~brokers.do~a", {})
    with setup.store() as store:
        assert store.retry(wait_until(lambda: hand.listen() and next(store.dead_letters(), None)))
        wanted = {"batch.a": {"gold": 3}, "batch.~brokers.do~a": {"gold": 1}}
        wait_until(lambda: hand.listen() and store.project_depths(store.find_queues()) == wanted)
        wait_until(lambda: hand.listen().depths.get("batch.~brokers.do~a") == 1)
        hand.claim(3)
        hand.close()
        wait_until(lambda: store.project_depths(store.find_queues()) == wanted)
        assert setup.app.control.purge() == 4
        wait_until(lambda: not store.find_queues())


def test_a_flood_gets_only_its_own_project_refused(start):
    env = {"CELERY_GPU_PROJECTS": json.dumps(NAMED), "CELERY_GPU_LANES": '{"batch": {"max_depth": 6}}'}
    setup = start(workers=0, env=env)
    send(setup, "flood", 6)
    with pytest.raises(LaneFull, match="holds 6 tasks, and its max_depth is 6"):
        send(setup, "flood")
    send(setup, " Small", 2)
    with pytest.raises(LaneFull, match="2 tasks of the project 'small', and that project's max_depth is 2"):
        send(setup, "small")
    send(setup, "gold", 4)
    with pytest.raises(LaneFull, match="holds 12 tasks"):  # twice the limit
        send(setup, None)
    assert waiting(setup) == 12


def test_a_group_far_past_the_limit_shuts_out_only_its_own_project(start):
    setup = start(workers=0, env={"CELERY_GPU_LANES": '{"batch": {"max_depth": 6}}'})
    group(setup.tasks.do.s() for _ in range(30)).apply_async(project="flood")
    plugin_for(setup.app).backpressure.forget()
    with pytest.raises(LaneFull, match="holds 30 tasks"):
        send(setup, "flood")
    send(setup, "newcomer", 3)
    assert waiting(setup) == 33


@pytest.mark.slow
def test_on_a_worker_a_newcomer_passes_a_flood_and_batches_fill(start):
    setup = start(workers=0)
    do, many = setup.tasks.do, setup.tasks.many
    flood = group(do.s("sleep:0.02") for _ in range(30)).apply_async(project="flood")
    newcomer = setup.app.send_task("brokers.do", ["new"], model="a", project="Ünï code/@#")
    # A header of its own keeps a project's tasks out of the others' batches. The rest are one to a project.
    batched = [many.apply_async([f"w{n}"], project=f"p{n % 2}", headers={"own": n % 2}) for n in range(32)]
    batched += [many.apply_async([f"w{n}"], model="b", project=f"p{n}") for n in range(32, 40)]
    setup.start_worker("-Q", "batch")
    assert newcomer.get(timeout=30) == "a/new"
    flood.get(timeout=30)
    assert [each.get(timeout=30) for each in batched] == [f"W{n}" for n in range(40)]
    assert [entry["word"] for entry in notes("run")].index("new") <= 2
    assert [len(entry["words"]) for entry in notes("batch")] == [8] * 5


@only_redis
@pytest.mark.slow
def test_a_worker_charges_the_time_that_tasks_took(start):
    setup = start(workers=0)
    slow = [setup.tasks.do.apply_async(["sleep:0.2"], project="slow") for _ in range(3)]
    quick = send(setup, "quick", 20)
    setup.start_worker("-Q", "batch")
    for result in (*slow, *quick):
        result.get(timeout=30)
    began = [entry["word"] for entry in notes("run")]
    assert began[:6].count("sleep:0.2") == 1


@only_redis
@pytest.mark.slow
def test_a_lost_workers_tasks_go_back_to_their_project(start):
    setup = start("-Q", "batch", lease=1)
    result = setup.tasks.do.apply_async(["wait:go"], project="acme")
    wait_until(lambda: notes("run"))
    setup.workers[0].kill()
    hand = setup.hand()
    hand.intake.release(wait_until(lambda: hand.listen().intake.upkeep()), {"gpu_workers_lost": 1})
    hand.close()
    assert celery_gpu.status(setup.app, 0.1)["queues"][0]["projects"] == {"acme": 1}
    assert celery_gpu.why(setup.app, result.id, 0.1)["place"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["classic"], indirect=True)
def test_a_lost_workers_task_is_still_known_as_such_after_a_cancel_has_read_it(start):
    setup = start("-Q", "batch", lease=3)
    lost = setup.tasks.once.apply_async(["wait:never"], project="acme")
    wait_until(lambda: notes("run"))
    dropped, kept = (task.apply_async(project="acme") for task in (setup.tasks.do, setup.tasks.once))
    setup.workers[0].kill()
    wait_until(lambda: waiting(setup) == 3)
    assert celery_gpu.cancel(setup.app, task="do") == 1
    setup.start_worker("-Q", "batch")
    assert (dropped.state, kept.get(timeout=30)) == ("REVOKED", "a/hi")
    with pytest.raises(WorkerLostError, match="never runs twice"):
        lost.get(timeout=30)


@only_redis
def test_why_and_queues_show_the_order_of_turns_with_a_key_prefix_and_priorities(start):
    setup = start(workers=0, conf={"broker_transport_options": {"global_keyprefix": "it's:", "sep": ":"}})
    flood, (new,) = send(setup, "flood", 10), send(setup, "new")
    (last,) = send(setup, "late", priority=9)
    places = [celery_gpu.why(setup.app, each.id)["place"] for each in (flood[0], new, flood[9], last)]
    assert places == [1, 2, 11, 12]
    (queue,) = json.loads(setup.celery("gpu", "queues", "--tasks", "--limit", "3", "--json").stdout)
    assert (queue["depth"], queue["projects"]) == (12, {"flood": 10, "new": 1, "late": 1})
    assert [task["id"] for task in queue["tasks"]] == [flood[0].id, new.id, flood[1].id]
    assert queue["oldest_wait"] > 0
    assert serve(hand_for(setup, 12), 12) == ["flood", "new", *["flood"] * 9, "late"]


@only_redis
def test_tasks_sent_in_one_pipeline_reach_their_project(setup):
    with setup.app.producer_or_acquire() as producer, producer.batch():
        send(setup, "acme", 3, producer=producer)
    assert celery_gpu.status(setup.app, 0.1)["queues"][0]["projects"] == {"acme": 3}


@only_redis
def test_any_name_is_a_project_of_its_own(setup):
    odd = ["a-b_c.d~", 'ünï "code"}/@#:3', "x" * 100, "7"]
    for name in (*odd, "y" * 5000, 7, " "):
        send(setup, name)
    shown = celery_gpu.status(setup.app, 0.1)["queues"][0]["projects"]
    assert [shown.pop(name) for name in (*odd, "")] + list(shown.values()) == [1, 1, 1, 2, 1, 1]


@only_redis
def test_messages_from_before_projects_took_turns_share_one_turn(setup):
    send(setup, None, 5)
    with setup.store() as store:
        for _ in range(5):
            envelope = json.loads(store.link.call("RPOP", "batch.a"))
            envelope["headers"]["gpu_project"] = "old"
            store.link.call("LPUSH", "batch.a", json.dumps(envelope))
    send(setup, "new")
    assert serve(hand_for(setup, 6), 3) == ["old", "new", "old"]
    assert celery_gpu.cancel(setup.app, project="old") == 3


@only_redis
def test_each_newcomer_is_next_among_many_projects(setup):
    for number in range(20):
        send(setup, f"p{number}", 3)
    hand, regular = hand_for(setup, 60), []
    for number in range(30):
        regular += serve(hand, 1)
        send(setup, f"z{number}")
        assert serve(hand, 1) == [f"z{number}"]
    assert len(set(regular[:20])) == 20


@only_redis
def test_a_stream_of_new_projects_starves_nobody(setup):
    send(setup, "steady", 10)
    hand, served = hand_for(setup, 10), []
    send(setup, "first")
    for number in range(30):
        send(setup, f"once{number}")
        served += serve(hand, 1)
    assert served.count("steady") >= 4


@only_redis
def test_depths_and_order_stay_right_and_no_key_is_left(setup):
    chance, hand, held = random.Random(1), setup.hand(), []
    sent = {project: [] for project in (None, "a", "b", "gold")}
    for step in range(300):
        project, action = chance.choice(list(sent)), chance.random()
        if action < 0.6:
            setup.tasks.do.apply_async([step], project=project)
            sent[project].append(step)
        elif action < 0.85:
            held, depth = hand.intake.claim("batch.a", chance.randint(1, 4))
            assert depth + len(held) == sum(map(len, sent.values()))
            if action < 0.7:
                hand.intake.release(held)
                hand.intake.flush()
                continue
            for claim in held:
                assert words([claim]) == [sent[claim.message.headers.get("gpu_project")].pop(0)]
                hand.intake.ack(claim)
                hand.intake.charge(claim, chance.random())
        elif action < 0.9 and project and sent[project]:
            assert celery_gpu.cancel(setup.app, project=project) == len(sent[project])
            sent[project] = []
    send(setup, "a")
    assert "Purged" in setup.celery("purge", "-f").stdout
    hand.close()
    with setup.store() as store:
        assert store.link.call("KEYS", "celery_gpu:*") + store.link.call("KEYS", "batch*") == []


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"acme": {"wieght": 2}}, r"gpu_projects\['acme'\] has no option 'wieght'. Did you mean 'weight'"),
        *(({"acme": {"weight": bad}}, "above zero") for bad in (0, -1, "nan", "inf", "two", True)),
        ({"acme": {"max_depth": 0}}, "at least 1"),
        ({"acme": 0}, "Give a mapping"),
        ({"acme": {}, " ACME": {}}, "twice"),
        (["acme"], "Give a mapping"),
        ('{"acme": ', "not valid"),
    ],
)
def test_bad_project_settings_name_their_cause(value, cause):
    with pytest.raises(ConfigurationError, match=cause):
        parse_projects(value)


def test_project_settings_are_read_as_they_are_typed():
    projects = parse_projects('{" Acme Inc": {"weight": " 0.5", "max_depth": "7"}, "*": {"max_depth": 3}}')
    acme = projects.of(label_of("ACME INC "))
    assert (acme.weight, acme.max_depth) == (0.5, 7)
    assert [projects.of(label_of(name)).max_depth for name in ("other", None)] == [3, None]
    assert len({label_of("x" * 500), label_of("x" * 501), label_of("\ud800")}) == 3
