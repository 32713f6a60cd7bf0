"""Runs rollouts under random faults, and exits with 1 if any work was lost, repeated, misjudged or leaked."""

import argparse
import signal
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

from benchmarks.chaos.audit import audit
from benchmarks.chaos.plan import Plan
from benchmarks.chaos.report import report
from benchmarks.chaos.trial import run_trial

HELP = {
    "seed": "decides the faults, their order, and which rollouts deserve 0",
    "rollouts": "how many to run",
    "steps": "commands in each rollout, at least 2",
    "concurrency": "rollouts at once",
    "faults": "how many must hit work in flight, after the failovers",
    "failovers": "broker faults in the first phase, which has no others",
    "workers": "agent workers, and as many hosts",
    "bus": "kafka (three brokers of its own), embedded, or a kafka:// URL, whose brokers are left alone",
    "sandbox": "docker, local, or images (local, on an image)",
    "broker_session": "the brokers' broker.session.timeout.ms, in seconds",
}


def parse() -> tuple[Plan, Path | None]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    for field in fields(Plan):
        flag, text = f"--{field.name.replace('_', '-')}", f"{HELP[field.name]} (default: {field.default})"
        parser.add_argument(flag, type=type(field.default), default=field.default, help=text)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs and the events")
    options = vars(parser.parse_args())
    keep = options.pop("keep")
    if keep and keep.exists():
        parser.error(f"{keep} exists already")
    try:
        return Plan(**options), keep
    except ValueError as error:
        parser.error(str(error))


def main() -> int:
    plan, keep = parse()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that the workers are stopped.
    with tempfile.TemporaryDirectory() as scratch:
        evidence = run_trial(plan, (keep or Path(scratch)).absolute())
    findings = audit(evidence)
    print(*report(evidence, findings), sep="\n")
    return 1 if any(findings.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
