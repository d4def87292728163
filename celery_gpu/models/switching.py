"""A runner's loaded model, which with `switch` serves all of its variants."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from .model import GpuModel
from .registry import resolve_model


class Switcher:
    def __init__(self, loaded_as: str, declared: GpuModel[Any], value: Any) -> None:
        self.name = ""  # as it was last asked for; empty while the model's state is not known
        self.spoilt = False  # a switch has failed, and may have left an adapter half loaded
        self.loaded_as, self._declared, self.value = loaded_as, declared, value

    def select(self, name: str) -> None:
        if name != self.name and self._declared.switch:
            variant, self.name = resolve_model(name).partition(":")[2], ""
            try:
                self._declared.switch(self.value, variant)
            except BaseException:
                self.spoilt = True
                raise
            self.name = name

    @contextmanager
    def selected(self, name: str) -> Iterator[None]:
        before = self.name
        try:
            self.select(name)
            yield
        finally:
            if before:
                self.select(before)

    def stepping(self, name: str, chunks: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Each step runs on the variant `name`, and whoever reads the chunks has their own in between."""
        with closing(chunks):
            while True:
                with self.selected(name):
                    try:
                        chunk = next(chunks)
                    except StopIteration as stop:
                        return stop.value
                yield chunk
