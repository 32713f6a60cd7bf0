"""What a rollout's page is made from."""

import subprocess

from hypothesis import given
from hypothesis import strategies as st

from megaflow.dashboard.rollout import reader
from megaflow.dashboard.rollout.conversation import ShownText, conversation
from megaflow.dashboard.rollout.diff import MAX_LINES, diff_of
from megaflow.dashboard.rollout.timeline_chart import WIDTH, lanes
from megaflow.domain.rollout.trajectory import trajectory_of
from megaflow.projections.timeline import Segment
from megaflow.schemas import events as e
from megaflow.schemas.settings import Settings
from megaflow.wiring.monitor import open_monitor
from tests.builders import outcome, task
from tests.dashboard.recording import Recording
from tests.domain.rollout.story import Story
from tests.domain.rollout.test_programs import ProgramStory


def messages_of(story):
    return conversation(story.rollout, trajectory_of(story.rollout))


def test_git_s_diff_is_read_by_file_and_line(tmp_path):
    for folder, text in {"a": "one\n-- comment\nthree", "b": "one\n++ plus\nthree\nfour\n"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "q.sql").write_text(text)
    (tmp_path / "b" / "z.txt").write_text("new\n")

    for command in ("git diff --no-index --no-prefix a b", "diff -ruN a b | grep -v ^diff"):
        first, second = diff_of(subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).stdout).files

        assert (first.path, second.path, second.count("added")) == ("q.sql", "z.txt", 1)
        assert [line[1:] for line in first.lines if line.kind in ("added", "removed")] == [
            ("--- comment", 2, None),
            ("-three", 3, None),
            ("+++ plus", None, 2),
            ("+three", None, 3),
            ("+four", None, 4),
        ]


def test_a_long_diff_is_cut_and_says_so():
    diff = diff_of(b"diff --git a/f b/f\n@@ -0,0 +1,9000 @@\n" + b"+x\n" * 9000)

    assert (diff.is_cut, diff.files[0].count("added")) == (True, MAX_LINES - 2)


@given(st.text("a\n", max_size=60), st.integers(1, 300))
def test_a_cut_is_short_and_accounts_for_every_character(unit, times):
    whole = (unit * times).rstrip()
    head, left_out, tail = ShownText("", whole).cut(4)

    assert whole.startswith(head) and whole.endswith(tail)
    assert len(head) + left_out + len(tail) == len(whole)
    assert len(head + tail) <= 600


def test_many_segments_keep_their_totals_in_few_bars():
    drawn = lanes([Segment("model" if second % 4 else "action", second, second + 1) for second in range(20_000)])

    assert {lane.phase: lane.seconds for lane in drawn if lane.bars} == {"model": 15_000, "action": 5_000}
    assert sum(len(lane.bars) for lane in drawn) < WIDTH
    assert [round(lane.bars[5].height, 1) for lane in drawn if lane.bars] == [0.7, 0.2]


def test_a_scaffold_s_output_is_unwrapped_and_has_its_exit_code():
    story = ProgramStory().began().saw('{"returncode": 2, "output": "no\\nsuch file"}', exit_code="2")

    (call,) = messages_of(story)[1].calls

    assert (call.tool, call.input.whole, call.output.whole, call.exit_code) == (None, "ls", "no\nsuch file", "2")


def test_each_stage_opens_with_its_instruction():
    second = {"name": "second", "instruction": "Go on.", "verifier": task().verifier}
    story = Story(task=task(stages=[second])).opened().stepped("ls").finished()
    story.hear(e.VerifierFinished(sandbox=1, reward=1, outcome=outcome()))
    story.hear(e.StageStarted(sandbox=1, stage=1))

    told = [(it.source, it.stage, it.step) for it in messages_of(story.echo().stepped("pwd"))]

    assert told == [("task", 0, 1), ("agent", 0, 1), ("agent", 0, 2), ("task", 1, 3), ("agent", 1, 3)]


async def test_a_refresh_reads_only_the_new_events(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "STRIDE", 3)
    story = Recording().opened().stepped("first").write(tmp_path)
    async with open_monitor(Settings(home=tmp_path)) as monitor:
        await monitor.catch_up(timed=True)
        before = len((await reader.read(monitor, monitor.index.rollout(story.id))).deliveries)
        story.stepped("second").write(tmp_path)
        await monitor.catch_up(timed=True)
        opened, unwatched = [], monitor.stream.open
        monkeypatch.setattr(monitor.stream, "open", lambda record: opened.append(record) or unwatched(record))

        later = await reader.read(monitor, monitor.index.rollout(story.id))

    assert (before, len(later.deliveries), {it.offset for it in opened}) == (9, 13, {8, 9, 10, 11})
    assert [it.calls[0].input.whole for it in later.account.messages[1:]] == ["first", "second"]
