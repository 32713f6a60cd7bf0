"""Which of a patch's changes hardened grading leaves out: those to tests, and to what runs them."""

import re
import sys
from collections.abc import Iterable
from fnmatch import translate
from pathlib import PurePosixPath

from megaflow.schemas.repositories import Repository


def _any_of(*lines: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(pattern) for line in lines for pattern in line.split()))


TEST_FOLDERS = _any_of("[Tt]est [Tt]ests testing spec specs testdata testsuite __tests__ __mocks__ __snapshots__")
TEST_NAMES = _any_of(
    "test_* *_test.* *_tests.* *_unittest.* *.test.* *.spec.[cmjt]* *_spec.rb *.snap *.phpt *.feature",
    "tests.py tests.rs test.[jt]s *Test.* *Tests.* *TestCase.*",
)
RUNNER_FILES = _any_of(
    ".gitattributes .gitmodules .env .env.test runtests* run_tests* run-tests*",
    "conftest.* sitecustomize* usercustomize* *.pth *.egg-link *.egg-info *.dist-info __pycache__ *.pyc *.so",
    "pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml noxfile.py",
    ".coveragerc .noserc nose2.cfg unittest.cfg .venv venv site-packages",
    "node_modules .npmrc .yarnrc* .pnp.* .pnpmfile.* .mocharc* mocha.opts setupTests.*",
    "jest.* vitest.* karma.conf* ava.config.* .taprc vendor .cargo rust-toolchain*",
    ".mvn mvnw gradlew junit-platform.properties org.junit.* org.testng.* testng.xml .rspec phpunit.xml* CTest*.cmake",
)
BUILD_FILES = _any_of(
    "Makefile Makefile.am Makefile.in GNUmakefile makefile *.mk CMakeLists.txt *.cmake meson.build",
    "setup.cfg setup.py pyproject.toml package.json .babelrc* babel.config.* vite.config.* Gruntfile.* gulpfile.*",
    "go.mod go.work Cargo.toml pom.xml *.gradle *.gradle.kts gradle.properties build.xml build.sbt",
    "Rakefile Gemfile *.gemspec composer.json",
)
"""A fix may need these, and they may also say how tests are run."""
ORDINARY_MODULES = {"spec", "specs", "vendor", "venv", "setup.py"}
"""Names that mean nothing to a test runner inside a Python package."""
RUNNER_CODE = re.compile(r"(^|/)(org/junit|junit/framework|org/testng|org/opentest4j|lib/minitest|lib/rspec)[/.]")
# Python 3.11 does not list those that only other releases have.
KNOWN_MODULES = {*sys.stdlib_module_names, "imp", "distutils", "parser", "annotationlib", "pytest", "_pytest", "pluggy"}


class Protection:
    def __init__(self, repository: Repository, start: Iterable[str], installed: Iterable[str]) -> None:
        """`start` names the starting tree's files, and `installed` the sandbox's Python modules."""
        self._fix, self._tests, self._start = set(repository.fix_files), set(repository.test_files), set(start)
        self._above_tests = _folders(self._tests)
        # Such as django/test, which is source in a task about it.
        self._source_folders = _folders(self._fix) - self._above_tests
        self._modules = KNOWN_MODULES | set(installed)
        self._packages = packages = {it.rpartition("/")[0] for it in self._start if it.endswith("/__init__.py")}
        self._roots = {it for it in _folders(self._start) if packages.isdisjoint({it, *_folders([it])})}

    def objection(self, path: str, *, is_link: bool = False) -> str | None:
        """What the file is, if the patch may not add, change or delete it."""
        if path in self._fix:
            return None
        place = PurePosixPath(path)
        is_runner = any(RUNNER_FILES.match(it.name) for it in self._telling_parts(place)) or RUNNER_CODE.search(path)
        if is_runner or (is_link and self.is_build_file(path)):
            return "files that set up the test run"
        if path in self._tests or path in self._above_tests or self._is_test(place):
            return "tests"
        if path not in self._start and (is_link or place.suffix == ".py") and self._shadows(place):
            return "modules that stand in for others"
        return None

    def is_build_file(self, path: str) -> bool:
        """Whether the patch may change it only where it does not concern tests."""
        place = PurePosixPath(path)
        return path not in self._fix and bool(BUILD_FILES.match(place.name)) and place in self._telling_parts(place)

    def _telling_parts(self, place: PurePosixPath) -> list[PurePosixPath]:
        parts = (place, *place.parents)
        return [it for it in parts if not (it.name in ORDINARY_MODULES and str(it.parent) in self._packages)]

    def _is_test(self, place: PurePosixPath) -> bool:
        folders = (it for it in self._telling_parts(place) if str(it) not in self._source_folders)
        return bool(TEST_NAMES.match(place.name)) or any(TEST_FOLDERS.match(it.name) for it in folders)

    def _shadows(self, place: PurePosixPath) -> bool:
        """Any folder outside the starting tree's packages may be on `sys.path`."""
        if place.name == "__init__.py":
            place = place.parent
            if str(place) in {".", *self._above_tests}:  # pytest imports these as it does a conftest.py.
                return True
        return str(place.parent) in self._roots and place.name.removesuffix(".py") in self._modules


def _folders(paths: Iterable[str]) -> set[str]:
    nearest = {path.rpartition("/")[0] for path in paths}
    return {str(folder) for path in map(PurePosixPath, nearest) for folder in (path, *path.parents)}
