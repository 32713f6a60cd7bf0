"""What the scaffolds in Python share: a Python kit, a YAML config, and a driver that reports how they ended."""

import shlex
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import yaml

from megaflow.infra.scaffolds import Assignment, Kit, Start, crashed
from megaflow.schemas.actions import Outcome
from megaflow.schemas.base import Data
from megaflow.schemas.errors import BadInput
from megaflow.schemas.programs import Exit
from megaflow.schemas.rollouts import StopReason

HERE = files(__package__)
INTERPRETER = "bin/scaffold"
"""Not named python, so that an agent's `pkill -f python` misses it."""
MODEL_SECONDS = 7 * 24 * 3600
"""How long their client waits for an answer. The rollout's worker decides when a call has failed."""

# Python cannot write bytecode on a read-only mount, and would compile every module again at each start.
INSTALL = """
python -I -m pip install --quiet --no-deps --no-compile --only-binary :all: --prefix . --requirement pins.txt
{script}
python -I -m compileall -qq -f -j 0 lib/python3.12 {more} || true
cp bin/python3.12 {interpreter}; rm -r bin/python* include
"""


class DriverReport(Data):
    status: str
    """The program's own word for how it ended."""
    submission: str | None = None
    crash: str | None = None


def python_kit(name: str, version: str, script: str = "", source: str = "") -> Kit:
    """`script` may fetch a `source` folder, which is compiled too."""
    pins = HERE.joinpath("pins", f"{name}.txt").read_text()
    script = INSTALL.format(script=script, more=source, interpreter=INTERPRETER)
    return Kit(name, version, ("python=3.12.15", "pip"), script, {"pins.txt": pins})


def model_name(model: str) -> str:
    """Given a name that it knows, LiteLLM picks another API or refuses parameters. Claude's gets cache markers."""
    return "openai/claude" if any(word in model.lower() for word in ("claude", "sonnet", "opus")) else "openai/policy"


def yaml_config(text: str | None, agent: str, sections: Sequence[str]) -> dict[str, dict[str, Any]]:
    try:
        config = yaml.safe_load(text or "")
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"the config of {agent} is not YAML: line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BadInput(f"the config of {agent} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict | None):
        raise BadInput(f"the config of {agent} must map sections to settings")

    given = {name: section for name, section in (config or {}).items() if section is not None}
    for name, section in given.items():
        if name not in sections:
            raise BadInput(f"the config of {agent} may have the sections {', '.join(sections)}, and not {name!r}")
        if not isinstance(section, dict):
            raise BadInput(f"the config of {agent}: {name} must hold settings")
    return given


def driver(name: str) -> str:
    return HERE.joinpath("drivers", name).read_text()


def start_driver(kit: Kit, assignment: Assignment, default: str | None, *configs: Mapping[str, Any]) -> Start:
    """Each config is merged over those before it, by the program itself. They keep the instruction out of `ps`."""
    folder = assignment.folder
    own = {f"config-{number}.yaml": yaml.safe_dump(it, sort_keys=False) for number, it in enumerate(configs)}
    paths = [f"{kit.root}/{default}"] if default else []
    paths += [f"{folder}/{name}" for name in own]
    options = [word for path in paths for word in ("--config", path)]
    words = [f"{kit.root}/{INTERPRETER}", "-EsB", "-Xutf8", folder, *options, *assignment.program.arguments]

    code = {"__main__.py": driver(f"{kit.name.replace('-', '_')}.py"), "inside.py": driver("inside.py")}
    return Start(shlex.join(words), {}, own | code, f"cat {shlex.quote(folder)}/report.json")


def exit_of(outcome: Outcome, text: str, submitted: str, limits: Mapping[str, str]) -> Exit:
    if not text.startswith("{"):
        return crashed(outcome)
    report = DriverReport.model_validate_json(text)
    if report.crash:
        return Exit(outcome=outcome, crash=report.crash)
    if report.status == submitted:
        return Exit(outcome=outcome, submitted=True, submission=report.submission)
    return Exit(outcome=outcome, stop_reason=limits.get(report.status, StopReason.GAVE_UP))
