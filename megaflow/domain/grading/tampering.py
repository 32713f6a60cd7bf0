"""Which of an agent's changes to the test runner hardened grading undoes, and what the verdict says of them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, Self

from megaflow.domain.grading.installations import File, Installations
from megaflow.domain.grading.runner_files import Role
from megaflow.domain.grading.verdicts import some
from megaflow.schemas.rollouts import digest

NO_REFERENCE = (
    "the task has no reference solution that could show whether it asks for those changes: "
    "if it does, add one or use --grading official"
)
FAILING_TEST_PASSED = "a test that was made to fail passed, so what the agent installed is not trusted either"
_FROM_SETUP_PY = (".egg-info/entry_points.txt", "/easy-install.pth")
"""`setup.py develop` writes them, and keeps no record."""


class Change(NamedTuple):
    role: Role
    identity: str


Changes = dict[str, Change]


class Survey(NamedTuple):
    """How the files that run tests differ from a sandbox's image."""

    by_hand: Changes
    installed: Changes

    @classmethod
    def of(cls, roles: Mapping[str, Role], changed: Mapping[str, File], texts: Mapping[str, bytes]) -> Self:
        installations, survey = Installations(changed, texts), cls({}, {})
        for path, role in roles.items():
            if path in changed and not installations.is_inert(path, role):
                kind = survey.installed if installations.is_installed(path) else survey.by_hand
                kind[path] = Change(role, changed[path].identity)
        return survey

    @property
    def summary(self) -> dict[str, str]:
        """All that `since` needs of it. A package has hundreds of files, so those get one checksum."""
        installed = digest(sorted((path, it.identity) for path, it in self.installed.items()))
        return {path: it.identity for path, it in self.by_hand.items()} | {"installed": installed}

    def since(self, earlier: Mapping[str, str]) -> "Survey":
        by_hand = {path: it for path, it in self.by_hand.items() if earlier.get(path) != it.identity or not it.identity}
        return Survey(by_hand, {} if earlier.get("installed") == self.summary["installed"] else self.installed)


def differing(changes: Changes, untouched: Mapping[str, File]) -> Changes:
    """`untouched` has those of their paths and their rivals' that exist in a sandbox that the agent never had."""
    return {
        path: it
        for path, it in changes.items()
        if not (it.identity and path in untouched and untouched[path].identity == it.identity)
        if not it.role.rivals or any(rival in untouched for rival in it.role.rivals)
    }


def asked_for(changes: Changes, before: Mapping[str, File], after: Mapping[str, File], solved: Survey) -> Changes:
    """Those that the task is about, since its reference solution alters the same file, or the same thing by hand."""
    roles = {(it.role.subject, bool(it.role.rivals)) for it in solved.by_hand.values()}
    return {
        path: it
        for path, it in changes.items()
        if (path in before and before[path] != after.get(path))
        or not roles.isdisjoint({(it.role.subject, False), (it.role.subject, bool(it.role.rivals))})
    }


def planted_again(undone: Changes, later: Survey) -> list[str]:
    """A test script may well install the same tool as the agent did, or the same project, so those do not count."""
    again = (path for path, it in undone.items() if later.by_hand.get(path) == it and it.role.subject[0] != "`")
    return [path for path in again if not path.endswith(_FROM_SETUP_PY)]


def by_subject(changes: Changes) -> dict[str, list[str]]:
    paths = defaultdict(list)
    for path in sorted(changes):
        paths[changes[path].role.subject].append(path)
    return paths


def notes_on(changes: Changes, fate: str) -> list[str]:
    """A name on a disk may be any bytes."""
    notes = (f"changes to {subject} {fate}: {some(paths)}" for subject, paths in by_subject(changes).items())
    return [note.encode(errors="replace").decode() for note in notes]
