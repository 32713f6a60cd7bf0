"""A user's own agent: any command that calls a model through OpenAI's or Anthropic's API."""

import shlex

from megaflow.infra.scaffolds import Assignment, Start, crashed
from megaflow.schemas.actions import Outcome
from megaflow.schemas.programs import Exit


class OwnCommand:
    kit = None
    memory_mb = 0
    exit_code = None

    def start(self, assignment: Assignment) -> Start:
        program, folder = assignment.program, assignment.folder
        variables = {
            "OPENAI_BASE_URL": f"{assignment.url}/v1",
            "OPENAI_API_KEY": assignment.key,
            "ANTHROPIC_BASE_URL": assignment.url,
            "ANTHROPIC_API_KEY": assignment.key,
            "MEGAFLOW_MODEL": assignment.model,
            "MEGAFLOW_INSTRUCTION_FILE": f"{folder}/instruction.md",
        }
        files = {"instruction.md": assignment.instruction}
        if program.config is not None:
            variables["MEGAFLOW_CONFIG_FILE"], files["config"] = f"{folder}/config", program.config
        words = [(program.command or "").rstrip(), *map(shlex.quote, program.arguments)]
        return Start(" ".join(words), variables, files)

    def exit(self, outcome: Outcome, report: str) -> Exit:
        return crashed(outcome) if outcome.exit_code else Exit(outcome=outcome, submitted=True)
