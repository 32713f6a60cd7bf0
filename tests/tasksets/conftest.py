"""Writes tasks for the loaders to read, and grades what they load."""

import json
from contextlib import AsyncExitStack
from functools import partial

import pytest

from megaflow.infra.archives import pack
from megaflow.infra.sandboxes.local import LocalRuntime
from megaflow.schemas.errors import BadInput
from megaflow.tasksets import load
from tests.services import unavailable

TASK = {
    "task.toml": "version = 1.0",
    "instruction.md": "Say hello.\n",
    "tests/test.sh": "echo 1 > /logs/verifier/reward.txt\n",
}
ROW = {
    "task_id": "Python/0",
    "prompt": 'def double(x):\n    """Twice x."""\n',
    "buggy_solution": "    return x + 2\n",
    "canonical_solution": "    return x * 2\n",
    "test": "def check(double):\n    assert double(21) == 42\n\ncheck(double)",
    "entry_point": "double",
}


@pytest.fixture
def write_task(tmp_path):
    """Write a sound task, with `changes` on top. None leaves a file out."""

    def write(changes=None, name="hello"):
        for relative, content in (TASK | (changes or {})).items():
            if content is not None:
                path = tmp_path / name / relative
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture
def row():
    return dict(ROW)


@pytest.fixture
def write_rows(tmp_path):
    def write(*lines, name="rows.jsonl"):
        text = "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


@pytest.fixture
def one():
    def load_one(path):
        (loaded,) = load([str(path)])
        return loaded

    return load_one


@pytest.fixture
def refusal():
    def message(*sources):
        with pytest.raises(BadInput) as caught:
            list(load([str(source) for source in sources]))
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return message


class Archives:
    """As much of a blob store as `pack` uses."""

    def __init__(self, loaded):
        self._makers = loaded.archives

    async def open(self, key):
        return self._makers[key]()


@pytest.fixture
async def grade():
    """Give the text of reward.txt after the reference solution, or after `command`, or after nothing."""
    async with AsyncExitStack() as stack:
        try:
            runtime = await stack.enter_async_context(LocalRuntime("tests", "tasksets"))
        except BadInput as error:
            unavailable(str(error))
        yield partial(_grade, runtime)


async def _grade(runtime, loaded, *, solve=False, command=":"):
    task, to_tar = loaded.task, partial(pack, blobs=Archives(loaded))
    sandbox = await runtime.open(task.environment, to_tar)
    try:
        if solve:
            await sandbox.upload(await to_tar(task.solution.files), "/solution")
            command = "bash /solution/solve.sh"
        assert (await sandbox.run(command, 60)).exit_code == 0
        await sandbox.upload(await to_tar(task.verifier.files), "/tests")
        await sandbox.run_apart("mkdir -p /logs/verifier; bash /tests/test.sh", task.verifier.timeout, {})
        return (await sandbox.run_apart("cat /logs/verifier/reward.*", 60, {})).output.strip()
    finally:
        await sandbox.close()
