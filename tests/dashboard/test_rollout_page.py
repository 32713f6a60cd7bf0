"""One rollout's pages, in Chromium."""

import asyncio
import json
import re
import threading
from pathlib import Path

from playwright.sync_api import expect

from megaflow.bus import Message
from megaflow.dashboard.rollout.causes import ADVICE
from megaflow.schemas import events as e
from megaflow.schemas.models import Reply, ToolCall
from megaflow.schemas.rollouts import PREDICTION, Cause
from megaflow.schemas.tokens import Tokens
from megaflow.schemas.weights import Weights
from tests.builders import WRITE_ANSWER, reply, task, write_task
from tests.dashboard.recording import Recording, on_deployment, post
from tests.dashboard.sketches import showing
from tests.services.model import commands, step_of

MARKUP = "</pre></td><img src=x onerror=alert(1)><b>bold</b>"
REPOSITORY = task(repository={"path": "/app"})


def visit(page, url):
    """An address is unknown until its log is indexed, and the page then puts itself right."""
    page.goto(url)
    expect(page.locator("#tabs")).to_be_visible()


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)


def test_a_failure_gives_its_cause_and_leads_to_its_retry(megaflow, dashboard, page):
    broken = write_task(megaflow.folder / "broken", test="echo 'pytest: not found'; exit 127")
    command = ("run", broken, "--agent", "oracle", "--name", "run", "--json")
    ((first,), (second,)) = megaflow(*command).lines, megaflow(*command, "--retry-failed").lines

    visit(page, f"{dashboard()}/rollouts/{first['rollout_id'][:6]}")

    failure = page.get_by_role("region", name="verifier_broken")
    expect(failure).to_contain_text("the verifier wrote neither reward.json nor reward.txt")
    expect(failure).to_contain_text("megaflow regrade")
    expect(page.locator("#step-1")).to_contain_text("bash /solution/solve.sh")
    expect(page.get_by_role("region", name="Verifier with the reference solution")).to_contain_text("pytest: not found")
    page.get_by_role("link", name=second["rollout_id"]).press("Enter")
    expect(page.locator("#related li")).to_contain_text([re.compile(rf"Earlier try\s+{first['rollout_id']}")])


def test_a_waiting_rollout_starts_and_gains_steps_without_a_reload(megaflow, model, dashboard, page):
    megaflow.use_model(model)
    allowed, script = threading.Event(), commands("echo first; false", WRITE_ANSWER)

    async def held(body):
        while step_of(body) and not allowed.is_set():
            await asyncio.sleep(0.01)
        return script(body)

    model.script = held
    megaflow("submit", write_task(megaflow.folder / "answer"), "--name", "run")
    (request,) = megaflow.events("rollout.requested")
    visit(page, f"{dashboard()}/rollouts/{request['subject']}")
    expect(page.locator("#state")).to_contain_text("It waits in the queue default")
    expect(page.locator("#conversation")).to_contain_text("Write 42 to /app/answer.")
    page.evaluate("window.isSamePage = true")

    megaflow.worker("up")
    expect(page.locator("#step-1")).to_contain_text(re.compile(r"echo first; false\s+exit 1.*first", re.DOTALL))
    expect(page.locator("#figures")).to_contain_text(re.compile(r"Now in\s*model"))
    expect(page.locator("#step-2")).to_have_count(0)

    allowed.set()
    expect(page.locator("#figures")).to_contain_text(re.compile(r"Reward\s*1.000"))
    expect(page.locator("#step-3")).to_contain_text("Done.")
    assert page.evaluate("window.isSamePage")


def test_a_program_s_fork_and_regrade_link_both_ways(megaflow, model, dashboard, page):
    megaflow.use_model(model)
    model.script = commands("echo seen", WRITE_ANSWER)
    folder = json.dumps(str(Path(__file__).parents[1] / "end_to_end" / "own_agent"))
    settings = f'[agents.mine]\ncommand = "python3 /agent/loop.py"\nfolder = {folder}\n'
    (megaflow.folder / "megaflow.toml").write_text(settings)
    (parent,) = megaflow("run", write_task(megaflow.folder / "a"), "--agent", "mine", "--name", "run", "--json").lines
    (fork,) = megaflow("fork", parent["rollout_id"], "--step", 1, "--json").lines
    (regrade,) = megaflow("regrade", "run", "--json").lines

    visit(page, f"{dashboard()}/rollouts/{parent['rollout_id']}")

    expect(page.locator("#step-1 .output")).to_have_text("seen")
    expect(page.locator("#exit")).to_contain_text("The program submitted")
    expect(page.locator("#related li", has_text="Regraded as")).to_contain_text(regrade["rollout_id"])
    page.locator("#related li", has_text="Forked after step 1 as").get_by_role("link", name=fork["rollout_id"]).click()
    expect(page.locator("#related li", has_text="Forked after step 1 of")).to_contain_text(parent["rollout_id"])
    expect(page.locator("article:has(.tag:text('copied'))")).to_have_id("step-1")


def test_what_others_wrote_stays_text(megaflow, dashboard, page):
    call = ToolCall(id="call", name="bash", arguments=json.dumps({"command": MARKUP}))
    said = Reply(content=MARKUP, reasoning=MARKUP, tool_calls=[call])
    patch = f"diff --git a/f b/{MARKUP}\n@@ -1 +1 @@\n-old\n+{MARKUP}\n".encode()
    story = Recording(task=REPOSITORY.model_copy(update={"name": MARKUP, "instruction": MARKUP})).opened()
    story.replied(said).executed(output=f"\x1b[31m{MARKUP}\x1b[0m\x1b]0;title\x07\u202e").finished().collected(patch)
    story.judged(0, MARKUP, tests={MARKUP: "failed"}, notes=[MARKUP], log=story.keep("test.log", MARKUP.encode()))
    url = f"{dashboard()}/rollouts/{story.write(megaflow.home).id}"

    visit(page, url)

    expect(page.locator("#step-1 pre")).to_have_text([MARKUP, MARKUP, MARKUP, MARKUP + "\\u202e"])
    expect(page.locator("#diff .added")).to_have_text(f"1+{MARKUP}")
    assert page.locator("#verifier-1").text_content().count(MARKUP) == 4
    assert page.locator("main img, main b").count() == 0
    whole = page.request.get(f"{url}/text/2-0-output")
    assert (whole.text(), whole.headers["x-content-type-options"]) == (MARKUP + "\\u202e", "nosniff")
    assert whole.headers["content-type"].startswith("text/plain")

    visit(page, f"{url}/events")
    expect(page.locator(".event", has_text="action.requested")).to_contain_text(MARKUP)
    assert page.locator("main img, main b").count() == 0


def test_rebuilds_attempts_weights_and_times_are_told(megaflow, dashboard, page):
    story = Recording(waited=30).opened().stepped("date").lost(Cause.HOST_SILENT).opened().executed(exit_code=1)
    story.opened().replied(reply("ls", weights=Weights(version=7)), seconds=120).executed(seconds=45)
    story.lost(Cause.HOST_CROWDED).opened().executed().replied(reply(weights=Weights(version=8))).judged(1)

    visit(page, f"{dashboard()}/rollouts/{story.write(megaflow.home).id}")

    history = [
        "Sandbox 1 lost (host_silent)",
        "Step 1 went otherwise in the replay",
        "Attempt 2 begins",
        "Sampled with weights v7 from step 1",
        "Sandbox 3 lost (host_crowded)",
        "Sandbox 4 ready, and is rebuilt by replaying 1 action",
        "Sampled with weights v8 from step 2",
    ]
    expect(page.locator("#history li")).to_contain_text(history)
    expect(page.locator("#step-1 .notice")).to_have_text(["Sandbox 3 lost (host_crowded)"])
    expect(page.locator("#about")).to_contain_text("v7, v8")
    expect(page.locator(".lanes tbody td:nth-child(2)")).to_have_text(["30 s", "4.2 s", "2 m 02 s", "45 s", "20 s"])


def test_a_build_log_shows_and_what_is_missing_is_said(megaflow, dashboard, page):
    unbuilt = Recording(task=task("unbuilt"))
    for number in (1, 2, 3):
        unbuilt.placed().hear(e.EnvLost(sandbox=number, cause=Cause.IMAGE_UNAVAILABLE, build_log=f"RUN false {number}"))
    unbuilt.echo().write(megaflow.home)
    story = Recording(task=REPOSITORY).opened().finished().collected(None)
    story.judged(0, log=story.keep("test.log", None)).write(megaflow.home)
    url = f"{dashboard()}/rollouts"

    visit(page, f"{url}/{unbuilt.id}")
    expect(page.get_by_role("region", name="image_unavailable")).to_contain_text("RUN false 3")

    visit(page, f"{url}/{story.id}")
    expect(page.locator("#diff")).to_contain_text("The patch cannot be shown. It is not in this blob store")
    expect(page.locator("#verifier-1")).to_contain_text("The test log cannot be shown")
    (megaflow.home / "runs" / "run").mkdir(parents=True, exist_ok=True)
    (megaflow.home / "runs" / "run" / "secret").write_text("secret")
    assert [page.request.get(f"{url}/{story.id}/text/{it}").status for it in ("patch", "runs%2Frun%2Fsecret")] == [
        404
    ] * 2
    slip = page.request.get(f"{url}/{story.id[:-1]}x")
    assert (slip.status, story.id in slip.text()) == (404, True)


def test_a_rollout_that_its_worker_could_not_handle_still_opens(megaflow, dashboard, page):
    step = {"time": "", "reply": reply("ls"), "query": {"messages": [{"no": "role"}]}}
    story = Recording(agent="mine", program={"command": "mine"}, origin={"rollout": "gone", "steps": [step]})
    story.hear(e.RolloutFailed(cause=Cause.DEAD_LETTER, detail="could not be handled"))
    story.write(megaflow.home)
    junk = [Message("rollouts", story.id, it) for it in (b"\xff{", b"[1]", b'{"type": "newer.thing", "time": 3}')]
    junk.append(Message("rollouts", story.id, b'{"type": "ancient.thing", "time": "0001-01-01T00:00:00+23:59"}'))
    on_deployment(megaflow.home, lambda it: it.stream.bus.publish(junk))

    visit(page, f"{dashboard()}/rollouts/{story.id}")

    expect(page.get_by_role("region", name="dead_letter")).to_contain_text("could not be handled")
    expect(page.locator("#related")).to_contain_text("not in these logs")
    expect(page.locator("#state .notice.bad").first).to_contain_text("cannot be read")
    page.get_by_role("link", name="Events").click()
    expect(page.locator(".event")).to_contain_text(["rollout.failed", "no event", "no event", "newer", "ancient"])


def test_a_prediction_is_not_taken_for_a_missing_rollout(megaflow, dashboard):
    story = Recording(origin={"rollout": f"{PREDICTION}0a1b", "steps": [], "stop_reason": "finished"})
    story.write(megaflow.home)

    text = showing(dashboard(), "Its patch is from a predictions file", f"/rollouts/{story.id}").text

    assert "not in these logs" not in text


def test_a_pruned_rollout_keeps_its_result(megaflow, dashboard, page):
    story = Recording().opened().finished().judged(1).write(megaflow.home)

    async def prune(deployment):
        for partition, span in (await deployment.stream.spans("rollouts")).items():
            await deployment.stream.bus.truncate("rollouts", partition, span.end)

    on_deployment(megaflow.home, prune)
    visit(page, f"{dashboard()}/rollouts/{story.id}")

    expect(page.locator("#figures")).to_contain_text(re.compile(r"Reward\s*1.000"))
    expect(page.locator("#state")).to_contain_text("Its events are pruned")


def test_a_long_rollout_is_paged_and_cut_and_can_be_had_whole(megaflow, dashboard, page):
    output = "".join(f"line {number}\n" for number in range(40_000))
    tokens = Tokens(prompt_ids=list(range(500)), output_ids=[1], logprobs=[0], logprobs_kind="raw")
    story = Recording(max_steps=200).opened().replied(reply("seq", tokens=tokens)).executed(output=output)
    for number in range(2, 151):
        story.stepped(f"echo {number}")
    story.write(megaflow.home)
    post(megaflow.home, "rollouts", (story.id, e.EnvReady(sandbox=9, seconds=1)))
    url = f"{dashboard()}/rollouts/{story.id}"

    visit(page, url)
    expect(page.locator("#pager")).to_contain_text("1 to 100 of 150 steps")
    assert len(page.content()) < len(output) / 2
    expect(page.locator("#step-1 .output")).to_have_text(re.compile(r"^line 0\n.*left out.*line 39999$", re.DOTALL))
    assert page.request.get(page.locator(".gap").evaluate("link => link.href")).text() == output
    page.get_by_role("link", name="Last step").click()
    expect(page.locator("#step-150")).to_be_in_viewport()

    visit(page, f"{url}/events")
    expect(page.locator("#event-6")).to_contain_text("[0, 1, 2, 3, 4, 5, 6, 7, … 500 in all]")
    page.get_by_role("link", name="Last", exact=True).click()
    expect(page.locator(".event", has_text="did not count")).to_contain_text(["env.ready"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    events = [json.loads(line) for line in Path(download.value.path()).read_text().splitlines()]
    assert (len(events), events[5]["data"]["reply"]["tokens"]["prompt_ids"]) == (606, tokens.prompt_ids)
    assert events[7]["data"]["outcome"]["output"] == output
