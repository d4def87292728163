import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import celery_gpu
from celery_gpu.broker import open_admin
from celery_gpu.cli import gpu
from celery_gpu.client.plugin import plugin_for
from celery_gpu.monitoring.dead_letters import retry_letter
from celery_gpu.testing import wait_until


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    return tmp_path_factory.mktemp("dead") / "mended"


@pytest.fixture(scope="module")
def setup(module_launch, mended):
    return module_launch("dead", "-Q", "realtime,batch", cards=["8GB"], env={"MENDED": str(mended)})


@pytest.fixture
def store(setup):
    with closing(open_admin(setup.app, plugin_for(setup.app).settings)) as store:
        store.discard(list(store.dead_letters()))
        yield store


@pytest.fixture
def dead(setup):
    def run(*arguments, answer=None):
        celery = SimpleNamespace(app=setup.app)
        return CliRunner().invoke(gpu, ["dead", *arguments], obj=celery, input=answer, color=True)

    return run


@pytest.fixture
def three(setup, store):
    setup.tasks.refuse.apply_async(task_id="abc")
    setup.tasks.refuse.apply_async(task_id="abcd")
    setup.tasks.decline.apply_async(task_id="xyz")
    wait_until(lambda: store.count_dead_letters() == 3)


def ids(store):
    return sorted(letter.id for letter in store.dead_letters())


def test_a_task_whose_loader_failed_is_shown_as_text_and_succeeds_when_retried(setup, store, dead, mended):
    task_id = setup.tasks.double.delay(21).id
    wait_until(store.count_dead_letters, timeout=60)
    [letter] = store.dead_letters()
    assert setup.app.AsyncResult(task_id).state == "FAILURE"
    for output in (dead("list").output, dead("show", task_id[:8]).output):
        assert task_id in output
        assert r"no [bold]weights[/bold] \x1b]0;title\x07" in output
        assert "\x1b" not in output
    assert "Traceback" in dead("show", task_id).output
    assert celery_gpu.why(setup.app, task_id[:8])["state"] == "dead"

    mended.touch()
    done = setup.celery("gpu", "dead", "retry", task_id[:8], "--json")
    assert json.loads(done.stdout) == {"retried": [task_id]}
    assert setup.app.AsyncResult(task_id).get(timeout=60) == 42
    assert dead("list").output == "There are no dead letters.\n"

    assert not retry_letter(setup.app, store, letter)
    assert setup.app.AsyncResult(task_id).result == 42


def test_letters_are_filtered_by_task_queue_and_lane(three, dead):
    def listed(*filters):
        return sorted(letter["id"] for letter in json.loads(dead("list", "--json", *filters).stdout))

    assert listed() == ["abc", "abcd", "xyz"]
    assert listed("--task", "tests.apps.dead.refuse") == listed("--task", " Refuse") == ["abc", "abcd"]
    assert listed("--queue", "realtime.sound") == listed("-Q", "realtime") == ["xyz"]
    assert listed("--task", "refuse", "--queue", "realtime") == []


def test_an_id_is_whole_or_a_unique_prefix(three, dead):
    assert json.loads(dead("show", "abc", "--json").stdout)["id"] == "abc"
    assert json.loads(dead("show", " X", "--json").stdout)["id"] == "xyz"
    assert "Give more of the id" in dead("show", "ab").output
    assert "There is no dead letter ''" in dead("show", "").output


@pytest.mark.parametrize("arguments", [(), ("xyz", "missing"), ("xyz", "--all"), ("",)])
def test_an_unclear_choice_purges_nothing(three, dead, store, arguments):
    assert dead("purge", "--yes", *arguments).exit_code != 0
    assert ids(store) == ["abc", "abcd", "xyz"]


def test_purge_asks_first(three, dead, store):
    assert dead("purge", "--all", answer="n\n").exit_code == 1
    assert len(ids(store)) == 3
    assert dead("purge", "--task", "decline", answer="y\n").exit_code == 0
    assert ids(store) == ["abc", "abcd"]
    assert json.loads(dead("purge", "--all", "--yes", "--json").stdout) == {"purged": 2}
    assert ids(store) == []
