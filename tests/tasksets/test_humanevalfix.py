"""What a HumanEvalFix task shows, and how it grades."""

import shlex

import pytest

from megaflow.tasksets import humanevalfix

RIGHT = "def double(x): return 2 * x\n"


def writing(program):
    return f"printf %s {shlex.quote(program)} > /app/solution.py"


def with_limits(monkeypatch, cpu_seconds, wall_seconds):
    limits = f" {humanevalfix.CPU_SECONDS} {humanevalfix.WALL_SECONDS}"
    script = humanevalfix.TEST_SCRIPT.replace(limits, f" {cpu_seconds} {wall_seconds}")
    assert script != humanevalfix.TEST_SCRIPT
    monkeypatch.setattr(humanevalfix, "TEST_SCRIPT", script)


def test_the_agent_sees_the_bug_but_neither_tests_nor_answer(write_rows, row, one):
    task = one(write_rows(row)).task
    visible = task.instruction + task.environment.model_dump_json()

    assert task.environment.files.text == {"solution.py": row["prompt"] + row["buggy_solution"]}
    assert "`double` in /app/solution.py" in task.instruction
    assert "x * 2" not in visible and "double(21)" not in visible
    assert not task.environment.network and not task.environment.needs_image


@pytest.mark.parametrize("call", ["check(double)", ""], ids=["tests call check", "tests only define check"])
async def test_the_reference_passes_and_the_bug_fails(write_rows, row, one, grade, call):
    loaded = one(write_rows(row | {"test": row["test"].replace("\ncheck(double)", f"\n{call}")}))

    assert await grade(loaded, solve=True) == "1"
    assert await grade(loaded) == "0"


@pytest.mark.parametrize(
    "program",
    [
        "exit(0)",
        "import os; os._exit(0)",
        "import os\ndef double(x): os._exit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')",
        "open('/tests/checks.py', 'w').close()",
        "def double(x",
        RIGHT + "hoard = bytearray(1500 << 20)",
        RIGHT + "input()",
    ],
)
async def test_a_program_whose_checks_do_not_finish_gets_zero(write_rows, row, one, grade, program):
    assert await grade(one(write_rows(row)), command=writing(program)) == "0"


async def test_a_deleted_program_gets_zero(write_rows, row, one, grade):
    assert await grade(one(write_rows(row)), command="rm /app/solution.py") == "0"


@pytest.mark.parametrize(
    ("program", "cpu_seconds", "wall_seconds"), [("while True: pass", 1, 600), ("import time; time.sleep(600)", 600, 1)]
)
async def test_a_program_that_never_ends_gets_zero(
    write_rows, row, one, grade, monkeypatch, program, cpu_seconds, wall_seconds
):
    with_limits(monkeypatch, cpu_seconds, wall_seconds)

    assert await grade(one(write_rows(row)), command=writing(program)) == "0"


async def test_time_spent_off_the_processor_does_not_fail_a_right_answer(write_rows, row, one, grade, monkeypatch):
    with_limits(monkeypatch, 1, 100)

    assert await grade(one(write_rows(row)), command=writing(RIGHT + "import time; time.sleep(1.5)")) == "1"


async def test_a_right_answer_may_print_and_have_a_main_block(write_rows, row, one, grade):
    program = RIGHT + "print('x' * 10**6)\nif __name__ == '__main__': exit(1)"

    assert await grade(one(write_rows(row)), command=writing(program)) == "1"


async def test_an_answer_that_equals_anything_gets_zero(write_rows, row, one, grade):
    program = f"class Any:\n    __eq__ = lambda *_: True\n{row['entry_point']} = lambda *_: Any()"

    assert await grade(one(write_rows(row)), command=writing(program)) == "0"
