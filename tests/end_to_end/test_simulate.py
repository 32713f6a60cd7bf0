import asyncio
from xml.etree import ElementTree

import pytest

from megaflow.cli import simulate
from megaflow.schemas.settings import Settings

OWN_FLEET = """
[fleet]
cloud = "local"
types.big = { cpus = 64, memory_mb = 262144, price = 6, spot_price = 3 }
"""


def test_json_has_three_policies_and_spot_only_when_asked(megaflow):
    usual = megaflow("simulate", "--tasks", 20, "--json").lines
    *same, spot = megaflow("simulate", "--tasks", 20, "--json", "--spot").lines

    assert [line["policy"] for line in usual] == ["centralised", "paper", "megaflow"]
    assert all(line["simulated"] is True and line["cost"] > 0 and line["minutes"] > 0 for line in [*usual, spot])
    assert (same, spot["policy"]) == (usual, "megaflow-spot")
    assert not megaflow.home.exists()


def test_own_fleet_and_workload_are_priced(megaflow):
    (megaflow.folder / "megaflow.toml").write_text(OWN_FLEET)
    (megaflow.folder / "run.toml").write_text("rollout_minutes = 30\nrollout_spread = 0\nimage_mb = 0\n")
    flags = ["--tasks", 20, "--concurrency", 10, "--inputs", "run.toml", "--spot"]
    *_, ours, spot = megaflow("simulate", *flags, "--json").lines
    table = megaflow("simulate", *flags).out

    assert ours["instances"] == 1
    assert (ours["cost"], spot["cost"]) == pytest.approx((6.4, 3.2), rel=0.03)
    assert table.startswith("Simulated")
    assert f"${ours['cost']:.2f}" in table
    assert "cpu_overcommit = 2 and memory_overcommit = 1" in table


@pytest.mark.parametrize(
    ("flags", "text", "problem"),
    [
        (["--tasks", 10**9], "", "--tasks must be from 1 to"),
        (["--plot", "nowhere/a.svg"], "", "a folder that exists"),
        (["--inputs", "absent.toml"], "", "absent.toml"),
        (["--inputs", "run.toml"], "rollout_minutes = nan", "run.toml: rollout_minutes"),
        (["--inputs", "run.toml"], "", "sets no input"),
        (["--inputs", "run.toml"], "used_cpus = 3", "more than burst_cpus"),
    ],
)
def test_bad_input_is_named(megaflow, flags, text, problem):
    (megaflow.folder / "run.toml").write_text(text)
    refused = megaflow("simulate", *flags)
    assert (refused.returncode, refused.out) == (2, "")
    assert problem in refused.err


def test_picture_has_every_policy_and_three_panels_labelled_as_simulated(tmp_path, monkeypatch):
    monkeypatch.setattr(simulate, "PLOTTED", (1, 10))
    path = tmp_path / "comparison.svg"
    asyncio.run(simulate.simulate(Settings(), 5, None, True, str(path), True))

    texts = [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]
    assert sum(text.startswith("Simulated") for text in texts) == 3
    assert {"centralised", "paper", "megaflow", "megaflow-spot", "1", "10"} <= set(texts)
