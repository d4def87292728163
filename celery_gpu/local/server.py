"""What the local servers share: a port, a folder and a `with` block."""

import shutil
import tempfile
from pathlib import Path
from typing import Self

from .process import LocalProcess, free_port


class LocalServer(LocalProcess):
    """After `kill()` or `stop()`, `start()` uses the same port and folder."""

    def _take_place(self, kind: str, port: int | None = None, folder: Path | None = None) -> None:
        """Without a `folder`, a temporary one is used and removed at the end."""
        self.port = port or free_port()
        self._temporary = folder is None
        self.folder = folder or Path(tempfile.mkdtemp(prefix=f"{kind}-"))
        self.folder.mkdir(parents=True, exist_ok=True)

    def restart(self) -> None:
        """Crash and come back."""
        self.kill()
        self.start()

    def close(self) -> None:
        super().close()
        if self._temporary:
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
