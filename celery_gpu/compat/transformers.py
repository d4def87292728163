"""What building a `transformers` network notes in its process, and unpickling one does not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def registering_networks() -> Iterator[None]:
    """Around unpickling. Without it, a network ignores `output_hidden_states` and `output_attentions`."""
    base: Any = __import__("torch").nn.Module
    stock = base.__setstate__

    def set_state(network: Any, state: Any) -> None:
        stock(network, state)
        registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
        if registry is not None and hasattr(type(network), "_can_record_outputs"):
            # Older releases of the library take the class's name.
            registry[str(type(network)) if type(registry) is dict else network] = network._can_record_outputs

    base.__setstate__ = set_state
    try:
        yield
    finally:
        base.__setstate__ = stock
