"""Which files a patch may change under hardened grading."""

import pytest

from megaflow.domain.grading.protected_files import Protection
from megaflow.schemas.repositories import Repository

START = ["setup.py", "src/shop/__init__.py", "src/shop/data/prices.csv", "tools/build.py", "checks/unit/cart.py"]


def objection(path, fix_files=(), is_link=False):
    repository = Repository(path="/repo", test_files=["checks/unit/cart.py", "tests/a.py"], fix_files=list(fix_files))
    return Protection(repository, START, ["sqlparse"]).objection(path, is_link=is_link)


PROTECTED = """
checks/unit/cart.py checks/unit checks/__init__.py __init__.py tests tests/data/x.json src/shop/tests/helpers.py
Tests/images/a.png cart_test.go src/cart.spec.ts __tests__/a.js src/test/java/A.java CartTest.java spec/helper.rb
src/conftest.py src/usercustomize.py sitecustomize/__init__.py a.pth tox.ini shop.egg-info/entry_points.txt
src/shop/__pycache__/cart.cpython-311.pyc unittest.cpython-311-x86_64-linux-gnu.so .gitattributes bin/test
src/shop/vendor/conftest.py src/shop/spec/test_a.py
unittest.py src/pytest/__init__.py tools/json.py sqlparse.py
node_modules/jest/index.js jest.config.js .mocharc.yml vendor/a/a.go .cargo/config.toml
src/main/java/org/junit/Assert.java .rspec lib/minitest/x_plugin.rb phpunit.xml.dist
"""
FREE = """
src/shop/cart.py src/shop/types.py src/shop/data/json.py src/shop/logo.png src/other/__init__.py src/other/types.py
src/shop/spec/rules.py src/shop/vendor/six.py src/shop/setup.py
numbers pluggy setup.py Makefile build.rs
helper.py tools/build.py README.md .gitignore src/shop/contest.py src/latest/a.go src/array_spec.py docs/json.rst
"""


def test_tests_and_what_runs_them_are_protected():
    assert [path for path in PROTECTED.split() if not objection(path)] == []


def test_source_is_not():
    assert [path for path in FREE.split() if objection(path)] == []


@pytest.mark.parametrize("path", ["pluggy", "setup.cfg"])
def test_a_link_cannot_stand_for_a_module_or_a_build_file(path):
    assert objection(path, is_link=True)


def test_nothing_that_the_reference_changes_is():
    assert [path for path in PROTECTED.split() if objection(path, [path])] == []


@pytest.mark.parametrize(
    ("fixed", "neighbour", "is_free"),
    [("django/test/client.py", "django/test/utils.py", True), ("tests/helpers.py", "tests/expected.py", False)],
)
def test_a_folder_named_for_tests_is_source_if_it_holds_the_fix_and_none_of_them(fixed, neighbour, is_free):
    assert objection(neighbour)
    assert (objection(neighbour, [fixed]) is None) == is_free
