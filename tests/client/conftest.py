import pytest

from ..support import LANES


@pytest.fixture(scope="module")
def media(module_launch):
    return module_launch("media", *LANES)
