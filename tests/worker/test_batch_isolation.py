"""A task's result, identity and side effects are its own, whatever shared its batch."""

from contextlib import closing
from unittest.mock import create_autospec

import pydantic
import pytest

from celery_gpu.testing import wait_until

from ..apps.journal import notes
from ..support import LANES, Together, get

PROJECTS = ["acme", "globex", "acme", "globex"]


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("customers", *LANES)


def reading(setup, what, **options):
    read = setup.tasks.read
    calls = (
        read.s(word, what).set(project=own, **options) for word, own in zip("abcd", PROJECTS, strict=True)
    )
    return Together(setup, calls)


def batches(sent):
    """Sorted, since projects take turns."""
    return sorted(map(sorted, sent.batches))


def saved(setup):
    with closing(setup.tasks.connect()) as database:
        return [name for (name,) in database.execute("delete from labels returning name")]


def test_the_function_is_one_plain_call_on_the_main_stack(setup):
    (thread, frames), *_ = reading(setup, "stack").values
    assert thread == "MainThread"
    assert frames[0] == "<module>"
    assert "trace_task" not in frames


@pytest.mark.parametrize("what", ["project", "current", "header", "swallow"])
def test_reading_the_project_splits_the_batch_by_project(setup, what):
    sent = reading(setup, what)
    assert sent.values == PROJECTS
    assert sorted(sent.batches[-2:]) == [["a", "c"], ["b", "d"]]
    assert "from its request in self.batch_requests" in setup.worker.log


@pytest.mark.parametrize("what", ["all headers", "vars"])
def test_a_copy_of_the_request_is_one_items_own(setup, what):
    assert reading(setup, what).values == PROJECTS


def test_the_requests_id_is_each_items_own(setup):
    sent = reading(setup, "id")
    assert sent.values == sent.ids


def test_what_holds_for_every_item_is_read_without_a_split(setup):
    sent = reading(setup, "tenant", headers={"tenant": "t1"})
    assert sent.values == [["t1", "t1", "batch"]] * 4
    assert batches(sent) == [list("abcd")]


def test_log_lines_and_new_tasks_belong_to_the_batch_and_leave_it_whole(setup):
    for what in ("log", "send"):
        sent = reading(setup, what)
        assert (sent.values, batches(sent)) == ([None] * 4, [list("abcd")])
    assert "customers.read[batch-" in setup.worker.log
    [child] = wait_until(lambda: notes("child", word="sent"))
    assert child["parent"].startswith("batch-")


def test_changing_the_request_is_for_one_item(setup):
    sent = reading(setup, "cut")
    assert (sent.values, batches(sent)) == ([None] * 4, [[word] for word in "abcd"])


@pytest.mark.parametrize("state", ["SUCCESS", "FAILURE", "REVOKED"])
def test_a_final_state_without_an_id_reaches_only_the_item_that_asks_for_it(setup, state):
    sent = Together(setup, (setup.tasks.conclude.s(word, state) for word in ("a", "guilty", "b", "c")))
    assert [str(value) for value in sent.values] == ["a", "its own", "b", "c"]
    assert [result.state for result in sent.results] == ["SUCCESS", state, "SUCCESS", "SUCCESS"]
    assert sent.batches[-1] == ["b", "c"]  # progress leaves a batch whole
    assert {seen for each in notes("batch") for seen in each.get("states", ())} == {"PENDING"}


def test_batch_requests_has_each_items_request(setup):
    sent = Together(setup, (setup.tasks.each.s(own).set(project=own) for own in PROJECTS))
    assert sent.values == [list(pair) for pair in zip(sent.ids, PROJECTS, strict=True)]
    assert batches(sent) == [sorted(PROJECTS)]
    eager = setup.tasks.each.apply(["x"], project="acme")
    assert setup.tasks.each("x") == [None, None]
    assert eager.get() == [eager.id, "acme"]


def test_each_item_of_a_map_has_an_id_of_its_own(setup):
    tasks = setup.tasks
    for run in (lambda whole: whole.delay(), lambda whole: whole.apply()):
        mapped = run(tasks.each.map(range(10)))
        assert [each for each, _ in get(mapped)] == [f"{mapped.id}.{position}" for position in range(10)]
        split = run(tasks.read.starmap([("a", "id"), ("b", "id")]))
        assert get(split) == [f"{split.id}.0", f"{split.id}.1"]


def test_a_split_undoes_what_the_function_set_on_the_requests(setup):
    scribble = setup.tasks.scribble
    sent = Together(setup, [scribble.s("a") | setup.tasks.child.s(), scribble.s("bad")])
    wait_until(lambda: notes("child", word=[None, None, True]))
    assert sent.batches[:2] == [["a", "bad"], ["a"]]


def test_a_split_undoes_changes_inside_the_requests_values(setup):
    calls = [setup.tasks.tally.s(word).set(headers={"seen": {"by": []}}) for word in ("a", "b", "bad")]
    sent = Together(setup, calls)
    assert (sent.values[:2], sent.batches[0]) == ([["a"], ["b"]], ["a", "b", "bad"])


def test_the_project_of_a_task_without_one_is_none(setup):
    each = setup.tasks.each
    sent = Together(setup, [each.s("a"), each.s("b").set(project="acme")])
    values = [*sent.values, get(each.delay("c")), *get(each.map("de").delay()), each.apply(["f"]).get()]
    assert [project for _, project in values] == [None, "acme", None, None, None, None]


def test_a_helper_thread_is_told_to_have_the_requests_passed_to_it(setup):
    for error in reading(setup, "thread").values:
        assert "pass it to the threads that need it" in str(error)
    assert reading(setup, "passed to threads").values == [["PROGRESS"] * 4] * 4
    create_autospec(setup.app.tasks["customers.read"])  # which reads every attribute


@pytest.mark.parametrize(
    ("header", "batches"),
    [
        *((name, 1) for name in ("traceparent", "X-Request-ID", "sentry-trace")),
        *(
            (name, 2)
            for name in ("wingspan", "trace_customer", "gpu_index", "__tenant", "customer_request_id")
        ),
    ],
)
def test_only_headers_known_by_exact_name_may_differ_in_a_batch(setup, header, batches):
    for wrap in (dict, lambda headers: {"headers": headers}):
        calls = (setup.tasks.read.s(word, "nothing").set(headers=wrap({header: word})) for word in "ab")
        sent = Together(setup, calls)
        assert (sent.values, len(sent.batches)) == ([None, None], batches)


def test_a_later_call_never_overwrites_an_earlier_result(setup):
    tasks, numbers = setup.tasks, [1, 2, 3, 4, 5, 6, 7]
    right = [[number * 10] for number in numbers]
    *values, error = Together(setup, map(tasks.tenfold.s, [*numbers, "bad"])).values
    assert (values, type(error)) == (right, TypeError)
    assert Together(setup, map(tasks.tenfold_lazily.s, numbers)).values == right
    for task in (tasks.tenfold, tasks.tenfold_lazily, tasks.tenfold_one):
        assert get(task.map(numbers * 2).delay()) == right * 2


def test_an_item_that_retries_at_its_soft_time_limit_runs_again_once(setup):
    sent = Together(setup, map(setup.tasks.patient.s, ["slow", "quick"]))
    assert sent.values == ["slow", "quick"]
    get(setup.tasks.patient.delay("last"))
    assert sent.batches.count(["slow"]) == 2


def test_a_task_classes_call_wraps_the_function_once_with_no_signal_inside(setup):
    sent = Together(setup, map(setup.tasks.label.s, ["torn", "deed", "map"]))
    assert [str(value) for value in sent.values] == ["torn", "deed", "map"]
    assert [result.state for result in sent.results] == ["FAILURE", "SUCCESS", "SUCCESS"]
    assert saved(setup) == ["deed", "map"]
    wait_until(lambda: len(sent.steps) == 8)
    assert sent.steps == [
        *(("task_prerun", word) for word in ("map", "deed", "torn")),
        ("begin", None),
        ("end", None),
        *(("task_postrun", word) for word in ("torn", "deed", "map")),
    ]


def test_each_row_is_saved_once_through_splits_and_retries(setup):
    words = ["a", "raise", "b", "flaky", "again", "c"]
    sent = Together(setup, map(setup.tasks.label.s, words))
    assert [str(value) for value in sent.values] == ["a", "unreadable", *words[2:]]
    assert sorted(saved(setup)) == ["a", "b", "c"]


def test_a_task_classes_call_gets_a_list_however_the_task_is_called(setup):
    label = setup.tasks.label
    assert [label("x"), label.apply(["again"]).get(), get(label.map(["y", "z"]).delay())] == [
        "x",
        "again",
        ["y", "z"],
    ]
    calls = [each["args"] for each in notes("step", name="begin")[-4:]]
    assert calls == ["(['x'],)", "(['again'],)", "(['again'],)", "(['y', 'z'],)"]
    assert saved(setup) == ["x", "y", "z"]


def test_pydantic_converts_each_item_and_a_bad_one_fails_alone(setup):
    typed = setup.tasks.typed
    sent = Together(setup, map(typed.s, [{"name": "a"}, {"name": 5}, setup.tasks.Label(name="b")]))
    first, bad, last = sent.results
    assert ([get(first), get(last)], sent.batches) == ([{"name": "A"}, {"name": "B"}], [["a", "b"]])
    assert "valid string" in get(bad, propagate=False).args[0] + bad.traceback
    assert get(typed.map([{"name": "m"}]).delay()) == [{"name": "M"}]
    with pytest.raises(pydantic.ValidationError):
        typed({})


def test_what_hooks_set_up_for_one_item_is_never_taken_for_anothers(setup):
    words, projects = ["a", "b", "c", "refused"], ["acme", "globex", "acme", "acme"]
    calls = (setup.tasks.hooked.s(word).set(project=own) for word, own in zip(words, projects, strict=True))
    sent = Together(setup, calls)
    *values, refused = sent.values
    assert values == [
        ["acme", "acme", "acme", "STARTED"],
        ["globex", "globex", "globex", "STARTED"],
        ["acme", "acme", "acme", "STARTED"],
    ]
    assert repr(refused) == "ConnectionError('not this one')"  # as in Celery, autoretry_for doesn't apply
    assert batches(sent) == [["a", "c"], ["b"]]
    assert sorted(word for _, word in sent.steps) == ["a", "b", "c"]
    wait_until(lambda: sorted(each["word"] for each in notes("success", own=True)) == ["a", "b", "c"])


def test_a_context_variable_that_differs_splits_the_batch_and_says_so(setup):
    sent = Together(setup, (setup.tasks.hooked.s(word).set(project="acme") for word in "axcy"))
    assert [value[2] for value in sent.values] == ["acme", sent.ids[1], "acme", sent.ids[3]]
    assert sent.batches == [["a", "c"], ["x"], ["y"]]
    assert "uses the context variable 'running', which differs" in setup.worker.log
