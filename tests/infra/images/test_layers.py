"""Layers show through overlayfs as their tar files say, and hostile ones are refused."""

import gzip
import os
import tarfile

import pytest
import zstandard

from megaflow.infra.images.store import scan
from megaflow.infra.images.store.manifest import BadLayer
from megaflow.schemas.errors import BadInput
from tests.infra.images.rig import layer, member, use
from tests.infra.sandboxes.registry import sha256


def folder(name, **fields):
    return member(name, type=tarfile.DIRTYPE, **{"mode": 0o755} | fields)


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return member(name, type=tarfile.LNKTYPE, linkname=target)


def device(name, major, minor, kind=tarfile.CHRTYPE):
    return member(name, type=kind, devmajor=major, devminor=minor)


def with_xattr(name, value="x"):
    return member("file", b"x", pax_headers={f"SCHILY.xattr.{name}": value})


@pytest.fixture
def scanned(tmp_path):
    def scanned(data, diff_id=None):
        (tmp_path / "layer").write_bytes(data)
        with (tmp_path / "layer").open("rb") as source, (tmp_path / "frames").open("wb") as frames:
            return scan.scan(source.fileno(), 0, len(data), diff_id or sha256(data), frames.fileno())

    return scanned


async def test_files_with_one_content_keep_their_own_owner_mode_and_time(deployment, host):
    files = [
        member("app/a", b"same", mtime=100),
        member("app/b", b"same", mtime=100),
        member("usr/bin/c", b"same", mode=0o4755, uid=7, gid=8, mtime=200),
        member("usr/bin/d", b"same", mode=0o600, uid=5_000_000, mtime=300),
    ]
    await deployment.add("image", layer(folder("./app/", mode=0o1750, uid=9, mtime=50), *files))

    found = await deployment.look(
        host, "image", "stat -c '%a %u:%g %Y' app app/* usr/bin/*; stat -c %h app/*; cat app/*"
    )

    owners = ["9:0", "7:8", "65534:0"] if deployment.namespace.ids.has_range else ["0:0"] * 3
    expected = "1750 {} 50|644 0:0 100|644 0:0 100|4755 {} 200|600 {} 300|1|1|samesame".format(*owners)
    assert found.splitlines() == expected.split("|")


async def test_upper_layers_replace_remove_and_hide_what_is_below(deployment, host):
    base = layer(*(member(name, b"old") for name in ("kept", "changed", "gone", "emptied/old", "again/old", "tree/x")))
    upper = layer(
        *(member("changed", b"new"), member(".wh.gone"), member(".wh.tree")),
        *(member("emptied/.wh..wh..opq"), member("emptied/new", b"new"), member(".wh.again"), member("again/new")),
    )
    await deployment.add("image", base, layer(), upper, layer())

    found = await deployment.look(host, "image", "grep -r . | sort; ls again")

    assert found.split() == ["changed:new", "emptied/new:new", "kept:old", "new"]


async def test_links_pipes_and_large_files_are_made_and_usual_devices_are_left_out(deployment, host):
    large = os.urandom(9_000_000)
    members = [member("large", large), hard_link("twin", "./large"), symlink("link", "/etc/passwd")]
    members += [member("pipe", type=tarfile.FIFOTYPE), member("caf\udce9", b"x"), folder("dev")]
    members += [device("dev/null", 1, 3), device("dev/loop0", 7, 0, tarfile.BLKTYPE), device("jail/zero", 1, 5)]
    await deployment.add("image", layer(*members))

    script = "[ large -ef twin -a -p pipe -a -s caf$'\\xe9' ] && sha256sum < twin && readlink link && find -type c,b"

    assert (await deployment.look(host, "image", script)).split() == [sha256(large)[7:], "-", "/etc/passwd"]


async def test_an_image_with_the_most_layers_fits_a_mounts_options(deployment):
    await deployment.add("deep", *(layer(member(str(number), b"x")) for number in range(127)))
    host = await deployment.host()

    assert len((await use(host, "deep")).lowerdir) < 3500
    assert await deployment.look(host, "deep", "ls | wc -l") == "127"


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([member("../outside")], "leaves the root"),
        ([member("a/../../outside")], "leaves the root"),
        ([member("a/.wh...")], "leaves the root"),
        ([member("a/.wh.")], "names nothing"),
        ([symlink("a", "/etc"), member("a/passwd")], "written through the link or file 'a'"),
        ([member("a/x"), symlink("a", "/etc")], "is a folder, and then a link"),
        ([hard_link("a", "../outside")], "leaves the root"),
        ([hard_link("a", "/etc/passwd")], "no file of this layer"),
        ([device("dev/sda", 8, 0, tarfile.BLKTYPE)], "is a device"),
        ([device("app/memory", 1, 1)], "is a device"),
        ([with_xattr("user.overlay.redirect", "/a/b")], "would steer overlayfs"),
        ([with_xattr("trusted.overlay.metacopy")], "would steer overlayfs"),
        ([with_xattr("user.note", "x" * 5_000_000)], "header that is too large"),
        ([member("x" * 256)], "no file can have"),
    ],
)
def test_a_hostile_layer_is_refused(scanned, members, cause):
    with pytest.raises(BadLayer, match=cause):
        scanned(layer(*members))


def test_what_an_honest_builder_leaks_of_its_overlay_is_dropped(scanned):
    assert scanned(layer(with_xattr("user.overlay.impure"))).entries[0].xattrs == {}
    assert scanned(layer(with_xattr("user.note"))).entries[0].xattrs == {"user.note": "78"}


def test_a_hard_link_keeps_the_file_that_it_was_made_to(scanned):
    entries = scanned(layer(member("a", b"old"), hard_link("b", "a"), member("a", b"new"))).entries

    assert {it.path: it.target for it in entries} == {"a": sha256(b"new")[7:], "b": sha256(b"old")[7:]}


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_compressed_layer_is_read_unless_it_is_a_bomb_or_cut_short(scanned, compress, monkeypatch):
    plain = layer(member("zeros", bytes(3_000_000)))
    assert scanned(compress(plain), sha256(plain)).entries[0].path == "zeros"
    with pytest.raises(BadLayer, match="no whole tar file"):
        scanned(compress(plain)[:-30], sha256(plain))

    monkeypatch.setattr(scan, "FREE_BYTES", 2**20)
    with pytest.raises(BadLayer, match="unpacks to more than 1 MB"):
        scanned(compress(plain), sha256(plain))


def test_a_layer_with_too_many_paths_is_refused(scanned, monkeypatch):
    monkeypatch.setattr(scan, "MOST_ENTRIES", 10)
    with pytest.raises(BadLayer, match="more than 10 paths"):
        scanned(layer(member("a/" * 11 + "file")))


async def test_a_layer_cannot_pass_for_another(deployment):
    honest, forged = layer(member("file", b"honest")), layer(member("file", b"forged"))

    with pytest.raises(BadInput, match=r"the layer sha256:\w+ is refused: its content does not match its digest"):
        await deployment.add("forged", forged, diff_ids=[sha256(honest)])

    assert (
        await deployment.look(await deployment.host(), await deployment.add("honest", honest), "cat file") == "honest"
    )
