"""Where the plugin joins Flower: routes, templates and the fields of task events."""

import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from celery import states
from celery.events.state import Task
from flower.utils import strtobool
from tornado.template import Loader, Template
from tornado.web import RequestHandler

from .. import headers
from ..activity import describe_crashes
from ..units import format_size
from . import api, layout, stock, views
from .feed import Feed

if TYPE_CHECKING:
    from flower.app import Flower

    from ..plugin import Plugin
    from ..snapshot import Snapshot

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

# Flower's templates have no blocks at these places, so the first match of each text is replaced.
PATCHES = {
    "navbar.html": ("</ul>", '{% include "gpu-tab.html" %}</ul>'),
    "task.html": (
        "{% for name in task._fields %}",
        '{% include "gpu-task-rows.html" %}'
        f"{{% for name in [each for each in task._fields if each not in {TASK_FIELDS}] %}}",
    ),
}


class Templates(Loader):
    """Flower's templates with the patches above, and the plugin's own, whose names start with "gpu"."""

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
        if name in PATCHES:
            text = text.replace(*PATCHES[name], 1)
        return Template(text, name=name, loader=self)


def attach(application: Flower, plugin: Plugin) -> None:
    options, settings = application.options, application.settings
    root = f"/{(options.url_prefix or '').strip('/')}".rstrip("/")
    templates = Templates(settings["template_path"], root)
    settings["template_loader"], settings["gpu_feed"] = templates, Feed(plugin)
    settings["gpu_board"] = functools.partial(_board, templates, layout.Palette(), _retry_refusal(options))
    # These are tried before Flower's own.
    application.add_handlers(".*", [(re.escape(root) + path, handler) for path, handler in ROUTES.items()])
    _keep_task_fields(Task)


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


def _keep_task_fields(task: Any) -> None:
    """Flower's API and its saved state hold only the fields that Celery lists."""
    if TASK_FIELDS[0] in task._fields:
        return
    for name in TASK_FIELDS:
        setattr(task, name, None)
    task._fields += TASK_FIELDS
    task.merge_rules[states.RECEIVED] += RECEIVED_FIELDS
