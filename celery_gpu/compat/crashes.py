"""Keeping a native crash's stacks where the worker reads them."""

import faulthandler


def send_stacks_to(fd: int) -> None:
    """For good: faulthandler has one destination, and any later call of `enable` would take it over."""
    faulthandler.enable(fd)
    for name in ("enable", "disable"):
        setattr(faulthandler, name, lambda *_, **__: None)
