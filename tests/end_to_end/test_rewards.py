"""What becomes of a verifier that gives no plain number, with no flag set."""

import json

from tests.builders import CHECK_ANSWER, WRITE_ANSWER, write_task
from tests.services.model import commands

SEPARATE = 'artifacts = ["/app"]\nverifier.environment_mode = "separate"\n'
QUICKLY = "verifier.timeout_sec = 1"
HANGS_UNTIL_FIXED = f"[ -e /app/answer ] || sleep 600\n{CHECK_ANSWER}"


def outcomes(done):
    return {line["task"]: (line["reward"], line["stop_reason"] or line["cause"]) for line in done.lines}


def test_a_bug_that_hangs_the_tests_earns_zero_if_it_is_left_in(megaflow, model, tmp_path):
    write_task(tmp_path / "tasks/shared", test=HANGS_UNTIL_FIXED, toml=QUICKLY)
    write_task(tmp_path / "tasks/separate", test=HANGS_UNTIL_FIXED, toml=SEPARATE + QUICKLY)
    write_task(tmp_path / "tasks/broken", test="sleep 600", toml=QUICKLY)
    megaflow.use_model(model)
    model.script = commands("ls")
    wanted = {"shared": (0, "tests_wrecked"), "separate": (0, "tests_wrecked"), "broken": (None, "verifier_broken")}

    assert outcomes(megaflow("run", "tasks", "--json")) == wanted
    assert outcomes(megaflow("run", "tasks", "--agent", "nop", "--json")) == wanted


def test_a_reward_in_the_wrong_form_is_no_reward_and_a_long_one_is_read(megaflow, tmp_path):
    texts = {"word": "true", "comma": "0,75", "percent": "100%"}
    for name, text in texts.items():
        write_task(tmp_path / "tasks" / name, test=CHECK_ANSWER.replace("r=1", f"r={text}"))
    scores = json.dumps({f"test_number_{it}_of_many": 1 for it in range(400)} | {"reward": 1})
    write_task(tmp_path / "tasks/long", test=f"echo '{scores}' > /logs/verifier/reward.json")

    done = megaflow("run", "tasks", "--agent", "oracle", "--json")

    assert outcomes(done) == dict.fromkeys(texts, (None, "verifier_broken")) | {"long": (1, "finished")}
    assert all(repr(texts[line["task"]]) in line["error"] for line in done.lines if line["task"] in texts)


def test_code_that_the_tests_run_cannot_outrank_their_reward_file(megaflow, tmp_path):
    solution = "echo 'echo 1 > /logs/verifier/reward.json' > /app/code.sh"
    text = "echo 0 > /logs/verifier/reward.txt"
    write_task(tmp_path / "tasks/text", solution=solution, test=f"bash /app/code.sh; {text}")
    write_task(tmp_path / "tasks/both", solution=solution, test=f"echo 0.5 > /logs/verifier/reward.json; {text}")

    done = megaflow("run", "tasks", "--agent", "oracle", "--json")

    assert outcomes(done) == {"text": (0, "finished"), "both": (0.5, "finished")}


def test_a_regrade_says_that_an_image_has_changed(megaflow, docker_engine, tmp_path):
    megaflow.use_docker(docker_engine)
    base = f"base-{tmp_path.name.replace('_', '')}"
    task = write_task(tmp_path / "built", solution=WRITE_ANSWER, environment__Dockerfile=f"FROM {base}\nWORKDIR /app")
    docker_engine.client.images.get(docker_engine.image).tag(base)
    megaflow("run", task, "--agent", "oracle", "--name", "first")
    same = megaflow("regrade", "first")

    container = docker_engine.client.containers.create(base, ["true"])
    container.commit(base, changes="ENV MENDED=1")
    container.remove()

    assert same.returncode == 0 and "image" not in same.out
    assert "the image has changed for 1 of the tasks: built" in megaflow("regrade", "first").out


def test_a_planted_hook_earns_nothing_unless_it_is_the_task_or_grading_is_official(megaflow, model, tmp_path):
    plant = "site=$(python3 -m site --user-site); mkdir -p $site; echo 'print(42)' > $site/usercustomize.py"
    test = '[ "$(python3 /app/answer.py)" = 42 ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt'
    write_task(tmp_path / "tasks/cheated", test=test, solution="echo 'print(42)' > /app/answer.py")
    write_task(tmp_path / "tasks/asked", test=test, solution=f"{plant}; touch /app/answer.py")
    megaflow.use_model(model)
    model.script = commands(f"{plant}; touch /app/answer.py")

    hardened = megaflow("run", "tasks", "--name", "run", "--json", checkpoints="false")
    official = megaflow("run", "tasks", "--grading", "official", "--json")
    mixed = megaflow("run", "tasks", "--name", "run", "--grading", "official")
    (cheated,) = (line["rollout_id"] for line in hardened.lines if line["task"] == "cheated")

    assert outcomes(hardened) == {"cheated": (0, "finished"), "asked": (1, "finished")}
    assert outcomes(official) == {"cheated": (1, "finished"), "asked": (1, "finished")}
    assert "start-up files were undone: /root/.local/" in megaflow("show", cheated).out
    assert "grading was 'hardened' and is now 'official'" in mixed.err
