import random
import statistics
from types import SimpleNamespace

import pytest

from celery_gpu.monitoring.activity import WAIT_BUCKETS, WINDOW
from celery_gpu.scheduling import QueueKey
from celery_gpu.worker.core.instructions import Record
from celery_gpu.worker.telemetry import recorder
from celery_gpu.worker.telemetry.stats import Stats
from celery_gpu.worker.telemetry.timeline import MOST_SPANS, Timeline, stretches


def span(start, end, kind="run", model="a", outcome="SUCCESS"):
    return {
        "kind": kind, "model": model, "lane": "batch", "start": start, "end": end, "count": 1,
        "outcome": outcome, "detail": "",
    }  # fmt: skip


def drawn(spans, now=10):
    timeline = Timeline()
    for each in spans:
        timeline.add(each)
    return [(each["start"], each["end"], each["count"]) for each in timeline.spans(now)]


def test_short_runs_are_merged_but_long_ones_failures_and_pauses_stay_apart():
    spans = [span(0, 0.1), span(0.1, 0.2), span(0.2, 0.3, outcome="FAILURE"), span(0.3, 2), span(5, 5.1)]
    assert drawn(spans) == [(0, 0.2, 2), (0.2, 0.3, 1), (0.3, 2, 1), (5, 5.1, 1)]


def test_runs_are_not_merged_across_their_models_eviction():
    assert len(drawn([span(0, 0.1), span(0.1, 0.1, "evict"), span(0.1, 0.15, "load"), span(0.15, 0.2)])) == 4


def test_a_busy_timeline_loses_detail_but_still_covers_its_window():
    spans = drawn((span(tick * 0.4, tick * 0.4 + 0.3) for tick in range(750)), now=WINDOW)
    assert len(spans) <= MOST_SPANS
    assert (spans[0][0], sum(count for *_, count in spans)) == (0, 750)


def test_a_timeline_that_cannot_be_merged_keeps_its_newest_spans_and_forgets_old_ones():
    loads = [span(tick / 10, tick / 10, "load", str(tick)) for tick in range(1000)]
    spans = drawn(loads)
    assert len(spans) <= MOST_SPANS and spans[-1][0] == 99.9
    assert drawn(loads, now=100 + WINDOW) == []


def test_the_items_of_a_long_batch_are_one_stretch():
    assert stretches((0, 0, 5, 9, 9.1), (5, 5, 8, 9.1, 9.2)) == [(0, 5, 2), (5, 8, 1), (9, 9.2, 2)]


def test_figures_added_in_bulk_match_those_counted_one_by_one():
    chance, tally = random.Random(7), Stats("batch", "a")
    waits = [*(chance.lognormvariate(0, 4) for _ in range(2001)), *WAIT_BUCKETS]
    for at in range(0, len(waits), 50):
        some = waits[at : at + 50]
        tally.ran(at / 10, some, [0.5] * len(some), [len(some)], 1.0)
    counts, bounds = tally.series()["wait"]["counts"], [*WAIT_BUCKETS, float("inf")]
    assert [sum(counts[: i + 1]) for i in range(len(counts))] == [sum(w <= b for w in waits) for b in bounds]
    recent = tally.recent(250)
    assert (recent["count"], recent["run_mean"]) == (len(waits), 0.5)
    assert recent["wait_median"] == pytest.approx(statistics.median(waits), rel=0.02)
    assert recent["wait_p95"] == pytest.approx(sorted(waits)[int(0.95 * len(waits))], rel=0.02)
    assert tally.recent(250 + WINDOW) is None


def test_a_sender_whose_clock_is_ahead_waited_no_time():
    tally = Stats("batch", "a")
    tally.ran(0, [-30.0, 2.0], [1.0, 1.0], [2], 1.0)
    assert tally.series()["wait"]["sum"] == 2


def test_of_endless_variants_only_the_latest_figures_are_kept(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_KEPT", 3)
    figures = recorder.Recorder(
        SimpleNamespace(history=False), None, "one", SimpleNamespace(later=lambda *_: None)
    )
    for name in (name for number in range(10) for name in ("busy", f"v{number}")):
        job = {"request_dict": {}, "call": None, "eta": None, "queued_at": None, "id": "7f3a", "name": "draw"}
        figures.attempt(SimpleNamespace(key=QueueKey("batch", name), **job), "REVOKED")
        resident = SimpleNamespace(entry=SimpleNamespace(name=name), device=SimpleNamespace(label="GPU 0"))
        figures.record(Record("crashed", resident))
    activity = figures.activity([], [])
    kept = [("busy", 10), ("v8", 1), ("v9", 1)]
    assert [(each["model"], each["tasks"]["REVOKED"]) for each in activity["series"]] == kept
    assert [(each["model"], each["crashes"]) for each in activity["models"]] == kept
    assert len(figures.crashes_on("GPU 0")) == 3
