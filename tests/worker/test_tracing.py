"""What a task tells Sentry or OpenTelemetry, or puts in a context variable, ends with its call."""

import importlib.util

import pytest

from celery_gpu.testing import wait_until

from ..apps.journal import notes
from ..harness import missing
from ..support import LANES, Together, get


@pytest.fixture(scope="module")
def setup(module_launch):
    if not importlib.util.find_spec("sentry_sdk"):
        missing("Sentry's SDK")
    return module_launch("traced", *LANES)


def only(event, **wanted):
    [found] = wait_until(lambda: notes(event, **wanted))
    return found


def tagged(setup, *words):
    sent = Together(setup, map(setup.tasks.tag.s, words))
    assert sent.values == list(words)
    assert sent.batches == [list(words)]
    return sent.ids


@pytest.mark.parametrize("words", [["alone"], ["one", "two"]])
def test_nothing_that_a_batch_or_its_hooks_set_reaches_a_later_task(setup, words):
    tagged(setup, *words)
    for text in (f"after {words}", f"long after {words}"):
        later = setup.tasks.report.delay(text)
        assert get(later) is None
        assert only("sentry", text=text)["tags"] == {"loader": "set", "celery_task_id": later.id}
    assert {each["found"] for each in notes("batch")} == {None}


def test_a_batch_of_one_is_traced_as_a_plain_task_is(setup):
    [task_id] = tagged(setup, "solo")
    own = dict.fromkeys(["hook", "function", "current"], "solo")
    assert only("sentry", text="solo")["tags"] == {"loader": "set", "celery_task_id": task_id, **own}
    assert only("span", name="solo")["parent"] == only("span", name="run/traced.tag", task_id=task_id)["id"]


def test_spans_in_a_batch_have_a_parent_that_links_to_each_item(setup):
    ids = tagged(setup, "x", "y")
    batch = only("span", id=only("span", name="x y")["parent"])
    assert batch["name"] == "batch/traced.tag"
    assert batch["links"] == [only("span", name="run/traced.tag", task_id=each)["id"] for each in ids]
    assert only("sentry", text="x y")["tags"] == {"loader": "set", "function": "x y", "current": "x y"}


def test_the_error_of_an_item_has_only_its_own_tags(setup):
    sent = Together(setup, map(setup.tasks.tag.s, ["good", "bad"]))
    assert [str(value) for value in sent.values] == ["good", "a bad word"]
    own = dict.fromkeys(["hook", "function", "current"], "bad")
    assert only("sentry", text="a bad word")["tags"] == {
        "loader": "set",
        "celery_task_id": sent.ids[1],
        **own,
    }
