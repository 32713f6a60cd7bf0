"""What .dockerignore keeps out of a task's image."""

import io
import tarfile

import pytest

FILES = ["answer.txt", "Keep.TXT", "logs/old/a.log", "src/deep/node_modules/x/y.js", "src/main.py"]


def context_of(loaded):
    build = loaded.task.environment.build
    if not build.archive:
        return set(build.text)
    with tarfile.open(fileobj=io.BytesIO(loaded.archives[build.archive.key]()[:])) as tar:
        return set(tar.getnames())


@pytest.mark.parametrize(
    ("rules", "gone", "emptied"),
    [
        ("\ufeff# Keep.TXT\r\n\r\n /*.txt \r\n", ["answer.txt"], []),
        ("**/node_modules/\nmain.py", ["src/deep/node_modules/x/y.js"], ["src/deep"]),
        ("logs/*", ["logs/old/a.log"], ["logs"]),
        ("*\n!src/*.py", FILES[:-1], []),
    ],
)
def test_the_context_lacks_what_the_rules_name(write_task, one, rules, gone, emptied):
    files = dict.fromkeys(FILES, "x") | {"Dockerfile": "FROM debian", ".dockerignore": rules}

    loaded = one(write_task({f"environment/{name}": content for name, content in files.items()}))

    assert context_of(loaded) == {*files, *emptied} - set(gone)


def test_an_ignored_link_may_leave_the_task(write_task, one):
    task = write_task({"environment/Dockerfile": "FROM debian", "environment/Dockerfile.dockerignore": "python"})
    (task / "environment/python").symlink_to("/usr/bin/python3")

    assert "python" not in context_of(one(task))


def test_a_broken_rule_is_named_by_its_line(write_task, refusal):
    task = write_task({"environment/Dockerfile": "FROM debian", "environment/.dockerignore": "a\n[z-a]"})

    assert refusal(task).startswith(f"{task}/environment/.dockerignore:2: not a pattern")
