"""The GPUs tab in Flower. Celery imports this before every command, so the rest loads on use."""

import logging
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flower.app import Flower

logger = logging.getLogger(__name__)

_OLDEST = (2, 2)


def hook_command() -> None:
    """Have `celery flower` extend the application that it builds: Flower has no plugin interface."""
    if "celery.bin.celery" not in sys.modules:
        return
    try:
        from flower import command  # free: Celery imports it too, as one of its commands
    except Exception:  # missing, or broken, which Celery reports to those who run it
        return
    names = vars(command)
    build = names["Flower"]
    names["Flower"] = lambda *args, **options: extend(build(*args, **options))


def extend(application: Flower) -> Flower:
    """Add the tab, the API and the metrics to a Flower whose Celery app has the plugin."""
    import flower

    from ..plugin import installed

    app: Any = application.capp
    if app not in installed:
        logger.info("No GPUs tab: start Flower with -A and an app that calls celery_gpu.install(app).")
    elif flower.VERSION < _OLDEST:
        logger.warning(
            "No GPUs tab: it needs Flower 2.2, and this is %s. Run: pip install 'celery-gpu[flower]'",
            flower.__version__,
        )
    else:
        from .site import attach

        attach(application, installed[app])
    return application
