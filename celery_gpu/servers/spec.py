"""A server as it was declared."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from ..errors import ConfigurationError

type Mode = Literal["managed", "attached", "remote"]
type Urls = str | Iterable[str]


@dataclass(frozen=True)
class Spec:
    kind: str  # a module in backends/
    name: str
    mode: Mode
    model: str = ""  # as the server knows it
    path: str = ""
    urls: tuple[str, ...] = ()
    api_key: str = field(default="", repr=False)
    context: int | None = None  # tokens per request
    concurrency: int = 1
    cpu_fallback: bool = False
    sleep: bool = False
    ready: str = ""  # the path that a custom server is probed at
    program: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)


def parse_urls(given: Urls, usual_port: int) -> tuple[str, ...]:
    """From a list, or text with commas. `usual_port` completes a bare host name."""
    items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    texts = [text for item in items for text in re.split(r"\s*,\s*", str(item).strip()) if text]
    if not texts:
        raise ConfigurationError("url= is empty. Give an address, or leave it out to have a server started.")
    return tuple(dict.fromkeys(_parse_url(text, usual_port) for text in texts))


def _parse_url(text: str, usual_port: int) -> str:
    if "@" in text:
        raise ConfigurationError("url= holds a password, which status would show. Give it as api_key=.")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port or (None if "://" in text else usual_port)
        host = parts.hostname or ""
        valid = re.fullmatch(r"[\w.:-]+", host, re.A) and re.fullmatch(r"[!-~]*", parts.path)
    except ValueError:
        valid = None
    if not valid or parts.scheme not in ("http", "https") or parts.query or parts.fragment:
        raise ConfigurationError(
            f"url= has {text!r}, which is not a server's address, such as 'http://localhost:{usual_port}'."
        )
    host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host) or (f"[{host}]" if ":" in host else host)
    return f"{parts.scheme}://{host}{f':{port}' if port else ''}{parts.path.rstrip('/').removesuffix('/v1')}"


def is_this_host(url: str) -> bool:
    """By its text alone, so that every process that declares it agrees."""
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("localhost", "host.docker.internal", socket.gethostname().lower())
