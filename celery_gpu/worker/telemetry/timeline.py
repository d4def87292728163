"""One device's loads, runs and evictions of the last minutes, in bounded space."""

from ...monitoring.activity import WINDOW, Span

MOST_SPANS = 240
_SHORT = 0.25  # a run shorter than this joins one that ended less than this before it


class Timeline:
    def __init__(self) -> None:
        self._spans: list[Span] = []

    def add(self, span: Span) -> None:
        if not (span["end"] - span["start"] < _SHORT and _join(self._spans, span, _SHORT)):
            self._spans.append(span)
            if len(self._spans) > MOST_SPANS:
                self._shrink(span["end"])

    def spans(self, now: float) -> list[Span]:
        self._forget(now)
        return [span.copy() for span in self._spans]

    def _forget(self, now: float) -> None:
        self._spans = [span for span in self._spans if span["end"] > now - WINDOW]

    def _shrink(self, now: float) -> None:
        """Give up detail first, and the oldest spans only if that is not enough."""
        self._forget(now)
        room = MOST_SPANS * 7 // 8
        for gap in (_SHORT, 1.0, 4.0):
            if len(self._spans) > room:
                spans, self._spans = self._spans, []
                for span in spans:
                    if not _join(self._spans, span, gap):
                        self._spans.append(span)
        del self._spans[:-room]


def _join(spans: list[Span], new: Span, gap: float) -> bool:
    """Lengthen a like run that ended within `gap`, unless its model has come or gone since."""
    if new["kind"] != "run":
        return False
    for span in spans[:-17:-1]:
        if span["model"] != new["model"]:
            continue
        if span["kind"] != "run":
            break
        if span["lane"] == new["lane"] and span["outcome"] == new["outcome"]:
            if new["start"] - span["end"] > gap:
                break
            span["start"], span["end"] = min(span["start"], new["start"]), max(span["end"], new["end"])
            span["count"] += new["count"]
            return True
    return False


def stretches(starts: tuple[float, ...], ends: tuple[float, ...]) -> list[tuple[float, float, int]]:
    """Consecutive attempts as (start, end, count), with short ones and the items of a batch together."""
    found = []
    first, last, count = starts[0], ends[0], 0
    for start, end in zip(starts, ends, strict=True):
        if end != last and (end - start >= _SHORT or not first <= start <= last + _SHORT):
            found.append((first, last, count))
            first, last, count = start, end, 0
        elif end > last:
            last = end
        count += 1
    return [*found, (first, last, count)]
