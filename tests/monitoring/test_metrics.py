import json
import re
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import celery_gpu
from celery_gpu.errors import BrokerUnavailable, ConfigurationError
from celery_gpu.local import free_port
from celery_gpu.metrics import METRICS, PREFIX, collector
from celery_gpu.worker.telemetry.metrics_server import parse_address

from ..apps.journal import flag
from ..support import all_of, dead_letters, get, started

ROOT = Path(__file__).parents[2]
GIB = 2**30


def parse(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def scrape(get_snapshot):
    registry = CollectorRegistry()
    registry.register(collector(get_snapshot))
    return generate_latest(registry).decode()


def total(samples, name, **labels):
    found = [each for each in samples if each.name == PREFIX + name and labels.items() <= each.labels.items()]
    assert found, f"there is no {name} with {labels}"
    return sum(each.value for each in found)


@pytest.fixture(scope="module")
def setup(module_launch):
    """A worker that has batched, failed, evicted and run out of memory, and now runs one task."""
    setup = module_launch("lab", workers=0, env={"CELERY_GPU_HISTORY": "off"})
    tasks, setup.port = setup.tasks, free_port()
    flag("broken-c").touch()
    results = [tasks.many.delay(f"private-{number}") for number in range(8)]
    setup.start_worker("-Q", "batch", "--gpu-metrics-port", str(setup.port))
    all_of(results)
    for word, model in [("raise:private", "small"), ("use:20GB", "small"), ("hi", "big"), ("hi", "c")]:
        results.append(tasks.do.apply_async([word], model=model))
        get(results[-1], propagate=False)
    dead_letters(setup, 2)  # a failure is stored before it is counted
    results.append(tasks.do.apply_async(["wait:gate"], model="a"))
    started("wait:gate")
    results += [tasks.do.apply_async(lane="realtime") for _ in range(3)]
    setup.cards[0].set_utilization(40)
    setup.ids = [result.id for result in results]
    setup.snapshot = celery_gpu.status(setup.app, 10)
    return setup


@pytest.fixture(scope="module")
def samples(setup):
    return parse(scrape(lambda: setup.snapshot))


def test_the_figures_are_those_of_what_happened(samples):
    assert total(samples, "tasks_total", model="small", state="SUCCESS") == 8
    assert total(samples, "tasks_total", model="small", state="FAILURE") == 2
    assert total(samples, "batch_size_bucket", le="8.0") > total(samples, "batch_size_bucket", le="1.0")
    assert total(samples, "task_wait_seconds_count", model="big") == 1
    assert total(samples, "task_run_seconds_bucket", model="big", le="+Inf") == 1
    assert total(samples, "loads_total", model="big") == total(samples, "evictions_total", model="big") == 1
    assert total(samples, "out_of_memory_total", model="small") >= 1
    assert total(samples, "failed_loads_total", model="c") >= 1
    assert total(samples, "running_tasks", model="a", device="GPU 0", worker="worker1@test") == 1
    assert total(samples, "queue_depth", lane="realtime", model="small") == 3
    assert total(samples, "queue_depth", lane="batch", model="big") == 0
    assert total(samples, "lane_depth", lane="interactive") == 0
    assert total(samples, "device_memory_bytes") == total(samples, "device_budget_bytes") == 8 * GIB
    assert total(samples, "device_breaker", state="closed") == total(samples, "device_breaker") == 1
    assert total(samples, "dead_letters") == 2


def test_no_label_holds_an_id_or_an_argument_and_no_series_comes_twice(setup, samples):
    text = scrape(lambda: setup.snapshot)
    assert not [word for word in (*setup.ids, "private", "gate", "weights") if word in text]
    assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)


def test_a_name_with_quotes_and_newlines_stays_one_label(setup):
    name = 'a"} 1\nevil{x="\\'
    snapshot = setup.snapshot | {"queues": [{"lane": "batch", "model": name, "depth": 5}]}
    assert total(parse(scrape(lambda: snapshot)), "queue_depth", model=name) == 5


def test_without_a_snapshot_the_scrape_says_so_and_does_not_fail():
    def unavailable():
        raise BrokerUnavailable("down")

    for source in (unavailable, lambda: None):
        assert [(each.name, each.value) for each in parse(scrape(source))] == [("celery_gpu_up", 0)]


def test_the_worker_serves_the_same_figures_on_loopback_only(setup, samples):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{setup.port}/metrics", timeout=30) as response:
        own = parse(response.read().decode())
    for name in ("up", "tasks_total", "loads_total", "running_tasks", "device_budget_bytes"):
        assert total(own, name) == total(samples, name) > 0
    processes = [psutil.Process(setup.worker.pid), *setup.worker.descendants()]
    listening = [
        (process.pid, *each.laddr)
        for process in processes
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    ]
    assert listening == [(setup.worker.pid, "127.0.0.1", setup.port)]


@pytest.mark.slow
def test_a_port_that_is_taken_stops_the_worker_with_the_fix(setup):
    second = setup.start_worker("-Q", "batch", "--gpu-metrics-port", str(setup.port), wait=False)
    assert second.wait() == 1
    assert "its own --gpu-metrics-port" in second.log and "Traceback" not in second.log


def test_an_address_is_loopback_unless_it_names_another():
    for text in ("9400", ":9400", "127.0.0.1: 9400", "http://127.0.0.1:9400/"):
        assert parse_address(text) == ("127.0.0.1", 9400)
    assert parse_address("[::]:9400") == ("::", 9400)
    for text in ("on", "0", "70000", "0.0.0.0"):
        with pytest.raises(ConfigurationError, match="from 1 to 65535"):
            parse_address(text)


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(samples):
    dashboard = json.loads((ROOT / "examples/grafana.json").read_text())
    labels = {each.name: set(each.labels) for each in samples}
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(targets) > 15
    for target in targets:
        query = target["expr"]
        grouped = {word for words in re.findall(r"by \((.*?)\)", query) for word in words.split(", ")}
        shown = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        used = grouped | shown | set(re.findall(r'(\w+)(?:=~|!=|=)"', query))
        names = re.findall(r"celery_gpu_\w+", query)
        assert names and all(used <= labels[name] for name in names), query
        assert not grouped or shown <= grouped, query
    for variable in dashboard["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in labels[name]


def test_every_metric_is_produced_and_documented(samples):
    manual = (ROOT / "docs/metrics.md").read_text()
    for name, (kind, _) in METRICS.items():
        suffix = {"counter": "_total", "histogram": "_count", "gauge": ""}[kind]
        assert "ram" in name or total(samples, name + suffix) >= 0  # those are in tests/worker/test_ram.py
        assert f"`{name}{'_total' * (kind == 'counter')}`" in manual
