"""The tab in headless Chromium, against a real worker."""

import itertools
import re
import shutil
import time

import pytest

import celery_gpu
from celery_gpu.history.database import Database
from celery_gpu.history.location import locate
from celery_gpu.testing import wait_until

from ..apps.journal import flag
from ..harness import missing
from ..support import LANES, devices, get, residents, store
from .names import markup
from .support import BASIC_AUTH, LOGIN, flower_for, stored

pytestmark = pytest.mark.slow

WORKER = "<i>gpu<i>@test"
OAUTH = ("--auth=ada@example.com", "--auth_provider=tests.flower.login.Login")


@pytest.fixture(scope="module")
def playwright():
    try:
        from playwright import sync_api
    except ImportError:
        missing("playwright")
    sync_api.expect.set_options(timeout=30_000)
    return sync_api


@pytest.fixture(scope="module")
def expect(playwright):
    return playwright.expect


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return str(tmp_path_factory.mktemp("history") / "history.db")


@pytest.fixture(scope="module")
def shared(module_launch, history):
    env = {"CELERY_GPU_HISTORY": "on", "CELERY_GPU_DATABASE_URL": history}
    setup = module_launch("tests.flower.app", workers=0, cards=["8GB", "8GB"], env=env)
    setup.start_worker(*LANES, "--task-events", name=WORKER)
    return setup


@pytest.fixture
def setup(shared):
    yield shared
    with store(shared) as broker:
        broker.purge(broker.find_queues())
    steer(shared, "resume")


@pytest.fixture(scope="module")
def flower(shared):
    with flower_for(shared, BASIC_AUTH) as flower:
        yield flower


@pytest.fixture(scope="module")
def browser(playwright):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test if anything was asked of another host, or if a script failed or was injected.

    It says yes to a question while `page.agrees`, and keeps it in `page.questions`.
    """

    def answer(dialog):
        (page.questions if dialog.type == "confirm" else faults).append(dialog.message)
        dialog.accept() if page.agrees else dialog.dismiss()

    urls, faults = [], []
    with browser.new_page(http_credentials=dict(zip(("username", "password"), LOGIN, strict=True))) as page:
        page.questions, page.agrees = [], True
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", answer)
        yield page
    assert not faults
    assert len({url.split("/")[2] for url in urls}) == 1 and urls[0].startswith("http://127.0.0.1:")


def steer(setup, command):
    assert setup.app.control.broadcast(f"gpu_{command}", destination=[WORKER], reply=True, timeout=30)


def variant(number):
    return f"many:a-long-name-that-differs-only-at-the-end-{number:02}"


def send(setup, model, count=1, **options):
    return [setup.tasks.paint.apply_async(model=model, **options) for _ in range(count)]


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def top(locator):
    return pytest.approx(locator.bounding_box()["y"], abs=1)


def test_a_selection_the_focus_and_the_readers_place_hold_while_rows_come_and_go(setup, flower, page, expect):
    steer(setup, "drain")
    for number in range(12):
        send(setup, variant(number))
    page.goto(flower.url + "/gpu")
    lanes, name = page.get_by_label("Lanes"), row(page, variant(8)).locator("b")
    cancel = button(row(page, variant(9)), "Cancel")
    expect(page.locator(".gpu-source")).to_contain_text("The history is at")
    cancel.focus()
    name.evaluate("node => getSelection().selectAllChildren(node)")
    name.evaluate("node => node.scrollIntoView({block: 'center', behavior: 'instant'})")
    assert page.evaluate("scrollY") > 0 and lanes.locator(".gpu-list").evaluate("node => node.scrollTop") > 0
    place, below = top(name), top(page.locator("#gpu-dead"))

    def is_undisturbed():
        assert page.evaluate("getSelection().toString()") == variant(8)
        expect(cancel).to_be_focused()
        assert (name.bounding_box()["y"], page.locator("#gpu-dead").bounding_box()["y"]) == (place, below)

    # A warning appears above, a deeper queue overtakes, and rows before and after go.
    send(setup, "huge", 5, lane="realtime")
    celery_gpu.cancel(setup.app, model=[variant(0), variant(1), variant(11)])
    expect(page.locator(".gpu-warnings .alert")).to_have_count(2)
    expect(row(page, variant(11))).to_have_count(0)
    is_undisturbed()

    # The warnings go, and so does the selected row, which is then only struck out.
    celery_gpu.cancel(setup.app, model=["many", "huge"])
    expect(page.locator(".gpu-warnings .alert")).to_have_count(0)
    expect(row(page, variant(8))).to_have_class("gpu-gone")
    is_undisturbed()
    page.keyboard.press("Enter")
    assert not page.questions

    page.evaluate("getSelection().empty(), document.activeElement.blur()")
    expect(row(page, "many:")).to_have_count(0)
    assert page.locator("#gpu-dead").bounding_box()["y"] == below


def test_a_button_stays_under_the_pointer_when_another_row_overtakes(setup, flower, page, expect):
    steer(setup, "drain")
    send(setup, variant(1), 2)
    page.goto(flower.url + "/gpu")
    cancel = button(row(page, variant(1)), "Cancel")
    expect(cancel).to_be_visible()
    expect(row(page, variant(2))).to_have_count(0)
    cancel.hover()
    place = cancel.bounding_box()
    send(setup, variant(2), 9)
    moves = itertools.cycle((5, 6))

    def has_come():
        page.mouse.move(place["x"] + next(moves), place["y"] + 5)
        return row(page, variant(2)).count()

    wait_until(has_come)
    assert cancel.bounding_box() == pytest.approx(place, abs=1)
    first = page.get_by_label("Lanes").locator("tbody tr").first
    assert variant(1) in first.inner_text()
    page.mouse.move(0, 0)
    expect(first).to_contain_text(variant(2))


def test_on_a_phone_the_worst_comes_first_with_its_figures_and_a_list_opens(setup, flower, page, expect):
    steer(setup, "drain")
    for number in range(40):
        send(setup, variant(number))
    send(setup, "styled:plain", 50)
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(flower.url + "/gpu")
    lanes = page.get_by_label("Lanes")
    first = lanes.locator("tbody tr").first
    expect(first.locator("[data-label=Waiting]")).to_have_text("50")
    first.scroll_into_view_if_needed()
    for each in (*first.locator("td").all(), button(first, "Cancel")):
        expect(each).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".gpu-warnings")).to_contain_text(f"A drain keeps {WORKER} from this work")
    expect(row(page, variant(39))).to_have_count(0)
    lanes.get_by_role("button", name="Show all").click()
    expect(row(page, "many:")).to_have_count(40)
    button(lanes, "Show fewer").click()
    expect(row(page, "many:")).to_have_count(19)
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_chart_shows_who_used_the_devices_in_each_period(setup, flower, page, expect, history):
    common = {"seconds": 1, "state": "SUCCESS", "model": markup("model")}
    attempts = [
        common | {"project": project, "gpu_seconds": seconds, "ended_at": time.time() - age}
        for project, seconds, age in [
            ("acme", 1200, 600), ("Acme", 600, 3000), ("globex", 9000, 7200), ("old", 36000, 3 * 86400),
            ("too old", 99999, 8 * 86400),
        ]
    ]  # fmt: skip
    database = Database(locate(history, None))
    database.append("test", 1, attempts, [])
    database.close()
    page.goto(flower.url + "/gpu")
    periods = {"hour": "acme 30.0 min", "day": "globex 2.5 h", "week": "old 10.0 h"}
    for (period, project), total in zip(periods.items(), ("30.0 min", "3.0 h", "13.0 h"), strict=True):
        button(page, f"Last {period}").click()
        expect(
            page.get_by_label("GPU time by project", exact=True).locator("[data-rows] > div").first
        ).to_contain_text(project)
        expect(page.get_by_label("GPU time by model", exact=True)).to_contain_text(
            f"{markup('model')} {total}"
        )
    assert page.locator(".gpu-chart [title='old: 10.0 h']").bounding_box()["height"] > 100
    expect(page.locator("[injected]")).to_have_count(0)


def test_the_why_page_follows_a_task_from_its_queue_to_its_end(setup, flower, page, expect):
    steer(setup, "drain")
    *_, last = send(setup, "styled:plain", 15)
    page.goto(f"{flower.url}/gpu/why?task={last.id}")
    expect(page.locator("#gpu-summary")).to_contain_text("14 tasks are ahead of it")
    steer(setup, "resume")
    expect(page.locator("#gpu-summary")).to_contain_text("It has finished")


@pytest.fixture(params=["login", "open"])
def steerable(request, shared):
    if request.param == "login":
        yield request.getfixturevalue("flower")
    else:
        with flower_for(shared, env={"FLOWER_UNAUTHENTICATED_API": "true"}) as flower:
            yield flower


def test_each_button_does_what_it_says(setup, steerable, page, expect):
    notice, card = page.locator("#gpu-notice"), page.get_by_role("article", name="GPU 1")
    get(send(setup, "kept")[0])
    get(send(setup, "styled:plain")[0])
    gate = f"gate-{time.monotonic_ns()}"
    rejected = setup.tasks.picky.delay(gate)
    page.goto(steerable.url + "/gpu")

    retry = button(row(page, rejected.id[:8]), "Retry")
    expect(retry).to_be_visible()
    flag(gate).touch()
    retry.click()
    expect(notice).to_have_text(f"Queued {rejected.id} again.")
    assert stored(setup, rejected.id) == "accepted"

    button(page.locator(".gpu-model", has_text="styled:plain").first, "Unload").click()
    expect(notice).to_contain_text("unloading styled:plain")
    ram = page.get_by_label("Held in RAM")
    button(ram, "Unload").click()
    expect(ram).to_contain_text("No model is held in RAM")
    wait_until(lambda: "styled:plain" not in residents(setup))

    page.agrees = False
    button(page, "Drain worker").click()
    page.agrees = True
    button(card, "Drain").click()
    expect(notice).to_contain_text("GPU 1 is drain")
    assert [each["drained"] for each in devices(setup)] == [False, True]
    button(card, "Resume").click()
    expect(notice).to_have_text(f"{WORKER}: GPU 1 is taking work again.")

    button(page, "Drain worker").click()
    expect(button(page, "Resume worker")).to_be_visible()
    theirs = send(setup, "styled:plain", 3, project=markup("project"))
    [others], [spared] = send(setup, variant(0)), send(setup, "styled:plain")
    projects = page.get_by_label("Waiting by project")
    expect(projects).to_contain_text(re.compile(r"3\s+Cancel\s+\(no project\)\s+2"))
    button(projects, "Cancel").click()
    expect(notice).to_have_text("Cancelled 3 tasks.")
    button(row(page, variant(0)), "Cancel").click()
    expect(notice).to_have_text("Cancelled 1 task.")
    button(page, "Resume worker").click()
    assert get(spared) == "painted" and {each.state for each in (*theirs, others)} == {"REVOKED"}
    assert [each.split()[0] for each in page.questions] == ["Unload"] * 2 + ["Drain"] * 3 + ["Cancel"] * 2
    expect(page.locator("[injected]")).to_have_count(0)


def test_without_a_login_there_are_no_buttons_and_the_tab_says_why(setup, page, expect):
    get(send(setup, "kept")[0])
    send(setup, "huge", project="acme")
    dead = setup.tasks.picky.delay("never")
    with flower_for(setup) as flower:
        page.goto(flower.url + "/gpu")
        for text in (
            dead.id[:8],
            "acme",
            "kept",
            "Drain, Resume, Unload, Cancel and Retry need Flower's API",
        ):
            expect(page.locator("#gpu-live")).to_contain_text(text)
        expect(page.get_by_role("button", name=re.compile("Drain|Resume|Unload|Cancel|Retry"))).to_have_count(
            0
        )
        page.fill("[name=task]", dead.id[:8])  # which this Flower has had no event of
        button(page, "Why is it waiting?").click()
        expect(page.locator("#gpu-summary")).to_contain_text("gave up on it")


@pytest.mark.parametrize(
    ("flags", "prefix"), [((BASIC_AUTH,), ""), (OAUTH, "/ops/flower")], ids=["basic", "oauth"]
)
def test_an_operator_logs_in_watches_a_task_and_retries_a_dead_letter(playwright, setup, page, flags, prefix):
    expect, model, gate = playwright.expect, f"styled:{markup('variant')}", f"gate{len(prefix)}"
    with flower_for(setup, *flags, prefix=prefix) as flower:
        assert flower.stranger.get("/gpu").status_code in (302, 401)
        page.goto(flower.url + "/tasks")
        if flags is OAUTH:
            page.fill("[name=user]", "ada@example.com")
            page.get_by_role("button", name="Log in").click()
        page.get_by_role("link", name="GPUs").click()
        expect(page).to_have_url(flower.url + "/gpu")
        expect(page.locator(".gpu-worker")).to_have_text(WORKER)
        expect(page.locator(".gpu-bar").first).to_have_css("display", "flex")
        page.fill("[name=task]", "half typed")
        setup.app.control.broadcast(
            "gpu_drain", {"device": "1"}, destination=[WORKER], reply=True, timeout=30
        )

        running = setup.tasks.paint.apply_async([gate], model=model, project=markup("project"))
        expect(page.locator(".gpu-task a")).to_have_text(markup("task"))
        expect(page.locator(".gpu-model", has_text="running").locator("b")).to_have_text(model)
        waiting = setup.tasks.picky.delay(f"picky-{gate}")
        expect(page.get_by_label("Lanes")).to_contain_text("on GPU 0")
        flag(gate).touch()
        expect(page.locator("#gpu-running")).to_have_text("0")
        expect(page.locator(".gpu-row .gpu-solid").first).to_be_visible()

        retry = page.get_by_role("row").filter(has_text=waiting.id[:8]).get_by_role("button", name="Retry")
        expect(retry).to_be_visible()
        flag(f"picky-{gate}").touch()
        if flags is OAUTH:
            without_token = page.request.post(f"{flower.url}/api/gpu/dead/retry/{waiting.id}")
            assert without_token.status == 403
        retry.click()
        expect(page.locator("#gpu-notice")).to_have_text(f"Queued {waiting.id} again.")
        expect(retry).to_have_count(0)
        assert stored(setup, waiting.id) == "accepted"
        expect(page.locator("[name=task]")).to_have_value("half typed")
        expect(page.locator("[injected]")).to_have_count(0)

        page.fill("[name=task]", running.id)
        page.get_by_role("button", name="Why is it waiting?").click()
        expect(page.locator("#gpu-summary")).to_contain_text("It has finished")
        page.get_by_role("link", name=running.id).click()
        expect(page.locator("#task-page")).to_contain_text(markup("project"))

        page.get_by_role("link", name="GPUs").click()
        setup.tasks.paint.apply_async(model="fragile")
        expect(page.locator(".gpu-device").first).to_contain_text(markup("error"))
        expect(page.locator("[injected]")).to_have_count(0)
        flower.kill()
        expect(page.locator("#gpu-status")).to_have_text("Flower is not answering")
        flower.start()
        # A new Flower has a new cookie secret.
        expected = "Logged out. Reload the page." if flags is OAUTH else "Live"
        expect(page.locator("#gpu-status")).to_have_text(expected)
