"""The table for a spreadsheet."""

import csv
from datetime import datetime
from pathlib import Path

import pytest


def rows_of(home):
    home.export("csv", "out.csv")
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_every_status_has_a_row_and_a_negative_reward_stays_a_number(home):
    rollout = home.add("a", -0.5, "timeout")
    home.add("b", error='no "reward",\n\x1b[31mat all\x1b[0m 漢')
    home.add("c", None)

    graded, failed, waiting = rows_of(home)

    assert (graded["rollout_id"], graded["reward"], graded["stop_reason"]) == (rollout, "-0.5", "timeout")
    assert datetime.fromisoformat(graded["requested"]) <= datetime.fromisoformat(graded["ended"])
    assert (failed["status"], failed["reward"], failed["cause"]) == ("failed", "", "verifier_broken")
    assert failed["error"] == 'verifier_broken: no "reward",\nat all 漢'
    assert (waiting["status"], waiting["ended"], graded["cost"]) == ("waiting", "", "")


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        *((name, f"'{name}") for name in ("=1+1", "+1", "-1", "@SUM(A1)", "\t1", "  =1")),
        ("\r=1", "'\n=1"),
        ("\x1b[2J=1", "'=1"),
        ("\x1b]0;title\x07\x1b]8;;link\x1b\\\x9b1m\x1bc\x00\u202ea-b", "a-b"),
        ("\x1b]unended", "unended"),
    ],
)
def test_text_stays_text(home, name, cell):
    home.add(name, group=name)

    (row,) = rows_of(home)

    assert row["task"] == row["group"] == cell
