"""mini-swe-agent under the contract, and beside its own runner."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from megaflow.infra.scaffolds.python_programs import INTERPRETER
from megaflow.schemas.programs import FOLDER
from tests.builders import WRITE_ANSWER
from tests.infra.scaffolds.contract import IMAGE, PATIENCE, Contract, ending, in_turn, rebuilds_of, seen, turns_of
from tests.services import unavailable
from tests.services.model import call

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
INSTRUCTION = "Make the answer {{ 42 }}, and add a file. 😀\n"
VARIED = [
    "cd /tmp; export WORD=lost; [[ -n $BASH ]] && echo {a,b}; cat; exit 3",
    "pwd; echo $WORD $PATH $PAGER $BASH_ENV $TQDM_DISABLE",
    "ls /nowhere",
    "seq 5000",
    r"printf 'one\r\ntwo\r\xff é'",
    "sleep 600 & echo started",
    "kill -9 $$",
    "echo 42 > answer; echo new > new; echo 'not for the patch' > notes",
]
# What `mini-extra swebench` does with each row that it has loaded.
OWN_RUNNER = """
import json, pathlib, sys
from minisweagent.config import get_config_from_spec
from minisweagent.run.benchmarks import swebench
from minisweagent.utils.serialize import recursive_merge
row, more = map(json.loads, sys.argv[1:])
config = recursive_merge(get_config_from_spec(swebench.DEFAULT_CONFIG_FILE), more)
swebench.process_instance(row, pathlib.Path.cwd(), config, swebench.RunBatchProgressManager(1))
"""
BUNDLE = {"tool_uses": [{"recipient_name": "functions.bash", "parameters": {"command": f"echo {it}"}} for it in "ab"]}
ODD_REPLIES = [
    {"content": "<think>Hm é.</think> So.", "tool_calls": [call("echo 😀", "a"), call("false", "b")]},
    {"content": "<think>Kept.</think>", "reasoning_content": "Why not.", "tool_calls": [call("true", "c")]},
    {"content": "Cut o", "finish_reason": "length"},
    {"reasoning": "By another name.", "tool_calls": [call("true", "d")]},
    {"tool_calls": [{"id": "e", "function": {"name": "bash", "arguments": "{not JSON"}}]},
    {"tool_calls": [{"id": "f", "function": {"name": "multi_tool_use.parallel", "arguments": json.dumps(BUNDLE)}}]},
    {"tool_calls": [call("grep -qE 'fastuuid|tiktoken' /proc/$PPID/maps && echo With LiteLLM.", "g")]},
    {"tool_calls": [call(SUBMIT, "h")]},
]


def under_its_own_runner(kit, engine, model, folder):
    """Returns the patch that it submitted."""
    if not shutil.which("docker"):
        unavailable("mini-swe-agent's own runner needs the docker command")
    row = {"instance_id": "row", "image_name": IMAGE, "problem_statement": INSTRUCTION}
    more = {
        "model": {"model_name": "openai/scripted", "model_kwargs": {"api_base": model.url, "api_key": "none"}},
        "environment": {"run_args": ["--rm", "--init", "--network=none", "--memory=512m"]},
    }
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "DOCKER_HOST": engine.host,
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    command = [kit / INTERPRETER, "-IB", "-c", OWN_RUNNER, json.dumps(row), json.dumps(more)]
    subprocess.run(command, cwd=folder, env=variables, check=True, timeout=PATIENCE)
    return json.loads((folder / "preds.json").read_text())["row"]["model_patch"]


def as_the_model_reads(body):
    """LiteLLM adds empty fields of its own to the replies that it sends back."""
    fields = ("role", "content", "tool_calls", "tool_call_id")
    return [{name: it.get(name) for name in fields} for it in body["messages"]], body["tools"]


class TestMiniSweAgent(Contract):
    agent, version = "mini-swe-agent", "2.4.6"
    config = "agent:\n  system_template: You are a heron.\n"
    config_effect = "You are a heron."
    resumes = True

    def shell(self, command):
        return "bash", {"command": command}

    def submit(self, is_repository):
        commands = ["git add -N new; git diff > patch.txt", f"{SUBMIT} && cat patch.txt"] if is_repository else [SUBMIT]
        return [*map(self.shell, commands)]

    def test_it_sends_the_same_messages_and_patch_as_under_its_own_runner(self, megaflow, model, kit, bare_engine):
        moves = ["No call.", ("other", {}), *self.moves(*VARIED, is_repository=True)]
        model.script = in_turn(moves)
        patch = under_its_own_runner(kit, bare_engine, model, megaflow.folder)
        theirs, model.requests, model.script = model.requests, [], in_turn(moves)

        megaflow.settings["grading"] = "official"
        result = self.run_on_repository(megaflow, INSTRUCTION)

        assert len(theirs) == len(moves)
        assert [*map(as_the_model_reads, model.requests)] == [*map(as_the_model_reads, theirs)]
        assert (Path(result["patch"]).read_text(), result["reward"]) == (patch, 1)

    def test_it_sends_the_same_without_litellm_as_with_it(self, megaflow, model):
        def requests(run, more):
            replies = iter(ODD_REPLIES)
            model.requests, model.script = [], lambda _: next(replies)
            config = f"model: {{model_kwargs: {{temperature: 0.3, seed: 7, top_p: null, {more}}}}}"
            assert self.run(megaflow, "--name", run, "--model", "claude", config=config)["submitted"]
            return model.requests

        (*quick, without), (*slow, beside) = requests("quick", ""), requests("slow", "num_retries: 0")

        assert quick == slow
        assert (len(quick), quick[0]["temperature"], quick[0]["seed"]) == (len(ODD_REPLIES) - 1, 0.3, 7)
        assert ["With LiteLLM." in str(it["messages"][-1]) for it in (without, beside)] == [False, True]

    def test_a_fork_goes_on_as_its_parent_did_whatever_was_done_to_the_programs_files(self, megaflow, model):
        spoil = f"cd {FOLDER}; echo 'exit(3)' | tee json.py __main__.py conversation.json"
        commands = [f"head -c 99 /dev/urandom > noise; {spoil}", "cksum noise"]
        moves = [self.shell(commands[0]), "No call.", self.shell(commands[1]), "One.", "Two.", "Three."]
        megaflow.settings |= {"sandbox": "local", "default_image": None}
        model.script = in_turn(moves)
        parent = self.run(megaflow, "--model", "claude")
        asked = model.requests

        for step in (2, 5):
            model.requests, model.script = [], in_turn(moves, step)
            (fork,) = megaflow("fork", parent["rollout_id"], "--step", step, "--json").lines

            assert (ending(fork), fork["steps"]) == (("graded", "gave_up", 0, False), len(moves))
            assert (model.requests, rebuilds_of(fork)) == (asked[step:], [(step, 0)])

    def test_a_sandbox_in_which_it_cannot_start_again_is_replayed(self, megaflow, model):
        megaflow.settings |= {"sandbox": "local", "default_image": None}
        model.script = self.script(self.moves("rm -r /var/tmp; touch /var/tmp", "rm /var/tmp", WRITE_ANSWER))
        parent = self.run(megaflow)

        (fork,) = megaflow("fork", parent["rollout_id"], "--step", 1, "--json").lines

        assert (ending(fork), rebuilds_of(fork)) == (("graded", "finished", 1, True), [(None, 2)])

    def test_hanging_commands_and_bad_replies_are_graded(self, megaflow, model):
        commands = [WRITE_ANSWER, "rm -rf /var/tmp/*; echo begun; yes", "a\0b", ["not", "text"]]
        model.script = in_turn([*map(self.shell, commands), "", ("other", {}), ("bash", {})])

        result = self.run(megaflow, config="environment: {environment_class: docker, timeout: 10}")

        assert ending(result) == ("graded", "gave_up", 1, False), result
        assert all(words in seen(turns_of(result)[1]) for words in ("begun", "timed out after 10 seconds"))

    def test_a_whole_config_stands_alone_and_its_own_step_limit_is_a_stop_reason(self, megaflow, model):
        model.script = self.script([self.shell(WRITE_ANSWER)])
        config = "agent: {system_template: Be brief., instance_template: '{{task}}', step_limit: 2}"

        result = self.run(megaflow, config=config)

        assert (*ending(result), result["steps"]) == ("graded", "max_steps", 1, False, 2), result
        assert seen(turns_of(result)[0]).count("<returncode>0</returncode>") == 1
