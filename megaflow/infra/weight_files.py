"""A model's weight files, found, checked, and copied to where an engine can load them."""

import asyncio
import re
import secrets
import shutil
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from megaflow.infra.blobs import Blobs
from megaflow.infra.tensors import CONFIG, HEAD, INDEX, SINGLE, config_of, shapes_of, shards_of
from megaflow.schemas.errors import BadInput

NEVER_TRAINED = re.compile(r"^mtp\.|\.rotary_emb\.inv_freq$")
"""Tensors that some published models have, and that Transformers does not save again."""

Remote = Callable[[str], AbstractAsyncContextManager[Blobs]]


async def stage(source: str, folder: Path, remote: Remote, like: Path | None = None) -> None:
    """Replace `folder` by the config and weights at `source`, which must have every tensor of `like`.

    `remote` opens an s3:// URL. Raises `BadInput` for a broken checkpoint and `Outage` for a bucket that is away.
    """
    draft = folder.with_name(f".unfinished-{secrets.token_hex(8)}")
    try:
        await asyncio.to_thread(draft.mkdir, parents=True)
        if source.startswith("s3://"):
            async with remote(source) as blobs:
                await _fetch(blobs.download, draft)
        else:
            await _fetch(lambda name, target: asyncio.to_thread(_copy, source, name, target), draft)
        await asyncio.to_thread(_check, draft, like)
        await asyncio.to_thread(_swap, draft, folder)
    except (BadInput, OSError) as error:
        raise BadInput(f"cannot use the checkpoint {source}: {error}") from None
    finally:
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)


async def original(source: str) -> Path | None:
    """The weights that an engine was started with, if this machine has them in a folder or its Hugging Face cache."""
    return await asyncio.to_thread(_find, source)


async def fetch_original(source: str) -> Path:
    return await original(source) or await asyncio.to_thread(_download, source)


async def _fetch(download: Callable[[str, Path], Awaitable[bool]], draft: Path) -> None:
    if not await download(CONFIG, draft / CONFIG):
        raise BadInput(f"it has no {CONFIG}")
    if await download(SINGLE, draft / SINGLE):
        return
    if not await download(INDEX, draft / INDEX):
        raise BadInput(f"it has no {SINGLE} or {INDEX}")
    for shard in await asyncio.to_thread(shards_of, draft):
        if not await download(shard, draft / shard):
            raise BadInput(f"{INDEX} names {shard}, which is absent")


def _copy(source: str, name: str, target: Path) -> bool:
    if not Path(source).is_absolute():
        raise BadInput("it must be an absolute path or s3://bucket/prefix")
    if not Path(source).is_dir():
        raise BadInput("there is no such folder")
    if found := Path(source, name).is_file():
        shutil.copyfile(Path(source, name), target)
    return found


def _check(draft: Path, like: Path | None) -> None:
    """vLLM only warns of a missing tensor, and a misshapen one can break it until it restarts."""
    config_of(draft)
    shapes = shapes_of(draft)
    if not like:
        return
    is_tied = config_of(like).tie_word_embeddings is not False  # A config that is silent ties them.
    for name, shape in shapes_of(like).items():
        if name in shapes and shapes[name] != shape:
            raise BadInput(f"the tensor {name} has the shape {shapes[name]} in place of {shape}")
        if name not in shapes and not (name == HEAD and is_tied) and not NEVER_TRAINED.search(name):
            raise BadInput(f"the tensor {name} is missing from its safetensors")


def _swap(draft: Path, folder: Path) -> None:
    old = draft.with_suffix(".old")
    with suppress(FileNotFoundError):
        folder.rename(old)
    draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def _find(source: str) -> Path | None:
    with suppress(ImportError, ValueError, OSError, BadInput):
        folder = Path(source).absolute() if Path(source).is_dir() else _cached(source)
        if folder and (folder / CONFIG).is_file() and shapes_of(folder):
            return folder
    return None


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG)
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(name, allow_patterns=[CONFIG, INDEX, "model*.safetensors"]))
        shapes_of(folder)
    except Exception as error:  # The hub's errors have no base of their own.
        reason = " ".join(str(error).split())[:300]
        raise BadInput(f"{name} is no model folder on this machine, and cannot be downloaded: {reason}") from None
    return folder
