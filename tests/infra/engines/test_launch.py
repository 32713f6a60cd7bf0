"""`megaflow engine`, with stand-ins for the servers that print how they were started."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from megaflow.infra.engines.launch import VLLM_FLAGS, command

ECHO = "import json, os, sys; print(json.dumps({'flags': sys.argv[1:], 'variables': dict(os.environ)}))"
OPENING = "{% if add_generation_prompt %}assistant"


@pytest.fixture
def model(megaflow, monkeypatch):
    servers = megaflow.folder / "servers"
    for module in ("vllm/entrypoints/launchers/api_server/entry.py", "sglang/launch_server.py"):
        (servers / module).parent.mkdir(parents=True)
        (servers / module).write_text(ECHO)
    megaflow.variables["PYTHONPATH"] = str(servers)
    monkeypatch.syspath_prepend(servers)
    (megaflow.folder / "policy").mkdir()
    return megaflow.folder / "policy"


def test_vllm_gets_its_control_routes_its_key_by_variable_and_the_users_flags_last(megaflow, model):
    done = megaflow("engine", "vllm", "policy", "--port", 9000, "--", "--generation-config", "auto", api_key="sk-right")

    ((flags, variables),) = (line.values() for line in done.lines)
    assert {f"--model={model}", "--served-model-name=policy", "--host=127.0.0.1", "--port=9000"} < set(flags)
    assert flags[-2:] == ["--generation-config", "auto"]
    assert (variables["VLLM_SERVER_DEV_MODE"], variables["VLLM_API_KEY"]) == ("1", "sk-right")
    assert "--engine vllm --base-url http://127.0.0.1:9000/v1 --model policy" in done.err
    assert "sk-right" not in f"{flags}{done.err}"
    assert "warning" not in done.err


def test_sglang_is_started_and_advised_under_the_name_that_the_user_gave(megaflow, model):
    done = megaflow("engine", "sglang", model, "--", "--served-model-name", "mine", api_key="sk-right")

    assert {f"--model-path={model}", "--sampling-defaults=openai", "--api-key=sk-right"} < set(done.lines[0]["flags"])
    assert "--model mine" in done.err
    assert "sk-right" not in str(command("sglang", str(model), "127.0.0.1", 8000, "sk-right", []).arguments)


def test_open_control_routes_get_a_warning(megaflow, model):
    assert "replace the weights" in megaflow("engine", "vllm", model, "--host", "0.0.0.0", api_key="sk-right").err


@pytest.mark.skipif(find_spec("sglang") is not None, reason="it is installed")
def test_a_server_that_is_not_installed_says_how_to_get_it(megaflow):
    done = megaflow("engine", "sglang", "maker/model")
    assert (done.returncode, done.err) == (2, "error: sglang is not installed: pip install 'sglang'\n")


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("template", "parsers"),
    [
        (f"<tool_call>{OPENING}", ["hermes"]),
        (f"<think></think><tool_call>{OPENING}", ["hermes"]),
        (f"<tool_call>{OPENING}<think>", ["hermes", "qwen3"]),
        (f"<tool_call><function=f><parameter=x>{OPENING}", ["qwen3_coder"]),
        (f"<tool_call><arg_key>{OPENING}<think>", ["glm47", "glm47"]),
        (f"<|channel|>{OPENING}", ["openai", "openai_gptoss"]),
    ],
)
def test_the_parsers_suit_the_chat_template(model, file, template, parsers):
    (model / file).write_text(template if file.endswith("jinja") else json.dumps({"chat_template": template}))

    flags = command("vllm", str(model), "127.0.0.1", 8000, None, []).arguments

    assert [flag.partition("-parser=")[2] for flag in flags if "-parser=" in flag] == parsers


def test_compose_starts_vllm_with_the_same_flags_and_publishes_no_port_of_it():
    vllm = yaml.safe_load((Path(__file__).parents[3] / "docker-compose.yml").read_text())["services"]["vllm"]

    assert set(VLLM_FLAGS) < set(vllm["command"].split())
    assert "ports" not in vllm
