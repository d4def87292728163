"""One loaded model that serves all of its variants."""

from typing import Any

from .model import GpuModel, resolve_model


class Switcher:
    def __init__(self, declared: GpuModel[Any], value: Any) -> None:
        self.name = ""  # as it was last asked for; empty while the model's state is not known
        self._declared, self._value = declared, value

    def select(self, name: str) -> None:
        if name != self.name and self._declared.switch:
            variant, self.name = resolve_model(name).partition(":")[2], ""
            self._declared.switch(self._value, variant)
            self.name = name
