"""Submitting as a set is read, with a set that counts as large from its fifth task."""

import json

import pytest

from megaflow.cli import submit as command
from megaflow.producers import submissions
from megaflow.producers.submitter import requests_of
from megaflow.schemas import events as e
from megaflow.schemas import topics
from megaflow.schemas.errors import BadInput
from megaflow.schemas.rollouts import rollout_id
from megaflow.schemas.settings import Settings
from megaflow.wiring.deployment import connect
from tests.builders import write_task
from tests.tasksets.conftest import ROW


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(command, "CHECKED_FIRST", 4)
    monkeypatch.setattr(submissions, "TASKS_AT_ONCE", 2)


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home", agent="oracle", sandbox="local")


@pytest.fixture
def rows(tmp_path):
    def write(count, changes=None):
        """`changes` are by line."""
        lines = (ROW | {"task_id": f"t{line}"} | (changes or {}).get(line, {}) for line in range(1, count + 1))
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return tmp_path / "rows.jsonl"

    return write


@pytest.fixture
def submit(settings, capsys):
    async def call(source, retry_failed=False, **changes):
        await command.submit(settings.model_copy(update=changes), [str(source)], False, "big", retry_failed, True)
        return json.loads(capsys.readouterr().out)

    return call


async def queue(settings):
    async with connect(settings) as deployment:
        return [it async for it in requests_of(deployment.stream, "big")]


async def test_a_large_set_is_queued_in_order_with_a_tasks_samples_together(submit, rows, settings):
    answer = await submit(rows(9), samples=3)

    ids = [rollout_id("big", "", f"t{line}", sample, 0) for line in range(1, 10) for sample in range(3)]
    assert answer == {"run": "big", "submitted": 27, "rollouts": ids}
    assert [it.rollout_id for it in await queue(settings)] == ids


async def test_a_small_set_with_a_bad_row_is_refused_whole(submit, rows, settings):
    with pytest.raises(BadInput, match=r"rows.jsonl:4: .*entry_point") as refusal:
        await submit(rows(4, {4: {"entry_point": "missing"}}))

    assert "queued" not in str(refusal.value)
    assert await queue(settings) == []


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [({"entry_point": "missing"}, r"rows.jsonl:8: .*entry_point"), ({"task_id": "t1"}, r"rows.jsonl:1 and .*:8")],
)
async def test_a_large_set_goes_on_from_a_bad_row_once_it_is_mended(submit, rows, settings, flaw, cause):
    with pytest.raises(BadInput, match=f"{cause}.* 6 rollouts are queued .* --name big"):
        await submit(rows(9, {8: flaw}))

    answer = await submit(rows(9))

    assert [it.task.name for it in await queue(settings)] == [f"t{line}" for line in range(1, 10)]
    assert (answer["submitted"], len(answer["rollouts"])) == (3, 9)


async def test_a_late_task_that_the_agent_cannot_take_is_named_by_its_place(submit, tmp_path):
    for name in "abcde":
        write_task(tmp_path / "tasks" / name, **({"solution": None} if name == "e" else {}))

    with pytest.raises(BadInput, match=r"tasks/e: task 'e' has no solution.* 4 rollouts are queued"):
        await submit(tmp_path / "tasks")


async def test_more_samples_add_to_a_run(submit, rows, settings):
    await submit(rows(6))

    answer = await submit(rows(6), samples=2)

    assert answer["submitted"] == 6
    assert answer["rollouts"] == [it.rollout_id for it in await queue(settings)]
    assert len(set(answer["rollouts"])) == 12


@pytest.mark.parametrize("line", [2, 7])
async def test_a_task_that_has_changed_since_it_was_sent_is_refused(submit, rows, settings, line):
    await submit(rows(7))

    with pytest.raises(BadInput, match=f"rows.jsonl:{line}: .* started otherwise .*in task 't{line}'"):
        await submit(rows(9, {line: {"buggy_solution": "    return 0\n"}}))

    assert len(await queue(settings)) == 7


async def test_another_recipe_is_refused(submit, rows):
    await submit(rows(5))

    with pytest.raises(BadInput, match="agent was 'oracle' and is now 'nop'"):
        await submit(rows(5), agent="nop")


async def test_every_archive_that_a_request_names_is_stored(submit, rows, settings):
    await submit(rows(7, {line: {"test": f"{ROW['test']}\n#{'x' * 70_000}{line}"} for line in (1, 7)}))

    keys = {it.task.verifier.files.archive.key for it in await queue(settings) if it.task.verifier.files.archive}
    assert len(keys) == 2
    assert all((settings.home / key).is_file() for key in keys)


async def test_only_a_failure_that_has_no_retry_yet_is_retried(submit, rows, settings):
    ids = (await submit(rows(6)))["rollouts"]
    async with connect(settings) as deployment:
        for line, status in ((5, "failed"), (6, "graded")):
            unknown = dict.fromkeys(("stop_reason", "reward", "error", "cause"))
            place = {
                "rollout_id": ids[line - 1],
                "run": "big",
                "task": f"t{line}",
                "group": "",
                "sample": 0,
                "retry": 0,
            }
            result = e.TrajectoryStored(**unknown, **place, status=status, steps=0, trajectory="", trajectory_sha256="")
            await deployment.stream.post(topics.RESULTS, result.rollout_id, result)

    first, second = await submit(rows(6), retry_failed=True), await submit(rows(6), retry_failed=True)

    assert (first["submitted"], second["submitted"]) == (1, 0)
    assert first["rollouts"] == second["rollouts"] == [*ids[:4], rollout_id("big", "", "t5", 0, 1), ids[5]]
