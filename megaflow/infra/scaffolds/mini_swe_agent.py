"""mini-swe-agent, through its `mini` command. It submits by printing COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT."""

import re

from megaflow.infra.scaffolds import Assignment, Start
from megaflow.infra.scaffolds.python_programs import (
    MODEL_SECONDS,
    driver,
    exit_of,
    model_name,
    python_kit,
    start_driver,
    yaml_config,
)
from megaflow.schemas.actions import Outcome
from megaflow.schemas.errors import BadInput
from megaflow.schemas.programs import Exit
from megaflow.schemas.rollouts import StopReason

INSTALL = "ln -s lib/python3.12/site-packages/minisweagent/config ."  # To keep "python" off its command line.
MODEL_CLASSES = ("litellm", "litellm_textbased")
LIMITS = {"LimitsExceeded": StopReason.MAX_STEPS, "TimeExceeded": StopReason.TIMEOUT}


class MiniSweAgent:
    kit = python_kit("mini-swe-agent", "2.4.6", INSTALL)
    memory_mb = 512
    exit_code = re.compile(r'(?:<returncode>|"returncode": )(-?\d+)')

    def start(self, assignment: Assignment) -> Start:
        config = yaml_config(assignment.program.config, self.kit.name, ("agent", "environment", "model"))
        if (kind := config.get("model", {}).get("model_class", "litellm")) not in MODEL_CLASSES:
            raise BadInput(f"model.model_class must be {' or '.join(MODEL_CLASSES)}, and not {kind!r}")

        is_whole = {"system_template", "instance_template"} <= config.get("agent", {}).keys()
        default = "config/benchmarks/swebench.yaml" if assignment.repository else "config/mini.yaml"
        place = config.get("environment", {}).get("environment_class", "docker" if assignment.repository else "local")
        client = {"api_base": f"{assignment.url}/v1", "api_key": assignment.key, "timeout": MODEL_SECONDS}
        ours = {
            "run": {"task": assignment.instruction},
            "agent": {"agent_class": "__main__.Agent"},
            "environment": {
                "environment_class": "__main__.Local" if place == "local" else "__main__.InContainer",
                "cwd": assignment.repository or assignment.workdir,
            },
            "model": {"model_name": model_name(assignment.model), "model_kwargs": client},
        }
        start = start_driver(self.kit, assignment, None if is_whole else default, config, ours)
        files = {**start.files, "plain_client.py": driver("plain_client.py")}
        if assignment.conversation:
            files["conversation.json"] = assignment.conversation.model_dump_json()
        return start._replace(files=files, is_resumable=True)

    def exit(self, outcome: Outcome, report: str) -> Exit:
        return exit_of(outcome, report, "Submitted", LIMITS)
