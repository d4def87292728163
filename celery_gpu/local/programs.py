"""Find a program on PATH, or else fetch conda-forge's build into the user's cache."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import sys
from pathlib import Path
lazy import asyncio

from ..errors import ProgramError


def find_program(*names: str, package: str) -> Path:
    """The first of `names` on PATH, or else the first in `package`, a spec such as "redis-server>=7"."""
    found = _which(names, None) or _which(names, fetch_package(package) / "bin")
    if not found:
        raise ProgramError(f"{names[0]} is neither on PATH nor in conda-forge's {package!r}. Install it.")
    return found


def fetch_package(package: str) -> Path:
    """The folder that holds `package` and what it needs, fetched on first use.

    Each package has a folder of its own, since some can't share their libraries.
    """
    digest = hashlib.sha256(f"{package} {platform.machine()}".encode()).hexdigest()[:8]
    name = re.split(r"[^\w.-]", package)[0]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "celery-gpu"
    prefix = cache / f"{name}-{digest}"
    # Packages embed their own path, so they are installed in place and marked complete afterwards.
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / f"{prefix.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_install(package, prefix, cache / "downloads"))
                complete.touch()
    except OSError as error:
        raise ProgramError(
            f"{name} can't be installed in {cache}: {error}. Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return prefix


async def _install(package: str, prefix: Path, downloads: Path) -> None:
    try:
        import rattler
    except ImportError as error:
        raise ProgramError(
            f"Fetching {package!r} needs py-rattler. Run `pip install py-rattler` (the `local-redis` extra), "
            "or install the program with your package manager so that it is on PATH."
        ) from error

    print(f"Fetching {package} from conda-forge into {prefix} (once only)", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [package],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
    except Exception as error:  # rattler's errors have no common base
        raise ProgramError(
            f"{package!r} could not be fetched from conda-forge: {str(error).strip()}\n"
            "Check the network, or install the program with your package manager so that it is on PATH."
        ) from error


def _which(names: tuple[str, ...], folder: Path | None) -> Path | None:
    return next(
        (Path(found).absolute() for name in names if (found := shutil.which(name, path=folder))), None
    )
