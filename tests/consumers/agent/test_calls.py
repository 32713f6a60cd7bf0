import pytest

from megaflow.consumers.agent import model_calls
from megaflow.domain.rollout.prompts import StepPrompt, next_prompt
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.schemas import events as e
from megaflow.schemas.models import Prompt
from megaflow.schemas.rollouts import Cause
from megaflow.schemas.topics import SLOTS
from tests.builders import request
from tests.consumers.model.service import Service
from tests.domain.rollout.story import Story
from tests.domain.rollout.test_programs import TASK, ProgramStory, turn
from tests.services.model import call, refusal

UNAVAILABLE, UNAUTHORIZED = Cause.MODEL_UNAVAILABLE, Cause.MODEL_UNAUTHORIZED


@pytest.mark.parametrize(
    ("statuses", "faults", "ending", "pauses"),
    [
        ([], [], None, 0),
        ([503, 503], [UNAVAILABLE] * 2, None, 0),
        ([503] * 5, [UNAVAILABLE] * model_calls.FEWEST_TRIES, UNAVAILABLE, 0),
        ([400], [Cause.MODEL_REJECTED], Cause.MODEL_REJECTED, 0),
        ([401, 401], [UNAUTHORIZED] * 2, None, 1),
    ],
)
async def test_each_failed_try_is_told_once_and_a_wrong_key_pauses_the_run_once(
    tmp_path, model, monkeypatch, statuses, faults, ending, pauses
):
    monkeypatch.setattr(model_calls, "MISCONFIGURED_WAIT", 0)
    refusals = [refusal(status, "No") for status in statuses]
    model.script = lambda _: refusals.pop(0) if refusals else {"content": "Done."}
    asked = StepPrompt(Prompt(messages=[{"role": "user", "content": "Hi"}]))
    told = []

    async with Service(tmp_path, [model], engine="openai") as service:
        caller = model_calls.Caller(await service.gateway(), service.stream, patience=0)
        caller.on_event = lambda _, fault: told.append(fault.cause)
        answer = await caller.call(request(model="policy"), asked, [], e.ModelRequested(attempt=0, step=1))
        assert len(await service.events(e.RunPaused, SLOTS)) == pauses

    assert told == faults
    assert len(model.requests) == len(faults) + (ending is None)
    assert answer.cause == ending if ending else answer.reply.content == "Done."


SIGNATURE = {"extra_content": {"google": {"thought_signature": "sealed"}}}
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}
DETAILS = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "sealed"}]}


async def answered(story, service):
    """The story's next call, through a real gateway."""
    rollout, caller = story.rollout, model_calls.Caller(await service.gateway(), service.stream, patience=0)
    assert story.hear(await caller.call(rollout.request, next_prompt(rollout), rollout.steps, story.plan().ask))
    return story.echo()


@pytest.mark.parametrize("is_program", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_calls": [call("ls", "call-0") | SIGNATURE]},
        {"content": [THINKING, {"type": "text", "text": "So."}]},
        DETAILS,
    ],
    ids=["Gemini", "Mistral", "OpenRouter"],
)
async def test_what_a_provider_needs_back_is_recorded_and_goes_back_though_a_program_drops_it(
    tmp_path, model, fields, is_program
):
    said = {"role": "assistant", "content": "So.", "tool_calls": [call("ls", "call-0")]} | fields
    model.script = lambda _: said
    async with Service(tmp_path, [model], engine="openai") as service:
        if is_program:
            story = await answered(ProgramStory(model="policy").opened().called([TASK]), service)
            echo, told = turn("ok")
            story.called([echo | {"content": "So.", "tool_calls": [call("ls", "call-0")]}, told], parent=1, kept=1)
        else:
            story = (await answered(Story(model="policy").opened(), service)).executed()
        await answered(story, service)

    assert model.requests[1]["messages"][1] == said
    recorded = trajectory_of(story.rollout).steps[1]
    assert recorded.reasoning_content == "Hmm." if "content" in fields else "sealed" in recorded.model_dump_json()


async def test_the_built_in_agent_never_sends_one_call_id_twice(tmp_path, model):
    model.script = lambda _: {"tool_calls": [call("ls", "same"), call("pwd", "same")]}
    story = Story(model="policy").opened()
    async with Service(tmp_path, [model], engine="openai") as service:
        for _ in range(3):
            (await answered(story, service)).executed().executed()

    messages = model.requests[-1]["messages"]
    ids = [it["id"] for message in messages for it in message.get("tool_calls", ())]
    assert len(set(ids)) == 4
    assert [it["tool_call_id"] for it in messages if it["role"] == "tool"] == ids


@pytest.mark.parametrize("reason", ["content_filter", "MALFORMED_FUNCTION_CALL"])
async def test_a_reply_that_the_server_held_back_is_no_submission(tmp_path, model, reason):
    model.script = lambda _: {"finish_reason": reason}
    async with Service(tmp_path, [model], engine="openai") as service:
        story = await answered(Story(model="policy").opened(), service)

    assert story.verified(0).ending.stop_reason == "gave_up"


@pytest.mark.parametrize(
    ("answered_calls", "later", "wanted"),
    [
        (2, [400, 200, 400], "call_refused"),
        (2, [400, 200, 200], None),
        (2, [400, 400], "model_rejected"),
        (1, [400], "model_rejected"),
        (0, [400], "model_rejected"),
    ],
    ids=["only this call", "only once", "every call from now on", "every second turn", "the first call"],
)
async def test_a_programs_refused_call_is_graded_only_if_the_server_takes_honest_ones(
    tmp_path, model, answered_calls, later, wanted
):
    statuses = [200] * answered_calls + later
    model.script = lambda _: {"tool_calls": [call("ls")]} if statuses.pop(0) == 200 else refusal(400, "No")
    story = ProgramStory(model="policy").opened().called([TASK])
    async with Service(tmp_path, [model], engine="openai") as service:
        for step in range(1, answered_calls + 1):
            (await answered(story, service)).called(turn("ok"), parent=step, kept=2 * step - 1)
        rollout, caller = story.rollout, model_calls.Caller(await service.gateway(), service.stream, patience=0)
        answer = await caller.call(rollout.request, next_prompt(rollout), rollout.steps, story.plan().ask)

    assert (getattr(answer, "cause", None), statuses) == (wanted, [])


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Content Exists Risk"),
        (502, "Upstream error from Alibaba: Output data may contain inappropriate content."),
    ],
)
async def test_a_policy_that_sets_off_a_content_filter_is_graded_and_a_task_that_does_is_not(
    tmp_path, model, status, words
):
    model.script = lambda _: refusal(status, words)
    async with Service(tmp_path, [model], engine="openai") as service:
        first = await answered(Story(model="policy").opened(), service)
        later = await answered(Story(model="policy").opened().stepped("cat bad-words"), service)

    assert first.ending.cause == Cause.MODEL_REJECTED
    assert later.verified(0).ending == e.RolloutGraded(reward=0, stop_reason="call_refused")
