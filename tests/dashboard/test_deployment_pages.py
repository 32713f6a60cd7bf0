"""The pages of queues, hosts, models and dead letters, in Chromium."""

import asyncio
import re
import shlex
import time

from playwright.sync_api import expect

from megaflow.bus import Commit, Record
from megaflow.domain.fleet.state import FleetState, Rental
from megaflow.schemas import events as e
from megaflow.schemas.machines import Offer
from megaflow.schemas.topics import fleet_state_key
from tests.builders import write_task
from tests.dashboard.recording import on_deployment, post
from tests.dashboard.sketches import showing

MARKUP = "</pre><img src=x onerror=alert(1)><b>bold</b>"


def cells(page, name):
    return page.locator("tr", has=page.get_by_role("rowheader", name=name, exact=True)).get_by_role("cell")


def test_a_busy_deployment_shows_its_limits_workers_and_engines(on_each_bus, model, dashboard, page):
    megaflow = on_each_bus
    megaflow.use_model(model)
    model.script = lambda _: asyncio.sleep(600)
    megaflow("quota", "--concurrency", 1, "--spend", 20, "--requests-per-minute", 600)
    megaflow("submit", write_task(megaflow.folder / "answer"), "-n", 3, "--name", "run")
    url = dashboard()

    page.goto(f"{url}/queues")
    expect(page.locator("main")).to_contain_text("No worker is up, so nothing moves")
    megaflow.worker("up")
    expect(cells(page, "default")).to_have_text(["2", re.compile(r"\d m?s"), "1 of 1", "1", "$0.00", "$20.00"])
    expect(page.locator(".remark")).to_contain_text("the queue default is at its quota of 1 at once")
    expect(cells(page, "scripted").first).to_have_text("600")
    # The rollout holds its group's commit at its first event, and has four once it asks the model, or more if a
    # slow host has its placement sent again.
    expect(cells(page, "rollouts").nth(3)).to_have_text(re.compile(r"^([4-9]|\d\d)$"))

    page.get_by_role("link", name="Hosts").click()
    expect(page.locator("#workers tbody tr")).to_contain_text([re.compile(r"up.*scheduler.*1 (of \d+ )?local", re.S)])
    page.get_by_role("link", name="Models").click()
    expect(page.locator("tbody tr")).to_contain_text(["any openai"])


def test_lag_counts_from_the_groups_commit(megaflow, dashboard):
    post(megaflow.home, "instances", *[("i-1", e.InstanceJoined())] * 5)

    async def commit(deployment):
        async with deployment.stream.bus.join("fleets", "instances") as member:
            await anext(member.assignments())
            await member.commit({0: Commit(3)})

    on_deployment(megaflow.home, commit)

    showing(dashboard(), "instances fleets 1 5 2 2", "/queues")


def test_weights_and_instances_follow_their_topics(megaflow, dashboard, page):
    def publish(version):
        checkpoint = {"model": "policy", "version": version, "path": f"/weights/{version}"}
        return checkpoint | {"update": post(megaflow.home, "control", ("policy", e.WeightsUpdated(**checkpoint)))[0]}

    loads = [e.WeightsLoaded(model="policy", version=n, replica=f"gpu-{n}", seconds=3) for n in (1, 2)]
    post(
        megaflow.home, "control", *(("policy", it) for it in [*loads, e.WeightsLive(**publish(2), replicas=["gpu-2"])])
    )
    third, url = publish(3), dashboard()

    page.goto(f"{url}/models")
    expect(page.locator("main")).to_contain_text("v2 is live")
    expect(page.locator("tr", has_text="pending")).to_contain_text("/weights/3")
    expect(page.locator("tr", has_text="behind").get_by_role("rowheader")).to_have_text("gpu-1")
    post(megaflow.home, "control", ("policy", e.WeightsFailed(**third, cause="bad_checkpoint", detail="cut short")))
    expect(page.locator("tr", has_text="failed")).to_contain_text("cut short")
    expect(page.locator("tr", has_text="pending")).to_have_count(0)

    terms = {"offer": Offer(instance_type="small", zone="a"), "mode": "persistent", "created": time.time()}
    fleet = FleetState(
        rentals=dict.fromkeys(("i-1", "i-2"), Rental(**terms, known=0, release_at=None))
    ).model_dump_json()
    on_deployment(megaflow.home, lambda it: it.blobs.put(fleet_state_key(it.stream.bus.identity), fleet.encode()))
    post(megaflow.home, "instances", ("i-1", e.InstanceJoined()), ("i-2", e.InstanceFailed(at=0, detail="no host")))
    page.goto(f"{url}/hosts")
    expect(page.locator("#instances tbody tr")).to_contain_text(
        [re.compile(r"i-2\s+failed"), re.compile(r"i-1\s+joined")]
    )


def test_dead_letters_are_text_and_the_command_resends_one(megaflow, dashboard, page):
    async def spoil(deployment):
        for offset in range(50):
            await deployment.stream.reject(Record("results", 0, offset, "key", b"older"), "an older one")
        await deployment.stream.reject(Record("calls", 0, 7, MARKUP, f"\x1b[2J{MARKUP}".encode()), MARKUP)

    on_deployment(megaflow.home, spoil)
    page.goto(f"{dashboard()}/dead-letters")

    newest = page.locator(".letter").first
    expect(newest.locator("h2, pre")).to_have_text([MARKUP, MARKUP])
    expect(newest).to_contain_text("calls/0/7")
    expect(page.locator("#pager")).to_contain_text("1 to 50 of 51 dead letters")
    assert page.locator("main img, main b").count() == 0

    assert megaflow(*shlex.split(newest.locator(".resend").text_content())[1:], home=None).returncode == 0
    expect(newest).to_contain_text("results/0/49")
    expect(page.locator("#pager")).to_have_count(0)
