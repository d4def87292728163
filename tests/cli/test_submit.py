import pytest

from celery_gpu.cli.arguments import read_arguments
from celery_gpu.errors import ConfigurationError

from .support import gpu, gpu_json


@pytest.fixture(autouse=True)
def _only_its_own_tasks(shared, monkeypatch):
    """Those of other tests' apps would make short names ambiguous."""
    for name in [name for name in shared.app.tasks if not name.startswith(("commands.", "celery."))]:
        monkeypatch.delitem(shared.app.tasks, name)


@pytest.mark.parametrize(
    ("task", "words", "args", "kwargs"),
    [
        (
            "echo",
            ["two words", "3", "0.5", "true", "None", '"3"'],
            ["two words", 3, 0.5, True, None, "3"],
            {},
        ),
        (
            "echo",
            ["007", "NaN", "1e999", "", "http://h/?a=b"],
            ["007", "NaN", "1e999", "", "http://h/?a=b"],
            {},
        ),
        ("echo", ['["a", 1]', "{'a': True}", '"a=b"'], [["a", 1], {"a": True}, "a=b"], {}),
        ("echo", ["top=5", "text=a=b", "empty="], [], {"top": 5, "text": "a=b", "empty": ""}),
        ("say", ["42", "max-words=42"], ["42"], {"max_words": 42}),
        ("say", ["text=[inaudible]"], [], {"text": "[inaudible]"}),
        ("say_all", ["42"], ["42"], {}),
    ],
)
def test_arguments_are_read_as_people_type_them(shared, task, words, args, kwargs):
    assert read_arguments(getattr(shared.tasks, task), words) == (args, kwargs)


@pytest.mark.parametrize(
    ("task", "words", "message"),
    [
        ("say", ["hi", "max_word=3"], "Did you mean 'max_words'?"),
        ("say", ["hi", "lane=realtime"], "Use --lane"),
        ("say", [], r"takes \(text, max_words=0\): missing"),
        ("echo", ["[1,"], "starts like JSON"),
        ("echo", ["a=1", "a=2"], "given twice"),
    ],
)
def test_unclear_arguments_are_refused(shared, task, words, message):
    with pytest.raises(ConfigurationError, match=message):
        read_arguments(getattr(shared.tasks, task), words)


def test_a_task_is_sent_with_its_lane_model_and_project(shared):
    options = ["--lane", "Realtime", "--model", "LEFT", "--project", "search"]
    answer = gpu_json("submit", "Echo", "-1", "n=-2", *options, "--timeout", "60")
    assert answer["result"] == [[-1], {"n": -2}, "realtime", "left", "search"]
    assert (answer["state"], answer["queue"]) == ("SUCCESS", "realtime.left")
    assert shared.app.AsyncResult(gpu("submit", "say", "hi").strip()).get(60) == "hi"


def test_waiting_prints_the_result_or_the_failure_as_text(shared):
    assert gpu("submit", "say", "é\n\x1b[2J", "--wait") == "é\n\\x1b[2J\n"
    assert "ValueError: [bold]<b>\\x1b]0;owned\\x07" in gpu("submit", "say", "fail", "--wait", status=1)


def test_a_task_that_no_worker_takes_is_sent_with_a_warning(setup):
    text = gpu("submit", "work", "--model", "vast", "--timeout", "100ms", status=1)
    assert "No running worker takes batch.vast" in text
    assert "It goes on: see `celery gpu why" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["ecko"], "Did you mean 'echo'?"),
        (["echo", "--lane", "realtim"], "Did you mean 'realtime'?"),
        (["echo", "--model", "lefft"], "Did you mean 'left'?"),
        (["ordinary", "x", "--lane", "batch"], "not a GPU task"),
    ],
)
def test_a_slip_sends_nothing(shared, words, message):
    assert message in gpu("submit", *words, status=1)
    assert gpu_json("queues") == []
