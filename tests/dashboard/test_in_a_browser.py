"""The pages about runs, in Chromium."""

import asyncio
import shlex
import threading

from playwright.sync_api import expect

from tests.builders import WRITE_ANSWER, write_task
from tests.dashboard.sketches import showing, sketch
from tests.services.browser import start_dashboard
from tests.services.cli import wait_until
from tests.services.model import commands

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>\"'><b id=bold>"


def tab_to(page, link):
    expect(link).to_be_visible()
    for _ in range(60):
        page.keyboard.press("Tab")
        if link.evaluate("it => it === document.activeElement"):
            expect(link).to_have_css("outline-style", "solid")
            return
    raise AssertionError("Tab never reached it")


def test_a_live_run_is_followed_to_its_end_without_a_reload(megaflow, model, dashboard, page, tmp_path):
    may_answer, script = threading.Event(), commands(WRITE_ANSWER)

    async def held(body):
        while not may_answer.is_set():
            await asyncio.sleep(0.05)
        return script(body)

    model.script = held
    megaflow.use_model(model)
    page.goto(dashboard())
    expect(page.get_by_text("No runs yet")).to_be_visible()

    running = megaflow.start("run", write_task(tmp_path / "answer"), "-n", 3, "--name", "live")
    expect(page.locator("#run-live")).to_contain_text("3 running")
    page.get_by_role("link", name="live", exact=True).click()
    expect(page.locator("#stuck .phase")).to_have_text(["model"] * 3)
    grid = page.get_by_role("link", name="Grid")
    grid.focus()
    may_answer.set()

    expect(page.locator(".heading .status")).to_have_text("done")
    expect(page.locator("#figures dt + dd").nth(1)).to_have_text("1.000")
    expect(page.locator("#throughput rect").first).to_be_visible()
    expect(page.locator("#stuck")).to_have_count(0)
    expect(page).to_have_title("live 3/3 · MegaFlow")
    expect(grid).to_be_focused()
    assert running.finished().returncode == 0


def test_the_keyboard_alone_leads_from_all_runs_to_a_failures_cause(megaflow, dashboard, page, tmp_path):
    tasks = write_task(tmp_path / "sound"), write_task(tmp_path / "mute", test="true")
    results = megaflow("run", *tasks, "--agent", "oracle", "--name", "night", "--json").lines
    (failed,) = [it for it in results if it["status"] == "failed"]
    page.goto(dashboard())

    for name in ("Skip to the content", "night", "verifier_broken", failed["rollout_id"]):
        tab_to(page, page.get_by_role("link", name=name, exact=True))
        with page.expect_navigation():
            page.keyboard.press("Enter")

    expect(page.locator("main")).to_contain_text("verifier_broken")
    expect(page.locator("main")).to_contain_text(failed["error"].removeprefix("verifier_broken: "))
    assert page.url.endswith(f"/rollouts/{failed['rollout_id']}")

    page.wait_for_load_state()
    page.keyboard.type("/nigh\n")
    expect(page.get_by_role("heading", level=1)).to_have_text("night")


def test_markup_in_a_tasks_name_or_an_error_stays_text(megaflow, dashboard, page):
    sketch(megaflow, "odd", {MARKUP: [("sandbox_lost", f"\x1b[31m{MARKUP}\x1b[0m!"), "running", 1]})
    url = dashboard()
    showing(url, "2 of 3")

    for path in ("runs/odd", "runs/odd/rollouts", "runs/odd/grid", "compare?run=odd&other=odd", f"search?q={MARKUP}"):
        page.goto(f"{url}/{path}")
        expect(page.locator("main")).to_contain_text("<script>document.title=")
        assert page.locator("main img, main script, #bold").count() == 0

    page.goto(f"{url}/runs/odd")
    expect(page.locator("#failures .error")).to_have_text(f"{MARKUP}!")
    page.get_by_role("link", name="Grid").click()
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("tbody .task")).to_have_text([MARKUP] * 3)
    expect(page.get_by_role("combobox", name="Task")).to_have_value(MARKUP)


def test_a_refresh_keeps_focus_scroll_selection_typing_and_open_details(megaflow, page):
    ids = sketch(megaflow, "busy", {f"task-{n}": [1] for n in range(60)})
    server = start_dashboard(megaflow)
    showing(server.url, "60 of 60")

    def with_details(route):
        answer = route.fetch()
        route.fulfill(
            response=answer, body=answer.text().replace("<footer", "<details><summary>More</summary></details><footer")
        )

    page.route("**/rollouts?*", with_details)
    page.goto(f"{server.url}/runs/busy/rollouts?order=last+ended")
    row = page.locator(f"#rollout-{ids['task-20', 0]}")
    page.get_by_label("Task contains").fill("half a wo")
    page.get_by_text("More", exact=True).click()
    row.get_by_role("link").focus()
    row.evaluate("it => getSelection().selectAllChildren(it.querySelector('.task'))")
    place = row.bounding_box()["y"]

    sketch(megaflow, "busy", {"newer": [0, 0, 0]})
    expect(page.locator("tbody .task").first).to_have_text("newer")

    expect(row.get_by_role("link")).to_be_focused()
    assert page.evaluate("getSelection().toString()").strip() == "task-20"
    assert abs(row.bounding_box()["y"] - place) < 2
    assert page.get_by_label("Task contains").input_value() == "half a wo"
    assert page.locator("details").evaluate("it => it.open")

    page.unroute_all(behavior="wait")
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_signing_in_filtering_and_searching_need_no_javascript(megaflow, dashboard, browser):
    sketch(megaflow, "plain", {"a": [1, 0, ("no_host", "none")]})
    url = dashboard(dashboard_token="sesame")
    page = browser.new_page(java_script_enabled=False, color_scheme="dark")

    page.goto(url)
    page.get_by_label("Token").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Runs")
    wait_until(lambda: "3 of 3" in page.reload().text())
    page.get_by_role("searchbox").fill("plain")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Rollouts", exact=True).click()
    page.get_by_role("combobox", name="Status").select_option("failed")
    page.get_by_role("button", name="Show").click()

    expect(page.locator("tbody .status")).to_have_text(["failed"])
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 18, 22)")


def test_each_step_shows_the_files_that_it_changed_as_text(megaflow, model, dashboard, page, tmp_path):
    megaflow.use_model(model)
    odd = shlex.quote(MARKUP.replace("/", ""))
    model.script = commands(f"touch {odd} gone", "ls", "rm gone; touch many-{1..30}")
    (result,) = megaflow("run", write_task(tmp_path / "answer"), "--json").lines

    page.goto(f"{dashboard()}/rollouts/{result['rollout_id']}")

    expect(page.locator("#step-1 .changed li")).to_have_text(
        [f"written /app/{MARKUP.replace('/', '')}", "written /app/gone"]
    )
    assert page.locator("main img, main script, #bold, #step-2 .changed").count() == 0
    page.get_by_text("31 files changed").click()
    expect(page.locator("#step-3 .changed li").first).to_have_text("removed /app/gone")
    expect(page.get_by_text("And 10 more.")).to_be_visible()
