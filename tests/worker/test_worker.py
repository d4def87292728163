"""Starting, stopping and looking at a worker."""

import contextlib
import signal
import sys
import textwrap

import psutil
import pytest

from celery_gpu.local import LocalProcess
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, all_of, depth, get, is_alive, started

NO_GPU = {"CELERY_GPU_DEVICES": "auto", "CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.slow
def test_the_banner_and_status_show_devices_models_and_a_lane_without_a_worker(launch):
    setup = launch("lab", workers=0)
    assert "No GPU worker is running" in setup.celery("gpu", "status").stdout
    setup.tasks.do.apply_async(lane="interactive")
    worker = setup.start_worker("-Q", "Realtime, batch", "--vram-budget", "50%")
    for line in ("GPU 0: Simulated GPU, budget 4 GiB of 8 GiB", "lanes: realtime, batch", "small (256 MiB)"):
        assert line in worker.log
    assert "The lane interactive has 1 task and no worker" in worker.log
    setup.tasks.do.apply_async(["wait:go"], model="a")
    started("wait:go")
    table = setup.celery("gpu", "status").stdout
    for part in (
        "█" * 15 + "░" * 5,
        "3 GiB of 4 GiB",
        "a  3 GiB  running do",
        "The lane interactive has 1 task",
    ):
        assert part in table


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ([], {"batch.a", "batch.b", "realtime.a"}),
        (["-Q", "batch.A"], {"batch.a"}),
        (["-X", "realtime,batch.b", "-P", "solo"], {"batch.a"}),
        (["-Q", "batch,realtime", "-X", "batch.a", "-P", "threads"], {"batch.b", "realtime.a"}),
    ],
)
def test_q_and_x_choose_the_queues(launch, flags, served):
    setup = launch("lab", workers=0)
    results = {name: setup.tasks.do.apply_async(queue=name) for name in ("batch.a", "batch.b", "realtime.a")}
    setup.start_worker(*flags)
    all_of(results[name] for name in served)
    assert {name for name in results if depth(setup, name)} == results.keys() - served


def test_without_a_gpu_only_a_worker_that_names_lanes_takes_gpu_tasks(launch):
    setup = launch("lab", env=NO_GPU)
    result = setup.tasks.do.delay()
    assert get(setup.tasks.ordinary.delay()) == ["ordinary", None]
    assert "takes ordinary tasks only" in setup.worker.log
    assert depth(setup, "batch.small") == 1
    assert (
        "run on the CPU, with a RAM budget of 1 GiB"
        in setup.start_worker("-Q", "batch", "--vram-budget=1G").log
    )
    assert get(result) == "small/hi"


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--vram-budget", "8"], {}, "--vram-budget is '8', which has no unit"),
        (["-Q", "batch.smal"], {}, "no model 'smal'. Did you mean 'small'?"),
        ([], {"CELERY_GPU_VRAM_BUDJET": "1GB"}, "Did you mean 'CELERY_GPU_VRAM_BUDGET'?"),
        ([], {"CELERY_GPU_LANES": "fast,slow"}, "The task describe: There is no lane 'interactive'"),
        ([], {"CELERY_GPU_PRELOAD_IMPORTS": "tourch"}, "'tourch', which is not installed"),
        ([], {"CELERY_BROKER_READ_URL": "memory://"}, "can't use the broker memory://"),
        (
            ["-P", "custom"],
            {"CELERY_CUSTOM_WORKER_POOL": "tests.apps.green:Pool"},
            "can't run in a gevent or eventlet worker",
        ),
        (["--gpu-devices", "0"], NO_GPU, "hides every GPU"),
    ],
)
@pytest.mark.slow
def test_a_worker_that_cannot_work_stops_and_says_why(launch, flags, env, message):
    worker = launch("lab", workers=0).start_worker(*flags, env=env, wait=False)
    assert worker.wait() != 0
    assert message in worker.log
    assert "Traceback" not in worker.log


@pytest.mark.slow
def test_a_warm_shutdown_finishes_running_tasks_and_gives_back_the_rest(launch):
    setup = launch("lab", *LANES)
    flag("slow-a").touch()
    running = setup.tasks.do.apply_async(["wait:go"], model="tidy")
    started("wait:go")
    waiting = [setup.tasks.do.apply_async(model=model) for model in ("tidy", "a")]
    wait_until(lambda: notes("loading", model="a"))
    processes = setup.worker.descendants()
    setup.worker.signal(signal.SIGTERM)
    setup.worker.wait_for_log("Evicting a from GPU 0: the worker is stopping")
    wait_until(lambda: depth(setup, "batch.a") == 1)
    flag("go").touch(), flag("load-a").touch()
    assert setup.worker.wait() == 0
    assert (running.state, len(notes("cleaned")), depth(setup, "batch.tidy")) == ("SUCCESS", 1, 1)
    assert not any(is_alive(process.pid) for process in processes)
    setup.start_worker(*LANES)
    assert all_of(waiting) == ["tidy/hi", "a/hi"]
    assert len(notes("run", word="wait:go")) == 1


@pytest.mark.parametrize("signals", [[signal.SIGQUIT], [signal.SIGINT, signal.SIGINT]])
@pytest.mark.slow
def test_a_cold_shutdown_puts_running_tasks_back_at_once(launch, signals):
    setup = launch("lab", *LANES)
    result = setup.tasks.do.delay("wait:go")
    pid = started("wait:go")["pid"]
    for number in signals:
        setup.worker.signal(number)
        setup.worker.wait_for_log("shutdown")
    setup.worker.wait()
    assert (is_alive(pid), depth(setup, "batch.small"), result.state) == (False, 1, "PENDING")


def test_nothing_outlives_a_killed_worker(launch):
    setup = launch("lab", *LANES)
    pids = get(setup.tasks.parent.delay())
    setup.tasks.do.apply_async(["wait:never"], model="a")
    started("wait:never")
    pids += [process.pid for process in setup.worker.descendants()]
    setup.worker.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)))
    assert setup.cards[0].used == 0


def test_what_a_task_started_ends_with_its_runner(launch):
    setup = launch("lab", *LANES, "--max-tasks-per-child", "2")
    pids = get(setup.tasks.parent.delay())
    all_of([setup.tasks.do.delay(n) for n in range(5)])
    wait_until(lambda: not any(map(is_alive, pids)))
    runners = [run["pid"] for run in notes("run")]
    assert [runners.count(pid) for pid in dict.fromkeys(runners)] == [1, 2, 2]


@pytest.mark.slow
def test_the_worker_goes_on_when_its_fork_server_is_killed(launch):
    setup = launch("lab", *LANES)
    result = setup.tasks.do.delay("wait:go")
    psutil.Process(started("wait:go")["pid"]).parent().kill()
    started("wait:go", 2)
    flag("go").touch()
    assert get(result) == "small/wait:go"


@pytest.mark.slow
def test_signals_are_sent_and_find_the_result_stored(launch):
    setup = launch("lab", workers=0, env={"LAB_SIGNALS": "1"})
    good, bad = setup.tasks.many.delay("x"), setup.tasks.many.delay("bad")
    setup.start_worker(*LANES)

    def story(result):
        return [
            (each["name"].removeprefix("task_"), each["stored"]) for each in notes("signal", id=result.id)
        ]

    wait_until(lambda: len(story(good)) == len(story(bad)) == 4)
    start = [("received", "PENDING"), ("prerun", "PENDING")]
    assert story(good) == [*start, ("success", "SUCCESS"), ("postrun", "SUCCESS")]
    assert story(bad) == [*start, ("failure", "FAILURE"), ("postrun", "FAILURE")]
    setup.worker.stop()
    pid = notes("loaded")[0]["pid"]
    assert [notes("signal", name=f"worker_process_{end}", pid=pid) != [] for end in ("init", "shutdown")] == [
        True
    ] * 2


def test_another_result_backend_stays_correct(launch, tmp_path):
    setup = launch("lab", *LANES, env={"CELERY_RESULT_BACKEND": f"file://{tmp_path}"})
    results = [task.delay(str(n)) for n in range(20) for task in (setup.tasks.do, setup.tasks.many)]
    assert [r.get(timeout=60, interval=0.02) for r in results] == [
        f"small/{n}" for n in range(20) for _ in "ab"
    ]


def run_script(setup, source, **env):
    script = setup.folder / "script.py"
    script.write_text(textwrap.dedent(source))
    process = LocalProcess(
        "script", [sys.executable, script], setup.folder / "script.log", setup.environ(env)
    )
    process.start()
    return contextlib.closing(process)


def test_an_app_in_a_script_with_its_own_lanes_and_no_missing_queues(launch):
    setup = launch("lab", workers=0)
    script = run_script(
        setup,
        """
        from celery import Celery
        import celery_gpu

        @celery_gpu.gpu_model(vram="1GB")
        def own(device):
            return device

        @celery_gpu.gpu_task(model=own)
        def where(model):
            return model

        app = Celery("script")
        celery_gpu.install(app)
        app.config_from_object({"gpu_lanes": ["now", "later"], "task_create_missing_queues": False})

        if __name__ == "__main__":
            where.apply_async(task_id="from-the-script")
            app.worker_main(["worker", "-Q", "later", "-c", "1", "--without-mingle"])
        """,
    )
    with script:
        assert get(setup.app.AsyncResult("from-the-script")) == "cpu"


def test_a_django_project_reads_its_namespace_and_runs_its_tasks(launch):
    setup = launch("lab", workers=0)
    (setup.folder / "site_settings.py").write_text(
        "CELERY_GPU_LANES = ['web']\nGPU_COUNT = 3\nSECRET_KEY = 'x'\n"
    )
    script = run_script(
        setup,
        """
        from celery import Celery
        import celery_gpu

        app = Celery("site")
        celery_gpu.install(app)
        app.config_from_object("django.conf:settings", namespace="CELERY")

        own = celery_gpu.gpu_model(name="own", vram="1GB")(lambda device: None)

        @celery_gpu.gpu_task(model=own, bind=True)
        def check(task, model):
            from django.apps import apps
            return [task.request.gpu_lane, apps.ready, hasattr(task, "delay_on_commit")]

        if __name__ == "__main__":
            check.apply_async(task_id="from-django")
            app.worker_main(["worker", "-c", "1", "--without-mingle"])
        """,
        DJANGO_SETTINGS_MODULE="site_settings",
    )
    with script:
        assert get(setup.app.AsyncResult("from-django")) == ["web", True, True]
