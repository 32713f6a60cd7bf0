"""A run as a Harbor job, before Harbor's own readers."""

import json
import subprocess

READ = """
import json, pathlib
from harbor.utils.traces_utils import collect_conversations_from_trial, iter_trial_dirs, load_run_metadata
from harbor.viewer.scanner import JobScanner
jobs = JobScanner(pathlib.Path("jobs"))
results = [jobs.get_trial_result("run", trial) for trial in jobs.list_trials("run")]
trials = iter_trial_dirs("jobs/run")
traces = [row for it in trials for row in collect_conversations_from_trial(it, load_run_metadata(it))]
valid, said = {it.task_name: it.reward_valid for it in results}, {it["task"]: it["result"] for it in traces}
print(json.dumps([valid, said]))
"""


def test_harbor_validates_each_stored_trajectory_and_reads_its_result(home, harbor_complaints, harbor_python):
    awkward = "../../é/" + "x" * 290
    rollouts = [home.add("good", 0.5), home.add("failed", error="broken"), home.add(awkward, 0)]
    home.add("waiting", None)

    summary = home.export("atif", "jobs/run")

    paths = list(home.folder.glob("jobs/run/*/agent/trajectory.json"))
    assert (summary["rollouts"], summary["left_out"]) == (3, {"not_ended": 1})
    assert {path.read_bytes() for path in paths} == {home.trajectory(it).read_bytes() for it in rollouts}
    assert harbor_complaints(paths) == ""

    offline = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run([harbor_python, "-I", "-c", READ], capture_output=True, text=True, env=offline)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [
        {"good": True, "failed": False, awkward: True},
        {"good": "0.5", "failed": "verifier_broken", awkward: "0.0"},
    ]
