import pytest

from megaflow.client.agent_programs import program_of
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import Settings


@pytest.fixture
def program(tmp_path):
    def read(config="", **agent):
        (path := tmp_path / "config").write_text(config)
        return program_of("mine", Settings(agents={"mine": {"command": "run", **agent}}, agent_config=path), None)

    return read


@pytest.mark.parametrize(
    "config",
    [
        "model:\n  model_kwargs:\n    api_key: %s\n",
        "llm: {api_key: '%s', top_p: 1}",
        '{"llm": {"apiKey":"%s"}}',
        "api_key: >-\n  %s\n",
        "api_key: &key %s",
        '# API-Key = "%s"',
    ],
)
def test_the_models_key_is_taken_out_of_a_config_and_the_rest_stays(program, config):
    assert program(config % "hunter2/+=").config == config % "EMPTY"


def test_a_quoted_key_may_hold_any_sign(program):
    assert program('api_key: "#hun;ter(2)"').config == 'api_key: "EMPTY"'


@pytest.mark.parametrize(
    "config",
    [
        *("api_key: $KEY_OF_MINE", "api_key:\nmax_tokens: 100000", "api_key: null", "Never print a password."),
        *('api_key: "${KEY_OF_MINE}"', "url: https://me:$WORD@proxy:8000/", "token: COMPLETE_TASK_AND_SUBMIT"),
    ],
)
def test_what_is_no_secret_stays(program, config):
    assert program(config).config == config


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ({"config": '{\n"env": {"ANTHROPIC_AUTH_TOKEN": "hunter2"}}'}, "config, line 2"),
        ({"config": "a: b\nheaders: {Authorization: Bearer hunter2hunter2hunter2}"}, "config, line 2"),
        ({"config": "headers:\n  Authorization: Basic hunter2hunter2=="}, "config, line 2"),
        ({"config": "api_base: https://me:hunter2@proxy/v1"}, "config"),
        ({"config": "token: hunter2hunter2hunter2"}, "config"),
        ({"variables": {"SEARCH_API_KEY": "hunter2"}}, "agents.mine.variables"),
        ({"arguments": ["--api-key", "hunter2"]}, "agents.mine.arguments"),
        ({"command": "HF_TOKEN=hunter2 run"}, "agents.mine.command"),
    ],
)
def test_another_secret_is_refused_by_its_place(program, given, place):
    with pytest.raises(BadInput, match=place) as raised:
        program(**given)

    assert "hunter2" not in str(raised.value)
