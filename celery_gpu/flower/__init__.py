"""The GPUs tab in Flower."""

import logging
from typing import Any

import flower

from ..client.plugin import installed
lazy from .site import attach

logger = logging.getLogger(__name__)

_OLDEST = (2, 2)


def extend(application: Any) -> Any:
    """Add the tab, the API and the metrics to a Flower whose Celery app has the plugin."""
    if application.capp not in installed:
        return application
    if flower.VERSION < _OLDEST:
        logger.warning(
            "No GPUs tab: it needs Flower 2.2, and this is %s. Run: pip install 'flower~=2.2.0'",
            flower.__version__,
        )
    else:
        attach(application, installed[application.capp])
    return application
