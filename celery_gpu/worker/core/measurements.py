"""What has been measured of each model, for each type of device."""

import contextlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .entry import ModelEntry

_MOST_RECORDS = 10_000


@dataclass
class Measured:
    peak: int = 0  # on each device, without the context
    loaded: int = 0  # the part of that which it holds before any task
    gpus: int = 1
    complete: bool = False  # the peak covers a task, and not only the load
    load: float = 0.0
    runs: dict[str, float] = field(default_factory=dict)  # seconds a call, by task


class Measurements:
    def __init__(self, app: str = "", stored: dict[str, Any] | None = None) -> None:
        self.changed: set[str] = set()
        self._app = app
        self._imports: dict[str, list[str]] = (stored or {}).get("imports", {})
        self._records: dict[str, Measured] = {}
        for key, record in (stored or {}).get("models", {}).items():
            with contextlib.suppress(TypeError):
                self._records[key] = Measured(**record)

    def _key(self, entry: ModelEntry, device_name: str) -> str:
        """A change to the declaration starts the measuring afresh."""
        model = entry.model
        return json.dumps([self._app, entry.name, model.vram, model.gpus, model.files, device_name])

    def get(self, entry: ModelEntry, device_name: str) -> Measured:
        return self._records.get(self._key(entry, device_name)) or Measured()

    def change(self, entry: ModelEntry, device_name: str) -> Measured:
        self.changed.add(key := self._key(entry, device_name))
        return self._records.setdefault(key, Measured())

    def imports(self, family: str) -> list[str]:
        return self._imports.get(f"{self._app} {family}", [])

    def set_imports(self, family: str, names: list[str]) -> None:
        if set(names) != set(self.imports(family)):
            self._imports[f"{self._app} {family}"] = names
            self.changed.add(f"{self._app} {family}")

    def merge_into(self, stored: dict[str, Any]) -> dict[str, Any]:
        """`stored`, which other workers write too, with what has changed here since the last call."""
        changed, self.changed = self.changed, set()
        models = {key: record for key, record in stored.get("models", {}).items() if key not in changed}
        models |= {key: asdict(self._records[key]) for key in changed & self._records.keys()}
        imports = {key: self._imports[key] for key in changed & self._imports.keys()}
        return {
            "models": dict(list(models.items())[-_MOST_RECORDS:]),
            "imports": stored.get("imports", {}) | imports,
        }
