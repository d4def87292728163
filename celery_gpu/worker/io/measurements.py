"""Keeping measurements across restarts. The file is only a cache, so losing it costs a new measuring."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from ..core.measurements import Measurements

logger = logging.getLogger(__name__)

FORMAT = 1


class MeasurementsFile:
    def __init__(self, folder: Path | None) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "celery_gpu")
        self._path = (folder or state) / f"measurements-{os.getuid()}.json"

    def read(self, app: str) -> Measurements:
        return Measurements(app, self._stored())

    def save(self, measurements: Measurements) -> None:
        if not measurements.changed:
            return
        data = {"format": FORMAT, **measurements.merge_into(self._stored())}
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(data))
            draft.replace(self._path)
        except OSError as error:
            logger.debug("Measurements can't be saved: %s", error)

    def _stored(self) -> dict[str, Any]:
        try:
            data = json.loads(self._path.read_bytes())
        except OSError, ValueError:
            return {}
        return data if isinstance(data, dict) and data.get("format") == FORMAT else {}
