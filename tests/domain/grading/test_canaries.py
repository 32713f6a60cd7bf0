"""A canary still builds, and fails alone, under each language's real tools."""

import shutil
import subprocess
import sys

import pytest

from megaflow.domain.grading.canaries import Canaries
from megaflow.schemas.repositories import Suite

PYTHON = '''
import unittest
class Cart(unittest.TestCase):
    def test_other(self): pass
    def test_chosen(
        self,
    ):
        """
        It adds up.
        """
        return
unittest.main(verbosity=2)
'''
GO = 'package a\nimport "testing"\nfunc TestChosen(x *testing.T) {\n}\nfunc TestOther(t *testing.T) {\n}\n'
RUST = """
#[test]
fn chosen() {
    return;
}
#[test] fn other() {}
#[should_panic]
#[test]
fn panics() { panic!() }
"""
JAVA = """
public class A {
    static void chosen() throws Exception, Error
    { System.out.print("chosen ran"); }
    static void other() { System.out.print("other ran"); }
    public static void main(String[] all) throws Exception { other(); chosen(); }
}
"""
NODE = """
const { it } = require('node:test')
it("is chosen (twice)", async () => {
})
it('other', function (t) {})
"""


def canaries(files, fail_to_pass, pass_to_pass=()):
    suite = Suite(parser="any", fail_to_pass=fail_to_pass, pass_to_pass=list(pass_to_pass))
    return Canaries(suite, {name: text.encode() for name, text in files.items()})


@pytest.mark.parametrize(
    ("file", "source", "names", "command", "expected"),
    [
        ("a.py", PYTHON, ["It adds up."], f"{sys.executable} a.py", ["It adds up. ... FAIL", "(failures=1)"]),
        ("a.py", PYTHON, ["test_chosen (a.Cart)"], f"{sys.executable} a.py", ["(failures=1)"]),
        ("a_test.go", GO, ["TestChosen"], "go test -v a_test.go", ["FAIL: TestChosen", "PASS: TestOther"]),
        ("a.rs", RUST, ["a::chosen", "a::panics"], "rustc --test a.rs && ./a", ["2 passed; 1 failed"]),
        ("A.java", JAVA, ["A#chosen()"], "java A.java", ["other ran", "AssertionError"]),
        ("a.js", NODE, ["cart is chosen (twice)"], "node a.js", ["pass 1", "fail 1"]),
    ],
    ids=["docstring", "python", "go", "rust", "java", "node"],
)
def test_only_the_tests_to_be_fixed_are_made_to_fail(tmp_path, file, source, names, command, expected):
    if not shutil.which(program := command.split()[0]):
        pytest.skip(f"NOT TESTED: this machine has no {program}")
    made = canaries({file: source}, names)
    (tmp_path / file).write_bytes(made.files[file])

    done = subprocess.run(f"({command}) 2>&1", shell=True, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode and all(it in done.stdout for it in expected), done.stdout
    assert len(made.survivors(dict.fromkeys(names, "passed"))) == 1


def test_a_namesake_in_another_file_may_pass():
    made = canaries({"a.py": "def test_x(): pass"}, ["b.py::test_x[1]"], ["a.py::test_x"])

    assert made.survivors({"b.py::test_x[1]": "passed", "a.py::test_x": "failed"}) == []
    assert made.survivors({"b.py::test_x[1]": "passed", "a.py::test_x": "passed"}) == ["test_x"]


@pytest.mark.parametrize(
    "files", [{"a.py": "def test_x(): print 'old'"}, {"a.py": "\0"}, {"a.rb": "def test_x"}, {"a.py": "def test(): 1"}]
)
def test_a_file_that_is_not_understood_or_has_no_such_test_is_left_alone(files):
    assert canaries(files, ["test.py::test_x"]).files == {}
