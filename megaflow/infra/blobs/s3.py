"""Blobs in a bucket of S3, OSS or another server that speaks S3."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioRefreshableCredentials
from aiobotocore.session import get_session
from aiohttp import ClientError as TransferError
from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError, SSLError

from megaflow.infra.blobs import checked
from megaflow.infra.clouds.ram_role import RamRole
from megaflow.infra.spool import Content, Spool, chunks
from megaflow.schemas.errors import BadInput, Outage
from megaflow.schemas.settings import S3Settings

URL = re.compile(r"s3://(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*?))?/?", re.ASCII)
CONNECT_SECONDS = 10
DELETES_AT_ONCE = 16
CHUNK_BYTES = 2**22
PART_BYTES = 2**25
ALREADY_THERE = ("PreconditionFailed", "ConditionalRequestConflict", "FileAlreadyExists")
WRONG_CREDENTIALS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")


class _RoleProvider:
    """A link in botocore's chain of credentials, which asks again from 15 minutes before a key expires."""

    METHOD = "ram-role"

    def __init__(self, role: RamRole) -> None:
        self._role = role

    async def load(self) -> Any:
        return AioRefreshableCredentials.create_from_metadata(await self._fetch(), self._fetch, self.METHOD)

    async def _fetch(self) -> dict[str, Any]:
        key = await self._role.key()
        return {"access_key": key.id, "secret_key": key.secret, "token": key.token, "expiry_time": key.expires}


class S3Blobs:
    def __init__(self, url: str, settings: S3Settings, create: bool = True) -> None:
        """Without `create`, a bucket that does not exist is `BadInput`."""
        if "@" in url or "@" in (settings.endpoint or ""):
            raise BadInput("an S3 address must not hold credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        if not (match := URL.fullmatch(url)):
            raise BadInput("the blob store's URL must look like s3://bucket[/prefix]")
        self._bucket = match["bucket"]
        self._prefix = f"{checked(match['prefix'])}/" if match["prefix"] else ""
        self._settings = settings
        self._create = create
        self._name = f"the bucket {self._bucket}" + (f" at {settings.endpoint}" if settings.endpoint else "")

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            with self._diagnosed():
                async with asyncio.timeout(CONNECT_SECONDS):
                    self._client = await stack.enter_async_context(self._new_client())
                    await self._ensure_bucket()
            self._opened = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def put(self, key: str, data: Content) -> None:
        with self._as_outage():
            if len(data) <= PART_BYTES:
                await self._client.put_object(Bucket=self._bucket, Key=self._full(key), Body=data[:])
            else:
                await self._put_in_parts({"Bucket": self._bucket, "Key": self._full(key)}, data)

    async def put_if_absent(self, key: str, data: bytes) -> bool:
        with self._as_outage():
            try:
                await self._client.put_object(Bucket=self._bucket, Key=self._full(key), Body=data, IfNoneMatch="*")
            except ClientError as error:
                if _code(error) not in ALREADY_THERE:
                    raise
                return False
        return True

    async def get(self, key: str) -> bytes | None:
        parts: list[bytes] = []
        return b"".join(parts) if await self._read(key, parts.append) else None

    async def open(self, key: str) -> Spool | None:
        spool = Spool()
        return spool if await self._read(key, spool.write) else None

    async def read(self, key: str, start: int, stop: int) -> bytes | None:
        parts: list[bytes] = []
        return b"".join(parts) if await self._read(key, parts.append, Range=f"bytes={start}-{stop - 1}") else None

    async def download(self, key: str, target: Path) -> bool:
        with target.open("wb") as file:
            if not (found := await self._read(key, file.write)):
                target.unlink()
        return found

    async def delete(self, key: str) -> None:
        with self._as_outage():
            await self._client.delete_object(Bucket=self._bucket, Key=self._full(key))

    async def discard(self, keys: Sequence[str]) -> None:
        """One request for each, since servers disagree on the checksum that a request for many must carry."""
        for start in range(0, len(keys), DELETES_AT_ONCE):
            await asyncio.gather(*map(self.delete, keys[start : start + DELETES_AT_ONCE]))

    async def keys(self, folder: str) -> AsyncIterator[str]:
        listing = self._client.get_paginator("list_objects_v2")
        with self._as_outage():
            async for page in listing.paginate(Bucket=self._bucket, Prefix=f"{self._full(folder)}/"):
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):  # consoles make such objects to stand for folders
                        yield entry["Key"].removeprefix(self._prefix)

    def locate(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._full(key)}"

    async def _put_in_parts(self, place: dict[str, str], data: Content) -> None:
        upload = {**place, "UploadId": (await self._client.create_multipart_upload(**place))["UploadId"]}
        try:
            parts = []
            for number, body in enumerate(chunks(data, PART_BYTES), 1):
                reply = await self._client.upload_part(**upload, PartNumber=number, Body=body)
                parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            await self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(ClientError, BotoCoreError):
                await self._client.abort_multipart_upload(**upload)
            raise

    async def _read(self, key: str, write: Callable[[bytes], object], **options: str) -> bool:
        with self._as_outage(), suppress(self._client.exceptions.NoSuchKey):
            reply = await self._client.get_object(Bucket=self._bucket, Key=self._full(key), **options)
            async with reply["Body"]:
                async for chunk in reply["Body"].iter_chunks(CHUNK_BYTES):
                    if reply["ContentLength"] > CHUNK_BYTES:
                        await asyncio.to_thread(write, chunk)
                    else:
                        write(chunk)
            return True
        return False

    def _full(self, key: str) -> str:
        return self._prefix + checked(key)

    def _new_client(self) -> Any:
        config = AioConfig(
            s3={"addressing_style": self._settings.addressing},
            # OSS refuses the aws-chunked bodies that the default checksums bring.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "total_max_attempts": 3},
            max_pool_connections=64,
        )
        session = get_session()
        if role := RamRole.of_this_machine():
            # After the user's own keys, and before any of Amazon's metadata services.
            session.get_component("credential_provider").insert_before("container-role", _RoleProvider(role))
        if (urlsplit(self._settings.endpoint or "").hostname or "").endswith(".aliyuncs.com"):
            session.register("before-sign.s3.PutObject", _ask_oss_not_to_overwrite)
        return session.create_client(
            "s3", endpoint_url=self._settings.endpoint, region_name=self._settings.region, config=config
        )

    async def _ensure_bucket(self) -> None:
        try:
            # A listing, unlike HEAD, says why it was refused, and needs rights only on our prefix.
            await self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        except self._client.exceptions.NoSuchBucket:
            if not self._create:
                raise BadInput(f"{self._name} does not exist") from None
            region = self._client.meta.region_name
            # AWS wants the region repeated, except its first one. Other servers know theirs.
            elsewhere = self._settings.endpoint is None and region not in (None, "us-east-1", "aws-global")
            placement = {"CreateBucketConfiguration": {"LocationConstraint": region}} if elsewhere else {}
            with suppress(self._client.exceptions.BucketAlreadyOwnedByYou, self._client.exceptions.BucketAlreadyExists):
                await self._client.create_bucket(Bucket=self._bucket, **placement)
            await self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    @contextmanager
    def _diagnosed(self) -> Iterator[None]:
        """At the start, a refusal means that a setting is wrong."""
        try:
            yield
        except ClientError as error:
            if _code(error) in WRONG_CREDENTIALS:
                advice = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
                raise BadInput(f"{self._name} refused the credentials ({_code(error)}): {advice}") from error
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            kind = Outage if status >= 500 or status == 429 else BadInput
            raise kind(f"cannot use {self._name}: {_cause(error)}") from error
        except SSLError as error:
            raise BadInput(f"cannot use {self._name}: {_cause(error)}") from error
        except (ConnectionError, HTTPClientError, TransferError, TimeoutError) as error:
            raise Outage(f"cannot reach {self._name}: {_cause(error)}") from error
        except (BotoCoreError, ValueError) as error:
            raise BadInput(f"cannot use {self._name}: {_cause(error)}") from error

    @contextmanager
    def _as_outage(self) -> Iterator[None]:
        """Later on, even a refusal must hold the work: a quota can be raised, and a key renewed."""
        try:
            yield
        except (ClientError, BotoCoreError, TransferError, TimeoutError) as error:
            if isinstance(error, ClientError) and _code(error) == "KeyTooLongError":
                raise BadInput(f"a key is too long for {self._name}") from error
            raise Outage(f"cannot use {self._name}: {_cause(error)}") from error


def _ask_oss_not_to_overwrite(request: Any, **_: object) -> None:
    """OSS has a header of its own for that."""
    if "If-None-Match" in request.headers:
        del request.headers["If-None-Match"]
        request.headers["x-oss-forbid-overwrite"] = "true"


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or "it does not answer"
