"""What has been revoked, as the broker keeps it."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from celery.worker import state

from ...broker import revokes
from ...core import headers

_MOST = 1_000_000


class Revokes:
    def __init__(self, kept_for: float) -> None:
        self.at: OrderedDict[str | tuple[str, str], float] = OrderedDict()  # by id, or by stamp and value
        self._kept_for = kept_for

    def learn(self, texts: Iterable[bytes]) -> None:
        for revoked in filter(None, map(revokes.read, texts)):
            stamps = ((name, value) for name, values in revoked["stamps"].items() for value in values)
            keys: list[str | tuple[str, str]] = [*revoked["ids"], *stamps]
            for key in keys:
                self.at[key] = max(revoked["at"], self.at.pop(key, 0.0))
        oldest = time.time() - self._kept_for
        while self.at and (len(self.at) > _MOST or next(iter(self.at.values())) < oldest):
            self.at.popitem(last=False)

    def cover(self, request: Mapping[str, Any], stamps: Mapping[str, Any]) -> bool:
        """An id or a stamp may be used again for new work, which must not be lost to an old revoke."""
        began_at = headers.began_at(request) or 0.0
        if at := self.at.get(str(request["id"])):
            # After an ordinary task, nothing says when its chain was sent.
            undated = request.get("parent_id") and headers.BEGAN_AT not in request
            if undated or began_at < at + state.REVOKE_EXPIRES:
                return True
        stamped = ((name, value) for name, values in stamps.items() for value in revokes.words(values))
        return any(began_at < self.at.get(key, 0.0) for key in stamped)
