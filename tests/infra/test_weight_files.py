"""Staging checkpoints, judged by the safetensors library."""

import asyncio
import json
import secrets
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from megaflow.infra.blobs.s3 import S3Blobs
from megaflow.infra.tensors import HEAD, INDEX, SINGLE, add_tied_head, digest_of
from megaflow.infra.weight_files import fetch_original, original, stage
from megaflow.schemas.errors import BadInput
from megaflow.schemas.settings import S3Settings
from tests.infra.blobs.conftest import signed_in  # noqa: F401

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"
TENSORS = {NORM: np.ones(4, np.float32), EMBEDDING: np.arange(12, dtype=np.float16).reshape(3, 4)}
WITH_HEAD = TENSORS | {HEAD: TENSORS[EMBEDDING]}


def write(folder, tensors=TENSORS, sharded=False, tied=True):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    if not sharded:
        save_file(tensors, folder / SINGLE, {"format": "pt"})
        return folder
    shards = {name: f"model-{number}.safetensors" for number, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.fixture
def staged(tmp_path):
    return tmp_path / "weights" / "1"


@pytest.fixture
def bucket(signed_in):  # noqa: F811
    return lambda url, create=False: S3Blobs(url, S3Settings(endpoint=signed_in.endpoint), create)


@pytest.mark.parametrize("sharded", [False, True])
async def test_the_config_and_the_weights_alone_replace_what_was_staged(tmp_path, staged, sharded):
    source = write(tmp_path / "source", sharded=sharded)
    wanted = contents(source)
    save_file(TENSORS, source / "optimizer.safetensors")
    write(staged, sharded=not sharded)

    await stage(str(source), staged, None, like=staged)

    assert contents(staged) == wanted
    assert list(staged.parent.iterdir()) == [staged]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: folder.rename(folder.with_name("moved")), "no such folder"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / INDEX).unlink(), "no model.safetensors or"),
        (lambda folder: (folder / "model-1.safetensors").unlink(), "model-1.safetensors, which is absent"),
        (edit("config.json", lambda data: data[:5]), "config.json is corrupt"),
        (edit(INDEX, lambda data: data.replace(b"model-1", b"../model-1")), "index.json is corrupt"),
        (edit("model-1.safetensors", lambda data: data[:-1]), "model-1.safetensors is cut short"),
        (edit("model-1.safetensors", lambda data: b""), "model-1.safetensors is cut short"),
        (edit("model-1.safetensors", lambda data: data + b"!"), "model-1.safetensors is corrupt"),
        (edit("model-1.safetensors", lambda data: data.replace(b"{", b"?")), "model-1.safetensors is corrupt"),
        (edit("model-1.safetensors", lambda data: data.replace(b"F16", b"F32")), f"corrupt: the bytes of {EMBEDDING}"),
        (lambda folder: save_file({}, folder / "model-0.safetensors"), f"{NORM} is missing"),
        (lambda folder: save_file({NORM: np.ones(5)}, folder / "model-0.safetensors"), r"\[5\] in place of \[4\]"),
    ],
)
async def test_a_broken_checkpoint_is_named_with_its_cause_and_changes_nothing(tmp_path, staged, damage, cause):
    source, before = write(tmp_path / "source", sharded=True), contents(write(staged))
    damage(source)

    with pytest.raises(BadInput, match=f"{source}: .*{cause}"):
        await stage(str(source), staged, None, like=staged)

    assert contents(staged) == before
    assert list(staged.parent.iterdir()) == [staged]


async def test_a_relative_path_is_refused(staged):
    with pytest.raises(BadInput, match="absolute path"):
        await stage("checkpoints/1", staged, None)


async def test_the_output_layer_may_come_or_go_only_if_it_is_tied(tmp_path, staged):
    bare, headed = write(tmp_path / "bare"), write(tmp_path / "headed", WITH_HEAD)
    await stage(str(bare), staged, None, like=headed)
    await stage(str(headed), staged, None, like=bare)
    with pytest.raises(BadInput, match=f"{HEAD} is missing"):
        await stage(str(bare), staged, None, like=write(tmp_path / "untied", WITH_HEAD, tied=False))


@pytest.mark.parametrize("sharded", [False, True])
async def test_a_tied_output_layer_is_added_once_however_many_ask(staged, sharded):
    write(staged, sharded=sharded)

    await asyncio.gather(*(asyncio.to_thread(add_tied_head, staged) for _ in range(4)))
    add_tied_head(staged)

    shards = json.loads((staged / INDEX).read_text())["weight_map"].values() if sharded else contents(staged)
    found = [item for shard in shards if shard != "config.json" for item in load_file(staged / shard).items()]
    assert len(found) == len(WITH_HEAD)
    np.testing.assert_equal(dict(found), WITH_HEAD)


@pytest.mark.parametrize(("tensors", "tied"), [(WITH_HEAD, True), (TENSORS, False)])
def test_no_output_layer_is_added_where_there_is_one_or_it_is_not_tied(staged, tensors, tied):
    before = contents(write(staged, tensors, tied=tied))
    add_tied_head(staged)
    assert contents(staged) == before


async def test_a_checkpoint_comes_from_a_bucket_in_less_memory_than_a_shard(tmp_path, staged, bucket):
    large = np.zeros(2**26, np.uint8)
    files = contents(write(tmp_path / "source", TENSORS | {"large": large}, sharded=True))
    url = f"s3://megaflow/tests/{secrets.token_hex(4)}"
    async with bucket(url, create=True) as blobs:
        await asyncio.gather(*(blobs.put(name, data) for name, data in files.items()))

    tracemalloc.start()
    try:
        await stage(url, staged, bucket)
        assert tracemalloc.get_traced_memory()[1] < large.nbytes * 0.6
    finally:
        tracemalloc.stop()
    assert contents(staged) == files


async def test_a_mistyped_bucket_is_not_created(staged, bucket):
    for _ in range(2):
        with pytest.raises(BadInput, match=r"the bucket mistyped .* does not exist"):
            await stage("s3://mistyped/step-1", staged, bucket)


async def test_original_weights_are_found_in_a_folder_or_the_hub_cache_if_they_are_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    folder = write(tmp_path / "models--maker--model" / "snapshots" / "abc")
    (refs := folder.parent.with_name("refs")).mkdir()
    (refs / "main").write_text("abc")

    assert await original(str(folder)) == await original("maker/model") == await fetch_original("maker/model") == folder
    (folder / SINGLE).unlink()
    assert [await original(source) for source in (str(folder), "maker/model", "maker/other", "/absent")] == [None] * 4


async def test_original_weights_in_a_folder_of_another_machine_cannot_be_fetched(tmp_path):
    with pytest.raises(BadInput, match="no model folder on this machine"):
        await fetch_original(str(tmp_path / "absent"))


def test_a_digest_follows_the_tensors_and_not_their_files(tmp_path):
    sharded = write(tmp_path / "sharded", sharded=True)
    add_tied_head(sharded)
    changed = TENSORS | {NORM: np.array([1, 1, 1, 2], np.float32)}

    assert digest_of(write(tmp_path / "single")) == digest_of(sharded) != digest_of(write(tmp_path / "other", changed))
