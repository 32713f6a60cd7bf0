"""Conversations for fine-tuning, held against the requests that the model's server received."""

import asyncio
import json
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from megaflow.infra.scaffolds import scaffold
from megaflow.infra.scaffolds.kits import Kits, KitUnavailable
from megaflow.schemas.rollouts import PastStep
from megaflow.schemas.settings import Settings
from tests.builders import WRITE_ANSWER, reply, write_task
from tests.services import unavailable
from tests.services.cli import json_lines
from tests.services.model import call, refusal
from tests.services.readers import chat_template, load_dataset
from tests.services.scripted_engine import DROPS_REASONING, ScriptedEngine


def as_read(message):
    """What a server makes of a message before its template does."""
    content = message.get("content") or ""
    text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
    calls = [(it["id"], it["function"]["name"], arguments_of(it)) for it in message.get("tool_calls", [])]
    thought = message.get("reasoning_content") or message.get("reasoning")
    return message["role"], text, thought, calls, message.get("tool_call_id")


def arguments_of(call):
    arguments = call["function"]["arguments"]
    try:
        return list((json.loads(arguments) if isinstance(arguments, str) else arguments).items())
    except ValueError:
        return arguments


class Witness:
    """Gives the model its replies in turn, each with a thought of its own, and records what each one answered."""

    def __init__(self, model, replies):
        self.exchanges, self._replies = [], iter(replies)
        model.script = self._answer

    def _answer(self, body):
        message = next(self._replies)
        if not isinstance(message, dict):
            return message
        message = {"role": "assistant", "reasoning_content": f"Thought {len(self.exchanges)}.", **message}
        self.exchanges.append(([*map(as_read, [*body["messages"], message])], body.get("tools", [])))
        return message


def trained_on(rows):
    """For each turn that is marked, in the order of their steps: all messages up to it, and the tools."""
    found = []
    for row in rows:
        ends = [end for end, message in enumerate(row["messages"], 1) if message.get("weight")]
        assert ends[-1] == len(row["messages"])
        for step, end in zip(row["steps"], ends, strict=True):
            found.append((step, ([*map(as_read, row["messages"][:end])], json.loads(row["tools"]))))
    return [exchange for _, exchange in sorted(found, key=lambda it: it[0])]


def exported(megaflow, run="run"):
    done = megaflow("export", run, "--format", "chat", "-o", "chat.jsonl")
    assert done.returncode == 0, done.err
    return json_lines((megaflow.folder / "chat.jsonl").read_text())


def use(tool, call_id, **arguments):
    function = {"name": tool, "arguments": json.dumps(arguments, indent=1)}
    return {"content": "Next.", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}


def test_the_built_in_agents_rows_leave_out_a_broken_call_and_end_where_a_stage_begins(on_each_bus, model):
    megaflow = on_each_bus
    megaflow.use_model(model)
    stages = {f"steps__{name}__instruction.md": f"Do the {name} part." for name in ("one", "two")}
    write_task(megaflow.folder / "task", toml='steps = [{ name = "one" }, { name = "two" }]', **stages)
    broken = {"tool_calls": [call("", "b") | {"function": {"name": "bash", "arguments": '{"command": "l'}}]}
    both = {"tool_calls": [call(r"printf 'é\e[1m\xff'", "c"), call(WRITE_ANSWER, "d")]}
    done = {"content": "Done."}
    witness = Witness(model, [use("bash", "a", command="ls"), broken, both, done, use("bash", "e", command=":"), done])

    megaflow("run", "task", "--name", "run")
    rows = exported(megaflow)

    del witness.exchanges[1]
    for messages, _ in witness.exchanges[1:3]:
        del messages[3:5]
    assert trained_on(rows) == witness.exchanges
    assert [row["steps"] for row in rows] == [[1, 3, 4], [5, 6]]
    assert {(row["task"], row["reward"], row["stop_reason"]) for row in rows} == {("task", 1, "finished")}


def test_a_retry_trains_on_its_failed_trys_turns_and_a_fork_only_on_its_own(megaflow, model):
    megaflow.use_model(model)
    write_task(megaflow.folder / "task")
    replies = [use("bash", "a", command=WRITE_ANSWER), refusal(400, "no"), {"content": "Done."}, {"content": "Else."}]
    witness = Witness(model, replies)

    megaflow("run", "task", "--name", "run")
    (line,) = megaflow("run", "task", "--name", "run", "--retry-failed", "--json").lines
    megaflow("fork", line["rollout_id"], "--step", 1, "--name", "forked")

    assert trained_on(exported(megaflow)) == witness.exchanges[:2]
    assert trained_on(exported(megaflow, "forked")) == witness.exchanges[2:]


ERRAND = {"description": "An errand", "prompt": "Answer.", "subagent_type": "general-purpose"}
SCAFFOLDS = {
    "mini-swe-agent": (
        [
            use("bash", "a", command="echo é"),
            {"content": "It leaves this reply out of its history."},
            use("bash", "b", command=WRITE_ANSWER),
            use("bash", "c", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
        ],
        [[1, 2], [3, 4]],
    ),
    "claude-code": (
        [
            use("Bash", "a", command="echo é"),
            use("Agent", "b", **ERRAND, run_in_background=False),
            use("Bash", "c", command=WRITE_ANSWER),
            {"content": "The errand is done."},
            {"content": "Done."},
        ],
        [[1, 2, 5], [3, 4]],
    ),
}


@pytest.mark.timeout(1000)
@pytest.mark.parametrize("agent", SCAFFOLDS)
def test_a_real_scaffolds_rows_are_what_the_server_received(megaflow, model, agent):
    try:
        asyncio.run(Kits(Settings().scaffolds_dir).installed(scaffold(agent, None).kit))
    except KitUnavailable as error:
        unavailable(str(error))
    megaflow.use_model(model)
    write_task(megaflow.folder / "task")
    replies, steps = SCAFFOLDS[agent]
    witness = Witness(model, replies)

    megaflow.start("run", "task", "--agent", agent, "--name", "run").finished(500)
    rows = exported(megaflow)

    assert trained_on(rows) == witness.exchanges
    assert [row["steps"] for row in rows] == steps
    assert all(row["messages"][0]["role"] == "system" for row in rows)


def test_in_token_in_mode_the_model_saw_the_reasoning_that_its_agent_dropped(megaflow):
    folder = json.dumps(str(Path(__file__).parents[1] / "end_to_end" / "own_agent"))
    settings = f'[agents.mine]\ncommand = "python3 /agent/loop.py --forgetful"\nfolder = {folder}'
    (megaflow.folder / "megaflow.toml").write_text(settings)
    write_task(megaflow.folder / "task")
    act = '<tool_call>\n{"name": "bash", "arguments": {"command": "echo seen"}}\n</tool_call>'
    replies = (f"<think>\nThought {step}.\n</think>\n\n{text}" for step, text in enumerate([act, act, "Done."]))
    with ScriptedEngine(lambda _: next(replies), chat_template=DROPS_REASONING) as engine:
        policy = {"engine": "transformers", "base_url": engine.url, "chat_template": str(DROPS_REASONING)}
        megaflow.settings |= {"model": engine.model, "models": json.dumps({engine.model: policy})}
        megaflow("run", "task", "--agent", "mine", "--token-in", "--name", "run")

    (row,) = exported(megaflow)

    last_prompt = engine.template.vocabulary.decode(engine.prompts[-1], keep_controls=True)
    assert rendered(row, DROPS_REASONING.read_text()).startswith(last_prompt)
    assert (row["steps"], last_prompt.count("Thought")) == ([1, 2, 3], 2)


def asking(messages, tools=(), **answer):
    """A step of a program's."""
    return PastStep(time="", query={"messages": messages, "tools": tools}, reply=reply(**answer))


def rows_of(home, *steps):
    home.add(agent="claude-code", steps=steps)
    home.export("chat", "chat.jsonl")
    return json_lines(Path("chat.jsonl").read_text())


HELLO, MORE = {"role": "user", "content": "Hello."}, {"role": "user", "content": "More."}
SIGNED = [{"type": "thinking", "thinking": "Hmm.", "signature": "sealed"}]


@pytest.mark.parametrize(
    ("blocks", "echo", "seen"),
    [
        ([], {"reasoning": "Hmm."}, True),
        ([], {}, False),
        (SIGNED, {"thinking_blocks": SIGNED}, True),
        (SIGNED, {"reasoning_content": "Hmm."}, False),
    ],
)
def test_reasoning_that_does_not_get_back_to_the_model_splits_the_conversation(home, blocks, echo, seen):
    first = asking([HELLO], content="Hi.", reasoning="Hmm.", thinking_blocks=blocks)

    rows = rows_of(home, first, asking([HELLO, {"role": "assistant", "content": "Hi.", **echo}, MORE], content="Bye."))

    as_sampled = {"role": "assistant", "content": "Hi.", "reasoning_content": "Hmm.", "weight": 1}
    as_context = {"role": "assistant", "content": "Hi.", "weight": 0}
    assert [row["messages"][1] for row in rows] == ([as_sampled] if seen else [as_sampled, as_context])


def test_other_tools_start_a_row_and_a_made_up_turn_is_never_trained_on(home):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lG"}}]}
    opening = [image, {"role": "assistant", "content": "An example."}, MORE]
    later = [*opening, {"role": "assistant", "content": "Hi."}, MORE]

    rows = rows_of(home, asking(opening, content="Hi."), asking(later, [tool("new")], content="Bye."))

    assert [[it["weight"] for it in row["messages"][1::2]] for row in rows] == [[0, 1], [0, 0, 1]]
    assert rows[0]["messages"][0] == image


def test_a_rollout_whose_events_are_gone_fails_the_export(home):
    rollout = home.add()
    asyncio.run(home.lose_first_events())

    assert f"no longer has all events of the rollout {rollout}" in home.refusal("chat", "chat.jsonl")


def test_a_run_with_no_model_turn_is_refused(home):
    home.add(agent="nop", steps=[])

    assert "1 left out for having no model turn" in home.refusal("chat", "chat.jsonl")


def test_datasets_loads_a_row_of_over_1_mb_as_text(home, with_extras):
    content = "é\r\x85\u2028" * 200_000
    rows_of(home, asking([HELLO], content=content))

    (line,) = with_extras(load_dataset, "text", home.folder / "chat.jsonl")

    assert json.loads(line["text"])["messages"] == [HELLO, {"role": "assistant", "content": content, "weight": 1}]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def rendered(row, template):
    """As TRL's trainer does."""
    return render_jinja_template([row["messages"]], json.loads(row["tools"]), chat_template=template)[0][0]


@pytest.mark.parametrize(
    ("name", "written", "echoed"),
    [
        ("run", '{"command": "l', "{}"),
        ("look", "[1]", '{"malformed_arguments": "[1]"}'),
        ("run", '{"cmd": "ls"}', '{"cmd": "ls"}'),
        ("run", '{"command": 5}', '{"command": 5}'),
        ("walk", "{}", "{}"),
    ],
)
def test_a_broken_call_is_in_no_row_and_the_call_beside_it_is(home, name, written, echoed):
    tools = [tool("run", command={"type": "string"}), tool("look")]
    tools[0]["function"]["parameters"]["required"] = ["command"]
    bad, good = {"id": "bad", "name": name, "arguments": written}, {"id": "good", "name": "look", "arguments": "{}"}
    calls = [{"id": it["id"], "function": it} for it in (bad | {"arguments": echoed}, good)]
    results = [{"role": "tool", "tool_call_id": it["id"], "content": f"A {it['id']} call."} for it in calls]
    later = [HELLO, {"role": "assistant", "content": "", "tool_calls": calls}, *results]

    (row,) = rows_of(home, asking([HELLO], tools, tool_calls=[bad, good]), asking(later, tools, content="Bye."))

    assert [it["id"] for it in row["messages"][1]["tool_calls"]] == ["good"]
    assert (row["messages"][2:-1], row["steps"]) == (results[1:], [1, 2])


def test_datasets_loads_rows_that_are_unlike_its_first_10_mb_and_real_templates_render_them(home, with_extras):
    for sample in range(12):
        home.add("a", 0, agent="claude-code", sample=sample, steps=[asking([HELLO], content="x" * 950_000)])
    for name, value, schema in (
        ("b", "\0é😀\u2028", {"type": "string"}),
        ("c", [{"deep": 2**70}, 0.5], {"enum": [1]}),
    ):
        written = {"id": "1", "name": name, "arguments": json.dumps({"key": value})}
        tools, opening = [tool(name, key=schema)], [{"role": "system", "content": "Be brief."}, HELLO]
        echo = {
            "role": "assistant",
            "content": "",
            "reasoning": "Hmm.",
            "tool_calls": [{"id": "1", "function": written}],
        }
        result = {"role": "tool", "tool_call_id": "1", "content": "\x00\x1b😀 It ran."}
        first = asking(opening, tools, reasoning="Hmm.", tool_calls=[written])
        home.add(name, 0.5, agent="claude-code", steps=[first, asking([*opening, echo, result], tools, content="Bye.")])

    assert home.export("chat", "chat.jsonl")["rows"] == 14
    rows = with_extras(load_dataset, "json", home.folder / "chat.jsonl")

    assert rows == json_lines(Path("chat.jsonl").read_text())
    assert "ipython" not in rendered(rows[0], chat_template("llama3_1"))
    value = '[{"deep": "1180591620717411303424"}, 0.5]'
    for name, arguments in {
        "qwen2_5": f'"arguments": {{"key": {value}}}',
        "llama3_1": f'"parameters": {{"key": {value}}}',
        "llama3_2": f'"parameters": {{"key": {value}}}',
        "gptoss": f'<|message|>{{"key": {value}}}',
        "qwen3": f'"arguments": {{"key": {value}}}',
        "qwen3_5_think": f"<parameter=key>\n{value}",
        "glm4moe": f"<arg_value>{value}",
    }.items():
        text = rendered(rows[-1], chat_template(name))
        parts = ("A tool.", "Be brief.", "Hello.", arguments, "It ran.", "Bye.")
        assert [part for part in parts if part not in text] == [], name
    assert "Hmm." in text
