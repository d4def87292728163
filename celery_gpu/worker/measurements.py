"""What has been measured of each model, kept across restarts for each type of device."""

import contextlib
import json
import logging
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..core.settings import Settings
from ..models.model import GpuModel

logger = logging.getLogger(__name__)

FORMAT = 1
_MOST_RECORDS = 10_000


@dataclass
class Measured:
    peak: int = 0  # on each device, without the context
    gpus: int = 1
    complete: bool = False  # the peak covers a task, and not only the load
    load: float = 0.0
    runs: dict[str, float] = field(default_factory=dict)  # seconds a call, by task


class Measurements:
    """Only a cache: a file that can't be read or written costs no more than measuring again."""

    def __init__(self, settings: Settings, app: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "celery_gpu")
        self._path = (settings.ledger_dir or state) / f"measurements-{os.getuid()}.json"
        self._app = app
        stored = self._read()
        self._records: dict[str, Measured] = {}
        for key, record in stored.get("models", {}).items():
            with contextlib.suppress(TypeError):
                self._records[key] = Measured(**record)
        self._imports: dict[str, list[str]] = stored.get("imports", {})
        self._changed: set[str] = set()

    def _key(self, name: str, model: GpuModel[Any], device_name: str) -> str:
        """A change to the declaration starts the measuring afresh."""
        return json.dumps([self._app, name, model.vram, model.gpus, model.files, device_name])

    def get(self, name: str, model: GpuModel[Any], device_name: str) -> Measured:
        return self._records.get(self._key(name, model, device_name)) or Measured()

    def change(self, name: str, model: GpuModel[Any], device_name: str) -> Measured:
        key = self._key(name, model, device_name)
        self._changed.add(key)
        return self._records.setdefault(key, Measured())

    def imports(self, family: str) -> list[str]:
        return self._imports.get(f"{self._app} {family}", [])

    def set_imports(self, family: str, names: list[str]) -> None:
        if set(names) != set(self.imports(family)):
            self._imports[f"{self._app} {family}"] = names
            self._changed.add(f"{self._app} {family}")

    def save(self) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, set()
        stored = self._read()  # other workers write it too
        models = {key: record for key, record in stored.get("models", {}).items() if key not in changed}
        models |= {key: asdict(self._records[key]) for key in changed & self._records.keys()}
        imports = stored.get("imports", {}) | {
            key: self._imports[key] for key in changed & self._imports.keys()
        }
        data = {"format": FORMAT, "models": dict(list(models.items())[-_MOST_RECORDS:]), "imports": imports}
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(data))
            draft.replace(self._path)
        except OSError as error:
            logger.debug("Measurements can't be saved: %s", error)

    def _read(self) -> dict[str, Any]:
        try:
            data = json.loads(self._path.read_bytes())
        except OSError, ValueError:
            return {}
        return data if isinstance(data, dict) and data.get("format") == FORMAT else {}
