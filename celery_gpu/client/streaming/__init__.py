"""The chunks that a task yields, on their way to whoever has its id."""

from .reader import Stream, stream

__all__ = ["Stream", "stream"]
