"""The tab in headless Chromium, against a real worker."""

import shutil

import pytest

from ..apps.journal import flag
from ..harness import missing
from ..support import LANES
from .names import markup
from .support import BASIC_AUTH, LOGIN, flower_for, stored

pytestmark = pytest.mark.slow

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
def setup(module_launch):
    setup = module_launch("tests.flower.app", workers=0)
    setup.start_worker(*LANES, "--task-events", name="<i>gpu<i>@test")
    return setup


@pytest.fixture
def page(playwright):
    """It fails the test if anything was asked of another host, or if a script failed or was injected."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("Chromium")
    urls, faults = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program)
        page = browser.new_page(http_credentials=dict(zip(("username", "password"), LOGIN, strict=True)))
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        yield page
        browser.close()
    assert not faults
    assert len({url.split("/")[2] for url in urls}) == 1 and urls[0].startswith("http://127.0.0.1:")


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
        expect(page.locator(".gpu-worker")).to_have_text("<i>gpu<i>@test")
        expect(page.locator(".gpu-bar")).to_have_css("display", "flex")
        page.fill("[name=task]", "half typed")

        running = setup.tasks.paint.apply_async([gate], model=model, project=markup("project"))
        expect(page.locator(".gpu-task a")).to_have_text(markup("task"))
        expect(page.locator(".gpu-model", has_text="running").locator("b")).to_have_text(model)
        waiting = setup.tasks.picky.delay(f"picky-{gate}")
        expect(page.get_by_label("Lanes")).to_contain_text("is running a task")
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
        expect(page.locator(".gpu-device")).to_contain_text(markup("error"))
        expect(page.locator("[injected]")).to_have_count(0)
        flower.kill()
        expect(page.locator("#gpu-status")).to_have_text("Flower is not answering")
        flower.start()
        # A new Flower has a new cookie secret.
        expected = "Logged out. Reload the page." if flags is OAUTH else "Live"
        expect(page.locator("#gpu-status")).to_have_text(expected)
