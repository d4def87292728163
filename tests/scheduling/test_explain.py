import pytest

from celery_gpu.units import GIB

from .bench import Bench


@pytest.fixture
def bench():
    bench = Bench(48, llama=40, sdxl=12, huge=80)
    bench.place("llama")
    return bench


def test_never_fitting_differs_from_not_fitting_now(bench):
    bench.send("batch.huge")
    assert bench.why("batch.huge") == (
        "huge needs 80 GiB, so it never fits here: the largest budget is 48 GiB, on GPU 0."
    )


SHORT = "sdxl needs 12 GiB, but GPU 0 has 8 GiB free: "


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (
            lambda b: b.start("batch.llama", expected=12),
            SHORT + "llama (40 GiB) is running a task in batch, about 12 s left.",
        ),
        (lambda b: b.send("batch.llama"), SHORT + "llama (40 GiB) has waiting tasks that go first."),
        (lambda b: b.declare("llama", 40, pin=True), SHORT + "llama (40 GiB) is pinned."),
        (
            lambda b: b.move("llama", "evicting"),
            SHORT + "llama (40 GiB) is being evicted.",
        ),
        (
            lambda b: b.use("realtime.llama", 100),
            SHORT + "the load would evict llama (40 GiB), in steady use, so it is put off for about 12 s.",
        ),
        (
            lambda b: b.scheduler.set_outside("GPU 0", 37 * GIB),
            "sdxl needs 12 GiB, but GPU 0 has 0 B free: other processes hold 37 GiB.",
        ),
        (
            lambda b: b.scheduler.close(b.devices["GPU 0"], "its driver can't be read"),
            "GPU 0 takes no work: its driver can't be read.",
        ),
        (
            lambda b: b.scheduler.bar("GPU 0", "sdxl", "it failed to load 3 times", 0),
            "sdxl is not loaded on GPU 0 for now: it failed to load 3 times.",
        ),
    ],
)
def test_a_wait_is_explained_with_its_cause_and_figures(bench, cause, expected):
    cause(bench)
    bench.send("batch.sdxl")
    assert not bench.next().startswith("load")
    assert bench.why("batch.sdxl") == expected


def test_a_queue_that_is_being_served_says_so_once():
    bench = Bench(*[24] * 8, whisper=5)
    bench.send("batch.whisper", 500)
    for device, where in (("GPU 0", "GPU 0"), ("GPU 3", "GPU 0 and GPU 3"), ("GPU 5", "3 devices")):
        bench.place("whisper", device=device)
        bench.start("batch.whisper", device)
        assert bench.why("batch.whisper") == f"Earlier tasks from this queue are running on {where}."


def test_a_model_that_is_busy_with_another_lane_is_named_once(bench):
    bench.start("realtime.llama", expected=12)
    bench.send("batch.llama")
    assert (
        bench.why("batch.llama") == "On GPU 0, llama (40 GiB) is running a task in realtime, about 12 s left."
    )


def test_of_many_devices_only_the_one_with_the_best_prospect_is_told():
    bench = Bench(48, 48, 48, llama=40, sdxl=12)
    bench.scheduler.close(bench.devices["GPU 0"], "it is drained")
    bench.scheduler.set_outside("GPU 1", 40 * GIB)
    bench.place("llama", device="GPU 2")
    bench.start("batch.llama", "GPU 2", expected=12)
    bench.send("batch.sdxl")
    assert bench.why("batch.sdxl") == (
        "sdxl needs 12 GiB, but GPU 2 has 8 GiB free: "
        "llama (40 GiB) is running a task in batch, about 12 s left."
    )
