"""Runs in the sandbox as /tests/grade.py, and rewards a program only if its checks run to their end."""

import contextlib
import os
import random
import resource
import signal
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path

PROGRAM = Path("/app/solution.py")
CHECKS = Path("/tests/checks.py")
LOGS = Path("/logs/verifier")


def equals_anything(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.items())
    parts = value if isinstance(value, (list, tuple, set, frozenset)) else ()
    return (value == object()) is True or any(map(equals_anything, parts))


def guarded(function: Callable[..., object]) -> Callable[..., object]:
    def call(*arguments: object, **named: object) -> object:
        if equals_anything(result := function(*arguments, **named)):
            raise AssertionError("the function returned an object that claims to equal anything")
        return result

    return call


def run_checks(entry_point: str, cpu_seconds: int, memory_mb: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
    resource.setrlimit(resource.RLIMIT_AS, (memory_mb << 20, memory_mb << 20))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    checks = compile(CHECKS.read_bytes(), CHECKS, "exec")
    module = sys.modules["solution"] = types.ModuleType("solution")
    module.__file__ = str(PROGRAM)
    sys.path.append(str(PROGRAM.parent))
    exec(compile(PROGRAM.read_bytes(), PROGRAM, "exec"), vars(module))

    # Some checks draw random inputs, and one program must always get one reward. They also use its other functions.
    random.seed(0)
    exec(checks, {**vars(module), entry_point: guarded(getattr(module, entry_point))})


def passes(entry_point: str, cpu_seconds: int, wall_seconds: int, memory_mb: int) -> bool:
    # The exit code proves nothing, since the program can exit with 0 before any check runs.
    proof = os.urandom(16)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            run_checks(entry_point, cpu_seconds, memory_mb)
            os.write(writer, proof)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    wait(child, wall_seconds)
    os.write(writer, b"-")  # So that the read cannot block.
    return os.read(reader, len(proof)) == proof


def wait(child: int, wall_seconds: int) -> None:
    signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
    signal.alarm(wall_seconds)
    _, status = os.waitpid(child, 0)
    signal.alarm(0)
    if os.WIFSIGNALED(status):
        print(f"The program was ended by signal {os.WTERMSIG(status)}; 9 means that it ran out of time.")
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)


if __name__ == "__main__":
    reward = int(passes(sys.argv[1], *map(int, sys.argv[2:])))
    # The program may have written a reward of its own.
    with contextlib.suppress(FileNotFoundError):
        (LOGS / "reward.json").unlink()
    (LOGS / "reward.txt").write_text(f"{reward}\n")
