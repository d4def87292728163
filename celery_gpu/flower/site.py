"""Where the plugin joins Flower: routes, templates and the fields of task events."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from flower.app import Flower
from flower.utils import strtobool
from tornado.template import Loader, Template
from tornado.web import RequestHandler

from ..client.plugin import Plugin
from ..compat.flower import forget_old_failures, keep_task_fields, patched_template
from ..core import headers
from ..monitoring.activity import describe_crashes
from ..monitoring.snapshot import Snapshot, describe_silence
from ..units import format_size
from . import api, layout, stock, views
from .feed import Feed
from .usage import History

RECEIVED_FIELDS = (headers.LANE, headers.MODEL, headers.PROJECT)
TASK_FIELDS = (*RECEIVED_FIELDS, headers.DEVICE, "gpu_wait", "gpu_load")

ROUTES: dict[str, type[RequestHandler]] = {
    "/gpu/?": views.Tab,
    "/gpu/live": views.Live,
    "/gpu/usage": views.Usage,
    "/gpu/why": views.Why,
    r"/gpu/static/(gpu\.css|gpu\.js)": views.Asset,
    "/api/gpu/?": api.Status,
    "/api/gpu/task/(.+)": api.TaskStatus,
    "/api/gpu/dead/retry/(.+)": api.Retry,
    "/api/gpu/(drain|resume|unload)": api.Steer,
    "/api/gpu/cancel": api.Cancel,
    "/broker": stock.Broker,
    "/api/queues/length": stock.QueueLengths,
    "/metrics": stock.Metrics,
}


class Templates(Loader):
    """Flower's templates as patched, and the plugin's own, whose names start with "gpu"."""

    def __init__(self, folder: str, root: str) -> None:
        def gpu_url(path: str, name: str = "", **query: str) -> str:
            # Slashes too, which Tornado leaves: an id such as "../x" must not lead to another route.
            return root + path + quote(name, safe="") + (f"?{urlencode(query)}" if query else "")

        names = {
            "gpu_url": gpu_url,
            "layout": layout,
            "format_size": format_size,
            "describe_crashes": describe_crashes,
            "describe_silence": describe_silence,
        }
        super().__init__(folder, namespace=names)

    def _create_template(self, name: str) -> Template:
        folder = Path(__file__).with_name("templates") if name.startswith("gpu") else Path(self.root)
        text = (folder / name).read_text(encoding="utf-8")
        return Template(patched_template(name, text, TASK_FIELDS), name=name, loader=self)


def attach(application: Flower, plugin: Plugin) -> None:
    options, settings = application.options, application.settings
    root = f"/{(options.url_prefix or '').strip('/')}".rstrip("/")
    templates = Templates(settings["template_path"], root)
    settings["template_loader"], settings["gpu_feed"] = templates, Feed(plugin)
    settings["gpu_board"] = Board(templates, layout.Palette(), _refusal(options))
    settings["gpu_history"] = History(plugin)
    # These are tried before Flower's own.
    application.add_handlers(".*", [(re.escape(root) + path, handler) for path, handler in ROUTES.items()])
    keep_task_fields(TASK_FIELDS, RECEIVED_FIELDS)
    forget_old_failures(headers.LANE)


@dataclass(frozen=True)
class Board:
    """Renders a snapshot. Viewers who have the same lists open have equal boards, and share the work."""

    templates: Templates
    palette: layout.Palette
    refusal: str = ""
    opened: frozenset[str] = frozenset()

    def __call__(self, snapshot: Snapshot | None) -> bytes:
        if not snapshot:
            return b""
        colours, template = self.palette.colours(snapshot), self.templates.load("gpu-board.html")
        return template.generate(snapshot=snapshot, colours=colours, refusal=self.refusal, opened=self.opened)


def _refusal(options: Any) -> str:
    """Why the API would refuse the tab's buttons, if it would."""
    if options.read_only:
        return "Flower is in read-only mode, so Drain, Resume, Unload, Cancel and Retry are off."
    if options.basic_auth or options.auth or strtobool(os.environ.get("FLOWER_UNAUTHENTICATED_API") or "no"):
        return ""
    return (
        "Drain, Resume, Unload, Cancel and Retry need Flower's API: "
        "set --basic_auth, --auth or FLOWER_UNAUTHENTICATED_API=true."
    )
