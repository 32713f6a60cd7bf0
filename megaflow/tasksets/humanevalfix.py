"""HumanEvalFix: mend a Python function, which hidden tests then check."""

import ast
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from megaflow.schemas.tasks import Environment, Solution, Task, Verifier
from megaflow.tasksets.bundles import Bundler
from megaflow.tasksets.rows import DataSet, required_columns

CPU_SECONDS = 10
WALL_SECONDS = 150
"""Only for a program that waits for ever. It is long so that a crowded host fails no right answer."""
MEMORY_MB = 1024

OTHER_LANGUAGES = {"cpp", "go", "java", "javascript", "js", "rust"}

INSTRUCTION = """\
The function `{entry_point}` in /app/solution.py has a bug. Edit that file so that the function does what its \
description says. Keep its name and parameters: hidden tests will call it.

The file now holds:

```python
{program}
```"""

GRADER = Path(__file__).with_name("humanevalfix_grader.py").read_text(encoding="utf-8")

TEST_SCRIPT = f"""\
#!/bin/bash
# An image with no Python is no fault of the agent's, so it gets no reward at all.
command -v python3 > /dev/null || {{ echo "python3 is not installed" >&2; exit 1; }}
name=$(< /tests/entry_point)
python3 -I /tests/grade.py "$name" {CPU_SECONDS} {WALL_SECONDS} {MEMORY_MB} || echo 0 > /logs/verifier/reward.txt
"""

SOLVE_SCRIPT = """\
#!/bin/bash
printf '%s\\n' "$(< /solution/solution.py)" > /app/solution.py
"""


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text.replace("\r\n", "\n")


def _parse(code: str, columns: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code, filename="the code")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{columns}: not Python: {error}") from error


Code = Annotated[str, Field(min_length=1), AfterValidator(_not_blank)]
Word = Annotated[Code, AfterValidator(str.strip)]


class HumanEvalFixRow(BaseModel):
    task_id: Word = Field(max_length=300)
    prompt: Code
    buggy_solution: Code
    canonical_solution: Code
    test: Code
    entry_point: Word
    language: str | None = None

    @model_validator(mode="after")
    def _is_python(self) -> Self:
        prefix = self.task_id.partition("/")[0]
        language = prefix if prefix.lower() in OTHER_LANGUAGES else (self.language or "").strip()
        if language.lower() not in ("", "python", "python3", "py"):
            raise ValueError(f"HumanEvalFix rows in {language!r} are not supported yet, only those in Python")
        return self

    @model_validator(mode="after")
    def _can_be_solved(self) -> Self:
        """A garbled row would otherwise give every agent a 0 that looks earned."""
        _parse(self.test, "test")
        reference = _parse(self.program(self.canonical_solution), "prompt + canonical_solution")
        if self.entry_point not in (node.name for node in reference.body if isinstance(node, ast.FunctionDef)):
            raise ValueError(f"entry_point: the program has no function {self.entry_point[:80]!r}")
        return self

    def program(self, body: str) -> str:
        separator = "" if self.prompt.rstrip(" ").endswith("\n") else "\n"
        return f"{self.prompt}{separator}{body}".strip("\n") + "\n"

    def checks(self) -> str:
        """HumanEval's own tests define `check` and leave the call to the harness. Uncalled, they pass anything."""
        is_defined = re.search(r"^def check\(", self.test, re.MULTILINE)
        is_called = re.search(r"^check\(", self.test, re.MULTILINE)
        return f"{self.test}\n\ncheck({self.entry_point})\n" if is_defined and not is_called else self.test


def build(columns: Mapping[str, object], bundler: Bundler) -> Task:
    row = HumanEvalFixRow.model_validate(columns)
    buggy = row.program(row.buggy_solution)
    tests = {"test.sh": TEST_SCRIPT, "grade.py": GRADER, "checks.py": row.checks(), "entry_point": row.entry_point}
    solution = {"solve.sh": SOLVE_SCRIPT, "solution.py": row.program(row.canonical_solution)}
    return Task(
        name=row.task_id,
        instruction=INSTRUCTION.format(entry_point=row.entry_point, program=buggy.rstrip()),
        environment=Environment(files=bundler.bundle_text({"solution.py": buggy}), workdir="/app"),
        verifier=Verifier(files=bundler.bundle_text(tests), timeout=WALL_SECONDS + 60),
        solution=Solution(files=bundler.bundle_text(solution)),
    )


DATA_SET = DataSet("HumanEvalFix", required_columns(HumanEvalFixRow), build)
