"""The dashboard as logs come, rest, change and go, and as the bus goes away."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.builders import write_task
from tests.dashboard.sketches import get, get_once, showing, sketch
from tests.services.browser import start_dashboard
from tests.services.cli import wait_until
from tests.services.kafka import KafkaCluster


def open_databases(process):
    found = []
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            found += [link] if ".sqlite" in str(link.readlink()) else []
    return found


def test_idle_logs_are_closed_yet_searched_and_are_read_again_when_they_change(megaflow):
    ids = [sketch(megaflow, f"run-{n}", {"a": [1]})["a", 0] for n in range(12)]
    for log in megaflow.home.glob("runs/*/log.sqlite"):
        os.utime(log, (1, 1))
    server = start_dashboard(megaflow)

    showing(server.url, "12 in all")
    wait_until(lambda: not open_databases(server))
    assert get(server.url, f"/search?q={ids[7][:9]}").headers["Location"] == f"/rollouts/{ids[7]}"
    assert not open_databases(server)

    sketch(megaflow, "run-3", {"b": [0]})
    showing(server.url, "run-3 bash · scripted done 2 of 2 0.500")


def test_idle_logs_whose_indexes_were_deleted_are_never_shown_as_empty(megaflow):
    for run, reward in (("old", 0), ("new", 1)):
        sketch(megaflow, run, {"a": [reward]})
        os.utime(megaflow.home / "runs" / run / "log.sqlite", (1, 1))
    server = start_dashboard(megaflow)
    showing(server.url, "2 in all")
    wait_until(lambda: not open_databases(server))

    shutil.rmtree(megaflow.home / "index")

    assert "Change in mean reward +1.000" in showing(server.url, "Compare", "/compare?run=old&other=new").text


def test_pages_answer_while_the_index_is_behind_and_say_by_how_much(megaflow, dashboard):
    sketch(megaflow, "slow", {"a": [1]})
    assert megaflow("status").returncode == 0
    sketch(megaflow, "slow", {"b": [1, 1]})

    with closing(sqlite3.connect(next(megaflow.home.glob("index/*.sqlite")))) as index:
        index.execute("BEGIN IMMEDIATE")
        url = dashboard()
        text = wait_until(lambda: "6 records are left" in (text := get(url).text) and text)

    assert ("Indexing" in text, "1 of 1" in text) == (True, True)
    showing(url, "3 of 3")


def test_a_pruned_run_goes_for_good_and_a_broken_log_hides_no_other(megaflow, dashboard, tmp_path):
    url = dashboard()
    showing(url, "No runs yet")
    broken = megaflow.home / "runs" / "broken" / "log.sqlite"

    assert megaflow("run", write_task(tmp_path / "answer"), "--agent", "oracle", "--name", "gone").returncode == 0
    showing(url, "1 of 1", "/runs/gone")
    assert megaflow("prune", "gone").returncode == 0
    sketch(megaflow, "kept", {"a": [1]})
    broken.parent.mkdir()
    (tmp_path / "junk").write_text("not a database" * 100)
    (tmp_path / "junk").rename(broken)

    showing(url, "kept bash")
    assert "gone" not in showing(url, "is not a MegaFlow log").text.replace(str(tmp_path), "")
    assert "The log of the run kept" in get(url, "/queues").text
    assert get(url, "/runs/gone").status == 404
    assert not (megaflow.home / "runs" / "gone" / "log.sqlite").exists()


def test_a_run_that_a_quota_holds_back_says_so(megaflow, dashboard, tmp_path):
    assert megaflow("quota", "--concurrency", 0).returncode == 0
    megaflow.worker("up")
    megaflow.start("submit", write_task(tmp_path / "answer"), "--agent", "oracle", "--name", "held")

    text = showing(dashboard(), "held waits: the queue default is at its quota of 0 at once").text

    assert ("held oracle held back" in text, "Workers up 1" in text) == (True, True)


@pytest.mark.kafka
def test_on_kafka_an_outage_is_said_and_ridden_out(megaflow, dashboard, tmp_path):
    task = write_task(tmp_path / "answer")
    (tmp_path / "kafka").mkdir()
    with KafkaCluster(tmp_path / "kafka") as cluster:
        megaflow.settings |= {"bus": cluster.url, "kafka__partitions": 2}
        assert megaflow("run", task, "--agent", "oracle", "--name", "before").returncode == 0
        url = dashboard()
        showing(url, "before oracle done 1 of 1 1.000")

        cluster.freeze(0)
        assert get_once(url, "/queues").status == 503
        during = showing(url, f"Cannot read {cluster.url}", "/runs/before")
        assert (during.status, "Reward 1.000" in during.text) == (200, True)
        cluster.thaw(0)

        assert megaflow("run", task, "--agent", "nop", "--name", "after").returncode == 0
        showing(url, "after nop done 1 of 1 0.000")
        wait_until(lambda: "Cannot read" not in get(url).text)
