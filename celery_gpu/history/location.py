"""Which database holds the history, from `gpu_database_url` as people write it."""

import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ConfigurationError

_URL = re.compile(r"(?:db\+)?(\w+)(?:\+\w+)?://(.*)", re.DOTALL)  # Celery's result backends start with db+
_LOGIN = re.compile(r"([^:/]*):(.*)@", re.DOTALL)
_FORMS = "Write sqlite:////path/to/history.db or postgresql://user:password@host/database."


@dataclass(frozen=True)
class Location:
    name: str  # for messages, so without the password
    file: Path | None = None  # SQLite
    url: str = field(default="", repr=False)  # PostgreSQL


def locate(given: str, app_name: str | None) -> Location:
    if not given:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        name = re.sub(r"[^\w.-]", "_", app_name or "app")[:100]
        return _file(f"{state}/celery_gpu/history-{name}.db")
    if not (match := _URL.fullmatch(given)):
        if re.match(r"[/~.]|[\w./-]+\.(db|sqlite3?)$", given):
            return _file(given)
        raise ConfigurationError(
            f"gpu_database_url is neither a URL nor a path. {_FORMS} For no history, set gpu_history to off."
        )
    scheme, rest = match[1].lower(), match[2]
    if scheme in ("postgres", "postgresql"):
        return _server(rest)
    if scheme != "sqlite":
        raise ConfigurationError(f"gpu_database_url names {scheme}, which can't hold the history. {_FORMS}")
    path = rest.partition("?")[0]
    if not path.startswith("/") or path in ("/", "/:memory:"):
        raise ConfigurationError(
            "gpu_database_url names no file. Write sqlite:///relative.db, or sqlite:////absolute/path.db."
        )
    return _file(path[1:])


def _file(path: str) -> Location:
    file = Path(os.path.expanduser(path)).absolute()
    return Location(str(file), file)


def _server(rest: str) -> Location:
    if not importlib.util.find_spec("psycopg"):
        raise ConfigurationError(
            "gpu_database_url names PostgreSQL, whose driver is missing. "
            "Run `pip install 'psycopg[binary]'` (the `postgresql` extra)."
        )
    # A password may hold @, / and ? as they are, so options begin only after the last @.
    cut = rest.find("?", rest.rfind("@") + 1)
    address, options = (rest, "") if cut < 0 else (rest[:cut], rest[cut:])
    shown = address
    if login := _LOGIN.match(address):
        user, password = (part.replace("@", "%40") for part in login.groups())
        place = address[login.end() :]
        address, shown = f"{user}:{password}@{place}", f"{login[1]}@{place}"
    if not re.fullmatch(r"([^/]*@)?(\[[^]]+\]|[^:/]*)(:\d{1,5})?(/.*)?", shown):
        raise ConfigurationError(f"gpu_database_url has a host or port that can't be read. {_FORMS}")
    return Location(f"postgresql://{shown.partition('?')[0]}", url=f"postgresql+psycopg://{address}{options}")
