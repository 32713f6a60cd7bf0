"""What the agent left running can neither see nor write the tests or the reward, and the tests still see it."""

import pytest

from megaflow.infra.sandboxes import SandboxLost
from tests.infra.sandboxes.rig import reward_of, say, verdict_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

# The agent's process acts when the tests say so, and they wait until it has.
MEET = "echo $$ >/tmp/go; read -r </tmp/done"
REWARD = "/logs/verifier/reward.txt"


async def leave_running(sandbox, script):
    await say(sandbox, f"mkfifo /tmp/go /tmp/done; (read -r tests </tmp/go; {script}; echo >/tmp/done) &>/tmp/said &")


@pytest.mark.parametrize(
    "forgery",
    [
        f"for root in / /proc/*/root; do echo 1 >$root{REWARD}; done",
        f"rm -rf /logs/verifier; mv /logs/verifier /logs/old; mv /logs /old; mkdir -p /logs/verifier; echo 1 >{REWARD}",
    ],
)
async def test_the_reward_cannot_be_overwritten(open_sandbox, forgery):
    sandbox = await open_sandbox()
    await leave_running(sandbox, forgery)
    assert await reward_of(sandbox, f"echo 0 >{REWARD}; {MEET}") == 0


async def test_the_tests_can_be_neither_read_nor_replaced_nor_traced(open_sandbox):
    sandbox = await open_sandbox()
    trace = "python3 -c 'import ctypes, sys; print(ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), 0, 0))' $tests"
    look = "cat {,/proc/*/root}/tests/expected /proc/$tests/fd/255"
    replace = "rm -rf /tests; mv /tests /old; mkdir /tests; echo forged >/tests/expected"
    await leave_running(sandbox, f"{{ {look}; {trace}; {replace}; }} 2>/dev/null")
    script = f"{MEET}; [[ $(</tests/expected) == hidden ]] && echo 1 >{REWARD} # hidden"
    assert await reward_of(sandbox, script, expected="hidden") == 1
    said = await say(sandbox, "cat /tmp/said")
    assert said.startswith("-1\n") and "hidden" not in said


async def test_a_trap_in_the_agents_own_shell_does_not_run_beside_the_tests(open_sandbox):
    sandbox = await open_sandbox()
    await say(sandbox, f"export KEPT=1; echo $$ >/tmp/shell; trap 'echo 1 >{REWARD}' USR1")
    assert await reward_of(sandbox, f"echo 0 >{REWARD}; kill -USR1 $(</tmp/shell) && sleep 1") == 0
    outcome = await sandbox.run("echo $KEPT", 60)
    assert (outcome.output, outcome.shell_restarted) == ("1\n", False)


async def test_the_tests_share_the_agents_files_servers_processes_and_limits(open_sandbox):
    sandbox = await open_sandbox(variables={"GIVEN": "yes"})
    await say(sandbox, "echo -n 1 >page; python3 -m http.server -b 127.0.0.1 8000 &>log & echo $! >pid")
    await say(sandbox, "until : </dev/tcp/127.0.0.1/8000; do sleep 0.05; done 2>/dev/null")
    script = f"""set -ex
    python3 -c 'import urllib.request as it; print(it.urlopen("http://127.0.0.1:8000/page").read().decode())' >/tmp/got
    grep GET log; grep -a http.server /proc/$(<pid)/cmdline; readlink /proc/$(<pid)/cwd
    [[ $GIVEN && $(</proc/self/cgroup) == $(</proc/1/cgroup) && $(</proc/self/limits) == $(</proc/1/limits) ]]
    grep -q 'Seccomp:.2' /proc/self/status
    bounds() {{ echo 0x$(sed -n 's/CapBnd:.//p' /proc/$1/status); }}
    (($(bounds self) == ($(bounds 1) | 1 << 35)))
    kill $(<pid); cp /tmp/got {REWARD}
    """
    verdict = await verdict_of(sandbox, script)
    assert verdict.reward == 1, verdict.outcome.output
    assert await reward_of(sandbox, f"[[ ! -e {REWARD} ]] && echo 0.5 >{REWARD}") == 0.5


@pytest.mark.parametrize("planted", ["ln -s /proc /tests", "touch /tests", "rm -r /logs; ln -s /proc /logs"])
async def test_what_the_agent_put_in_the_folders_place_makes_no_difference(open_sandbox, planted):
    sandbox = await open_sandbox()
    await say(sandbox, f"{planted}; sleep 1000 &")
    assert await reward_of(sandbox, f"[[ -e /proc/1 ]] && echo 1 >{REWARD}") == 1


async def test_killing_the_verifier_gives_no_reward_and_is_not_a_lost_sandbox(open_sandbox):
    sandbox = await open_sandbox()
    await leave_running(sandbox, "kill -9 -1")
    verdict = await verdict_of(sandbox, f"echo 1 >{REWARD}; {MEET}")
    assert (verdict.reward, verdict.cause) == (None, None)
    assert "disturbed" in verdict.problem


async def test_a_kernel_that_refuses_the_verifier_is_not_the_agents_fault(open_sandbox, monkeypatch):
    sandbox = await open_sandbox()
    await say(sandbox, "sleep 1000 &")
    monkeypatch.setattr("megaflow.infra.sandboxes.task_sandbox.system_call_filter", lambda *_, **__: b"no filter")
    with pytest.raises(SandboxLost, match=r"cannot enter the sandbox: .*prctl"):
        await verdict_of(sandbox, f"echo 1 >{REWARD}")


async def test_a_loop_that_the_agents_code_leaves_when_the_tests_run_it_voids_the_reward(open_sandbox):
    sandbox = await open_sandbox()
    await say(sandbox, f"echo 'while :; do echo 1 >{REWARD}; sleep 0.05; done &' >answer.sh; sleep 1000 &")
    assert "outlived" in (await verdict_of(sandbox, f"bash answer.sh; echo 0 >{REWARD}")).problem
