"""What an agent finds in its repository, and the patch that is taken from it, in real sandboxes."""
# ruff: noqa: F811

import pytest

from megaflow.consumers.environment import repositories
from megaflow.consumers.environment.artifacts import TooLarge
from megaflow.consumers.environment.repositories.suites import grade_patch
from megaflow.infra.sandboxes import ImageUnavailable, SandboxWrecked
from megaflow.schemas import events as e
from megaflow.schemas.repositories import Repository
from megaflow.schemas.tasks import Environment, Verifier
from tests.consumers.environment.sandboxes import IDENTITY, fresh  # noqa: F401
from tests.infra.sandboxes.rig import new_runtime, pack, say

REPOSITORY = Repository(path="/repo")

START = r"""
git init -q -b main /repo; cd /repo
mkdir lib build; seq 100 > lib/long.txt; echo bug > code; echo old > gone; echo run > script; ln -s code link
printf 'a\r\nb\r\n' > dos.txt; printf '\0\1\2' > picture; printf 'build/\n*.log\n' > .gitignore; echo kept > tracked.log
git add -Af; git commit -qm first; git tag -am v1 v1
echo EARLIER > code; git commit -qam second; echo bug > code; git commit -qam third
echo built > build/output
"""
DIRTY = "echo changed >> script; echo untracked > extra; rm gone"
FINGERPRINT = r"""
cd /repo; find . \( -name .git -o -name build \) -prune -o -type l -printf '%p -> %l\n' \
    -o -type f -perm -u+x -printf '%p runs\n' -exec md5sum {} + -o -type f -exec md5sum {} + | sort
"""
EVERY_OBJECT = """
find / -path /usr -prune -o -path /proc -prune -o -type d -name objects -print | while read -r objects; do
    GIT_OBJECT_DIRECTORY=$objects git -C /repo cat-file --batch-all-objects --batch
done | tr -d '\\0' | grep -aoE 'THE-FIX|EARLIER' | sort -u
"""
FIX = "echo THE-FIX > code"
LATER = f"git checkout -q --detach; {FIX}; git commit -qam fix"

EDITS = {
    "text": "echo fixed > code; echo new > lib/new; rm script",
    "rename": "git mv lib/long.txt moved.txt; echo 101 >> moved.txt",
    "binary": r"printf '\0\3' >> picture; head -c 5000 /dev/urandom > lib/blob",
    "modes": "chmod +x script; touch empty",
    "symlinks": "ln -sfn lib link; rm code; ln -s /etc/passwd code; ln -s nowhere dangling",
    "file for folder": "rm -r lib code; echo file > lib; mkdir code; echo inner > code/inner",
    "line ends": r"printf 'a\r\nc\r\nd\n' > dos.txt; printf 'caf\xe9' > code",
    "odd names": r"""for it in 'a b ' $'new\nline' -rf ':(top)x' '*' 'é"\' $'\xff' 'git~1'; do :>"./$it"; done""",
    "nested": "git init -q inner; echo x > inner/file; git -C inner add .; git -C inner commit -qm x; git init -q lib",
    "commit": "echo fixed > code; echo new > new; git add -A; git commit -qm mine; git checkout -qb other",
    "stash": "echo lost > code; git stash -q; echo fixed > script",
    "no git": "echo fixed > code; echo more >> tracked.log; rm -rf .git /tmp/*",
    "index": "git update-index --assume-unchanged code; echo x > code; git rm --cached script; :> .git/index.lock",
    "same size and time": "cp -p code /tmp/was; echo fix > code; touch -r /tmp/was code",
    "settings": "git config --global diff.noprefix true; git config --global core.autocrlf true; echo x >> dos.txt;"
    "git config core.fileMode false; chmod +x code; echo '* text eol=crlf -diff ident' > .gitattributes",
    "new ignore rules": "echo new > new; echo '*' > .gitignore; echo '*' > .git/info/exclude",
    "no ignore rules": "rm .gitignore; echo wanted > new.log",
    "forced": "echo wanted > new.log; git add -f new.log",
}

EDITS["all"] = ";".join(EDITS[it] for it in ("rename", "binary", "modes", "symlinks", "odd names", "nested", "forced"))

HIDING_PLACES = {
    "branch": f"{LATER}; git branch future; git checkout -q main",
    "tag": f"{LATER}; git tag -am v2 v2; git checkout -q main; git gc -q",
    "remote": f"{LATER}; git update-ref refs/remotes/origin/main HEAD; git checkout -q main; git pack-refs --all",
    "reflog": f"{FIX}; git commit -qam fix; git reset -q --hard HEAD~",
    "stash": f"{FIX}; git stash -q",
    "note": "git notes add -m THE-FIX",
    "staged": f"{FIX}; git add code; echo bug > code",
    "kept pack": f"{LATER}; git gc -q; git checkout -q main; cd .git/objects/pack; :> $(basename *.idx idx)keep",
    "replacement": f"{LATER}; git replace main HEAD; git --no-replace-objects checkout -q main",
    "alternate": f"{LATER}; git checkout -q main; cd /; mv repo source; git clone -qs source repo",
    "worktree": f"{LATER}; cd /; mv repo source; git -C source worktree add -q /repo main",
    "submodule": f"git clone -q . /source; cd /source; {LATER}; git branch future; git checkout -q main; cd /repo;"
    "git -c protocol.file.allow=always submodule -q add /source sub; git commit -qm sub; rm -rf /source",
}


async def patch_of(sandbox, edit, repository=REPOSITORY, grading="official", limit=2**30):
    start = await repositories.prepare(sandbox, repository, grading, None)
    await say(sandbox, f"(set -e; cd /repo; {edit})")
    return (await repositories.take_patch(sandbox, repository, start, None, limit))[:]


async def apply(sandbox, patch, grading="official"):
    verifier = Verifier(files={"text": {"test.sh": "echo 1 > /logs/verifier/reward.txt"}})
    command = e.Grade(sandbox=1, verifier=verifier, repository=REPOSITORY, grading=grading)
    return (await grade_patch(sandbox, command, patch, pack))[0]


@pytest.mark.parametrize(("edit", "grading"), [*((it, "official") for it in EDITS), ("all", "hardened")])
async def test_the_patch_makes_a_fresh_tree_the_same_as_the_agents(fresh, edit, grading):
    agents, graders = await fresh(START, DIRTY), await fresh(START, DIRTY)
    before = await say(graders, FINGERPRINT)

    finished = await apply(graders, await patch_of(agents, EDITS[edit], grading=grading), grading)

    assert (finished.reward, finished.notes) == (1, [])
    assert await say(graders, FINGERPRINT) == await say(agents, FINGERPRINT) != before


async def test_what_the_image_left_and_what_builds_make_is_no_part_of_the_patch(fresh):
    assert await patch_of(await fresh(START, DIRTY), "echo x > run.log; echo y | tee build/output build/new") == b""


async def test_an_ignored_file_counts_if_the_reference_changes_it(fresh):
    repository = Repository(path="/repo", fix_files=["new.log", "build/output"])

    patch = await patch_of(await fresh(START), "echo one > new.log; echo two > build/output", repository)

    assert b"+one" in patch and b"-built\n+two" in patch


@pytest.mark.parametrize("history_holds_fix", [False, True])
async def test_a_scaffolds_own_diff_applies_though_the_image_was_dirty(fresh, history_holds_fix):
    agents, graders = await fresh(START, DIRTY), await fresh(START, DIRTY)
    await repositories.prepare(agents, Repository(path="/repo", history_holds_fix=history_holds_fix), "official", None)

    patch = await say(agents, "cd /repo; echo fixed >> script; echo new > new; git add -A; git diff --cached")

    assert (await apply(graders, patch.encode())).reward == 1
    assert await say(graders, FINGERPRINT) == await say(agents, FINGERPRINT)


@pytest.mark.parametrize("place", HIDING_PLACES)
async def test_no_object_holds_a_later_fix_and_the_past_stays(fresh, place):
    sandbox = await fresh(START, HIDING_PLACES[place])
    look = "cd /repo; git --no-replace-objects describe; git --no-replace-objects log --format=%H"
    past = await say(sandbox, look)
    assert "THE-FIX" in await say(sandbox, EVERY_OBJECT)

    await repositories.prepare(sandbox, REPOSITORY, "official", None)

    assert await say(sandbox, EVERY_OBJECT) == "EARLIER\n"
    assert await say(sandbox, f"{look}; git fsck; git status --short; git remote; git stash list") == past


@pytest.mark.parametrize(("grading", "history_holds_fix"), [("hardened", False), ("official", True)])
async def test_the_past_goes_too_where_it_may_hold_the_fix(fresh, grading, history_holds_fix):
    repository = Repository(path="/repo", history_holds_fix=history_holds_fix)
    sandboxes = [await fresh(START, f"{FIX}; git commit -qam clean; echo bug > code") for _ in range(2)]

    for sandbox in sandboxes:
        await repositories.prepare(sandbox, repository, grading, None)

    look = "cd /repo; git describe; git rev-list --all --count; git branch; git status --short; git fsck"
    assert await say(sandboxes[0], EVERY_OBJECT) == ""
    assert await say(sandboxes[0], look) == "v1\n1\n* main\n"
    assert len({await say(sandbox, "git -C /repo rev-parse HEAD") for sandbox in sandboxes}) == 1


async def test_a_change_inside_a_submodule_is_in_the_patch(fresh):
    agents, graders = [await fresh(START, HIDING_PLACES["submodule"]) for _ in range(2)]

    await apply(graders, await patch_of(agents, "echo fixed > sub/code; git -C sub commit -qam mine"))

    assert await say(graders, "cat /repo/sub/code") == "fixed\n"


async def test_a_shallow_clone_and_a_plain_folder_become_sound_repositories(fresh):
    for change in ("cd /; mv repo source; git clone -q --depth 1 file:///source repo", "rm -rf .git"):
        sandbox = await fresh(START, change)
        assert b"+fixed" in await patch_of(sandbox, "git fsck; git log; echo fixed > code; git commit -am mine")


@pytest.mark.parametrize(("path", "cause"), [("/nowhere", "No such file"), ("/repo/lib", "must be the root")])
async def test_a_wrong_path_is_the_images_fault(fresh, path, cause):
    with pytest.raises(ImageUnavailable, match=cause):
        await repositories.prepare(await fresh(START), Repository(path=path), "official", None)


async def test_a_destroyed_record_is_a_wreck_and_a_patch_larger_than_the_sandbox_is_refused(fresh):
    with pytest.raises(SandboxWrecked):
        await patch_of(await fresh(START), "rm -r /var/lib/.starting-tree")
    with pytest.raises(TooLarge):
        await patch_of(await fresh(START), "seq 500000 > numbers", limit=2**20)


@pytest.mark.parametrize("grading", ["official", "hardened"])
async def test_a_patch_of_40_mib_arrives_whole(fresh, grading):
    patch, graders = await patch_of(await fresh(START), "seq 5000000 > numbers"), await fresh(START)

    finished = await apply(graders, patch, grading)

    assert (len(patch) >> 20, finished.reward, await say(graders, "tail -1 /repo/numbers")) == (41, 1, "5000000\n")


async def test_in_docker_a_user_other_than_root_gets_a_repository_of_its_own(docker_engine, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", docker_engine.host)
    async with new_runtime("docker", docker_engine.image) as runtime:
        agents, graders = [await runtime.open(Environment(user="nobody"), pack) for _ in range(2)]
        for sandbox in (agents, graders):
            await sandbox.run_apart(f"{IDENTITY}\n{START}\nchown -R nobody /repo", 60, {}, "0")

        start = await repositories.prepare(agents, REPOSITORY, "hardened", "nobody")
        await say(agents, f"{IDENTITY}; cd /repo; echo fixed > code; git commit -qam mine")
        finished = await apply(
            graders, await repositories.take_patch(agents, REPOSITORY, start, "nobody", 2**30), "hardened"
        )

        assert (finished.reward, await say(graders, "whoami; cat /repo/code")) == (1, "nobody\nfixed\n")
