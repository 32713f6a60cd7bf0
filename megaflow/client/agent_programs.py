"""A run's `Program`, from the settings of its agent and the files that they name."""

from pathlib import Path

from pydantic import ValidationError

from megaflow.client.agent_secrets import refuse_secrets, without_model_key
from megaflow.consumers.environment.programs import kits_of
from megaflow.domain.rollout.agents import AGENTS, unknown
from megaflow.infra.scaffolds import NAMES, Assignment, scaffold
from megaflow.infra.scaffolds.kits import Kits
from megaflow.schemas.errors import BadInput, explain
from megaflow.schemas.programs import MAX_CONFIG_BYTES, Program
from megaflow.schemas.settings import AgentSettings, Settings
from megaflow.tasksets import folders
from megaflow.tasksets.bundles import Bundler


def program_of(agent: str, settings: Settings, bundler: Bundler) -> Program | None:
    for name, section in settings.agents.items():
        _check(name, section)
    own = settings.agents.get(agent, AgentSettings())
    if not own.command and agent not in (*AGENTS, *NAMES):
        raise BadInput(unknown(agent, NAMES))
    config = settings.agent_config or own.config
    if own == AgentSettings() and not config:
        return None

    variables = " ".join(f"{name}={value}" for name, value in own.variables.items())
    for field, text in {
        "command": own.command or "",
        "arguments": " ".join(own.arguments),
        "variables": variables,
    }.items():
        refuse_secrets(text, f"agents.{agent}.{field}")
    try:
        entries = folders.entries(own.folder, own.folder) if own.folder else []
        program = Program(
            **own.model_dump(include={"arguments", "variables", "command"}),
            config=_read_config(config) if config else None,
            files=bundler.bundle(entries, str(own.folder)) if entries else None,
        )
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from error
    except ValidationError as error:
        raise BadInput(f"agents.{agent}: {explain(error)}") from None

    try:
        if found := scaffold(agent, program):
            found.start(Assignment("-", "-", "http://127.0.0.1", "-", "/", None, "/", program))
    except BadInput as error:
        raise BadInput(f"{config or f'agents.{agent}'}: {error}") from None
    return program


async def installed(settings: Settings, agent: str, program: Program | None) -> list[Path]:
    found = scaffold(agent, program)
    return [await Kits(settings.scaffolds_dir).installed(kit) for kit in kits_of(found)] if found else []


def _read_config(path: Path) -> str:
    text = without_model_key(folders.text(path, path.resolve(), MAX_CONFIG_BYTES), str(path))
    refuse_secrets(text, str(path))
    return text


def _check(name: str, own: AgentSettings) -> None:
    """Every section, since a misspelt name would leave the run's scaffold without its settings."""
    if own.command and name in (*AGENTS, *NAMES):
        raise BadInput(f"agents.{name}: that name is taken, so give your command another")
    if not own.command and name not in NAMES:
        raise BadInput(f"agents.{name}: give it a command, or name one of the scaffolds: {', '.join(sorted(NAMES))}")
    if own.folder and not own.command:
        raise BadInput(f"agents.{name}.folder is for an agent with a command of its own")
