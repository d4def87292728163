"""One module for each kind of server."""

from importlib import import_module

from ...errors import ConfigurationError
from ..spec import Spec
lazy from .base import Backend


def open_backend(spec: Spec) -> Backend:
    """Imports the HTTP libraries, which a process that only sends tasks can do without."""
    try:
        for library in ("h11", "httpx"):
            import_module(library)
    except ImportError as error:
        raise ConfigurationError(
            f"The server {spec.name!r} needs {error.name}: pip install httpx h11 (the `servers` extra)."
        ) from error
    backend: Backend = import_module(f"{__name__}.{spec.kind}").BACKEND(spec)
    return backend
