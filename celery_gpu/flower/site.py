"""Where the plugin joins Flower: routes, templates and the fields of task events."""

import functools
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flower.app import Flower
from flower.utils import strtobool
from tornado.template import Loader, Template
from tornado.web import RequestHandler

from ..client.plugin import Plugin
from ..compat.flower import keep_task_fields, patched_template
from ..core import headers
from ..monitoring.activity import describe_crashes
from ..monitoring.snapshot import Snapshot
from ..units import format_size
from . import api, layout, stock, views
from .feed import Feed

RECEIVED_FIELDS = (headers.LANE, headers.MODEL, headers.PROJECT)
TASK_FIELDS = (*RECEIVED_FIELDS, headers.DEVICE, "gpu_wait", "gpu_load")

ROUTES: dict[str, type[RequestHandler]] = {
    "/gpu/?": views.Tab,
    "/gpu/live": views.Live,
    "/gpu/why": views.Why,
    r"/gpu/static/(gpu\.css|gpu\.js)": views.Asset,
    "/api/gpu/?": api.Status,
    "/api/gpu/task/(.+)": api.TaskStatus,
    "/api/gpu/dead/retry/(.+)": api.Retry,
    "/broker": stock.Broker,
    "/api/queues/length": stock.QueueLengths,
    "/metrics": stock.Metrics,
}


class Templates(Loader):
    """Flower's templates as patched, and the plugin's own, whose names start with "gpu"."""

    def __init__(self, folder: str, root: str) -> None:
        def gpu_url(path: str, name: str = "") -> str:
            # Slashes too, which Tornado leaves: an id such as "../x" must not lead to another route.
            return root + path + quote(name, safe="")

        names = {
            "gpu_url": gpu_url,
            "layout": layout,
            "format_size": format_size,
            "describe_crashes": describe_crashes,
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
    settings["gpu_board"] = functools.partial(_board, templates, layout.Palette(), _retry_refusal(options))
    # These are tried before Flower's own.
    application.add_handlers(".*", [(re.escape(root) + path, handler) for path, handler in ROUTES.items()])
    keep_task_fields(TASK_FIELDS, RECEIVED_FIELDS)


def _board(templates: Templates, palette: layout.Palette, refusal: str, snapshot: Snapshot | None) -> bytes:
    if not snapshot:
        return b""
    template = templates.load("gpu-board.html")
    return template.generate(snapshot=snapshot, colours=palette.colours(snapshot), retry_refusal=refusal)


def _retry_refusal(options: Any) -> str:
    """Why the API would refuse the retry button, if it would."""
    if options.read_only:
        return "Flower is in read-only mode."
    if options.basic_auth or options.auth or strtobool(os.environ.get("FLOWER_UNAUTHENTICATED_API") or "no"):
        return ""
    return "Retrying needs Flower's API: set --basic_auth, --auth or FLOWER_UNAUTHENTICATED_API=true."
