"""A made-up row in SWE-bench's format, and how to read the script that it becomes."""


def diff(name, old, new):
    """Of a file of one line. With no `old`, the file is new."""
    head = f"diff --git a/{name} b/{name}\n"
    if old is None:
        return f"{head}new file mode 100644\n--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{new}\n"
    return f"{head}--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


INSTANCE = {
    "instance_id": "Pallets__flask-1",
    "repo": "pallets/flask",
    "version": "2.0",
    "base_commit": "0123abc",
    "problem_statement": "The answer is wrong.",
    "patch": diff("answer.py", "ANSWER = 41", "ANSWER = 42"),
    "test_patch": diff("tests/deep/test_answer.py", "pass", "[case Right]") + diff("tests/cases.json", None, "{}"),
    "FAIL_TO_PASS": ["tests/deep/test_answer.py::test_right"],
    "PASS_TO_PASS": ["tests/test_other.py::test_still[a::b]"],
}
START, END = ": '>>>>> Start Test Output'", ": '>>>>> End Test Output'"


def script_of(task):
    return task.verifier.files.text["test.sh"]


def marked(script):
    return script.partition(f"{START}\n")[2].partition(f"\n{END}")[0]
