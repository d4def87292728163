"""What app code sees: declarations, settings, routes, limits at the sender, and calls without a worker."""

import logging
import subprocess
import sys
import textwrap
import threading
from datetime import timedelta

import pytest
from celery import Celery, group

import celery_gpu
from celery_gpu import ConfigurationError, LaneFull, MessageTooLarge, NotInstalled, gpu_model, gpu_task
from celery_gpu.client.plugin import installed
from celery_gpu.core.settings import read_settings
from celery_gpu.core.to_builtin import plain
from celery_gpu.models.registry import models
from celery_gpu.models.where import parse_where
from celery_gpu.testing import wait_until
from celery_gpu.units import parse_duration, parse_size

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, get, started

GIB = 2**30


@pytest.fixture
def setup(launch):
    return launch("lab", workers=0)


@pytest.fixture
def another_app(setup):
    """Another app with the same tasks, and its own configuration."""
    made = []

    def make(**configuration):
        assert setup.tasks
        made.append(celery_gpu.install(Celery("other", set_as_current=False)))
        made[-1].config_from_object(configuration)
        return made[-1]

    yield make
    for app in made:
        installed.pop(app)


@pytest.fixture
def no_models():
    before = dict(models)
    models.clear()
    yield
    models.clear()
    models.update(before)


def python(source, *flags):
    done = subprocess.run([sys.executable, *flags, textwrap.dedent(source)], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "text", ["8GB", "8 GiB", " 8gb ", "8G", "8Gi", "8192 MB", "8.0 gigabytes", "8\u00a0GB"]
)
def test_sizes_are_read_as_people_write_them(text):
    assert parse_size(text) == 8 * GIB


@pytest.mark.parametrize(
    "value", [90, 90.0, "90", "90s", " 1.5 Min ", "1m30s", "90000ms", timedelta(seconds=90)]
)
def test_durations_are_read_as_people_write_them(value):
    assert parse_duration(value) == 90


@pytest.mark.parametrize(
    "where", ["gpu = A100, CC>=8.0, Zone=eu", {"name": "a100", "cc": ">=8.0", "labels": ["zone = EU"]}]
)
def test_where_is_read_as_people_write_it(where):
    parsed = [(condition.key, *condition.choices) for condition in parse_where(where, "where")]
    assert parsed == [("name", "a100"), ("compute_capability", ">=8.0"), ("label", "zone=eu")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs the model's peak memory"),
        ({"vram": 8}, "has no unit. Write it as '8GB'"),
        ({"vram": "7,5GB"}, "not a size"),
        ({"vram": "-1GB"}, "not a size"),
        ({"vram": "1GB", "keepalive": 3}, "Did you mean 'keep_alive'"),
        ({"vram": "1GB", "keep_alive": "soon"}, "not a duration"),
        ({"vram": "1GB", "name": "a,b"}, "can't be part of a queue name"),
        ({"vram": "1GB", "name": "x" * 101}, "up to 100 bytes"),
        ({"vram": "1GB", "variants": "anime"}, "Give a list of names"),
        ({"vram": "1GB", "variants": ["anime"]}, r"or \(device, variant\)"),
        ({"vram": "1GB", "pin": True, "cache": False}, "Choose one"),
        ({"vram": "1GB", "gpus": 0}, "whole number from 1 to 64"),
        ({"vram": "1GB", "where": {"cc": "new"}}, "not a compute capability"),
    ],
)
def test_a_bad_model_is_refused_where_it_is_declared(no_models, options, message):
    def loader(device):
        pass

    with pytest.raises(ConfigurationError, match=message):
        gpu_model(**options)(loader)


def test_two_models_cannot_share_a_name(no_models):
    def declare(name, path):
        gpu_model(name=name, vram="1GB")(lambda device: path)

    declare("one", "first")
    declare("one", "first")  # as when its module is imported again
    with pytest.raises(ConfigurationError, match=r"Two models are named 'One'.*test_sending\.py"):
        declare("One", "second")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs model="),
        ({"model": "m", "batchsize": 3}, "Did you mean 'batch_size'"),
        ({"model": "m", "max_retires": 3}, "Did you mean 'max_retries'"),
        ({"model": "m", "batch_size": 0}, "whole number from 1 to 2048"),
        ({"model": "m", "batch_wait": 1}, "Add batch_size"),
        ({"model": "m", "vram": "1GB"}, "belongs on its @gpu_model"),
        ({"model": "m", "bind": True}, r"must start with the parameters \(self, model\)"),
    ],
)
def test_a_bad_task_is_refused_where_it_is_declared(options, message):
    with pytest.raises(ConfigurationError, match=message):
        gpu_task(**options)(lambda model: None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lane": "urgent"}, "no lane 'urgent'. Choose from: batch, interactive, realtime"),
        ({"model": "smal"}, "Did you mean 'small'"),
        ({"model": "styled"}, "has variants. Name one"),
        ({"model": "styled:oil"}, "no variant 'oil'. Choose from: Anime, photo"),
        ({"model": "small:oil"}, "has no variants"),
        ({"model": "training"}, "has no model"),
        ({"lanes": "realtime"}, "Did you mean 'lane'"),
    ],
)
def test_a_bad_call_is_refused_by_the_sender(module_launch, options, message):
    with pytest.raises(ConfigurationError, match=message):
        module_launch("lab", workers=0).tasks.do.apply_async(**options)


def test_arguments_are_checked_without_the_model(setup):
    with pytest.raises(TypeError, match="positional argument"):
        setup.tasks.describe.delay("extra")


def test_an_app_without_the_plugin_says_so(setup):
    assert setup.tasks
    with pytest.raises(NotInstalled, match=r"celery_gpu\.install\(app\)"):
        Celery("bare", set_as_current=False).tasks["do"].delay()


def test_a_task_finds_its_app_from_any_thread(setup):
    thread = threading.Thread(target=lambda task: task.delay(), args=[setup.tasks.do])
    thread.start()
    thread.join()
    assert depth(setup, "batch.small") == 1


def test_settings_come_from_the_configuration_and_then_the_environment(monkeypatch):
    app = Celery(set_as_current=False)
    app.config_from_object(
        {"gpu_vram_budget": "80 %", "gpu_lanes": {"Now": {"starve_after": "5s"}, "later": None}}
    )
    monkeypatch.setenv("CELERY_GPU_VRAM_BUDGET", "2gb")
    monkeypatch.setenv("CELERY_GPU_SERVICE_HOST", "set by Kubernetes")
    settings = read_settings(app)
    assert settings.vram_budget.of(8 * GIB) == 2 * GIB
    assert [(lane.name, lane.starve_after) for lane in settings.lanes.values()] == [
        ("now", 5),
        ("later", 600),
    ]
    app.conf.gpu_lane = "typo"
    with pytest.raises(ConfigurationError, match=r"no setting gpu_lane\. Did you mean 'gpu_lanes'"):
        read_settings(app)


def test_the_users_own_routes_are_followed(setup, another_app):
    routes = {
        "ordinary": {"queue": "mail"},
        "do": {"queue": "realtime"},
        "many": "own",
        "talk": {"model": "a"},
    }
    app = another_app(task_routes=routes)
    for name in routes:
        app.send_task(name, ["x"])
    app.tasks["many"].apply_async(["x"], lane="interactive")
    assert [
        depth(setup, queue) for queue in ("mail", "realtime.small", "own", "batch.a", "interactive.small")
    ] == [1] * 5
    setup.start_worker("-Q", "own,batch")
    assert started("x")["model"] == "small"


def test_a_message_over_the_limit_is_refused(setup, another_app):
    with pytest.raises(MessageTooLarge, match=r"over the limit of 1 KiB.*pass a reference"):
        another_app(gpu_max_message_size="1KB").tasks["do"].delay("x" * 1024)
    assert depth(setup, "batch.small") == 0


def test_a_lane_with_a_max_depth_warns_and_then_refuses_new_work_only(setup, another_app, caplog):
    do = another_app(gpu_lanes={"realtime": {"max_depth": 5}, "interactive": {}, "batch": {}}).tasks["do"]
    with caplog.at_level(logging.WARNING):
        for model in "aabbc":
            do.apply_async(lane="realtime", model=model)
    assert "nearly full: it holds 4 tasks" in caplog.text
    with pytest.raises(LaneFull, match="holds 5 tasks, and its max_depth is 5") as refusal:
        group(do.s(), do.s()).apply_async(lane="realtime")
    assert (refusal.value.lane, refusal.value.retry_after) == ("realtime", 1)
    do.apply_async(lane="batch")
    do.apply_async(lane="realtime", retries=1)
    assert depth(setup, "realtime.small") == 1


def test_a_project_can_send_again_as_soon_as_it_has_cancelled(setup, another_app, monkeypatch):
    monkeypatch.setattr("celery_gpu.client.backpressure._DEPTHS_LAST", 60)
    app = another_app(gpu_projects={"acme": {"max_depth": 1}})
    for _ in range(2):
        app.tasks["do"].apply_async(project="acme")
        assert celery_gpu.cancel(app, project="acme") == 1


def test_a_lane_with_a_max_wait_refuses_by_measured_times_and_lets_chains_finish(launch):
    lanes = '{"realtime": {}, "interactive": {}, "batch": {"max_wait": "1s"}}'
    setup = launch("lab", *LANES, env={"CELERY_GPU_LANES": lanes, "CELERY_GPU_LEASE": "2s"})
    do = setup.tasks.do
    get(do.delay("sleep:0.4"))
    steps = (do.s("wait:go") | do.si("later step"))()
    started("wait:go")
    accepted = []

    def refused():
        try:
            accepted.append(do.delay())
        except LaneFull as error:
            return error

    error = wait_until(refused)
    assert "expected wait" in str(error)
    assert error.retry_after > 0
    flag("go").touch()
    assert all_of([steps, *accepted])[0] == "small/later step"


def test_direct_and_eager_calls_load_the_model_here_once(setup, another_app):
    lab, eager = setup.tasks, another_app(task_always_eager=True).tasks
    assert [lab.do("x"), lab.many("x"), eager["do"].delay("retry:x").get()] == [
        "small/x",
        "small/x",
        "small/retry:x",
    ]
    assert eager["describe"].apply_async(model="a", lane="batch").get(propagate=False) == [
        "a",
        "batch",
        "lab",
        None,
    ]
    assert eager["arrays"].delay().get()["vector"] == [0, 1, 2]
    assert [load["model"] for load in notes("loaded")] == ["small", "a"]


@pytest.mark.slow
def test_pytorch_values_become_plain():
    torch = pytest.importorskip("torch")
    value = {"scores": torch.ones(2, requires_grad=True), "best": (torch.tensor(3, dtype=torch.bfloat16),)}
    assert plain(value) == {"scores": [1.0, 1.0], "best": (3.0,)}


def test_a_web_process_loads_no_gpu_library_and_no_database(setup):
    output = python(
        """
        import sys
        sys.modules["opentelemetry"] = None  # redis imports its SDK where installed, which imports psutil
        from tests.apps.web import embed
        embed.delay("hi")
        print(sorted({"torch", "numpy", "pynvml", "sqlalchemy", "psutil", "rich"} & sys.modules.keys()))
        """,
        "-c",
    )
    assert (output, depth(setup, "realtime.minilm")) == ("[]\n", 1)


@pytest.mark.slow
def test_a_type_checker_checks_calls():
    pytest.importorskip("mypy")
    output = python(
        """
        from tests.apps.web import embed, embed_many
        embed.delay("fine")
        embed_many.delay("fine")
        embed.delay(1)
        embed_many.delay(["not one item"])
        reveal_type(embed.delay("x").get())
        """,
        *("-m", "mypy", "--config-file=", "--follow-imports=silent", "-c"),
    )
    lines = [line.split(":")[1] for line in output.splitlines() if ": error:" in line]
    assert lines == ["5", "6"], output
    assert "list[" in output.splitlines()[-2]
