"""The tests of `tests/runner`, on the card."""

from ..runner.test_runner import *  # noqa: F403
