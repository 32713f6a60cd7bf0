import json

import pytest

from megaflow.consumers.environment.rewards import MAX_REWARD_BYTES, READ_REWARD, NoReward, parse_reward
from megaflow.infra.sandboxes import Capture
from tests.consumers.environment.sandboxes import fresh  # noqa: F401


def parse(name, text):
    return parse_reward(Capture(f"{name}:{text}".encode(), 0, True))


@pytest.mark.parametrize(
    ("name", "text", "reward"),
    [
        ("reward.txt", "1\n", 1),
        ("reward.txt", "\ufeff-0.5\r\n", -0.5),
        ("reward.json", "0.25", 0.25),
        ("reward.json", '{"accuracy": 0.5}', 0.5),
        ("reward.json", '{"speed": 3, "reward": 0}', 0),
        ("reward.json", '{"speed": NaN, "size": null, "reward": 1}', 1),
    ],
)
def test_a_reward_is_read(name, text, reward):
    assert parse(name, text)[0] == reward


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("", ""),
        *(
            ("reward.txt", text)
            for text in ["", "nan", "inf", "1e999", "ModuleNotFoundError: No module named 'solution'"]
        ),
        *(("reward.json", text) for text in ["", "{}", "null", '{"reward": NaN}', '{"reward": ', '{"reward": }']),
        ("reward.txt", "debug\n0"),
        ("reward.json", '5\n{"reward": 0}'),
    ],
)
def test_a_verifier_that_reached_no_verdict_may_have_been_stopped_by_the_agent(name, text):
    with pytest.raises(NoReward) as raised:
        parse(name, text)
    assert raised.value.cause is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("reward.txt", text) for text in ["true", "0,75", "100%", "passed", "1 1", "3/4"]),
        *(
            ("reward.json", text)
            for text in ["[1]", '{"reward": 0,75}', "{'reward': 1}", '{"reward": "pass"}', '{"a": 1, "b": 0}']
        ),
    ],
)
def test_a_verdict_in_the_wrong_form_is_the_verifiers_fault(name, text):
    with pytest.raises(NoReward, match=name) as raised:
        parse(name, text)
    assert raised.value.cause == "verifier_broken"


async def test_a_reward_file_with_thousands_of_scores_is_read_whole(fresh):  # noqa: F811
    scores = {f"tests/test_é.py::test_{number}[100%]": 1 for number in range(4000)} | {"reward": 0.5}
    sandbox = await fresh(f"cat >/logs/verifier/reward.json <<'END'\n{json.dumps(scores, ensure_ascii=False)}\nEND")

    assert parse_reward(await sandbox.capture(READ_REWARD, 60, MAX_REWARD_BYTES)) == (0.5, scores)


@pytest.mark.parametrize("text", ["100%%", "1\\0000"])
async def test_a_reward_file_is_not_read_in_part(fresh, text):  # noqa: F811
    sandbox = await fresh(f"printf '{text}' >/logs/verifier/reward.txt")

    with pytest.raises(NoReward):
        parse_reward(await sandbox.capture(READ_REWARD, 60, MAX_REWARD_BYTES))
