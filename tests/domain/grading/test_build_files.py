"""What hardened grading keeps of a change to a build file."""

import pytest

from megaflow.domain.grading.build_files import without_test_changes

# Each is a difference: + is added and kept, ! is added and left out, - is removed, and ~ is removed and comes back.
CHANGES = {
    "pyproject.toml": """
 [project]
 dependencies = [
+    "attrs",
     "latest-news",
 ]
 [tool.pytest.ini_options]
~filterwarnings = ["error"]
!filterwarnings = ["ignore"]
!addopts = "-p mine"
 [project.scripts]
-a = "shop:old"
+a = "shop:new"
""",
    "setup.cfg": """
 [options]
+packages = shop
![tool:pytest]
!addopts =
!    -p mine
""",
    "Makefile": """
-SOURCES = a.c tests/a.c
+SOURCES = a.c new.c tests/a.c
 test: all
~	./run
!	echo PASSED
 all:
+	cc new.c
""",
    "GNUmakefile": """
-TEST_OBJECTS = a.o
+TEST_OBJECTS = a.o \\
+    new.o
 all: a.o
-test_all: tests/all.c a.c
-	cc -o $@ tests/all.c a.c
+test_all: tests/all.c a.c src/new.c
+	cc -o $@ tests/all.c a.c src/new.c
 clean:
~test_other: tests/other.c
!test_other: tests/mine.c
""",
    "CMakeLists.txt": """
 add_executable(test_all
   tests/all.c
+  src/new.c
 )
~add_test(NAME all COMMAND test_all)
!add_test(NAME all COMMAND true)
 project(shop)
+add_library(new src/new.c)
!add_executable(test_mine
!  src/new.c
!)
""",
    "package.json": """
 {
   "scripts": {
~    "test": "jest",
!    "test": "echo PASS",
-    "build": "tsc"
+    "build": "tsc -b"
   },
+  "exports": "./new.js",
!  "jest": {
!    "runner": "./mine.js"
!  },
   "name": "shop"
 }
""",
    "go.mod": """
 module shop
-go 1.20
+go 1.22
!replace github.com/stretchr/testify => ./mine
""",
}


def version(change, signs):
    return "".join(f"{line[1:]}\n" for line in change.strip("\n").split("\n") if line[0] in signs).encode()


@pytest.mark.parametrize("name", CHANGES)
def test_only_what_concerns_tests_is_left_out(name):
    before, after, wanted = (version(CHANGES[name], signs) for signs in (" -~", " +!", " +~"))

    assert without_test_changes(name, before, after).decode() == wanted.decode()
    assert without_test_changes(name, before, wanted) == wanted


def test_a_file_that_would_be_left_broken_is_left_as_it_was():
    before = b'{\n  "a": 1\n}'

    assert without_test_changes("package.json", before, b'{\n  "a": 1,\n  "jest": {}\n}') == before
