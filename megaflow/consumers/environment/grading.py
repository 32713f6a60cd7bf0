"""Running a task's verifier in a sandbox, and reading the reward that it wrote."""

import asyncio
from functools import partial

from megaflow.consumers.environment.rewards import MAX_REWARD_BYTES, NoReward, parse_reward, reading_script
from megaflow.infra.sandboxes import Pack, Sandbox, Shell, VerifierDisturbed
from megaflow.schemas import events as e
from megaflow.schemas.actions import Outcome
from megaflow.schemas.tasks import Verifier

READ_TIMEOUT = 60

EMPTY_LOGS = "{ chmod -R u+rwX /logs/verifier; rm -rf /logs/verifier; } 2>/dev/null; mkdir -p /logs/verifier"

# The test after `rm` is bash's own, so a reward that the agent planted is not read even if it has replaced `rm`.
RUN_TESTS = f"""
{EMPTY_LOGS}
[[ -e /logs/verifier/reward.json || -e /logs/verifier/reward.txt ]] && exit 1
"$BASH" /tests/test.sh
exit 0
"""

# The tests run the agent's code, which can leave a process beside them. If any is there, outside the groups of this
# script and of its supervisor, the reward is taken away for a while to see whether something writes it again.
WATCH_FOR_FORGERY = """
look() { local stat; read -r -d '' stat < /proc/$1/stat; set -- ${stat##*) }; state=$1 parent=$2 group=$3; }
look $$; own=$group; look $own; look $parent; first=$group; others=0
for process in /proc/[0-9]*; do
    [[ $process/ns/mnt -ef /proc/self/ns/mnt ]] || continue
    look ${process#/proc/} 2>/dev/null
    [[ $state && $state != Z && $group != "$first" && $group != "$own" ]] && ((++others))
done
((others)) || exit 0
rm -f /logs/verifier/reward.json /logs/verifier/reward.txt 2>/dev/null
read -t 1.5 <> <(:)
[[ ! -e /logs/verifier/reward.json && ! -e /logs/verifier/reward.txt ]]
"""


async def grade(sandbox: Sandbox, command: e.Grade, pack: Pack) -> e.VerifierFinished:
    verifier = command.verifier
    finished = partial(e.VerifierFinished, sandbox=command.sandbox, stage=command.stage)
    outcome = Outcome(output="", exit_code=1, seconds=0)
    tests = await pack(verifier.files) if verifier.files else None
    script = await asyncio.to_thread(reading_script, tests)
    unreachable = await sandbox.count_unreachable()
    try:
        async with sandbox.for_verifier(tests, verifier.user) as shell:
            outcome = await shell.run_apart(RUN_TESTS, verifier.timeout, verifier.variables, verifier.user)
            reward, rewards = await _read_reward(shell, verifier, outcome, script)
    except VerifierDisturbed as error:
        return finished(outcome=outcome, reward=None, problem=f"the verifier was disturbed: {error}")
    except NoReward as error:
        hint = "" if error.cause else await lack_of_network(sandbox, unreachable)
        return finished(
            outcome=outcome, reward=None, problem=", and ".join(filter(None, [str(error), hint])), cause=error.cause
        )

    # A control run follows, on a sandbox that the agent never had, so the agent gains nothing by trying the network.
    if reward < 1 and (problem := await lack_of_network(sandbox, unreachable)):
        return finished(outcome=outcome, reward=None, problem=problem, withheld=reward, rewards=rewards)
    return finished(outcome=outcome, reward=reward, rewards=rewards)


async def _read_reward(
    shell: Shell, verifier: Verifier, outcome: Outcome, script: str
) -> tuple[float, dict[str, float]]:
    if outcome.timed_out:
        raise NoReward(f"the verifier timed out after {verifier.timeout:g} s")
    if outcome.exit_code:
        raise NoReward("the verifier was killed, or could not be run from an empty /logs/verifier")
    reading = await shell.capture(script + WATCH_FOR_FORGERY, READ_TIMEOUT, MAX_REWARD_BYTES, verifier.user)
    if reading.exit_code != 0:
        raise NoReward("a process that outlived the verifier writes the reward file")
    return parse_reward(reading)


async def lack_of_network(sandbox: Sandbox, unreachable_before: int) -> str:
    if await sandbox.count_unreachable() > unreachable_before:
        return f"the tests tried a network that they were not given ({sandbox.network_limit})"
    return ""
