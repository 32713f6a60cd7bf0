"""Artifacts on their way from one real sandbox to another."""

import pytest

from megaflow.consumers.environment.artifacts import TooLarge, give_artifacts, take_artifacts
from tests.consumers.environment.sandboxes import fresh  # noqa: F401
from tests.infra.sandboxes.rig import say

IMAGE = "mkdir -p 'out *' 'out b' report; touch 'out *'/{old,.hidden} 'out b/other' report/inner untouched"
LIMIT = 2**30


async def test_artifacts_take_the_place_of_what_the_image_has_and_of_nothing_else(fresh):  # noqa: F811
    agents = await fresh(IMAGE, "rm -r 'out *'/{old,.hidden} report untouched; touch 'out *'/new report")
    verifiers = await fresh(IMAGE)

    await give_artifacts(
        verifiers, await take_artifacts(agents, ["/app/out *", "/app/report", "/app/untouched"], LIMIT, None)
    )

    files = await say(verifiers, "find . -type f | LC_ALL=C sort")
    assert files.splitlines() == ["./out */new", "./out b/other", "./report", "./untouched"]


@pytest.mark.parametrize(
    ("commands", "declared", "read"),
    [
        ("echo 42 >/tmp/real; ln -s /tmp/real answer", "/app/answer", "answer"),
        ("mkdir out; echo 42 >/tmp/real; ln -s /tmp/real out/answer", "/app/out", "out/answer"),
        ("mkdir -p out/v2; echo 42 >out/v2/answer; ln -s /app/out/v2 out/latest", "/app/out", "out/latest/answer"),
        ("mkdir /tmp/a; echo 42 >/tmp/b; ln -s ../b /tmp/a/answer; ln -s /tmp/a out", "/app/out/answer", "out/answer"),
        ("mkdir /tmp/a; echo 42 >/tmp/b; ln -s ../b /tmp/a/answer; ln -s /tmp/a out", "/app", "out/answer"),
        ("mkdir out; echo 42 >out/answer; ln -s . out/a; ln -s / out/b; ln -s c out/c", "/app/out", "out/a/a/answer"),
        ("mkdir out; echo 42 >out/answer; truncate -s 270M out/log", "/app/out", "out/answer"),
    ],
)
async def test_a_right_answer_reaches_the_verifier(fresh, commands, declared, read):  # noqa: F811
    agents, verifiers = await fresh(commands), await fresh(":")

    await give_artifacts(verifiers, await take_artifacts(agents, [declared], LIMIT, None))

    assert await say(verifiers, f"cat {read}") == "42\n"


async def test_no_link_leads_to_a_file_of_the_verifier(fresh):  # noqa: F811
    links = "mkdir out; ln -s /tmp/expected out/a; ln -s ../../tmp/expected out/b; ln -s / out/c; ln -s /dev/zero out/d"
    agents, verifiers = await fresh(links), await fresh("echo 42 >/tmp/expected")

    await give_artifacts(verifiers, await take_artifacts(agents, ["/app/out"], LIMIT, None))

    assert await say(verifiers, "find out") == "out\n"


@pytest.mark.parametrize("commands", ["truncate -s 1T a", "truncate -s 600K a b", "truncate -s 600K a; ln a b"])
async def test_more_than_the_sandbox_may_hold_is_refused(fresh, commands):  # noqa: F811
    with pytest.raises(TooLarge, match="over 1 MiB"):
        await take_artifacts(await fresh(commands), ["/app"], 2**20, None)
