"""A model from RAM must answer exactly as a plain load of it does."""

import importlib.util

import pytest

from ..harness import missing
from ..support import LANES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
MODELS = ("sentiment", "minilm", "gpt:float32", "gpt:bfloat16")


def test_copies_answer_like_plain_loads_even_after_a_task_has_spoilt_their_weights(launch):
    if not importlib.util.find_spec("sentence_transformers"):
        missing("sentence-transformers")
    setup = launch("pipelines", *LANES)

    def ask(model, spoil=False):
        return setup.tasks.answer.apply_async(["The cat sat on the mat", spoil], model=model).get(600)

    plain = [ask(f"plain-{model}")["value"] for model in MODELS]
    first = [ask(model, spoil=True) for model in MODELS]
    again = [ask(model) for model in MODELS]
    assert [each["value"] for each in first] == [each["value"] for each in again] == plain
    assert [each[1:3] for each in plain[2:]] == [["torch.float32", True], ["torch.bfloat16", True]]
    assert "is not kept in RAM" not in setup.worker.log
    assert len({each["pid"] for each in again}) == 1
    assert setup.tasks.tune.delay().get(600) != ask("minilm")["pid"]
    assert "PyTorch's matmul precision has been changed" in setup.worker.log
