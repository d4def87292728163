"""The tests of `tests/pytorch`, on the card."""

from ..pytorch.test_runner import *  # noqa: F403
