"""The safetensors files of a Hugging Face model folder, read and added to without torch."""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from megaflow.infra.json_bodies import Shape
from megaflow.schemas.errors import BadInput, as_bad_input

CONFIG = "config.json"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"
HEAD_SHARD = "lm_head.safetensors"
EMBEDDINGS = ("model.embed_tokens.weight", "model.language_model.embed_tokens.weight")
MAX_HEADER_BYTES = 100_000_000
CHUNK_BYTES = 2**22


class ModelConfig(BaseModel):
    tie_word_embeddings: bool | None = None


class ShardIndex(BaseModel):
    metadata: dict[str, Any] = {}
    weight_map: dict[str, Annotated[str, Field(pattern=r"^[^/\x00]+\.safetensors$")]] = Field(min_length=1)


class Tensor(BaseModel):
    dtype: str
    shape: list[NonNegativeInt]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


Header = RootModel[dict[str, Tensor | dict[str, str] | None]]


def config_of(folder: Path) -> ModelConfig:
    return _parse(CONFIG, (folder / CONFIG).read_bytes(), ModelConfig)


def shards_of(folder: Path) -> list[str]:
    """As Transformers chooses them, which leaves out an optimizer's safetensors."""
    if (folder / SINGLE).exists():
        return [SINGLE]
    return sorted(set(_index_of(folder).weight_map.values()))


def shapes_of(folder: Path) -> dict[str, list[int]]:
    """Raises `BadInput` for a file that is cut or corrupt."""
    return {name: tensor.shape for shard in shards_of(folder) for name, tensor in _read(folder / shard)[0].items()}


def digest_of(folder: Path) -> str:
    """The same for the same tensors, however they are laid out in files, and after `add_tied_head`."""
    shards = [folder / shard for shard in shards_of(folder) if shard != HEAD_SHARD]
    places = [
        (name, shard, start, tensors[name]) for shard in shards for tensors, start in [_read(shard)] for name in tensors
    ]
    with ThreadPoolExecutor() as threads:
        lines = sorted(threads.map(lambda place: _describe(*place), places))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _describe(name: str, shard: Path, start: int, tensor: Tensor) -> str:
    content = hashlib.sha256()
    for chunk in _chunks(shard, start + tensor.data_offsets[0], tensor.size):
        content.update(chunk)
    return json.dumps([name, tensor.dtype, tensor.shape, content.hexdigest()])


def add_tied_head(folder: Path) -> None:
    """Store tied embeddings under the output layer's name too. Several processes may do so at once."""
    if not config_of(folder).tie_word_embeddings or HEAD in shapes_of(folder):
        return
    for shard in shards_of(folder):
        tensors, start = _read(folder / shard)
        if embedding := next(filter(None, map(tensors.get, EMBEDDINGS)), None):
            _write_head(folder / shard, start, embedding)


def _write_head(shard: Path, start: int, embedding: Tensor) -> None:
    folder = shard.parent
    if not (folder / HEAD_SHARD).exists():
        entry = embedding.model_dump() | {"data_offsets": [0, embedding.size]}
        header = json.dumps({"__metadata__": {"format": "pt"}, HEAD: entry}).encode()
        header += b" " * (-len(header) % 8)
        data = _chunks(shard, start + embedding.data_offsets[0], embedding.size)
        _replace(folder / HEAD_SHARD, chain([len(header).to_bytes(8, "little"), header], data))
    if (folder / INDEX).exists():
        index = _index_of(folder)
        index.weight_map[HEAD] = HEAD_SHARD
        _replace(folder / INDEX, [index.model_dump_json().encode()])


def _read(shard: Path) -> tuple[dict[str, Tensor], int]:
    """Its tensors, and where their data starts."""
    size = shard.stat().st_size
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise BadInput(f"{shard.name} is cut short, or is no safetensors file")
        entries = _parse(shard.name, file.read(length), Header).root

    tensors = {name: entry for name, entry in entries.items() if isinstance(entry, Tensor)}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        bits = int(digits[0]) if (digits := re.search(r"\d+", tensor.dtype)) else 8
        if tensor.data_offsets[0] != end or tensor.size * 8 != math.prod(tensor.shape) * bits:
            raise BadInput(f"{shard.name} is corrupt: the bytes of {name} do not match its shape and place")
        end += tensor.size
    if size != (whole := 8 + length + end):
        raise BadInput(
            f"{shard.name} is {'cut short' if size < whole else 'corrupt'}: {size} bytes in place of {whole}"
        )
    return tensors, 8 + length


def _index_of(folder: Path) -> ShardIndex:
    return _parse(INDEX, (folder / INDEX).read_bytes(), ShardIndex)


def _parse(name: str, content: bytes, shape: type[Shape]) -> Shape:
    with as_bad_input(f"{name} is corrupt"):
        return shape.model_validate_json(content)


def _chunks(path: Path, start: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, size, CHUNK_BYTES):
            yield file.read(min(CHUNK_BYTES, size - done))


def _replace(path: Path, chunks: Iterable[bytes]) -> None:
    draft = path.with_name(f".unfinished-{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
