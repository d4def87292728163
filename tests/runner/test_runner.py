"""Each feature that touches the runner, with real PyTorch. `make test-gpu` runs these on a card too."""

import pytest
from celery.exceptions import SoftTimeLimitExceeded, TaskRevokedError, TimeLimitExceeded

import celery_gpu
from celery_gpu.testing import wait_until

from ..apps.journal import flag, notes
from ..support import LANES, Together, all_of, get, is_alive

pytestmark = pytest.mark.slow
ENV = {"CELERY_GPU_VRAM_BUDGET": "5GB", "CELERY_GPU_PRELOAD_IMPORTS": "torch"}


@pytest.fixture(scope="module")
def setup(module_launch, host):
    return module_launch("tests.runner.app", *LANES, cards=host["cards"], env=ENV | host["env"])


@pytest.fixture(scope="module")
def right(setup):
    """The answer for a seed, worked out in this process. A card may multiply with fewer digits."""
    import torch

    with torch.no_grad():  # which puts back what the loader changes
        model = setup.tasks.Encoder("cpu")
    return lambda seed: pytest.approx(model([seed])[0].tolist(), abs=0.02)


def runner(setup, model="encoder"):
    return get(setup.tasks.one.apply_async([0], model=model))["pid"]


def test_a_batch_gives_each_task_its_own_row(setup, right):
    sent = Together(setup, map(setup.tasks.encode.s, range(8)))
    assert sent.values == [right(seed) for seed in range(8)]
    assert sent.batches == [list(range(8))]


def test_an_error_from_cpp_fails_one_item_and_the_split_keeps_the_others_rows(setup, right):
    before, seeds = runner(setup), [1, 2, 3, 4, 5, -6, 7, 8]
    values = Together(setup, map(setup.tasks.encode.s, seeds)).values
    assert "shapes cannot be multiplied" in str(values.pop(5))
    assert values == [right(seed) for seed in seeds if seed > 0]
    assert runner(setup) == before


def test_an_error_from_cpp_that_the_function_catches_leaves_the_batch_whole(setup, right):
    sent = Together(setup, map(setup.tasks.forgiving.s, [1, -2, 3]))
    assert sent.values == [right(1), right(2), right(3)]
    assert sent.batches == [[1, -2, 3]]


def test_an_error_from_cpp_in_a_single_task(setup):
    before = runner(setup)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        get(setup.tasks.one.delay(-1))
    assert runner(setup) == before


def test_a_map_keeps_each_row_of_a_reused_buffer(setup, right):
    assert get(setup.tasks.encode.map(range(20)).delay()) == [right(seed) for seed in range(20)]


@pytest.mark.parametrize(
    ("limit", "error"), [("soft_time_limit", SoftTimeLimitExceeded), ("time_limit", TimeLimitExceeded)]
)
def test_only_the_item_that_spins_meets_its_time_limit(setup, right, limit, error):
    calls = (setup.tasks.encode.s(seed).set(**{limit: 2}) for seed in (1, "spin", 2))
    first, spun, last = Together(setup, calls).values
    assert (first, type(spun), last) == (right(1), error, right(2))


def test_a_revoke_ends_a_task_that_is_inside_pytorch(setup, right):
    before = len(notes("spinning"))
    spinning = setup.tasks.spin.delay()
    wait_until(lambda: len(notes("spinning")) > before)
    spinning.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        get(spinning)
    assert get(setup.tasks.one.delay(3))["vector"] == right(3)


def test_threads_share_one_model_and_its_grad_mode_and_fail_alone(setup, right):
    results = [setup.tasks.one.apply_async([seed, "threads"], model="shared") for seed in (1, -2, 3)]
    wait_until(lambda: len(notes("holding", gate="threads")) == 3)
    flag("threads").touch()
    first, failed, last = all_of(results)
    assert (first["vector"], type(failed), last["vector"]) == (right(1), RuntimeError, right(3))
    assert (first["pid"], first["grad"]) == (last["pid"], False)


@pytest.mark.parametrize(
    ("limit", "error"), [("soft_time_limit", SoftTimeLimitExceeded), ("time_limit", TimeLimitExceeded)]
)
def test_a_time_limit_stops_a_thread_and_keeps_the_model(setup, limit, error):
    before = runner(setup, "shared")
    with pytest.raises(error):
        get(setup.tasks.spin.apply_async(model="shared", **{limit: 0.5}))
    assert runner(setup, "shared") == before


def test_threads_have_every_mode_that_the_loader_set_for_its_own(setup):
    wanted = {"grad": False, "inference": True, "dtype": "torch.float16", "device": "meta", "threads": 3}
    assert get(setup.tasks.modes.delay()) == [wanted, wanted]


def test_tensors_are_streamed_until_an_error(setup, right):
    result = setup.tasks.generate.delay([1, 2, 3])
    assert list(celery_gpu.stream(result, timeout=30)) == get(result) == [right(1), right(2), right(3)]
    chunks = iter(celery_gpu.stream(setup.tasks.generate.delay([4, -5]), timeout=30))
    assert next(chunks) == right(4)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        next(chunks)


def test_an_eviction_ends_the_runner_and_changed_weights_go_with_it(setup, right):
    get(setup.tasks.damage.delay())
    damaged = get(setup.tasks.one.delay(1))
    assert damaged["vector"] != right(1)
    assert get(setup.tasks.one.apply_async([1], model="large"))["vector"] == right(1)
    assert not is_alive(damaged["pid"])
    assert get(setup.tasks.one.delay(1))["vector"] == right(1)


def test_no_runner_has_crashed(setup):
    assert celery_gpu.status(setup.app, 10)["workers"][0]["counts"]["crashes"] == 0
