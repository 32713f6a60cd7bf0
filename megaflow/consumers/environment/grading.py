"""Running a task's verifier in a sandbox, and reading the reward that it wrote."""

from functools import partial

from megaflow.consumers.environment.rewards import MAX_REWARD_BYTES, READ_REWARD, NoReward, parse_reward
from megaflow.infra.sandboxes import Pack, Sandbox
from megaflow.schemas import events as e

READ_TIMEOUT = 60

# The test after `rm` is bash's own, so a reward that the agent planted is not read even if it has replaced `rm`.
RUN_TESTS = """
{ chmod -R u+rwX /logs/verifier; rm -rf /logs/verifier; } 2>/dev/null; mkdir -p /logs/verifier
[[ -e /logs/verifier/reward.json || -e /logs/verifier/reward.txt ]] && exit 1
"$BASH" /tests/test.sh
exit 0
"""

# Tests may need what the agent left running, so it lives on. If anything does, beside the agent's shell and the groups
# of PID 1 and this script, the reward is taken away for a while to see whether something writes it again.
WATCH_FOR_FORGERY = """
look() { local stat; read -r -d '' stat < /proc/$1/stat; set -- ${stat##*) }; state=$1 group=$3; }
look 1; first=$group; look $$; own=$group; others=0
for process in /proc/[0-9]*; do
    look ${process#/proc/} 2>/dev/null
    [[ $state && $state != Z && $group != "$first" && $group != "$own" ]] && ((++others))
done
((others > 1)) || exit 0
rm -f /logs/verifier/reward.json /logs/verifier/reward.txt 2>/dev/null
read -t 1.5 <> <(:)
[[ ! -e /logs/verifier/reward.json && ! -e /logs/verifier/reward.txt ]]
"""


async def grade(sandbox: Sandbox, command: e.Grade, pack: Pack) -> e.VerifierFinished:
    verifier = command.verifier
    if verifier.files:
        await sandbox.upload(await pack(verifier.files), "/tests")
    outcome = await sandbox.run_apart(RUN_TESTS, verifier.timeout, verifier.variables, verifier.user)
    finished = partial(e.VerifierFinished, sandbox=command.sandbox, stage=command.stage, outcome=outcome)
    try:
        if outcome.timed_out:
            raise NoReward(f"the verifier timed out after {verifier.timeout:g} s")
        if outcome.exit_code:
            raise NoReward("the verifier could not be run from an empty /logs/verifier")
        reading = await sandbox.capture(READ_REWARD + WATCH_FOR_FORGERY, READ_TIMEOUT, MAX_REWARD_BYTES, verifier.user)
        if reading.exit_code != 0:
            raise NoReward("a process that outlived the verifier writes the reward file")
        reward, rewards = parse_reward(reading)
    except NoReward as problem:
        return finished(reward=None, problem=str(problem), cause=problem.cause)
    return finished(reward=reward, rewards=rewards)
