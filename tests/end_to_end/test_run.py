"""`megaflow run` on the embedded log, with local sandboxes."""

import asyncio
import json
from pathlib import Path

import pytest

from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.slirp import missing_programs
from tests.builders import WRITE_ANSWER, write_task
from tests.services import free_port, unavailable
from tests.services.cli import wait_until
from tests.services.model import call, commands, refusal, step_of


def trajectory(line):
    return json.loads(Path(line["trajectory"]).read_text())


def observations(body):
    return [message["content"] for message in body["messages"] if message["role"] == "tool"]


def processes_named(marker):
    def command_line(path):
        try:
            return path.read_text()
        except OSError:
            return ""

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if command_line(path).startswith(marker)]


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "answer")


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_the_examples_are_sound(megaflow, agent, reward):
    done = megaflow("run", "examples", "--agent", agent, "--json")

    assert done.returncode == 0, done.err
    assert [(line["status"], line["reward"]) for line in done.lines] == [("graded", reward)] * 8
    assert f"score {reward}.000 over 8 rollouts" in done.err


def test_a_model_works_through_a_task_step_by_step(megaflow, model, task):
    model.script = commands("cd /tmp; X=4", "sleep 60", "ls /tests /solution", "echo ${X}2 > /app/answer; pwd")
    sampling = ["--temperature", 0.7, "--top-p", 0.9, "--max-tokens", 99, "--reasoning-effort", "low"]
    sampling += ["--extra-body", '{"top_k": 20}']

    done = megaflow("run", task, "--model", "m", "--base-url", model.url, "--action-timeout", 1, "--json", *sampling)

    (line,) = done.lines
    assert (line["reward"], line["steps"], line["stop_reason"], line["error"]) == (1, 5, "finished", None)
    _, slow, hidden, folder = observations(model.requests[-1])
    assert ("timed out after 1 s" in slow, hidden.count("No such file"), folder) == (True, 2, "/tmp\n")

    sent = {"temperature": 0.7, "top_p": 0.9, "max_tokens": 99, "reasoning_effort": "low"}
    assert all(body.items() >= (sent | {"top_k": 20, "model": "m"}).items() for body in model.requests)
    assert model.requests[0]["messages"] == [{"role": "user", "content": "Write 42 to /app/answer."}]
    assert trajectory(line)["agent"]["extra"]["sampling"] == sent | {"extra_body": {"top_k": 20}}


def test_harbor_accepts_the_trajectory_of_every_kind_of_rollout(megaflow, model, tmp_path, harbor_complaints):
    broken = {"id": "bad", "function": {"name": "bash", "arguments": "{oops"}}
    first = {"reasoning_content": "Hmm.", "tool_calls": [broken, call(r"printf '\xff\0'")]}
    model.script = lambda body: {"content": "Done."} if step_of(body) else first
    megaflow.use_model(model)
    tasks = [write_task(tmp_path / "sound"), write_task(tmp_path / "mute", test="true")]

    lines = [
        line
        for agent in ("bash", "oracle", "nop")
        for line in megaflow("run", *tasks, "--agent", agent, "--json").lines
    ]

    assert sorted(line["status"] for line in lines) == ["failed"] * 3 + ["graded"] * 3
    assert harbor_complaints([line["trajectory"] for line in lines]) == ""
    (tmp_path / "wrong.json").write_text(json.dumps(trajectory(lines[0]) | {"reward": 1}))
    assert "reward" in harbor_complaints([tmp_path / "wrong.json"])


def test_a_malformed_tool_call_goes_back_to_the_model(megaflow, model, task):
    wrong = [("bash", "{oops"), ("bash", '{"cmd": "ls"}'), ("bash", '{"command": 1}'), ("python", "{}")]
    calls = [{"id": f"c{n}", "function": {"name": name, "arguments": text}} for n, (name, text) in enumerate(wrong)]
    model.script = lambda body: {"content": "Done."} if step_of(body) else {"tool_calls": [*calls, call(WRITE_ANSWER)]}
    megaflow.use_model(model)

    assert megaflow("run", task, "--json").lines[0]["reward"] == 1

    assert [text.startswith("Error") for text in observations(model.requests[1])] == [True] * 4 + [False]
    assert all(
        json.loads(it["function"]["arguments"]) is not None for it in model.requests[1]["messages"][1]["tool_calls"]
    )


def test_a_command_and_an_instruction_larger_than_an_event_get_through(megaflow, model, tmp_path):
    model.script = commands(f": {'x' * 2**20}; {WRITE_ANSWER}")
    megaflow.use_model(model)

    done = megaflow("run", write_task(tmp_path / "long", instruction="y" * 2**18), "--json")

    assert done.lines[0]["reward"] == 1
    assert len(model.requests[0]["messages"][0]["content"]) == 2**18


def test_a_busy_or_failing_endpoint_is_tried_again(megaflow, model, task):
    statuses, script = [429, 500, 503], commands(WRITE_ANSWER)
    model.script = lambda body: refusal(statuses.pop(), "Later") if statuses else script(body)
    megaflow.use_model(model)

    assert megaflow("run", task, "--json").lines[0]["reward"] == 1
    assert len(model.requests) == 5


def test_a_model_that_stays_down_is_no_reward(megaflow, task):
    done = megaflow(
        "run", task, "--model", "m", "--base-url", f"http://127.0.0.1:{free_port()}", "--json", model_patience=0.5
    )

    assert done.returncode == 1
    assert [(it["status"], it["reward"], it["cause"]) for it in done.lines] == [("failed", None, "model_unavailable")]


def test_a_wrong_key_stops_the_run_at_once_and_burns_nothing(megaflow, model, task):
    model.key, model.script = "sk-right", commands(WRITE_ANSWER)
    megaflow.use_model(model)
    command = ("run", task, "-n", 12, "--concurrency", 2, "--name", "keyed", "--json")

    stopped = megaflow(*command, api_key="sk-wrong")
    assert (stopped.returncode, stopped.lines) == (2, [])
    assert "model_unauthorized" in stopped.err.splitlines()[-1]
    assert len(model.requests) <= 2
    assert "is paused: model_unauthorized" in megaflow("status").out

    assert [line["reward"] for line in megaflow(*command, api_key="sk-right").lines] == [1] * 12
    stored = b"".join(path.read_bytes() for path in megaflow.folder.rglob("*") if path.is_file())
    assert b"sk-wrong" not in stored
    assert b"sk-right" not in stored


def test_a_wrong_model_name_stops_the_run(megaflow, model, task):
    model.script = lambda body: refusal(404, f"The model `{body['model']}` does not exist.")
    megaflow.use_model(model)

    stopped = megaflow("run", task, "-n", 20)

    assert stopped.returncode == 2
    assert "`scripted` does not exist" in stopped.err


def test_ctrl_c_leaves_no_process_and_the_same_name_goes_on(megaflow, model, task):
    marker = f"sleeper-{free_port()}"
    script = commands(f"(exec -a {marker} sleep 600) &", WRITE_ANSWER)
    model.script = lambda body: asyncio.Event().wait() if step_of(body) else script(body)
    megaflow.use_model(model)
    running = megaflow.start("run", task, "--name", "night", "--json")
    wait_until(lambda: len(model.requests) == 2 and processes_named(marker))

    assert "is going on in another process" in megaflow("run", task, "--name", "night").err
    assert running.interrupt().returncode == 130
    assert not processes_named(marker)

    model.script = script
    assert megaflow("run", task, "--name", "night", "--json").lines[0]["reward"] == 1
    assert [step_of(body) for body in model.requests] == [0, 1, 1, 2]
    assert not processes_named(marker)


def test_a_finished_run_is_reported_again_and_not_run_again(megaflow, model, task):
    megaflow.use_model(model)
    first = megaflow("run", task, "-n", 2, "--name", "once", "--json").lines

    more = megaflow("run", task, "-n", 3, "--name", "once", "--json").lines

    assert len(more) == len(model.requests) == 3
    assert all(line in more for line in first)


def test_a_name_from_another_log_is_not_handed_that_logs_results(megaflow, task):
    megaflow("run", task, "--agent", "oracle", "--name", "taken")

    refused = megaflow("submit", task, "--agent", "nop", "--name", "taken")

    assert (refused.returncode, "give another --name" in refused.err) == (2, True)


def test_show_prints_what_a_sandbox_wrote_as_text(megaflow, model, task):
    model.script = commands(r"printf '\033[2Jwiped\n'")
    megaflow.use_model(model)
    rollout = megaflow("run", task, "--json").lines[0]["rollout_id"]

    shown, listed = megaflow("show", rollout[:6]).out, megaflow("events", "--rollout", rollout).out

    assert "  | \\x1b[2Jwiped" in shown
    assert "graded: reward 0 (finished)" in shown
    assert "action.executed" in listed
    assert "\x1b" not in shown + listed


BAD_INPUT = {
    "missing path": (["nowhere", "--agent", "nop"], "nowhere"),
    "no tests": (["untested", "--agent", "nop"], "test.sh"),
    "one name twice": (["answer", "answer", "--agent", "nop"], "two tasks are named"),
    "no solution": (["unsolved", "--agent", "oracle"], "no solution"),
    "an image": (["imaged", "--agent", "nop"], "cannot run its image"),
    "no agent": (["answer"], "--model"),
    "unknown agent": (["answer", "--agent", "hal"], "bash, claude-code, mini-swe-agent"),
    "no endpoint": (["answer", "--model", "m"], "--base-url"),
    "bad name": (["answer", "--agent", "nop", "--name", "../up"], "run"),
    "bad flag": (["answer", "--agent", "nop", "-n", "0"], "samples"),
    "bad bus": (["answer", "--agent", "nop", "--bus", "redis://x"], "kafka://"),
    "unreachable bus": (["answer", "--agent", "nop", "--bus", f"kafka://127.0.0.1:{free_port()}"], "127.0.0.1"),
}


@pytest.mark.parametrize(("arguments", "cause"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_one_line_and_exit_2(megaflow, task, tmp_path, arguments, cause):
    write_task(tmp_path / "untested", test=None)
    write_task(tmp_path / "unsolved", solution=None)
    write_task(tmp_path / "imaged", toml='[environment]\ndocker_image = "some:image"')

    done = megaflow("run", *arguments)

    assert (done.returncode, done.out, len(done.err.splitlines())) == (2, "", 1), done.err
    assert cause in done.err


def test_doctor_tries_each_part(megaflow, model):
    megaflow.use_model(model)
    assert megaflow("doctor").returncode == 0

    model.key = "needed"
    ill = megaflow("doctor")
    assert ill.returncode == 1
    assert [line.split()[:2] for line in ill.out.splitlines() if "401" in line] == [["FAIL", "model"]]


@pytest.mark.parametrize(("flags", "reward"), [([], 0), (["--network"], 1)])
def test_the_agent_has_the_network_only_when_asked(megaflow, tmp_path, flags, reward):
    if missing := missing_programs(Firewall()):
        unavailable(f"a local sandbox's network needs {missing}")
    task = write_task(tmp_path / "offline", solution="grep eth0 /proc/net/route && echo 42 > /app/answer")

    assert megaflow("run", task, "--agent", "oracle", "--json", *flags).lines[0]["reward"] == reward
