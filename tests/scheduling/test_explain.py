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
        (lambda b: b.send("batch.llama"), SHORT + "llama (40 GiB) has queued work."),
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
            lambda b: b.scheduler.bar("GPU 0", "sdxl", "it failed to load 3 times"),
            "sdxl is not loaded on GPU 0 for now: it failed to load 3 times.",
        ),
    ],
)
def test_a_wait_is_explained_with_its_cause_and_figures(bench, cause, expected):
    cause(bench)
    bench.send("batch.sdxl")
    assert not bench.next().startswith("load")
    assert bench.why("batch.sdxl") == expected
