"""How a task's folders travel."""

import hashlib
import io
import os
import tarfile

import pytest

from megaflow.schemas.errors import BadInput
from megaflow.tasksets import bundles

BINARY = {"environment/data/blob": b"\xff\x00\r\n"}


def unpack(loaded):
    archive = loaded.task.environment.files.archive
    data = loaded.archives[archive.key]()[:]
    assert hashlib.sha256(data).hexdigest() == archive.sha256
    return tarfile.open(fileobj=io.BytesIO(data))


def test_a_little_text_travels_inline_with_its_run_bits(write_task, one):
    folder = write_task({"environment/bin/tool": "x", "environment/note": "", "environment/__pycache__/a.pyc": b"\xff"})
    (folder / "environment/bin/tool").chmod(0o755)

    loaded = one(folder)

    assert loaded.task.environment.files.text == {"bin/tool": "x", "note": ""}
    assert loaded.task.environment.files.executable == ["bin/tool"]
    assert not loaded.archives


@pytest.mark.parametrize(
    "content", [b"\xff\r\n", b"a\x00", b"x" * 70_000, b"\x01" * 20_000], ids=["binary", "nul", "long", "long as JSON"]
)
def test_anything_else_travels_unchanged_in_an_archive(write_task, one, content):
    assert unpack(one(write_task({"environment/a/b": content}))).extractfile("a/b").read() == content


def test_an_empty_folder_is_kept(write_task, one):
    folder = write_task({"environment/note": "text"})
    (folder / "environment/output").mkdir()

    assert unpack(one(folder)).getmember("output").isdir()


def test_the_hash_follows_content_and_not_time_place_or_umask(write_task, one):
    first, second = write_task(BINARY, name="first"), write_task(BINARY, name="far/away")
    os.utime(second / "environment/data/blob", (1, 1))
    (second / "environment/data/blob").chmod(0o600)
    other = write_task({"environment/data/blob": b"\xff\x01\r\n"}, name="other")

    assert one(first).archives.keys() == one(second).archives.keys() != one(other).archives.keys()


def test_a_file_changed_after_loading_is_not_stored_under_the_old_hash(write_task, one):
    (make,) = one(write_task(BINARY)).archives.values()
    write_task({"environment/data/blob": b"\xfe"})

    with pytest.raises(BadInput, match="environment: changed while"):
        make()


def test_a_folder_over_the_limit_is_refused(write_task, refusal, monkeypatch):
    monkeypatch.setattr(bundles, "MAX_ARCHIVE_BYTES", 2**20)

    assert "environment: over the limit of 1 MiB" in refusal(write_task({"environment/big": bytes(2**20)}))


def test_links_inside_the_task_still_lead_to_their_content(write_task, one):
    folder = write_task(BINARY | {"shared/lib/code.py": "pass"})
    (folder / "environment/data/near").symlink_to(folder / "environment/data/blob")
    (folder / "environment/lib").symlink_to("../shared/lib")

    tar = unpack(one(folder))

    assert tar.getmember("data/near").linkname == "blob"
    assert tar.getmember("lib/code.py").isreg()


@pytest.mark.parametrize("link", ["tests/secret", "solution", "environment", "instruction.md"])
def test_a_link_out_of_the_task_is_refused(write_task, tmp_path, refusal, link):
    folder = write_task({link: None})
    outside = write_task({"solve.sh": "true"}, name="outside")
    (folder / link).symlink_to(outside if link in ("solution", "environment") else outside / "instruction.md")

    assert refusal(folder).startswith(f"{folder / link}: this link leaves the task")


def test_a_loop_of_links_is_refused(write_task, refusal):
    folder = write_task()
    (folder / "tests/up").symlink_to("..")

    assert "without end" in refusal(folder)


def test_a_pipe_is_refused_and_not_waited_on(write_task, refusal):
    folder = write_task()
    os.mkfifo(folder / "tests/pipe")

    assert "tests/pipe: a task holds only files" in refusal(folder)
