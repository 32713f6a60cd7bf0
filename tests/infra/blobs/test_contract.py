"""What every blob store must do."""

import asyncio
import os
import secrets

import pytest

from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.blobs.s3 import S3Blobs
from megaflow.infra.spool import Spool, sha256
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import S3Settings


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return FolderBlobs(tmp_path / "new" / "blobs")
    settings = S3Settings(endpoint=request.getfixturevalue("signed_in").endpoint)
    return S3Blobs(f"s3://megaflow/tests/{secrets.token_hex(4)}", settings)


@pytest.fixture
async def blobs(store):
    async with store:
        yield store


async def listed(blobs, folder):
    return sorted([key async for key in blobs.keys(folder)])


@pytest.mark.parametrize("size", [0, 10, 9_000_000])
async def test_a_blob_comes_back_whole(blobs, size):
    data = os.urandom(size)
    await blobs.put("runs/demo/blob", data)
    assert await blobs.get("runs/demo/blob") == data


async def test_a_range_of_a_blob_is_read_alone(blobs):
    await blobs.put("packs/one", b"0123456789")
    assert await blobs.read("packs/one", 2, 5) == b"234"
    assert await blobs.read("packs/one", 8, 50) == b"89"
    assert await blobs.read("packs/absent", 0, 1) is None


@pytest.mark.parametrize("size", [0, 9_000_000])
async def test_a_blob_is_downloaded_to_a_file_if_it_is_there(blobs, size, tmp_path):
    data, target = os.urandom(size), tmp_path / "target"
    await blobs.put("runs/demo/blob", data)
    assert not await blobs.download("runs/demo/absent", target)
    assert not target.exists()
    assert await blobs.download("runs/demo/blob", target)
    assert target.read_bytes() == data


async def test_a_key_may_hold_any_printable_character(blobs):
    key = "runs/é 名+%41?#&/.a=b.json"
    await blobs.put(key, b"odd")
    assert await listed(blobs, "runs") == [key]
    assert await blobs.get(key) == b"odd"
    assert blobs.locate(key).endswith(f"/{key}")


async def test_what_was_never_stored_is_none(blobs):
    await blobs.put("runs/demo/blob", b"data")
    assert [await blobs.get(key) for key in ("absent", "runs/demo/blob/below")] == [None, None]


async def test_deleting_removes_one_blob_and_may_be_repeated(blobs):
    await blobs.put("runs/gone", b"data")
    await blobs.put("runs/kept", b"data")
    for key in ("runs/gone", "runs/gone", "runs"):
        await blobs.delete(key)
    assert await blobs.get("runs/gone") is None
    assert await listed(blobs, "runs") == ["runs/kept"]


async def test_discarding_removes_each_named_blob_and_may_be_repeated(blobs):
    gone = [f"work/{number % 7}/{number}" for number in range(40)]
    for key in (*gone, "work/0/kept"):
        await blobs.put(key, b"data")
    for _ in range(2):
        await blobs.discard(gone)
        assert await listed(blobs, "work") == ["work/0/kept"]


async def test_keys_are_those_below_the_folder_and_not_its_namesakes(blobs):
    for key in ("runs/a/one", "runs/a/deep/two", "runs/ab/three", "runs/a.json"):
        await blobs.put(key, b"data")
    assert await listed(blobs, "runs/a") == ["runs/a/deep/two", "runs/a/one"]
    assert await listed(blobs, "runs/absent") == await listed(blobs, "runs/a.json") == []


async def test_more_keys_than_one_page_are_all_listed(blobs):
    keys = [f"many/{number:04}" for number in range(1010)]
    for start in range(0, len(keys), 20):  # All at once, they would overflow a busy server's backlog.
        await asyncio.gather(*(blobs.put(key, b"") for key in keys[start : start + 20]))
    assert await listed(blobs, "many") == keys


async def test_a_reader_never_sees_part_of_a_blob(blobs):
    versions = [bytes([number]) * 1_000_000 for number in range(5)]
    await blobs.put("blob", versions[0])
    writing = asyncio.gather(*(blobs.put("blob", version) for version in versions[1:]))
    while not writing.done():
        assert await blobs.get("blob") in versions
    await writing
    assert await blobs.get("blob") in versions[1:]


@pytest.mark.parametrize("key", ["", "/absolute", "a//b", "a/", "../outside", "a/../b", "./a", "a\0b"])
async def test_a_key_that_could_leave_the_store_is_refused(blobs, key):
    others = (lambda key: blobs.put(key, b""), lambda key: listed(blobs, key), lambda key: blobs.discard([key]))
    for use in (blobs.get, blobs.delete, *others):
        with pytest.raises(BadInput, match="not a blob key"):
            await use(key)


async def test_a_blob_larger_than_one_part_goes_in_and_out_through_a_spool(blobs):
    spool = Spool()
    for number in range(35):
        spool.write(bytes([number]) * 2**20)

    await blobs.put("large", spool)

    assert sha256(await blobs.open("large")) == sha256(spool)
    assert await blobs.open("missing") is None


async def test_of_many_that_put_if_absent_one_wins_and_its_blob_stays(blobs):
    won = await asyncio.gather(*(blobs.put_if_absent("locks/one", b"%d" % number) for number in range(8)))

    assert won.count(True) == 1
    assert await blobs.get("locks/one") == b"%d" % won.index(True)
    assert [key async for key in blobs.keys("locks")] == ["locks/one"]
