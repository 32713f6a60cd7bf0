"""What we and the sets' own harnesses make of a row or a log. These are called through `with_extras`."""

import tempfile
from pathlib import Path

from megaflow import tasksets
from megaflow.domain.grading import testlogs, verdicts


def our_task(path):
    (loaded,) = tasksets.load([str(path)])
    return loaded.task


def our_statuses(parser, log):
    return testlogs.parser(parser)(log)


def our_verdict(task, log):
    return not verdicts.unmet(task.verifier.suite, verdicts.read_officially(task.verifier.suite, log))


def swesmith_plan(row):
    from swesmith.profiles import registry

    profile = registry.get_from_inst(row)
    return profile.image_name, profile.get_test_cmd(row)[0]


def swesmith_verdict(row, log):
    from swesmith.harness.grading import get_eval_report

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "log").write_text(log)
        return get_eval_report({"model_patch": "any"}, row, f"{folder}/log")["resolved"]


def multiswe_image(row):
    """Its name, and the files that its Dockerfile copies to /home."""
    instance = _multiswe_instance(row)
    return instance.name(), {file.name: file.content for file in instance.dependency().files()}


def multiswe_verdict(row, log):
    """The harness makes this check in a module that reaches for Docker as it is imported."""
    from multi_swe_bench.harness.report import generate_report

    instance = _multiswe_instance(row)
    report = generate_report(instance, instance.pr.run_result, instance.pr.test_patch_result, log)
    kinds = ("p2p_tests", "f2p_tests", "s2p_tests", "n2p_tests")
    return report.valid and all(row[kind].keys() <= getattr(report, kind).keys() for kind in kinds)


def _multiswe_instance(row):
    from multi_swe_bench.harness.dataset import Dataset
    from multi_swe_bench.harness.image import Config
    from multi_swe_bench.harness.instance import Instance

    return Instance.create(Dataset.from_dict(row), Config(need_clone=False, global_env=None, clear_env=False))
