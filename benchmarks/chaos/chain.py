"""A task whose verifier can tell a repeated, skipped or foreign action, and a lost working folder or variable.

Each command adds a line to a file in the working folder: the last nonce as the model saw it, the last nonce as the
shell remembers it, and its own. The first command also leaves a process running, by which a sandbox can be found.
Each command also writes a file of random bytes, and prints the checksums of all of them so far.
"""

from benchmarks.chaos.plan import Plan
from megaflow.schemas import events as e
from megaflow.schemas.files import Files
from megaflow.schemas.tasks import Task, Verifier

MODEL = "chain"
FLAWED_SHARE = 0.2
NOISE_BYTES = 50_000

FLAWS = {
    "repeat": "{link}; {link}",
    "skip": "true",
    "lose the folder": "cd /tmp; {link}",
    "lose the variable": "unset LAST; {link}",
}
"""What the model does on purpose in the rollouts that deserve 0. Each mimics a bug that the task is meant to catch."""

VERIFIER = """
last=$TASK links=0 reward=1
while read -r said held nonce; do
    echo "$nonce"
    [[ $said == "$last" && $held == "$last" ]] || reward=0
    last=$nonce links=$((links + 1))
done < /app/work/chain
[[ $links == "$STEPS" ]] || reward=0
for file in /app/work/noise-*; do cksum < "$file"; done
echo $reward > /logs/verifier/reward.txt
"""


def requests_for(plan: Plan, run: str) -> dict[str, e.RolloutRequested]:
    requests = (_request(plan, run, f"chain-{number}") for number in range(plan.rollouts))
    return {request.rollout_id: request for request in requests}


def _request(plan: Plan, run: str, name: str) -> e.RolloutRequested:
    verifier = Verifier(files=Files(text={"test.sh": VERIFIER}), variables={"TASK": name, "STEPS": str(plan.steps)})
    task = Task(name=name, instruction=name, verifier=verifier)
    return e.RolloutRequested(run=run, task=task, agent="bash", model=MODEL, max_steps=plan.steps + 1)


def flaw_of(plan: Plan, task: str) -> tuple[int, str] | None:
    """The step at which the model goes wrong, and how."""
    dice = plan.dice("flaw", task)
    return (dice.randint(2, plan.steps), dice.choice(list(FLAWS))) if dice.random() < FLAWED_SHARE else None


def deserved(plan: Plan, task: str) -> float:
    return 0 if flaw_of(plan, task) else 1


def command_for(plan: Plan, run: str, task: str, step: int, last: str, nonce: str) -> str:
    link = f'echo "{last} $LAST {nonce}" >> chain; LAST={nonce}'
    if step == 1:
        link = f"mkdir -p work; cd work; LAST={task}; (exec -a {run}/{task} sleep 9999 &>/dev/null &); {link}"
    if (flaw := flaw_of(plan, task)) and flaw[0] == step:
        link = FLAWS[flaw[1]].format(link=link)
    noise = f"head -c {NOISE_BYTES} /dev/urandom > /app/work/noise-{step:03}"
    sums = "for file in /app/work/noise-*; do cksum < $file; done"
    return f"{link}; {noise}; {sums}; sleep 0.1"  # So that a fault can fall between an action's effect and its record.
