"""Marking the Redis connection pools that kombu and Celery make, so that a patch acts on those alone."""

import functools
from typing import Any


@functools.cache
def mark_pools(owner: Any, attribute: str, value: str) -> None:
    """For each client that the class `owner` creates from now on."""
    stock = owner._create_client

    def create_client(*args: Any, **kwargs: Any) -> Any:
        client = stock(*args, **kwargs)
        setattr(client.connection_pool, attribute, value)
        return client

    owner._create_client = create_client
