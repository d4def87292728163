import importlib.util

import pytest

from ..harness import missing


@pytest.fixture(scope="module")
def host():
    """Where the tests run: the CPU, behind a simulated card."""
    if not importlib.util.find_spec("torch"):
        missing("PyTorch")
    return {"cards": ["8GB"], "env": {}}
