"""Trains each seed and each control, draws their curves, and exits with 1 unless the seeds alone gain 30 points."""

import argparse
import sys
from pathlib import Path

from benchmarks.learning.picture import draw
from benchmarks.learning.runs import Result, Run, result_of
from benchmarks.learning.tasks import write_tasks

TARGET_POINTS = 30
RUNS = [Run(seed, is_control) for is_control in (False, True) for seed in (1, 2, 3)]


def meets_target(result: Result) -> bool:
    before, after = result.ends
    return (after - before >= TARGET_POINTS) != result.run.is_control


def row(result: Result) -> str:
    before, after = result.ends
    cells = [result.run.name, f"{before:.0f}%", f"{after:.0f}%", f"{after - before:+.0f}", str(result.ungraded)]
    return f"| {' | '.join(cells)} | {result.seconds / 60:.1f} | {'met' if meets_target(result) else 'MISSED'} |"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--folder", type=Path, default="build/learning", help="for the runs (default: %(default)s)")
    parser.add_argument("--picture", type=Path, default="docs/images/learning.svg", help="(default: %(default)s)")
    options = parser.parse_args()

    write_tasks(options.folder / "tasks")
    results = []
    for run in RUNS:
        print(run.name, file=sys.stderr)
        results.append(result_of(run, options.folder.absolute() / run.name))
    draw(results, options.picture)

    print("| Run | Held out, before | After | Points | Ungraded | Minutes | Target |", *map(row, results), sep="\n")
    return 0 if all(map(meets_target, results)) else 1


if __name__ == "__main__":
    sys.exit(main())
