"""What every scaffold does. A program takes seconds of CPU to start, so each rollout here carries several checks."""

import asyncio
import json
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from megaflow.infra.scaffolds import scaffold
from megaflow.infra.scaffolds.kits import Kits, KitUnavailable
from megaflow.schemas import topics
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.builders import WRITE_ANSWER, request, task, write_task
from tests.services import unavailable
from tests.services.cli import wait_until
from tests.services.model import refusal, step_of
from tests.services.scripted_engine import ScriptedEngine

IMAGE = "megaflow-tests:bare"
PATH = "/opt/task/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PATIENCE = 500

AWKWARD = "\n".join(
    [
        """--help it's "quoted" $(touch /app/ran) `touch /app/ran` $HOME {{ 7 * 7 }} {% raw %} {0} %s \\n é 漢""",
        *(f"Line {number:04} is about runserver, and is here to make this text long." for number in range(3000)),
        "Write 42 to /app/answer.",
    ]
)
CHECK_NOTHING_RAN = '[ "$(cat /app/answer)" = 42 -a ! -e /app/ran ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt'
# As `pkill -f` does, which the image lacks. The brackets keep the command from matching itself.
CLEAN_UP = (
    "for p in /proc/[0-9]*; do grep -qsaE 'pytho[n]|nod[e]|runserve[r]' $p/cmdline $p/comm && kill -9 ${p#/proc/}; "
    "done; echo cleaned-$((6 * 7))"
)
LOOK_AROUND = "env | grep = > /app/variables; command -v python python3 node > /app/interpreters; echo looked"
SHOW_SURROUNDINGS = "echo; cat /app/variables; sed s/^/INTERPRETER=/ /app/interpreters"
FOREIGN = ("INTERPRETER", "PYTHONHOME", "PYTHONPATH", "NODE_", "CONDA", "LD_", "SSL_", "OPENAI_", "LITELLM_")
CHECKPOINT_EVENTS = "checkpoint.stored", "checkpoint.skipped"
IN_APP = '[environment]\nnetwork_mode = "no-network"\nworkdir = "/app"'
CHECK_REPOSITORY = '[ "$(cat /testbed/answer /testbed/new)" = "$(printf "42\\nnew")" ] && r=1 || r=0'


def texts(value):
    """Every string in some JSON data."""
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts(item)]
    return [value] if isinstance(value, str) else []


def trajectory_of(result):
    return json.loads(Path(result["trajectory"]).read_text())


def turns_of(result):
    return [turn for turn in trajectory_of(result)["steps"] if turn["source"] == "agent"]


def rebuilds_of(result):
    return [(it["restored_step"], it["replayed"]) for it in trajectory_of(result)["extra"]["rebuilds"]]


def seen(turn):
    return "\n".join(texts(turn["observation"]))


def ending(result):
    return result["status"], result["stop_reason"], result["reward"], result["submitted"]


def result_of(process):
    lines = process.finished(PATIENCE).lines
    assert len(lines) == 1, process.err
    return lines[0]


def as_message(move, step):
    if isinstance(move, str):
        return {"content": move}
    function = {"name": move[0], "arguments": json.dumps(move[1])}
    return {"content": "Next.", "tool_calls": [{"id": f"call_{step}", "type": "function", "function": function}]}


def in_turn(moves, skipped=0):
    """A script for replies that a program refuses, and so leaves out of its conversation."""
    replies = (as_message(move, step) for step, move in enumerate(moves[skipped:], skipped))
    return lambda _: next(replies)


def as_text(move):
    if isinstance(move, str):
        return move
    return f"Next.\n<tool_call>\n{json.dumps({'name': move[0], 'arguments': move[1]})}\n</tool_call>"


async def _publish(home, asked):
    async with connect(Settings(home=home), queues=[topics.DEFAULT_QUEUE]) as deployment:
        await deployment.stream.post(topics.requests(topics.DEFAULT_QUEUE), asked.rollout_id, asked)


@pytest.mark.timeout(2 * PATIENCE)
class Contract:
    """A move is one reply of the model's: a tool's name with its arguments, or plain text."""

    agent: str
    version: str
    config: str
    """A config file of its own kind, which makes `config_effect` part of the first call."""
    config_effect: str
    small_config: str | None = None
    """One that makes its prompt fit in 8k tokens."""
    small_arguments = ()
    kits = Kits
    crashing_arguments = ("--no-such-flag",)
    resumes = False
    """After a loss it goes on from a checkpoint, and runs no command again."""
    adds_to_path = False
    """It puts tools of its own on the PATH of the task's commands."""
    own_variables = ()
    """Those that the program itself gives to commands, and which would otherwise count as leaked."""

    def shell(self, command):
        raise NotImplementedError

    def submit(self, is_repository):
        """The moves that end a rollout."""
        return ["Done."]

    def step_of(self, body):
        return step_of(body)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def kit(cls):
        try:
            return asyncio.run(cls.kits(Settings().scaffolds_dir).installed(scaffold(cls.agent, None).kit))
        except KitUnavailable as error:
            unavailable(str(error))

    def moves(self, *commands, is_repository=False):
        return [*map(self.shell, commands), *self.submit(is_repository)]

    def script(self, moves):
        """The last move is repeated for as long as the program asks."""

        def reply(body):
            step = self.step_of(body)
            return as_message(moves[min(step, len(moves) - 1)], step)

        return reply

    def start(self, megaflow, *options, config=None, arguments=(), **task):
        settings = f"[agents.{self.agent}]\narguments = {json.dumps(list(arguments))}\n"
        if config is not None:
            (megaflow.folder / "config").write_text(config)
            settings += 'config = "config"\n'
        (megaflow.folder / "megaflow.toml").write_text(settings)
        write_task(megaflow.folder / "task", **task)
        return megaflow.start("run", "task", "--agent", self.agent, "--name", "run", "--json", *options)

    def run(self, megaflow, *options, **more):
        return result_of(self.start(megaflow, *options, **more))

    def run_on_repository(self, megaflow, instruction="Make the answer 42, and add a file."):
        """Published as a trainer would, with official grading, which takes a scaffold's own patch."""
        verifier = {"files": {"text": {"test.sh": f"{CHECK_REPOSITORY}; echo $r > /logs/verifier/reward.txt"}}}
        fields = {"environment": {"image": IMAGE, "workdir": "/testbed"}, "repository": {"path": "/testbed"}}
        work = task(verifier=verifier, **fields).model_copy(update={"instruction": instruction})
        megaflow.worker("up")
        asyncio.run(_publish(megaflow.home, request(task=work, agent=self.agent, grading="official")))
        (path,) = wait_until(lambda: list(megaflow.home.glob("runs/*/results/*.json")), PATIENCE)
        return json.loads(path.read_text())

    def exported(self, megaflow):
        done = megaflow("export", "run", "--format", "tokens", "-o", "samples.parquet")
        assert done.returncode == 0, done.err
        return pq.read_table(megaflow.folder / "samples.parquet").to_pylist()

    def test_it_solves_an_awkward_task_outlives_a_clean_up_and_leaks_nothing(self, megaflow, model, harbor_complaints):
        moves = self.moves(CLEAN_UP, LOOK_AROUND, SHOW_SURROUNDINGS, WRITE_ANSWER)
        model.script = self.script(moves)

        result = self.run(megaflow, instruction=AWKWARD, test=CHECK_NOTHING_RAN)

        assert ending(result) == ("graded", "finished", 1, True), result
        assert (result["steps"], trajectory_of(result)["agent"]["version"]) == (len(moves), self.version)
        assert harbor_complaints([result["trajectory"]]) == ""
        assert any(AWKWARD in text for text in texts(model.requests[0]))

        turns = turns_of(result)
        assert [(it["function_name"], it["arguments"]) for it in turns[0]["tool_calls"]] == [moves[0]]
        assert "cleaned-42" in seen(turns[0])
        lines = seen(turns[2]).replace("\\n", "\n").splitlines()  # Some show output as a JSON string.
        variables = dict(line.split("=", 1) for line in lines if "=" in line)
        assert PATH in variables["PATH"] if self.adds_to_path else variables["PATH"] == PATH
        leaked = {name for name, value in variables.items() if name.startswith(FOREIGN) or "/opt/megaflow" in value}
        assert leaked <= set(self.own_variables)

    def test_its_patch_to_a_repository_is_graded_and_holds_none_of_its_own_files(self, megaflow, model):
        model.script = self.script(self.moves("echo 42 > answer; echo new > new", is_repository=True))

        result = self.run_on_repository(megaflow)

        assert ending(result) == ("graded", "finished", 1, True), result
        headers = [line for line in Path(result["patch"]).read_text().splitlines() if line.startswith("diff ")]
        assert headers == ["diff --git a/answer b/answer", "diff --git a/new b/new"]

    def test_its_config_takes_effect_and_the_step_limit_holds(self, megaflow, model):
        model.script = self.script([self.shell(WRITE_ANSWER), self.shell("echo more")])

        result = self.run(megaflow, "--max-steps", 2, config=self.config)

        assert ending(result) == ("graded", "max_steps", 1, False), result
        assert (result["steps"], len(model.requests)) == (2, 2)
        assert any(self.config_effect in text for text in texts(model.requests[0]))

    def test_the_time_limit_holds_and_its_start_up_is_not_counted(self, megaflow, model):
        model.script = self.script([self.shell("tail -f /dev/null")])

        result = self.run(megaflow, toml="[agent]\ntimeout_sec = 2")

        assert (*ending(result), result["steps"]) == ("graded", "timeout", 0, False, 1), result

    def test_a_models_refusal_is_a_failure(self, megaflow, model):
        model.script = lambda _: refusal(400, "no such parameter")

        result = self.run(megaflow)

        assert (*ending(result), result["cause"]) == ("failed", None, None, None, "model_rejected")
        assert len(model.requests) == 1

    def test_its_own_crash_is_a_failure(self, megaflow):
        result = self.run(megaflow, arguments=self.crashing_arguments)

        assert (*ending(result), result["cause"]) == ("failed", None, None, None, "agent_crashed")

    def test_after_kill_9_it_resumes_and_asks_for_no_recorded_answer(self, megaflow, model):
        moves = self.moves("date +%N; echo -n 4 >> /app/answer", "false", "echo 2 >> /app/answer")
        script, reached = self.script(moves), threading.Event()

        async def hold_the_third(body):
            if self.step_of(body) == 2 and not reached.is_set():
                reached.set()
                await asyncio.Event().wait()
            return script(body)

        model.script = hold_the_third
        first = self.start(megaflow)
        wait_until(lambda: reached.is_set() or first.poll() is not None, PATIENCE)
        assert reached.is_set(), first.out + first.err
        wait_until(lambda: any(it["data"]["last"] == 3 for it in megaflow.events(*CHECKPOINT_EVENTS)))
        first.kill()
        first.wait()

        result = self.run(megaflow)

        assert ending(result) == ("graded", "finished", 1, True), result
        assert [self.step_of(body) for body in model.requests] == [0, 1, 2, *range(2, len(moves))]
        assert trajectory_of(result)["extra"]["attempt"] == 1
        assert rebuilds_of(result) == [(2, 0) if self.resumes else (None, 3)]

    def test_it_works_on_a_local_image_and_its_last_checkpoint_can_be_graded_again(self, megaflow, model, image_store):
        megaflow.use_local_images(image_store)
        model.script = self.script(self.moves(f"head -c 99 /dev/urandom > /app/noise; {WRITE_ANSWER}"))

        result = self.run(megaflow, test=f"cksum /app/noise; {CHECK_NOTHING_RAN}", toml=IN_APP)
        (again,) = megaflow("regrade", "run", "--json").lines
        changed = megaflow("diff", result["rollout_id"]).out

        assert ending(result) == ending(again) == ("graded", "finished", 1, True), (result, again)
        assert len({trajectory_of(it)["extra"]["verifier"]["outcome"]["output"] for it in (result, again)}) == 1
        assert "/app/noise" in changed and "megaflow-agent" not in changed

    def test_in_token_in_mode_a_rollout_is_one_training_sample(self, megaflow):
        moves = self.moves("echo one", "false", WRITE_ANSWER)
        replies = map(as_text, moves)
        with ScriptedEngine(lambda _: next(replies), context_tokens=200_000) as engine:
            megaflow.settings |= {"engine": "transformers", "base_url": engine.url}
            result = self.run(megaflow, "--token-in")

        assert (result["reward"], result["token_exact"], result["training_samples"]) == (1, True, 1), result
        (row,) = self.exported(megaflow)
        assert len(engine.prompts) == len(moves)
        assert all(row["input_ids"][: len(prompt)] == prompt for prompt in engine.prompts)

    @pytest.mark.real_model
    def test_it_talks_to_a_real_model_with_exact_tokens(self, megaflow, real_transformers):
        engine = real_transformers
        megaflow.settings |= {"engine": engine.kind, "base_url": engine.url, "api_key": engine.key}
        options = ("--model", engine.model, "--token-in", "--max-steps", 2, "--max-tokens", 24, "--temperature", 0)

        result = self.run(megaflow, *options, config=self.small_config, arguments=self.small_arguments)

        assert (result["status"], result["token_exact"]) == ("graded", True), result
        rows = self.exported(megaflow)
        sampled = [token for row in rows for token, on in zip(row["input_ids"], row["loss_mask"], strict=True) if on]
        assert len(sampled) == trajectory_of(result)["final_metrics"]["total_completion_tokens"] > 0
