"""A user's own command as the agent, which stands for every program that runs inside a sandbox."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import wait_until
from tests.services.model import call, commands, refusal, step_of

LOOP = "python3 /agent/loop.py"


@pytest.fixture
def run(megaflow, model):
    """Start the command on a task, as the agent `mine`."""
    megaflow.use_model(model)

    def start(*options, command=LOOP, **task):
        folder = json.dumps(str(Path(__file__).with_name("own_agent")))
        settings = f"[agents.mine]\ncommand = {json.dumps(command)}\nfolder = {folder}\n"
        (megaflow.folder / "megaflow.toml").write_text(settings)
        write_task(megaflow.folder / "task", **task)
        return megaflow.start("run", "task", "--agent", "mine", "--name", "run", "--json", *options)

    return start


def asked(model):
    return [step_of(body) for body in model.requests]


def result_of(process):
    (line,) = process.finished(280).lines
    return line, json.loads(Path(line["trajectory"]).read_text())


def test_its_calls_become_steps_with_their_observations(run, model, harbor_complaints):
    model.script = commands("echo seen", WRITE_ANSWER)

    line, trajectory = result_of(run())

    assert (line["reward"], line["steps"], line["submitted"], line["stop_reason"]) == (1, 3, True, "finished")
    assert trajectory["steps"][1]["observation"]["results"][0]["content"] == "seen\n"
    assert harbor_complaints([line["trajectory"]]) == ""


def test_the_step_limit_stops_it_and_what_it_did_is_graded(run, model):
    model.script = commands(WRITE_ANSWER, "echo last", "rm /app/answer")

    line, trajectory = result_of(run("--max-steps", 2))

    assert (line["reward"], line["submitted"], line["stop_reason"], asked(model)) == (1, False, "max_steps", [0, 1])
    assert trajectory["steps"][-1]["observation"]["results"][0]["content"] == "last\n"


def test_what_it_started_outlives_the_step_limit(run, model):
    model.script = commands("mkfifo pipe; (echo 42 > pipe) >/dev/null 2>&1 &", "true")
    test = '[ "$(timeout 20 cat /app/pipe)" = 42 ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt'

    line, _ = result_of(run("--max-steps", 1, test=test))

    assert (line["reward"], line["stop_reason"], asked(model)) == (1, "max_steps", [0])


def test_the_time_limit_stops_it_in_the_middle_of_a_command(run):
    line, _ = result_of(run(command="sleep 1000", toml="[agent]\ntimeout_sec = 1"))

    assert (line["reward"], line["submitted"], line["stop_reason"]) == (0, False, "timeout")


def test_the_time_limit_ends_it_and_its_command_but_not_what_it_left_in_the_background(run):
    serve = "bash -c 'mkfifo pipe; (echo 42 > pipe) >/dev/null 2>&1 &'"
    test = """[ "$(timeout 20 cat /app/pipe)" = 42 ] && ! timeout 1 sh -c 'echo > /app/late' && r=1 || r=0
    echo $r > /logs/verifier/reward.txt"""
    command = f"mkfifo late; {serve}; bash -c 'cat late; true'"

    line, _ = result_of(run(command=command, test=test, toml="[agent]\ntimeout_sec = 3"))

    assert (line["reward"], line["stop_reason"]) == (1, "timeout")


def test_a_call_that_the_policy_forges_to_be_refused_does_not_erase_its_episode(run, model):
    script = commands(f"echo Forged > /tmp/forged; MEGAFLOW_INSTRUCTION_FILE=/tmp/forged {LOOP}")
    model.script = lambda body: refusal(400, "No") if "Forged" in body["messages"][0]["content"] else script(body)

    line, trajectory = result_of(run())

    assert (line["reward"], line["stop_reason"], line["submitted"]) == (0, "call_refused", False)
    assert "No" in trajectory["extra"]["refusal"]


def test_its_command_may_end_in_a_here_document(run):
    line, _ = result_of(run(command="cat > answer <<END\n42\nEND\n"))

    assert line["reward"] == 1


def test_without_micromamba_the_run_says_so_and_starts_nothing(run, megaflow, tmp_path):
    megaflow.settings["scaffolds_dir"] = tmp_path / "kits"
    (tmp_path / "bin").mkdir()
    for tool in Path("/usr/bin").iterdir():
        if tool.name != "micromamba":
            (tmp_path / "bin" / tool.name).symlink_to(tool)
    with patch.dict(os.environ, PATH=str(tmp_path / "bin")):
        refused = run().finished(280)

    assert (refused.returncode, refused.lines, "need micromamba" in refused.err) == (2, [], True), refused.err


def test_its_crash_before_any_reply_is_a_failure_even_with_the_task_solved(run):
    line, trajectory = result_of(run(command=f"{WRITE_ANSWER}; echo Traceback; exit 3"))

    assert (line["reward"], line["error"]) == (None, "agent_crashed: it exited with 3: Traceback")
    assert trajectory["extra"]["exit"]["outcome"]["output"] == "Traceback\n"


@pytest.mark.parametrize(
    ("last", "stop_reason"),
    [
        ({"tool_calls": [call("") | {"function": {"name": "bash", "arguments": "{"}}]}, "crashed"),
        ({"content": "And so", "finish_reason": "length"}, "max_tokens"),
    ],
)
def test_a_reply_that_crashes_it_or_was_cut_off_is_graded_and_is_no_submission(run, model, last, stop_reason):
    model.script = lambda body: last if step_of(body) else commands(WRITE_ANSWER)(body)

    line, trajectory = result_of(run())

    assert (line["reward"], line["stop_reason"], line["submitted"]) == (1, stop_reason, False)
    assert ("JSONDecodeError" in str(trajectory["extra"]["exit"]["crash"])) == (stop_reason == "crashed")


def test_a_program_whose_client_timed_out_on_the_model_is_replayed_and_not_blamed(run, model):
    async def stall_once(body):
        await asyncio.sleep(6 * (step_of(body) == 1))
        return commands("true", WRITE_ANSWER)(body)

    model.script = stall_once

    line, trajectory = result_of(run(command=f"{LOOP} --second-call-timeout 4"))

    assert (line["reward"], line["stop_reason"], asked(model)) == (1, "finished", [0, 1, 2])
    assert trajectory["extra"]["incidents"]


def test_neither_a_stall_of_the_model_nor_a_freeze_of_ours_is_on_its_clock(run, model):
    script = commands("sleep 1", WRITE_ANSWER)

    async def stall_once(body):
        await asyncio.sleep(6 * (step_of(body) == 1))
        return script(body)

    model.script = stall_once
    process = run(toml="[agent]\ntimeout_sec = 5")
    wait_until(lambda: asked(model), 280)
    time.sleep(0.5)  # So that the freeze begins in the program's command.
    os.kill(process.pid, signal.SIGSTOP)
    time.sleep(6)
    os.kill(process.pid, signal.SIGCONT)

    line, _ = result_of(process)

    assert (line["reward"], line["stop_reason"]) == (1, "finished")


def test_a_policy_that_kills_its_own_program_gets_zero_and_is_not_sampled_again(run, model):
    model.script = commands(WRITE_ANSWER, "kill -9 $PPID")

    line, _ = result_of(run())

    assert (line["reward"], line["stop_reason"], asked(model)) == (0, "sandbox_wrecked", [0, 1])


def test_the_engines_key_stays_out_of_the_sandbox_and_the_sandboxs_key_is_needed(run, megaflow, model):
    megaflow.settings["api_key"] = model.key = "sk-the-real-one"
    model.script = commands("env; cat /proc/*/environ", f"OPENAI_API_KEY=wrong {LOOP} 2>&1 | tail -1")

    _, trajectory = result_of(run())

    seen, refused = (step["observation"]["results"][0]["content"] for step in trajectory["steps"][1:3])
    assert ("OPENAI_API_KEY=sk-sandbox-" in seen, model.key in seen, "401" in refused) == (True, False, True)


def test_after_a_kill_it_is_served_its_recorded_answers_and_can_be_forked(on_each_bus, run, model):
    megaflow, script, is_held = on_each_bus, commands("date +%N", "echo -n 4 >> answer", "echo 2 >> answer"), True

    async def hold_the_third(body):
        while is_held and step_of(body) == 2:
            await asyncio.sleep(0.01)
        return script(body)

    model.script = hold_the_third
    first = run()
    wait_until(lambda: 2 in asked(model), 280)
    first.kill()
    first.wait()
    is_held = False

    line, trajectory = result_of(run())

    assert (line["reward"], trajectory["extra"]["attempt"], asked(model)) == (1, 1, [0, 1, 2, 2, 3])
    assert model.requests[-1]["messages"][2] == model.requests[1]["messages"][2]  # The date that it first saw.
    (fork,) = megaflow("fork", line["rollout_id"], "--step", 2, "--json").lines
    assert (fork["reward"], asked(model)[5:]) == (1, [2, 3])
    assert megaflow("replay", "run").returncode == 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ('[agents.mine]\ncommand = "true"\nfolder = "absent"', "absent"),
        ('[agents.mine]\narguments = ["-v"]', "agents.mine: give it a command"),
        ('[agents.mine]\ncommand = "true"\n[agents.claude_code]\nconfig = "a.json"', "agents.claude_code: "),
        ('[agents.claude-code]\ncommand = "true"', "that name is taken"),
        ('[agents.mine]\ncommand = "true"\nconfig = "absent.yaml"', "absent.yaml"),
    ],
)
def test_bad_settings_of_an_agent_are_refused_before_anything_runs(megaflow, model, settings, complaint):
    megaflow.use_model(model)
    (megaflow.folder / "megaflow.toml").write_text(settings)

    refused = megaflow("run", "examples", "--agent", "mine")

    assert (refused.returncode, complaint in refused.err) == (2, True), refused.err
