"""A reply is found however the stream is cut."""

from hypothesis import given
from hypothesis import strategies as st

from megaflow.infra.sandboxes.replies import ShellReply

noise = st.lists(st.sampled_from([b"\x1e", b"\x1emark", b"\x1eother0\n", b"\x1emarkwrong\n", b"text\n" * 20])).map(
    b"".join
)


@given(before=noise, output=noise, after=noise, size=st.integers(1, 200))
def test_only_what_lies_between_the_marks_is_kept(before, output, after, size):
    stream = before + b"\x1emarkbegin\n" + output + b"\x1emarkdied137\n" + after + b"\x1emark0\n"
    reply = ShellReply("mark")
    for start in range(0, len(stream), size):
        reply.feed(stream[start : start + size])
    assert (str(reply.text), reply.exit_code) == (output.decode(), 137)
