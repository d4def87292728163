"""Asking a server, and saying what went wrong."""

import functools
import json
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import httpx

from ..core.to_builtin import plain
from ..errors import ServerError, ServerRefused

_LONGEST_QUOTE = 2000


@functools.cache
def tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Api:
    def __init__(self, url: str, label: str, key: str = "", timeout: float | None = 30.0) -> None:
        self.url, self.label = url, label
        # Used directly, since a client would log every probe. Loading certificates takes 20 ms.
        self._transport = httpx.HTTPTransport(
            verify=tls() if url.startswith("https") else False,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            transport=self._transport,
        )

    def get(self, path: str, **options: Any) -> Any:
        return self.ask("GET", path, **options)

    def post(self, path: str, body: Any = None, **options: Any) -> Any:
        return self.ask("POST", path, json=body, **options)

    def ask(self, method: str, path: str, **options: Any) -> Any:
        """The JSON that it answers with, or None for an empty answer."""
        data = self.read(method, path, **options)
        return self.parse(data) if data else None

    def read(self, method: str, path: str, **options: Any) -> bytes:
        with self.open(method, path, **options) as response:
            return response.read()

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        if "json" in options:
            options["json"] = plain(options["json"])
        request = self._http.build_request(method, path, **options)
        try:
            with closing(self._transport.handle_request(request)) as response:
                if not response.is_success:
                    said = response.read().decode(errors="replace").strip()[:_LONGEST_QUOTE]
                    status = response.status_code
                    raise ServerRefused(
                        f"{self.label} answered {method} {path} with {status}: {said}", status
                    )
                yield response
        except httpx.TransportError as error:
            raise ServerError(f"{self.label} did not answer {method} {path}: {error!r}") from error

    def parse(self, data: str | bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError:
            raise ServerRefused(f"{self.label} answered with {data[:200]!r}, which is not JSON.") from None
