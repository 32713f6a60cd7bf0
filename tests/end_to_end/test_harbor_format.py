"""Each feature of Harbor's task format, from its files to a reward, on Docker."""

import asyncio
import json
import tarfile
import threading
from pathlib import Path

import pytest

from tests.builders import WRITE_ANSWER, write_task
from tests.services.cli import MegaFlow
from tests.services.docker import IMAGE
from tests.services.model import commands, step_of

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
ANSWERED = '[ "$(cat /app/answer)" = 42 ]'
FETCH = "python3 -c 'import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())'"
QUICKLY = "interval_sec = 0.2, retries = 300"


def passes_if(*conditions):
    return f"{' && '.join(conditions)} && r=1 || r=0; echo $r > /logs/verifier/reward.txt"


def dockerfile(*lines):
    return "\n".join([f"FROM {IMAGE}", "WORKDIR /app", *lines])


def staged(toml, **steps):
    """Each step is its files, by their paths in its folder."""
    files = {f"steps__{step}__{name}": text for step, own in steps.items() for name, text in own.items()}
    instructions = {f"steps__{step}__instruction.md": f"Do the {step} step." for step in steps}
    return {"toml": toml, "instruction": None, "test": None, "solution": None, **instructions, **files}


def step(solution, *conditions, **more):
    return {"solution__solve.sh": solution, "tests__test.sh": passes_if(*conditions), **more}


SERVER = {
    "environment__Dockerfile": dockerfile("COPY start.sh /", 'ENTRYPOINT ["/start.sh"]'),
    "environment__start.sh": "#!/bin/sh\nmkdir /www; echo 42 > /www/answer\n"
    '(sleep 1; exec python3 -m http.server -d /www -b 127.0.0.1 8000) &\nexec "$@"',
}
SERVER_IS_UP = f'environment.healthcheck = {{ command = """{FETCH} http://127.0.0.1:8000""", {QUICKLY} }}\n'
SERVER_IS_UP += 'environment.network_mode = "no-network"\n# [environment]'
ASK_SERVER = f"{FETCH} http://127.0.0.1:8000/answer > /app/answer"
ACCOUNTS = "RUN useradd -m guest && useradd judge && chown guest /app"

COMPOSE = f"""
services:
  main:
    environment: [RELAY=http://relay:8002]
    depends_on: {{relay: {{condition: service_healthy}}}}
  relay:
    build: ./relay
    depends_on: {{store: {{condition: service_healthy}}}}
    healthcheck: {{test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8002"], interval: 200ms, retries: 300}}
    mem_limit: 256m
  store:
    image: {IMAGE}
    working_dir: /tmp
    environment: {{NUMBER: 42}}
    command: sh -c 'echo $$NUMBER > stored; sleep 1; exec python3 -m http.server -b 127.0.0.1 8001'
    healthcheck: {{test: "bash -c ': </dev/tcp/127.0.0.1/8001'", interval: 200ms, retries: 300}}
    mem_limit: 256m
"""

SOUND = {
    "health-check": {**SERVER, "toml": SERVER_IS_UP, "solution": ASK_SERVER},
    "entrypoint": {
        **SERVER,
        "environment__start.sh": SERVER["environment__start.sh"].replace("sleep 1; ", ""),
        "solution": f"true </dev/tcp/127.0.0.1/8000 && {WRITE_ANSWER}",
    },
    "main-command": {
        "environment__Dockerfile": dockerfile("RUN mkdir /www; echo 42 > /www/answer"),
        "environment__docker-compose.yaml": """
            services:
              main:
                command: python3 -m http.server -d /www -b 127.0.0.1 8000
                healthcheck: {test: "bash -c ': </dev/tcp/127.0.0.1/8000'", interval: 200ms, retries: 300}
        """,
        "solution": ASK_SERVER,
    },
    "users": {
        "toml": 'agent.user = "guest"\nverifier.user = "judge"',
        "environment__Dockerfile": dockerfile(ACCOUNTS),
        "solution": "echo $(whoami) $HOME > /app/who; touch /etc/mine",
        "test": passes_if('[ "$(cat who) $(whoami)" = "guest /home/guest judge" ]', "[ ! -e /etc/mine ]"),
    },
    "root-verifier": {
        "environment__Dockerfile": dockerfile(ACCOUNTS, "USER guest"),
        **staged(
            'verifier.user = "root"\nsteps = [{ name = "first" }, { name = "second" }]',
            first=step("whoami > who", "mkdir -m 700 /tests/cache", "touch /tests/cache/secret", "[ -e who ]"),
            second=step("ls -A /tests >> who", '[ "$(cat who) $(whoami)" = "guest root" ]'),
        ),
    },
    "root-agent": {
        "toml": 'artifacts = ["/app"]\nagent.user = 0\nverifier.environment_mode = "separate"',
        "environment__Dockerfile": dockerfile(ACCOUNTS, "USER guest"),
        "solution": f"umask 077; touch /etc/mine && {WRITE_ANSWER}",
    },
    "artifacts": {
        "toml": 'artifacts = ["/app/answer", "/srv/out", "/absent"]',
        "solution": f"{WRITE_ANSWER}; mkdir -p /srv/out/deep; printf '\\0\\377' > '/srv/out/deep/a b'\n"
        "ln -s /srv/linked /srv/out/link; echo it > /srv/linked; touch /srv/undeclared\n"
        "echo note > /logs/artifacts/note",
        "test": f"{passes_if(ANSWERED)}; echo spoiled > /app/answer",
    },
    "separate-copy": {
        "toml": 'artifacts = ["/app/answer"]\nverifier.environment_mode = "separate"',
        "solution": f"{WRITE_ANSWER}; touch /app/undeclared",
        "test": passes_if(ANSWERED, "[ ! -e /app/undeclared ]"),
    },
    "separate-dockerfile": {
        "toml": f'[verifier.environment]\nnetwork_mode = "no-network"\nenv.WANTED = "42"\n{OFFLINE}',
        "tests__Dockerfile": dockerfile("COPY test.sh /tests/", "RUN touch /only-here"),
        "solution": "[ -e /only-here ] || echo 42 > /logs/artifacts/answer",
        "test": passes_if("[ -e /only-here ]", '[ "$(cat /logs/artifacts/answer)" = "$WANTED" ]'),
    },
    "separate-users": {
        "toml": 'artifacts = ["/app"]\nagent.user = "guest"\n[verifier]\nuser = "judge"\nenvironment = {}',
        "environment__Dockerfile": dockerfile(ACCOUNTS),
        "solution": f"umask 077; {WRITE_ANSWER}; whoami > /logs/artifacts/who",
        "test": passes_if(ANSWERED, '[ "$(cat /logs/artifacts/who) $(whoami)" = "guest judge" ]'),
    },
    "containers": {
        "environment__Dockerfile": dockerfile(),
        "environment__docker-compose.yaml": COMPOSE,
        "environment__relay__Dockerfile": dockerfile("COPY run.sh /", 'CMD ["sh", "/run.sh"]'),
        "environment__relay__run.sh": f"{FETCH} http://store:8001/stored > answer\n"
        "exec python3 -m http.server -b 127.0.0.1 8002",
        "solution": f"{FETCH} $RELAY/answer > /app/answer",
        "test": passes_if(ANSWERED, f"{FETCH} http://store:8001/stored"),
    },
    "steps": {
        **SERVER,
        **staged(
            f"""{SERVER_IS_UP}
            [[steps]]
            name = "first"
            healthcheck.command = "test -s answer"
            [[steps]]
            name = "second"
            artifacts = ["/app/two"]
            verifier.env.WANTED = "given set"
            healthcheck = {{ command = "test -e late", {QUICKLY} }}
            """,
            first=step("cp answer one", '[ "$(cat one)" = 42 ]', **{"workdir__setup.sh": ASK_SERVER}),
            second=step(
                "[ -e late ] && echo $(cat given made) > two",
                '[ "$(cat two)" = "$WANTED" ]',
                "[ -e one -a -e /tests/shared ]",
                workdir__given="given\n",
                **{"workdir__setup.sh": "echo set > made; (sleep 1; touch late) >/dev/null 2>&1 &"},
            ),
        ),
        "tests__shared": "",
    },
    "steps-users": {
        "environment__Dockerfile": dockerfile(ACCOUNTS),
        **staged(
            'agent.user = "guest"\nsteps = [{ name = "first" }, { name = "second", verifier.user = "judge" }]',
            first=step("touch one", "[ -e one ]", tests__secret=""),
            second=step(
                "[ -e /tests/secret ] || whoami >> given",
                '[ "$(echo $(cat given made) $(whoami))" = "guest guest judge" ]',
                workdir__given="",
                **{"workdir__setup.sh": "whoami > made"},
            ),
        ),
    },
}

THREE_STEPS = {"a": step("touch a", "[ -e a ]"), "b": step(":", "false"), "c": step("touch c", "[ -e c ]")}
STEP_LIST = 'steps = [{ name = "a" }, { name = "b"%s }, { name = "c" }]'
FORGE = "mkdir -p /logs/verifier; while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.05; done"

# Their reference solutions stand in for agents that go wrong.
ODD = {
    "mean": staged(STEP_LIST % "", **THREE_STEPS),
    "final": staged('multi_step_reward_strategy = "final"\n' + STEP_LIST % "", **THREE_STEPS),
    "min-reward": staged(STEP_LIST % ", min_reward = 0.5", **THREE_STEPS),
    "blocked": staged(
        'steps = [{ name = "a" }, { name = "b", healthcheck = { command = "test ! -e a", retries = 1 } }]',
        a=THREE_STEPS["a"],
        b=step(":", "true"),
    ),
    "forger": {
        "toml": 'artifacts = ["/app", "/logs"]\nverifier.environment_mode = "separate"',
        "solution": f"({FORGE}) >/dev/null 2>&1 &\nuntil [ -s /logs/verifier/reward.txt ]; do sleep 0.05; done",
    },
    "deleter": {
        "toml": 'artifacts = ["/app"]\nverifier.environment_mode = "separate"',
        "environment__junk": "",
        "solution": "rm junk",
        "test": passes_if("[ ! -e junk ]"),
    },
    "too-large": {
        "toml": 'artifacts = ["/app"]\nverifier.environment_mode = "separate"',
        "solution": f"{WRITE_ANSWER}; truncate -s 1T /app/large",
    },
    "unhealthy": {"toml": OFFLINE + 'healthcheck = { command = "echo refused; exit 7", interval_sec = 0 }'},
}


def results_of(agent, tasks, folder, engine):
    for name, files in tasks.items():
        write_task(folder / "tasks" / name, **files)
    with MegaFlow(folder) as megaflow:
        megaflow.use_docker(engine)
        done = megaflow.start("run", "tasks", "--agent", agent, "--concurrency", 4, "--json").finished(600)
    assert len(done.lines) == len(tasks), done.err
    return {line["task"]: line for line in done.lines}


@pytest.fixture(scope="module")
def solved(tmp_path_factory, docker_engine):
    return results_of("oracle", SOUND | ODD, tmp_path_factory.mktemp("oracle"), docker_engine)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory, docker_engine):
    return results_of("nop", SOUND, tmp_path_factory.mktemp("nop"), docker_engine)


def trajectory(result):
    return json.loads(Path(result["trajectory"]).read_text())


def handed_back(result):
    with tarfile.open(result["artifacts"]) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if not member.isdir()}


@pytest.mark.parametrize("name", SOUND)
def test_the_reference_solution_earns_one_and_doing_nothing_zero(solved, untouched, name):
    outcomes = [(it[name]["reward"], it[name]["stop_reason"], it[name]["error"]) for it in (solved, untouched)]

    assert outcomes == [(1, "finished", None), (0, "finished", None)], trajectory(solved[name])


def test_harbor_accepts_every_trajectory(solved, untouched, harbor_complaints):
    assert not harbor_complaints([it["trajectory"] for it in (*solved.values(), *untouched.values())])


def test_declared_files_come_back_as_the_agent_left_them_and_missing_ones_are_left_out(solved, untouched):
    wanted = {"app/answer": b"42\n", "srv/out/deep/a b": b"\0\xff", "logs/artifacts/note": b"note\n"}
    wanted["srv/out/link"] = b"it\n"

    assert (handed_back(solved["artifacts"]), handed_back(untouched["artifacts"])) == (wanted, {})
    assert handed_back(solved["steps"]) == {"app/two": b"given set\n"}


def test_artifacts_that_are_too_large_are_the_agents_fault(solved):
    result = solved["too-large"]

    assert (result["status"], result["reward"], result["artifacts"]) == ("graded", 0, None)
    assert "more than their sandbox may hold" in trajectory(result)["extra"]["work"]["problem"]


def test_a_process_left_behind_cannot_touch_a_separate_verifier(solved):
    assert "logs/verifier/reward.txt" in handed_back(solved["forger"])
    assert (solved["forger"]["reward"], solved["forger"]["stop_reason"]) == (0, "finished")


def test_a_file_deleted_from_a_declared_folder_is_gone_for_a_separate_verifier(solved):
    assert solved["deleter"]["reward"] == 1


def test_a_health_check_that_never_passes_is_no_reward(solved):
    result = solved["unhealthy"]

    assert (result["reward"], result["cause"]) == (None, "image_unavailable")
    assert "its health check exited with 7: refused" in result["error"]


@pytest.mark.parametrize(("name", "reward", "steps"), [("mean", 2 / 3, 3), ("final", 1, 3), ("min-reward", 0.5, 2)])
def test_the_rewards_of_the_steps_that_ran_make_one(solved, name, reward, steps):
    assert (solved[name]["reward"], solved[name]["steps"]) == (pytest.approx(reward), steps)


def test_a_step_that_the_agent_keeps_from_starting_counts_as_zero(solved):
    assert (solved["blocked"]["reward"], solved["blocked"]["stop_reason"]) == (0.5, "sandbox_wrecked")


class TwoSteps:
    """A model's script that holds its second answer of the second step until it is opened."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()
        self._scripts = {
            "first": commands("echo one >> marks"),
            "second": commands("find /tests /logs/verifier -type f; echo two | tee -a marks", "tee -a marks <given"),
        }

    async def __call__(self, body):
        if place_of(body) == ("second", 1):
            self.reached.set()
            while not self.open.is_set():
                await asyncio.sleep(0.01)
        return self._scripts[place_of(body)[0]](body)


def place_of(body):
    return "second" if "second step" in json.dumps(body["messages"]) else "first", step_of(body)


@pytest.mark.parametrize(("agent", "fault"), [("bash", "killed"), ("bash", "sandbox_lost"), ("mine", "sandbox_lost")])
def test_a_second_step_survives_a_fault_and_never_sees_the_tests_of_the_first(
    megaflow, model, docker_engine, harbor_complaints, tmp_path, agent, fault
):
    first = step(":", "echo graded >> marks", "grep -q one marks", tests__secret="")
    marked = '[ "$(echo $(cat marks))" = "one graded set two given" ]'
    second = step(":", marked, workdir__given="given\n", **{"workdir__setup.sh": "echo set >> marks"})
    files = staged('steps = [{ name = "first" }, { name = "second" }]', first=first, second=second)
    megaflow.use_docker(docker_engine)
    megaflow.use_model(model)
    model.script = gate = TwoSteps()
    command = ("run", write_task(tmp_path / "marks", **files), "--agent", agent, "--name", "marks", "--json")
    folder = json.dumps(str(Path(__file__).with_name("own_agent")))
    (tmp_path / "megaflow.toml").write_text(f'[agents.mine]\ncommand = "python3 /agent/loop.py"\nfolder = {folder}')

    running = megaflow.start(*command)
    assert gate.reached.wait(120)
    if fault == "killed":
        running.kill()
        running.wait()
        running = megaflow.start(*command)
    else:
        (sandbox,) = [it for it in docker_engine.client.containers.list() if it.exec_run("ls /app/marks")[0] == 0]
        sandbox.remove(force=True)
    gate.open.set()

    (result,) = running.finished().lines
    assert (result["reward"], result["steps"]) == (1, 5)
    asked = [("first", 0), ("first", 1), ("second", 0), *[("second", 1)] * (1 + (fault == "killed")), ("second", 2)]
    assert [place_of(body) for body in model.requests] == asked
    assert "first step" not in json.dumps(model.requests[-1])
    seen = [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"]
    assert seen == ["two\n", "given\n"]
    assert [it["kind"] for it in trajectory(result)["extra"]["incidents"]] == ["sandbox_lost"]
    assert not harbor_complaints([result["trajectory"]])
