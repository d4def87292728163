import dataclasses
import json
from datetime import datetime, timedelta

import pytest
from click.testing import CliRunner

from celery_gpu.cli import gpu
from celery_gpu.core.lanes import parse_lanes
from celery_gpu.simulation import Fleet, Request, simulate
from celery_gpu.simulation.trace import Given, read_trace
from celery_gpu.units import GIB
from tests.scheduling.bench import LANES
from tests.worker.core.test_policy import model

TRACE = """at_s,model,run_s,lane,vram,load_s
0,sdxl,2.5,batch,16GB,10
100,sdxl,2.5,realtime,16GB,10
1200.25,llama,1,realtime,16GB,20
1300,sdxl,2.5,realtime,16GB,10
"""


def read(text):
    return read_trace(text, parse_lanes("realtime,interactive,batch"), Given({}), Given({}))


@pytest.fixture
def run(tmp_path):
    def run(*args, trace=TRACE, encoding="utf-8"):
        (tmp_path / "trace.csv").write_text(trace, encoding=encoding)
        return CliRunner().invoke(gpu, ["simulate", str(tmp_path / "trace.csv"), *args])

    return run


def test_a_wait_is_the_load_and_overheads_and_compute_is_shared():
    requests = [Request(0, "a", "batch", 1), Request(20, "b", "batch", 100), Request(50, "a", "realtime", 4)]
    outcome = simulate(requests, [model("a", 4, 10), model("b", 4, 5)], LANES, Fleet([24 * GIB]))
    assert outcome.waits == pytest.approx([10.062, 5.062 + 4, 4.002], abs=0.002)


def test_it_names_the_smallest_fleet_that_meets_the_limit(run):
    trace = "at_s,model,run_s\n" + "".join(f"{at * 5},{'ab'[at % 2]},1\n" for at in range(200))
    args = ["--gpus", "1-3 X 24 gb", "--gpus", "10GB", "--vram", "16GB", "--load-time", "10s"]
    report = json.loads(run(*args, "--max-wait", "Batch=1s", "--json", trace=trace).output)
    assert [fleet["gpus"] for fleet in report["fleets"]] == ["1x24GiB", "2x24GiB", "3x24GiB", "1x10GiB"]
    assert [fleet["never_ran"] for fleet in report["fleets"]] == [0, 0, 0, 200]
    assert report["fleets"][1]["loads"] == 2
    assert report["smallest"] == "2x24GiB"


def test_the_table_has_each_lanes_waits_and_says_what_never_ran(run):
    trace = TRACE.replace("llama", "[red]llama")
    output = run("--gpus", "24GB+12GB", "--vram", "[red]llama=40GB", trace=trace, encoding="utf-8-sig").output
    assert "batch 1 10 s 10 s 10 s 10 s" in " ".join(output.split())
    assert "[red]llama can never run on this worker: it needs 40.5 GiB" in output


@pytest.mark.parametrize(
    "saved",
    [
        TRACE.replace(",", ";").replace(".", ","),
        TRACE.replace(",", ";").replace(".", ",").replace("1200", "1.200").replace("1300", "1.300"),
        TRACE.replace("1200.25", '"1,200.25"').replace("1300", '"1,300"'),
        TRACE.replace(",", "\t").replace("\n", "\r\n"),
        TRACE.replace(",", " , ").upper(),
        "Last week's tasks\n\n" + TRACE.replace("\n", ",,\n,,,\n"),
        TRACE.replace("at_s", "At (s)").replace("2.5", "2500ms"),
        TRACE + TRACE.splitlines()[0],
        "\n".join([TRACE.splitlines()[0], *reversed(TRACE.splitlines()[1:])]),
        TRACE.replace("\n0,", "\n2025-01-31T09:00:00Z,")
        .replace("100,", "2025-01-31 09:01:40,")
        .replace("1200.25", "2025-01-31T10:20:00.250+01:00")
        .replace("1300", "2025-01-31T09:21:40"),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(saved):
    assert read(saved) == read(TRACE)
    assert read(saved).requests[2] == Request(1200.25, "llama", "realtime", 1)


@pytest.mark.parametrize(
    ("args", "trace", "message"),
    [
        (["--gpus", "4x24"], TRACE, "has no unit"),
        (["--gpus", "0x24GB"], TRACE, "from 1 to 64"),
        (["--gpus", "1-9999x24GB"], TRACE, "from 1 to 64"),
        (["--vram", "sdx=8GB"], TRACE, "Did you mean 'sdxl'?"),
        (["--max-wait", "reltime=1s"], TRACE, "Did you mean 'realtime'?"),
        ([], "", "no column named at_s"),
        ([], TRACE.splitlines()[0], "no tasks"),
        ([], TRACE.replace("run_s", "time"), "no column named run_s"),
        ([], TRACE.replace("batch", "bach"), "lane on line 2 is 'bach'"),
        ([], TRACE.replace("100,", "-1,"), "at_s on line 3"),
        ([], TRACE.replace("llama,1,", "llama,nan,"), "run_s on line 4"),
        ([], TRACE.replace("llama", ""), "model on line 4 is empty"),
        ([], TRACE.replace("2.5", "2,5"), "Line 2 has 7 values"),
        ([], TRACE.replace("100,", "#REF!,"), "at_s on line 3"),
        ([], TRACE.replace("100,sdxl", "100,sdxl."), "an earlier row has 'sdxl'"),
        ([], TRACE.replace("16GB", ""), "pass --vram"),
        ([], "at_s,model,run_s\n01/02/2027,a,1\n02/02/2027,a,1", "could be day first or month first"),
        (
            [],
            "at_s,model,run_s\n13/02/2027,a,1\n02/13/2027,a,1",
            "line 3 is '02/13/2027', which is not a date",
        ),
        (
            [],
            "at_s,model,run_s\n2027/01/02,a,1\n2027/13/02,a,1",
            "line 3 is '2027/13/02', which is not a date",
        ),
        ([], "at_s;model;run_s\n1,500;a;1", "for decimals or for thousands"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, args, trace, message):
    result = run("--gpus", "24GB", *args, trace=trace)
    assert result.exit_code == 1
    assert message in result.output


def test_a_file_in_another_encoding_is_refused_with_the_fix(run):
    assert "Save it as 'CSV UTF-8'" in run("--gpus", "24GB", encoding="utf-16").output


def sent_at(*times):
    return "at_s;model;run_s;vram;load_s\n" + "".join(f"{at};sdxl;30;10GB;1\n" for at in times)


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d %H:%M:%S", "%Y/%-m/%-d %-H:%M", "%Y.%m.%d. %H:%M", "%Y年%-m月%-d日 %H:%M",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m-%d %H:%M:%S,000", "%Y-%m-%dT%H%M%S", "%d.%m.%Y %H:%M", "%d/%m/%Y, %H:%M",
        "%-m/%-d/%y %-I:%M %p",
        "%d-%b-%y %H:%M", "%B %-d, %Y %-I:%M:%S %p", "%a, %d %b %Y %H:%M:%S +0000",
    ],
)  # fmt: skip
def test_dates_are_read_in_any_usual_form(form):
    seconds = [0, 60, 13 * 3600, 86400 + 1800]
    times = [(datetime(2027, 1, 31) + timedelta(seconds=each)).strftime(form) for each in seconds]
    trace = read(sent_at(*times))
    assert [dataclasses.astuple(each)[0] for each in trace.requests] == seconds and not trace.warning


def test_within_one_day_the_order_of_day_and_month_does_not_matter():
    assert read(sent_at("01/02/2027 09:00", "01/02/2027 09:01")) == read(sent_at(0, 60))


@pytest.mark.parametrize(("times", "warned"), [(["46389", "46389,041667"], True), ([0, 46389], False)])
def test_times_that_may_be_a_spreadsheets_day_numbers_bring_a_warning(run, times, warned):
    result = run("--gpus", "24GB", "--json", trace=sent_at(*times))
    assert json.loads(result.stdout)["tasks"] == 2 and ("day numbers" in result.stderr) == warned
