"""Each guide's commands run as they stand on its page, and print what the page shows."""

from collections import Counter

import pytest

from megaflow.tasksets import EXAMPLES
from tests.consumers.model.service import tool_call
from tests.docs.guides import ROOT, Reader
from tests.services.model import commands, step_of
from tests.services.scripted_engine import ScriptedEngine

pytestmark = pytest.mark.workers

GUIDES = ROOT / "docs/guides"
COUNT_ERRORS = (
    "awk '$4 >= 500 {{ sub(/\\?.*/, \"\", $3); print $3 }}' logs/{files} | sort | uniq -c | sort -rn |\n"
    "awk 'NR == 1 {{ print $2, $1 }}' | tee answer.txt"
)
MY_TRAINER = """
from itertools import count
from tests.services.scripted_engine import write_checkpoint

steps = count(1)

def update(batch):
    assert batch["loss_mask"].any()
    step = next(steps)
    return write_checkpoint(f"step-{step}", 1.0 + step)
"""


def task_in(prompt):
    (task,) = (path.parent for path in EXAMPLES.glob("*/instruction.md") if path.read_text()[:60] in prompt)
    return task


def solution(task):
    return f"(\n{(task / 'solution/solve.sh').read_text()}\n)"


class TwoModels:
    """`large` solves all the example tasks but one. `small` solves three, and two more at every second try."""

    def __init__(self):
        self.tries = Counter()

    def __call__(self, body):
        task, is_large = task_in(body["messages"][0]["content"]), body["model"] == "large"
        if task.name == "count-errors":
            return commands("ls logs", COUNT_ERRORS.format(files="*" if is_large else "access.log"))(body)
        self.tries[task, is_large] += step_of(body) == 1
        if is_large:
            solves = task.name != "merge-json"
        elif task.name in ("fix-backup-script", "remove-duplicates"):
            solves = self.tries[task, is_large] % 2
        else:
            solves = task.name in ("fix-pagination", "query-library", "sum-orders")
        return commands("ls", solution(task) if solves else "true")(body)


@pytest.fixture
def reader(megaflow, model):
    model.script = TwoModels()
    return Reader(megaflow, MODEL_URL=model.url)


@pytest.mark.parametrize("guide", ["evaluate", "write-tasks", "debug"])
def test_guide_on_one_machine(reader, guide):
    reader.follow(GUIDES / f"{guide}.md")


def test_deploy_guide(reader, kafka_url):
    reader.variables["KAFKA_URL"] = kafka_url
    reader.follow(GUIDES / "deploy.md")


@pytest.mark.download
def test_train_guide(megaflow):
    tries = Counter()

    def solve_every_second_try(prompt):
        if prompt.count("<|im_start|>assistant") > 1:
            return "Done."
        tries[task := task_in(prompt)] += 1
        return tool_call(solution(task)) if tries[task] % 2 else "Done."

    (megaflow.folder / "my_trainer.py").write_text(MY_TRAINER)
    engine = ScriptedEngine(solve_every_second_try)
    engine.model = "policy"
    with engine:
        Reader(megaflow, MODEL_URL=engine.url, PYTHONPATH=str(ROOT)).follow(GUIDES / "train.md")

    assert engine.value == 3.0
