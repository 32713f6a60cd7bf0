"""Packing a task's files for a sandbox."""

import asyncio
import gzip
import hashlib
import io
import tarfile
import traceback
import tracemalloc

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from megaflow.infra import archives
from megaflow.infra.archives import Packer, pack
from megaflow.infra.blobs.folder import FolderBlobs
from megaflow.infra.spool import reader
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.files import Archive, Files
from tests.infra.images.rig import member

SECRET = "signature=hush"


def link(name, target, kind=tarfile.SYMTYPE):
    return member(name, type=kind, linkname=target)


def tar_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for header, content in members:
            tar.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def opened(data):
    return tarfile.open(fileobj=reader(data), mode="r:")


def files_for(data, url=None):
    return Files(archive=Archive(sha256=hashlib.sha256(data).hexdigest(), url=url))


PLAIN = tar_of(member("a", b"\xff" * 2000))


@pytest.fixture
async def blobs(tmp_path):
    async with FolderBlobs(tmp_path) as store:
        yield store


@pytest.fixture
def pack_stored(blobs):
    async def store_and_pack(data):
        files = files_for(data)
        await blobs.put(files.archive.key, data)
        return opened(await pack(files, blobs))

    return store_and_pack


@pytest.fixture
async def serve():
    servers = []

    async def start(handler):
        app = web.Application()
        app.router.add_get("/task.tar", handler)
        servers.append(Server(app, host="127.0.0.1"))
        await servers[-1].start_server()
        return f"http://user:hush@127.0.0.1:{servers[-1].port}/task.tar?{SECRET}"

    start.servers = servers
    yield start
    for server in servers:
        await server.close()


def answering(**response):
    async def handler(request):
        return web.Response(**response) if request.query_string == SECRET else web.Response(status=403)

    return handler


async def failure(kind, url, blobs):
    with pytest.raises(kind) as caught:
        await pack(files_for(PLAIN, url), blobs)
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert "/task.tar" in str(caught.value)
    return str(caught.value)


async def test_inline_text_keeps_its_bytes_and_scripts_can_run(blobs):
    files = Files(text={"a/note": "é\r\n", "run.sh": "", "tool": ""}, executable=["tool"])

    tar = opened(await pack(files, blobs))

    assert {entry.name: entry.mode for entry in tar} == {"a/note": 0o644, "run.sh": 0o755, "tool": 0o755}
    assert tar.extractfile("a/note").read() == "é\r\n".encode()


async def test_an_inline_file_cannot_also_be_a_folder(blobs):
    with pytest.raises(BadInput, match="not a folder"):
        await pack(Files(text={"a": "", "a/b": ""}), blobs)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
async def test_a_stored_archive_comes_back_plain_and_owned_by_root(pack_stored, compress):
    theirs = {"uid": 1000, "gid": 1000, "uname": "guest"}
    data = tar_of(member("./", type=tarfile.DIRTYPE), member("./tool", b"\xff", mode=0o4750, **theirs))

    tar = await pack_stored(compress(data))

    assert [(each.name, each.mode, each.uid, each.gid, each.uname) for each in tar] == [("tool", 0o755, 0, 0, "")]
    assert tar.extractfile("tool").read() == b"\xff"


async def test_links_that_stay_inside_are_kept(pack_stored):
    tar = await pack_stored(tar_of(member("a", b"1"), link("b/soft", "../a"), link("hard", "./a", tarfile.LNKTYPE)))

    assert tar.extractfile("b/soft").read() == tar.extractfile("hard").read() == b"1"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([member("../out")], "leaves"),
        ([member("/out")], "leaves"),
        ([link("a", "/out")], "leaves"),
        ([link("a/b", "../../out")], "leaves"),
        ([link("a/up", ".."), link("out", "a/up/..")], "leaves"),
        ([link("a", "../out", tarfile.LNKTYPE)], "leaves"),
        ([link("a/up", ".."), link("out", "a/up", tarfile.LNKTYPE)], "hard link to no file"),
        ([link("a", "."), member("a/b")], "not a folder"),
        ([link("a", "b"), member("a")], "twice"),
        ([member(".")], "no name"),
        ([member("disk", type=tarfile.BLKTYPE)], "device"),
        ([member("pipe", type=tarfile.FIFOTYPE)], "pipe"),
    ],
)
async def test_an_unsafe_member_is_refused(pack_stored, members, cause):
    with pytest.raises(BadInput, match=cause):
        await pack_stored(tar_of(*members))


@pytest.mark.parametrize(
    "data", [b"", b"junk" * 500, PLAIN[:1000], gzip.compress(PLAIN)[:-9]], ids=["empty", "junk", "cut", "cut gzip"]
)
async def test_a_corrupt_archive_is_refused(pack_stored, data):
    with pytest.raises(BadInput, match="not a sound tar file"):
        await pack_stored(data)


async def test_a_missing_or_altered_blob_is_refused(blobs):
    files = files_for(PLAIN)
    with pytest.raises(BadInput, match="not in the blob store"):
        await pack(files, blobs)

    await blobs.put(files.archive.key, tar_of(member("other")))
    with pytest.raises(BadInput, match="its sha256 is"):
        await pack(files, blobs)


async def test_the_limit_holds_after_decompression(pack_stored, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 2**20)

    with pytest.raises(BadInput, match="over the limit of 1 MiB"):
        await pack_stored(gzip.compress(tar_of(member("zeros", bytes(2**21)))))


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}])
async def test_an_archive_is_downloaded_from_its_url(serve, blobs, headers):
    data = gzip.compress(PLAIN)
    url = await serve(answering(body=data, headers=headers))

    assert opened(await pack(files_for(data, url), blobs)).extractfile("a").read() == b"\xff" * 2000


@pytest.mark.parametrize(("status", "kind"), [(404, BadInput), (403, BadInput), (429, Outage), (503, Outage)])
async def test_the_status_decides_whether_to_try_again(serve, blobs, status, kind):
    assert str(status) in await failure(kind, await serve(answering(status=status)), blobs)


async def test_a_server_that_is_away_is_an_outage(serve, blobs):
    url = await serve(answering(body=PLAIN))
    await serve.servers[0].close()

    await failure(Outage, url, blobs)


async def test_a_download_cut_short_is_an_outage(serve, blobs):
    async def hang_up(request):
        response = web.StreamResponse(headers={"Content-Length": str(len(PLAIN))})
        await response.prepare(request)
        await response.write(PLAIN[:100])
        request.transport.close()
        return response

    await failure(Outage, await serve(hang_up), blobs)


async def test_an_endless_download_stops_at_the_limit(serve, blobs, monkeypatch):
    async def flood(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(2**16))

    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 2**20)

    assert "over the limit" in await failure(BadInput, await serve(flood), blobs)


async def test_a_malformed_url_is_bad_input(blobs):
    await failure(BadInput, f"http://127.0.0.1:port/task.tar?{SECRET}", blobs)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
async def test_a_large_archive_is_packed_once_for_many_and_never_held_in_memory(blobs, compress):
    data = compress(tar_of(member("large", bytes(48 * 2**20) + b"end")))
    files, packer = files_for(data), Packer(blobs)
    await blobs.put(files.archive.key, data)

    tracemalloc.start()
    try:
        tars = await asyncio.gather(*(packer.pack(files) for _ in range(4)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert len(set(map(id, tars))) == 1
    assert peak < 8 * 2**20
    assert opened(tars[0]).extractfile("large").read()[-4:] == b"\0end"
