"""The paper's three comparisons, drawn over the number of tasks."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from megaflow.simulator.outcome import PolicyOutcome

PANELS = {
    "cost_per_task": "Simulated cost of a task, dollars",
    "minutes": "Simulated mean time of a rollout, minutes",
    "startup_minutes": "Simulated mean start-up, minutes",
}
STYLES = {
    "centralised": {"color": "#d55e00", "marker": "s"},
    "paper": {"color": "#555555", "marker": "^"},
    "megaflow": {"color": "#0072b2", "marker": "o"},
    "megaflow-spot": {"color": "#009e73", "marker": "x", "linestyle": "--"},
}


def draw_picture(outcomes: Sequence[PolicyOutcome], path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    panels = figure.subplots(ncols=len(PANELS))
    for axes, (figure_name, title) in zip(panels, PANELS.items(), strict=True):
        for policy in dict.fromkeys(it.policy for it in outcomes):
            own = [it for it in outcomes if it.policy == policy]
            axes.plot(
                [it.tasks for it in own], [getattr(it, figure_name) for it in own], label=policy, **STYLES[policy]
            )
        axes.set(title=title, xlabel="Tasks", xscale="log")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)

    cost, *times = panels
    if all(it.cost_per_task for it in outcomes):
        cost.set_yscale("log")
        cost.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    for axes in times:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    figure.legend(*cost.get_legend_handles_labels(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "megaflow"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
