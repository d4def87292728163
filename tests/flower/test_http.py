"""A real Flower, worker and Redis, over HTTP."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tornado.escape import xhtml_escape

import celery_gpu
from celery_gpu.flower.site import ROUTES
from celery_gpu.testing import wait_until

from ..apps.journal import flag
from ..support import LANES, dead_letters, get
from .names import markup
from .support import BASIC_AUTH, flower_for, stored, wait_for_events

PATHS = {
    "/gpu/?": "/gpu",
    "/gpu/live": "/gpu/live",
    "/gpu/usage": "/gpu/usage",
    "/gpu/why": "/gpu/why?task=x",
    r"/gpu/static/(gpu\.css|gpu\.js)": "/gpu/static/gpu.js",
    "/api/gpu/?": "/api/gpu",
    "/api/gpu/task/(.+)": "/api/gpu/task/x",
    "/api/gpu/dead/retry/(.+)": "/api/gpu/dead/retry/x",
    "/api/gpu/(drain|resume|unload)": "/api/gpu/resume?worker=worker1",
    "/api/gpu/cancel": "/api/gpu/cancel?project=nobody",
    "/broker": "/broker",
    "/api/queues/length": "/api/queues/length",
}
COMMANDS = [
    "/api/gpu/drain?worker=worker1",
    "/api/gpu/resume?worker=worker1",
    "/api/gpu/unload?worker=worker1&model=styled",
    "/api/gpu/cancel?model=huge",
]


@pytest.fixture(scope="module")
def setup(module_launch):
    return module_launch("tests.flower.app", *LANES, "--task-events")


@pytest.fixture(scope="module")
def flower(setup):
    with flower_for(setup, BASIC_AUTH) as flower:
        wait_for_events(setup, flower)
        yield flower


def request(client, path):
    return client.request("POST" if re.search("retry|resume|cancel", path) else "GET", path)


def rejected(setup, task_id):
    result = setup.tasks.picky.apply_async([f"gate-{len(task_id)}"], task_id=task_id)
    wait_until(lambda: task_id in [letter.id for letter in dead_letters(setup, 1)])
    flag(f"gate-{len(task_id)}").touch()
    return result


def samples(flower):
    families = text_string_to_metric_families(flower.stranger.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_every_route_but_the_metrics_needs_the_login(flower):
    assert ROUTES.keys() - PATHS.keys() == {"/metrics"}
    for path in PATHS.values():
        assert request(flower.stranger, path).status_code == 401, path
        assert request(flower.http, path).status_code == (
            404 if "retry" in path else 400 if "cancel" in path else 200
        ), path
    assert {flower.stranger.post(path).status_code for path in COMMANDS} == {401}


def test_flowers_own_pages_link_to_the_tab(flower):
    for path in ("/", "/tasks", "/broker"):
        assert flower.http.get(path).text.count('href="/gpu"') == 1


def test_the_api_gives_the_same_snapshot_as_status(setup, flower):
    theirs, ours = flower.http.get("/api/gpu").json(), celery_gpu.status(setup.app, 10)
    assert theirs.keys() == ours.keys()
    for field in ("hostname", "queues", "state"):
        assert theirs["workers"][0][field] == ours["workers"][0][field]
    assert theirs["workers"][0]["devices"][0]["total"] == 8 * 2**30
    assert "fragile" in [model["name"] for model in theirs["workers"][0]["models"]]


def test_a_task_page_shows_lane_model_device_wait_and_load_time(setup, flower):
    options = {"model": f"styled:{markup('variant')}", "project": markup("project"), "lane": "realtime"}
    result = setup.tasks.paint.apply_async(**options)
    get(result)
    page = flower.page_with(f"/task/{result.id}", "SUCCESS")
    rows = dict(re.findall(r"<dt>(.*?)</dt>\s*<dd>(.*?)</dd>", page))
    assert (rows["Lane"], rows["Device"]) == ("realtime", "GPU 0")
    assert (rows["Model"], rows["Project"]) == (
        xhtml_escape(options["model"]),
        xhtml_escape(markup("project")),
    )
    assert re.fullmatch(r"[\d.]+ m?s", rows["Wait"]) and re.fullmatch(r"[\d.]+ m?s", rows["Load time"])
    assert "<img injected" not in page and "Gpu " not in page
    assert flower.http.get(f"/api/task/info/{result.id}").json()["gpu_lane"] == "realtime"


def test_an_ordinary_tasks_page_gains_nothing(setup, flower):
    page = flower.page_with(f"/task/{setup.tasks.ordinary.delay().id}", "SUCCESS")
    assert "<dt>Lane" not in page and "<dt>Runtime" in page


def test_a_waiting_task_shows_in_the_lanes_the_broker_tab_and_the_api(setup, flower):
    task_id = setup.tasks.paint.apply_async(model="huge").id
    answer = flower.http.get(f"/api/gpu/task/{task_id}").json()
    assert (answer["state"], answer["place"], answer["never"]) == ("queued", 1, True)
    assert "It is first in batch.huge" in flower.http.get(f"/gpu/why?task=+{task_id}+").text
    assert re.search(r"<td>batch.huge</td>\s*<td[^>]*>1<", flower.http.get("/broker").text)
    assert {"name": "batch.huge", "messages": 1} in flower.http.get("/api/queues/length").json()[
        "active_queues"
    ]
    flower.page_with("/gpu/live", "huge can never run on this worker")


def test_the_queue_lengths_count_the_tasks_of_projects(setup, flower):
    for project in ("acme", "acme", None):
        setup.tasks.paint.apply_async(model="huge", lane="interactive", project=project)
    queues = flower.http.get("/api/queues/length").json()["active_queues"]
    assert {"name": "interactive.huge", "messages": 3} in queues
    assert celery_gpu.cancel(setup.app, lane="interactive", model="huge") == 3


def test_the_broker_page_leaves_out_the_empty_queues_of_models(flower):
    wait_until(lambda: "batch.fragile" in flower.http.get("/api/workers?refresh=1").text)
    names = set(re.findall(r'<tr id="(.*?)"', flower.http.get("/broker").text))
    assert names - {"batch.huge"} == {"realtime", "interactive", "batch", "celery"}


def test_the_start_of_an_id_will_do_unless_it_is_ambiguous(setup, flower):
    for task_id in ("7f3a52c0-one", "7f3a52ff-two"):
        get(setup.tasks.paint.apply_async(task_id=task_id))
        flower.page_with(f"/task/{task_id}", "SUCCESS")
    assert flower.http.get("/api/gpu/task/7F3A52C0").json()["id"] == "7f3a52c0-one"
    assert "It has finished" in flower.http.get("/gpu/why?task=+7f3a52ff").text
    answer = flower.http.get("/api/gpu/task/7f3a52")
    assert answer.status_code == 400 and "2 tasks' ids start with '7f3a52'" in answer.text


def test_a_retried_task_that_succeeds_loses_its_traceback(setup, flower):
    task_id = setup.tasks.paint.apply_async(model="fragile").id
    flower.page_with(f"/task/{task_id}", "FAILURE", "<dt>Exception")
    flag("mended").touch()
    wait_until(lambda: flower.http.post(f"/api/gpu/dead/retry/{task_id}").is_success)
    page = flower.page_with(f"/task/{task_id}", "SUCCESS")
    assert "<dt>Exception" not in page and "<dt>Traceback" not in page


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("drain", 400, "Give one worker"),
        ("drain?worker=", 400, "Give one worker"),
        ("drain?worker=worker9", 400, "No GPU worker is named 'worker9'"),
        ("drain?worker=worker1&device=+", 400, "Give one device"),
        ("drain?worker=worker1&gpu=0", 400, "There is no argument 'gpu' here"),
        ("drain?worker=worker1&device=7", 409, "There is no device '7' here"),
        ("unload?worker=worker1", 400, "Give one model"),
        ("unload?worker=worker1&model=stiled", 409, "Did you mean 'styled'?"),
        ("cancel", 400, "Say which tasks to cancel"),
        ("cancel?model=huge&project=", 400, "is empty"),
        ("cancel?model=huge&projects=acme", 400, "There is no argument 'projects' here"),
    ],
)
def test_a_command_that_is_unclear_is_refused_and_changes_nothing(setup, flower, path, status, words):
    waiting = setup.tasks.paint.apply_async(model="huge")
    answer = flower.http.post(f"/api/gpu/{path}")
    assert answer.status_code == status and words in answer.text
    assert waiting.state == "PENDING" and not celery_gpu.status(setup.app, 20)["workers"][0]["drained"]


def test_without_a_history_the_chart_says_so(flower):
    flower.page_with("/gpu/usage?period=Week", "There is no history, since gpu_history is off")
    assert flower.http.get("/gpu/usage?period=year").status_code == 400


def test_all_dead_letters_show_once_their_list_is_opened(setup, flower):
    ids = [setup.tasks.picky.delay("never").id for _ in range(25)]
    flower.page_with("/gpu/live?open=dead", *ids)
    assert flower.http.get("/gpu/live").text.count(">Retry<") == 20
    assert len(flower.http.get("/api/gpu").json()["newest_dead_letters"]) == 20


def test_an_impossible_id_is_refused_in_words(flower):
    for path in ("/api/gpu/task/", "/gpu/why?task="):
        answer = flower.http.get(path + quote(markup("%s") * 9))
        assert answer.status_code == 400 and "Give the `id`" in answer.text
    assert "<img injected" not in answer.text


def test_a_retry_runs_the_task_whatever_its_id(setup, flower):
    result = rejected(setup, "../a b/%s?")
    path = "/api/gpu/dead/retry/" + quote(result.id, safe="")
    flower.page_with("/gpu/live", f'data-post="{path}"')
    assert flower.http.post(path).json()["id"] == result.id
    assert stored(setup, result.id) == "accepted"
    again = flower.http.post(path)
    assert again.status_code == 404 and "There is no dead letter '../a b/%s?'" in again.text


def test_a_command_from_another_site_is_refused(setup, flower):
    result = rejected(setup, "cross")
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://elsewhere.invalid"}):
        for path in ("/api/gpu/dead/retry/cross", *COMMANDS):
            assert flower.http.post(path, headers=headers).status_code == 403, path
    assert flower.http.get("/api/gpu/dead/retry/cross").status_code == 405
    assert celery_gpu.why(setup.app, result.id)["state"] == "dead"


def test_without_a_login_the_tab_works_and_the_api_is_closed(setup):
    rejected(setup, "closed")
    with flower_for(setup) as flower:
        assert "data-post" not in flower.page_with("/gpu", "GPU 0", "Retry need Flower")
        for path in PATHS.values():
            assert request(flower.stranger, path).status_code == (401 if "/api" in path else 200), path


def test_read_only_mode_with_an_open_api_and_a_prefix_shows_but_does_not_retry(setup):
    rejected(setup, "read-only")
    env = {"FLOWER_UNAUTHENTICATED_API": "true"}
    with flower_for(setup, "--read_only", env=env, prefix="/ops") as flower:
        assert "data-post" not in flower.page_with("/gpu", 'href="/ops/gpu"', "read-only mode")
        for path in ("/api/gpu/dead/retry/read-only", *COMMANDS):
            assert flower.stranger.post(path).status_code == 403, path
        assert flower.stranger.get("/api/gpu/task/read-only").json()["state"] == "dead"
        assert flower.stranger.get(flower.origin + "/gpu").status_code == 404


def test_the_metrics_join_flowers_own(flower):
    found = samples(flower)
    assert found["celery_gpu_up"] == found["flower_worker_online"] == 1
    assert found["celery_gpu_device_capacity_bytes"] == 8 * 2**30


def test_pages_answer_while_the_broker_hangs(setup, flower):
    flower.page_with("/gpu", "GPU 0")
    setup.redis.signal(signal.SIGSTOP)
    try:
        with ThreadPoolExecutor(6) as pool:
            stuck = [pool.submit(flower.http.get, "/api/gpu/task/x") for _ in range(6)]
            assert all("GPU 0" in flower.http.get("/gpu").text for _ in range(20))
            assert not any(each.done() for each in stuck)
            setup.redis.signal(signal.SIGCONT)
    finally:
        setup.redis.signal(signal.SIGCONT)


def test_an_outage_shows_as_such_and_mends_itself(setup, flower):
    flower.page_with("/gpu", "GPU 0")
    setup.redis.kill()
    flower.page_with("/gpu/live", "No connection", "What follows is", "GPU 0")
    for path in ("/api/gpu", "/api/gpu/task/x", "/api/gpu/dead/retry/x"):
        assert request(flower.http, path).status_code == 503, path
    assert samples(flower)["celery_gpu_up"] == 0
    setup.redis.start()
    flower.page_with("/gpu/live", ">Live<")
    assert samples(flower)["celery_gpu_up"] == 1
