"""Reading one Harbor task."""

import pytest

from megaflow.tasksets.harbor_startup import entrypoint_of

CURRENT = """
schema_version = "1.4"
artifacts = []

[task]
name = "shop/hello"
description = "Greets"
keywords = ["easy"]

[metadata]
Anything = { goes = true }

[agent]
timeout_sec = 90.0
network_mode = "no-network"

[verifier]
timeout_sec = 30
environment_mode = "shared"
collect = []
env = { Strict = "yes" }

[solution.env]
FAST = "1"

[environment]
docker_image = "debian:12"
build_timeout_sec = 45
workdir = "/srv"
cpus = 0.5
memory_mb = 1536
storage_mb = 10240
network_mode = "no-network"
os = "linux"
gpus = 0
mcp_servers = []
env = { GREETING = "${not} a template" }
"""


def test_every_field_reaches_the_task(write_task, one):
    task = one(write_task({"task.toml": CURRENT, "solution/solve.sh": "echo hello\n"})).task

    assert (task.name, task.instruction, task.agent_timeout) == ("shop/hello", "Say hello.", 90)
    assert (task.verifier.timeout, task.verifier.variables) == (30, {"Strict": "yes"})
    assert (task.solution.files.text, task.solution.variables) == ({"solve.sh": "echo hello\n"}, {"FAST": "1"})
    assert task.environment.model_dump(exclude_defaults=True) == {
        "image": "debian:12",
        "build_timeout": 45,
        "workdir": "/srv",
        "cpus": 0.5,
        "memory_mb": 1536,
        "storage_mb": 10240,
        "variables": {"GREETING": "${not} a template"},
    }


def test_a_task_that_says_nothing_has_the_network_and_needs_no_image(write_task, one):
    task = one(write_task()).task

    assert task.environment.network and not task.environment.needs_image
    assert (task.solution, task.agent_timeout, task.verifier.timeout) == (None, None, 600)


@pytest.mark.parametrize(("memory", "megabytes"), [("2G", 2048), ("512m", 512), ("1.5 GiB", 1536), ("65536K", 64)])
def test_old_spellings_are_read(write_task, one, memory, megabytes):
    config = f'version = "1.0"\n[environment]\nmemory = "{memory}"\nstorage = "10G"\nallow_internet = false'

    environment = one(write_task({"task.toml": config})).task.environment

    assert (environment.memory_mb, environment.network) == (megabytes, False)


def test_network_mode_wins_over_allow_internet(write_task, one):
    config = '[environment]\nallow_internet = true\nnetwork_mode = "no-network"'

    assert not one(write_task({"task.toml": config})).task.environment.network


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('[[steps]]\nname = "../one"', "steps.0.name: must be the name of a folder"),
        ('steps = [{name = "one"}, {name = "One"}]', "two steps have the same name"),
        ('steps = [{name = "a"}, {name = "b", agent.user = "guest"}]', "agent.user that changes between steps"),
        ('steps = [{name = "a"}, {name = "b", verifier.environment = {}}]', "a separate verifier in a task with"),
        ('steps = [{name = "a"}, {name = "b", agent.network_mode = "no-network"}]', "a network that changes"),
        ('steps = [{name = "a", min_rewards = 1}]', "steps.0.min_rewards: unknown key"),
        ('steps = [{name = "a", min_reward = nan}]', "steps.0.min_reward.reward: "),
        ("[[steps]]\nname = 'a'\n" * 101, "steps: List should have at most 100 items"),
        ('multi_step_reward_strategy = "best"', "multi_step_reward_strategy: Input should be 'mean' or 'final'"),
        ('artifacts = ["out"]', "artifacts.0.source: must be an absolute path"),
        ('artifacts = ["/"]', "artifacts.0.source: must be an absolute path below /"),
        ('artifacts = [{source = "/a", exclude = ["*.o"]}]', "artifacts.0.exclude: exclusions"),
        ('artifacts = [{source = "/a", service = "db"}]', "artifacts.0.service: artifacts from other containers"),
        (f"artifacts = {[f'/{n}' for n in range(501)]}", "artifacts: over the limit of 500"),
        ('artifacts = ["//tests/a"]\n[verifier.environment]', "would let the agent replace"),
        ('[agent]\nuser = "a; b"', "agent.user: "),
        ("[verifier]\nuser = true", "verifier.user: cannot be true or false"),
        ('[verifier]\nenvironment_mode = "shared"\nenvironment = {}', "keep one"),
        ("[verifier.environment]\ngpus = 1", "verifier.environment.gpus: GPUs"),
        ('[[verifier.collect]]\ncommand = "true"', "collect hooks"),
        ('[agent]\nnetwork_mode = "no-network"', "network_mode: a network that changes"),
        ('[verifier]\nnetwork_mode = "no-network"', "network_mode: a network that changes"),
        ('[environment]\nnetwork_mode = "allowlist"', "allowlists"),
        ('[environment]\nallowed_hosts = ["example.org"]', "allowlists"),
        ("[environment]\ngpus = 1", "GPUs"),
        ('[environment]\ngpu_types = ["H100"]', "GPUs"),
        ('[environment.tpu]\ntype = "v4"', "TPUs"),
        ('[environment]\nos = "Windows"', "Windows"),
        ('[environment]\nskills_dir = "/skills"', "skills"),
        ('[[environment.mcp_servers]]\nname = "files"', "MCP servers"),
        ("[environment.healthcheck]\nretries = 2", "environment.healthcheck.command: Field required"),
        ('[environment.env]\nKEY = "${KEY}"', "environment.env: KEY is a ${VAR}"),
        ('[verifier.env]\nKEY = "${KEY:-none}"', "verifier.env: KEY is a ${VAR}"),
        ('[solution.env]\nKEY = "${KEY}"', "solution.env: KEY is a ${VAR}"),
        ("[environment]\ncpu = 2", "environment.cpu: unknown key"),
        ("[enviroment]\ncpus = 2", "enviroment: unknown key"),
        ('schema_version = "2.0"', "schema_version: only versions 1.x"),
        ("[environment]\ncpus = 1\nCPUS = 2", "environment: cpus is given twice"),
        ("[environment]\ncpus = 0", "environment.cpus: Input should be greater"),
        ("[environment]\ncpus = true", "environment.cpus: "),
        ("[environment]\nmemory = 2048", "environment.memory: give a size with its unit"),
        ('[environment]\nmemory = "1G"\nmemory_mb = 512', "memory and memory_mb disagree"),
        ('[environment]\nworkdir = "app"', "environment.workdir: must be an absolute path"),
        ("[agent]\ntimeout_sec = inf", "agent.timeout_sec: "),
        (" \n", "the file is empty"),
        ("environment = 3", "environment: "),
        ("[agent]\ntimeout_sec = ", "broken TOML: Invalid value (at end of document)"),
        ("\n\n[agent\n", "(at line 3, column 7)"),
    ],
    ids=lambda value: value[:40],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(write_task, refusal, config, cause):
    folder = write_task({"task.toml": config})

    message = refusal(folder)

    assert message.startswith(f"{folder}/task.toml: ") and cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"environment/compose.yml": "services:\n  main:\n"}, "/environment/compose.yml: Harbor reads only"),
        ({"task.toml": "[[steps]]\nname = 'one'"}, ": task.toml lists the step 'one', and steps/ has no such"),
        ({"task.toml": "[[steps]]\nname = 'a'", "steps/a/tests/b": ""}, "/steps/a: the step has no instruction.md"),
        (
            {"task.toml": "[agent]\nuser = 'guest'", "environment/Dockerfile": 'FROM a\nENTRYPOINT ["/start"]'},
            "/environment: the container starts /start, and that is not supported with agent.user",
        ),
        ({"steps/one/instruction.md": "Go."}, "/steps: task.toml lists no [[steps]]"),
        ({"trajectory.json": "{}"}, "/trajectory.json: tasks that start from a trajectory are not"),
        ({"tests/.harborignore": "*.log"}, "/tests/.harborignore: ignore files are not"),
        ({"tests/test.sh": None}, ": the task has no tests"),
        ({"tests/test.sh": None, "tests/test_all.py": "pass"}, "/tests: has no test.sh"),
        ({"tests/test.sh": ""}, "/tests/test.sh: the script is empty"),
        ({"solution/answer.txt": "42"}, "/solution: has no solve.sh"),
        ({"environment": "a file"}, "/environment: must be a folder"),
        ({"instruction.md": None}, ": the task has no instruction.md"),
        ({"instruction.md": " \n\n"}, "/instruction.md: the instruction is empty"),
        ({"instruction.md": "# canary 123"}, "/instruction.md: the instruction is empty"),
        ({"instruction.md": "Café".encode("cp1252")}, "/instruction.md: not UTF-8"),
        ({"instruction.md": "Go.".encode("utf-16-le")}, "/instruction.md: not UTF-8"),
        ({"instruction.md": "word " * 60_000}, "/instruction.md: over the limit of 256 KiB"),
    ],
)
def test_a_wrong_file_is_refused_by_name(write_task, refusal, changes, cause):
    folder = write_task(changes)

    assert refusal(folder).startswith(f"{folder}{cause}")


def test_only_leading_canary_lines_are_hidden(write_task, one):
    text = "<!-- CANARY 1 -->\n# canary 2\n\n# Canary releases\nShip one.\n"

    assert one(write_task({"instruction.md": text})).task.instruction == "# Canary releases\nShip one."


def test_a_task_saved_on_windows_reads_like_a_clean_one(write_task, one):
    clean = {
        "task.toml": '[task]\nname = "a/b"\n[environment]\nnetwork_mode = "no-network"\n',
        "instruction.md": "# canary\nOne.\nTwo.\n",
        "tests/test.sh": "set -e\ntrue\n",
        "solution/solve.sh": "set -e\ntrue\n",
    }
    saved = {name.title(): "\ufeff" + text.replace("\n", "\r\n") for name, text in clean.items()}
    saved["Task.Toml"] = saved["Task.Toml"].upper().replace("A/B", "a/b")

    windows = write_task(dict.fromkeys(clean) | saved, name="windows")

    assert one(windows).task == one(write_task(clean)).task


def test_data_files_keep_their_bytes(write_task, one):
    text = "\ufeffa,b\r\n1,2\r\n"

    task = one(write_task({"tests/expected.csv": text, "environment/mend-me.sh": text})).task

    assert task.verifier.files.text["expected.csv"] == task.environment.files.text["mend-me.sh"] == text


@pytest.mark.parametrize("spelling", ["Dockerfile", "dockerfile"])
def test_a_dockerfile_makes_the_environment_a_build_context(write_task, one, spelling):
    folder = write_task({f"environment/{spelling}": "FROM debian", "environment/a": "1"})

    environment = one(folder).task.environment

    assert (environment.build.text, environment.files) == ({"Dockerfile": "FROM debian", "a": "1"}, None)


def test_an_image_takes_loose_files_but_not_a_build_context(write_task, one):
    files = {"task.toml": '[environment]\ndocker_image = "debian"', "environment/a": "1"}

    loose = one(write_task(files)).task.environment
    prebuilt = one(write_task(files | {"environment/Dockerfile": "FROM debian"})).task.environment

    assert (loose.image, loose.build, loose.files.text) == ("debian", None, {"a": "1"})
    assert (prebuilt.image, prebuilt.build, prebuilt.files) == ("debian", None, None)


def test_users_a_health_check_and_artifacts_reach_the_task(write_task, one):
    config = """
        artifacts = ["/app/out/", { source = "/srv/log", destination = "log", service = "main" }]
        agent.user = "guest"
        verifier.user = 0
        environment.healthcheck = { command = "test -e up", interval_sec = 1, start_period_sec = 9, retries = 7 }
    """

    task = one(write_task({"task.toml": config})).task

    assert (task.environment.user, task.verifier.user) == ("guest", "0")
    assert task.artifacts == ["/app/out", "/srv/log", "/logs/artifacts"]
    check = task.environment.healthcheck.model_dump(exclude_defaults=True)
    assert check == {"command": "test -e up", "interval": 1, "start_period": 9, "retries": 7}


@pytest.mark.parametrize(
    ("verifier", "tests", "image", "build", "is_given_tests", "cpus"),
    [
        ('environment_mode = "separate"', {}, "agents", None, True, 2),
        ("environment.cpus = 3", {}, "agents", None, True, 3),
        ('environment.docker_image = "own"', {"tests/Dockerfile": "FROM a"}, "own", None, False, 1),
        ('environment_mode = "Separate"', {"tests/Dockerfile": "FROM a"}, None, ["Dockerfile", "test.sh"], False, 2),
    ],
)
def test_a_separate_verifier_finds_its_image_as_in_harbor(
    write_task, one, verifier, tests, image, build, is_given_tests, cpus
):
    config = f'[environment]\ndocker_image = "agents"\ncpus = 2\n[verifier]\n{verifier}'

    task = one(write_task({"task.toml": config, **tests})).task

    grader = task.verifier.environment
    assert (grader.image, grader.build and sorted(grader.build.text), grader.cpus) == (image, build, cpus)
    assert (bool(task.verifier.files), task.artifacts) == (is_given_tests, ["/logs/artifacts"])


def test_a_separate_verifier_may_have_the_network_that_the_agent_lacks(write_task, one):
    config = 'agent.network_mode = "no-network"\nverifier.environment_mode = "separate"'

    task = one(write_task({"task.toml": config})).task

    assert (task.environment.network, task.verifier.environment.network) == (False, True)


STEPS = """
multi_step_reward_strategy = "final"
agent.timeout_sec = 50
verifier = { timeout_sec = 40, env = { A = "task", B = "task" } }

[[steps]]
name = "write"
min_reward = 0.5
agent.timeout_sec = 5

[[steps]]
name = "check"
min_reward = { Style = 1 }
artifacts = ["/app/report"]
verifier = { timeout_sec = 4, user = "judge", env = { B = "step" } }
healthcheck.command = "test -e ready"
"""


def test_steps_come_in_the_listed_order_and_inherit_what_they_do_not_state(write_task, one):
    files = {
        "task.toml": STEPS,
        "instruction.md": None,
        "tests/test.sh": "shared",
        "tests/library": "shared",
        "solution/solve.sh": "shared",
        "environment/a": "task",
        "steps/write/instruction.md": "Write.",
        "steps/write/workdir/b": "step",
        "steps/check/instruction.md": "# canary\nCheck.",
        "steps/check/tests/Test.sh": "own",
        "steps/check/solution/solve.sh": "own",
        "steps/check/workdir/Setup.sh": "one\r\ntwo\r\n",
    }

    task = one(write_task(files)).task

    (stage,) = task.stages
    assert [
        (it.instruction, it.agent_timeout, it.solution.files.text["solve.sh"], it.verifier.files.text)
        for it in (task, stage)
    ] == [
        ("Write.", 5, "shared", {"library": "shared", "test.sh": "shared"}),
        ("Check.", 50, "own", {"library": "shared", "test.sh": "own"}),
    ]
    assert [(it.timeout, it.user, it.variables, it.min_rewards) for it in (task.verifier, stage.verifier)] == [
        (40, None, {"A": "task", "B": "task"}, {"reward": 0.5}),
        (4, "judge", {"A": "task", "B": "step"}, {"Style": 1}),
    ]
    assert (task.environment.files.text, stage.files.text) == ({"a": "task", "b": "step"}, {"setup.sh": "one\ntwo\n"})
    assert (task.reward_of, task.artifacts[0], stage.healthcheck.command) == ("final", "/app/report", "test -e ready")


@pytest.mark.parametrize(
    ("dockerfile", "entrypoint"),
    [
        ('FROM a\nentrypoint ["/start", \\\n# why\n  "-v"]\nCMD ["x"]', ["/start", "-v"]),
        ("FROM a\nENTRYPOINT serve --port $PORT", ["/bin/sh", "-c", "serve --port $PORT"]),
        ('FROM a AS base\nENTRYPOINT ["/start"]\nFROM --platform=linux/amd64 base', ["/start"]),
        ('FROM a\nENTRYPOINT ["/start"]\nFROM b', []),
        ('FROM a\nENTRYPOINT ["/start"]\nENTRYPOINT []', []),
        ('FROM a\n# ENTRYPOINT ["/start"]', []),
    ],
)
def test_the_entrypoint_is_that_of_the_last_stage(dockerfile, entrypoint):
    assert entrypoint_of(dockerfile) == entrypoint


@pytest.mark.parametrize(
    "script",
    [
        "#!/bin/bash -e\necho 0 > /logs/verifier/reward.txt\ntest -f done\necho 1 > /logs/verifier/reward.txt\n",
        "#!/usr/bin/env python3\nimport os\nprint(len(os.listdir()), file=open('/logs/verifier/reward.txt', 'w'))",
    ],
)
async def test_a_script_runs_as_its_first_line_says(write_task, one, grade, script):
    loaded = one(
        write_task({"tests/test.sh": script, "solution/solve.sh": "#!/usr/bin/env python3\nopen('done', 'w')"})
    )

    assert [await grade(loaded), await grade(loaded, solve=True)] == ["0", "1"]


@pytest.mark.parametrize(("line", "limit"), [("", 10240), ("storage_mb = 1024", 1024), ('storage = "1G"', 1024)])
def test_a_stated_storage_is_the_limit(write_task, one, line, limit):
    assert one(write_task({"task.toml": f"[environment]\n{line}"})).task.environment.storage_limit_mb == limit
