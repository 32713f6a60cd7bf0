"""`simulate` prints and draws what a run would cost under each policy."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from megaflow.cli import options as o
from megaflow.cli.terminal import print_table, say, say_json, tell
from megaflow.schemas.errors import BadInput, to_install
from megaflow.schemas.settings import Settings
from megaflow.simulator.inputs import Inputs, read_inputs
from megaflow.simulator.outcome import PolicyOutcome
from megaflow.simulator.policies import PolicyComparison, ours

MAX_TASKS = 50_000
PLOTTED = (1, 10, 100, 1000, 2000, 10_000)
FIGURES = {
    "cost": "${0.cost:,.2f}",
    "a task": "${0.cost_per_task:,.3f}",
    "rollout": "{0.minutes:,.1f} min",
    "start-up": "{0.startup_minutes:,.1f} min",
    "whole run": "{0.run_minutes:,.0f} min",
    "machines": "{0.instances:,}",
}
MISHAPS = {
    "evictions": "sandboxes rebuilt because their host ran short of memory",
    "interruptions": "sandboxes rebuilt because their instance was taken back",
    "failed": "rollouts that failed, evicted too often",
    "over_limit": "rollouts that want more memory than they may have, and would break",
}


Concurrency = Annotated[int | None, Option(metavar="N", help="The most at once. Default: all.")]


@o.setting_flags(concurrency=Concurrency, deployment=())
async def simulate(
    settings: Settings,
    tasks: Annotated[int, Option(metavar="N", help="How many rollouts, counting every sample.")] = 2000,
    inputs: Annotated[str | None, Option(metavar="FILE", help="Your workload, in TOML. Default: the paper's.")] = None,
    spot: Annotated[bool, Option("--spot", help="Add a line for spot instances.")] = False,
    plot: Annotated[str | None, Option(metavar="FILE.svg", help="Draw the comparison, from 1 task to 10,000.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line for each policy.")] = False,
) -> int:
    if not 1 <= tasks <= MAX_TASKS:
        raise BadInput(f"--tasks must be from 1 to {MAX_TASKS}")
    if plot is not None:
        _refuse_picture(Path(plot))
    given = Inputs() if inputs is None else read_inputs(Path(inputs))

    outcomes = await PolicyComparison(given, settings, tasks).outcomes(spot)
    if as_json:
        for outcome in outcomes:
            say_json(outcome.model_dump_json())
    else:
        _print_table(outcomes)
        _print_notes(outcomes, given, settings, spot)
    if plot is not None:
        await _plot(given, settings, spot, Path(plot), outcomes)
    return 0


def _print_table(outcomes: list[PolicyOutcome]) -> None:
    say(f"Simulated, not measured: {outcomes[0].tasks:,} tasks.\n")
    rows = [(it.policy, *(form.format(it) for form in FIGURES.values())) for it in outcomes]
    print_table(("simulated", *FIGURES), rows)


def _print_notes(outcomes: list[PolicyOutcome], inputs: Inputs, settings: Settings, spot: bool) -> None:
    fleet, host = ours(settings)
    types = ", ".join(f"{name} at ${kind.price:g} an hour" for name, kind in fleet.types.items())
    say(f"\ncentralised: pays for its rollouts' mean time. To the run's end, ${outcomes[0].unbilled_cost:,.2f} more.")
    say(f"megaflow: on demand, {settings.mode}, on {types}.")
    say(f"megaflow: tasks declare {inputs.declared_cpus:g} CPUs and {inputs.declared_memory_mb} MB, with")
    say(f"  cpu_overcommit = {host.cpu_overcommit:g} and memory_overcommit = {host.memory_overcommit:g} under [host].")
    if spot:
        rate = f"{inputs.interruptions_per_hour:g} interruptions an instance-hour"
        say(f"megaflow-spot: assumes {rate}, and {inputs.spot_discount:.0%} off where no spot_price is set.")
    for outcome in outcomes:
        for name, words in MISHAPS.items():
            if count := getattr(outcome, name):
                say(f"{outcome.policy}: {words}: {count:,}.")


def _refuse_picture(path: Path) -> None:
    if path.suffix.lower() != ".svg" or path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"--plot must name an .svg file in a folder that exists, and {path} is not one")
    if not find_spec("matplotlib"):
        raise BadInput(f"--plot needs matplotlib: {to_install('plot')}")


async def _plot(inputs: Inputs, settings: Settings, spot: bool, path: Path, known: list[PolicyOutcome]) -> None:
    from megaflow.simulator.chart import draw_picture

    outcomes = list(known)
    for tasks in sorted(set(PLOTTED) - {known[0].tasks}):
        tell(f"simulating --tasks {tasks} for the picture")
        outcomes += await PolicyComparison(inputs, settings, tasks).outcomes(spot)
    try:
        draw_picture(sorted(outcomes, key=lambda it: it.tasks), path)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    tell(f"drew {path}")
