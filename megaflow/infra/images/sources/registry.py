"""Reads images from registries and writes them there, with skopeo."""

import asyncio
import base64
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from megaflow.infra.images.logins import Login
from megaflow.infra.images.names import HUB, registry_of, repository_of
from megaflow.infra.images.retries import TransferFailed
from megaflow.infra.images.sources.archive import Archive, Span, record_of
from megaflow.infra.images.store.record import Record

NO_SKOPEO = "skopeo is not installed, so local sandboxes get no image from a registry, and push none"

_POLICIES = ("/etc/containers/policy.json", "~/.config/containers/policy.json")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Described(NamedTuple):
    record: Record
    blobs: list[str]
    """The digests of its layers as the registry holds them."""


class Registry:
    """One try at one image. Each method raises `TransferFailed`."""

    def __init__(self, name: str, logins: list[Login]) -> None:
        self._name, self._logins, self._host = name, logins, registry_of(name)
        self._repository = f"docker://{HUB + '/' if self._host == HUB else ''}{repository_of(name)}"

    async def describe(self, called: str) -> Described:
        """`called` is the task's name for it, which a mirror's may not be."""
        digest = self._name.partition("@")[2]
        wanted = f"{self._repository}@{digest}" if digest else f"docker://{self._name}"
        found = json.loads(await self._skopeo("inspect", "--no-tags", self._tls(), wanted))
        config = await self._skopeo(
            "inspect", "--raw", "--config", self._tls(), f"{self._repository}@{found['Digest']}"
        )
        record = record_of(config, "registry", called if "@" in called else f"{called}@{found['Digest']}")
        if len(blobs := found["Layers"] or []) != len(record.layers) or not all(map(_DIGEST.fullmatch, blobs)):
            raise TransferFailed("its manifest and its settings list different layers")
        return Described(record, blobs)

    async def download(self, image: Described, layers: Collection[str], folder: Path) -> dict[str, Span]:
        """Those layers alone: skopeo skips a blob for which the folder has a file."""
        blobs = dict(zip(image.blobs, image.record.layers, strict=True))
        (folder / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        for blob in (blob for blob, layer in blobs.items() if layer not in layers):
            (folder / "blobs" / blob.replace(":", "/")).write_bytes(b"had")
        source = f"{self._repository}@{image.record.name.partition('@')[2]}"
        options = ["--remove-signatures", "--dest-oci-accept-uncompressed-layers", self._tls("src-")]
        await self._skopeo("copy", "--quiet", *options, source, "oci:.:image", folder=folder)
        archive = Archive(folder)
        return archive.spans(archive.images()[0], image.record)

    async def push(self, folder: Path) -> str:
        """The image that `write_image` wrote there. Return its digest."""
        options = ["--digestfile=digest", self._tls("dest-")]
        await self._skopeo("copy", "--quiet", *options, "dir:.", f"docker://{self._name}", folder=folder)
        return (folder / "digest").read_text().strip()

    def _tls(self, side: str = "") -> str:
        """As for Docker, a registry on loopback may speak plain HTTP. Elsewhere, registries.conf decides."""
        host = re.sub(r":\d+$", "", self._host)
        with suppress(ValueError):
            if host == "localhost" or ip_address(host).is_loopback:
                return f"--{side}tls-verify=false"
        return ""

    async def _skopeo(self, command: str, *arguments: str, folder: Path | None = None) -> bytes:
        if not (program := shutil.which("skopeo")):
            raise TransferFailed(NO_SKOPEO)
        has_policy = any(os.access(os.path.expanduser(path), os.R_OK) for path in _POLICIES)  # noqa: PTH111
        login = await asyncio.to_thread(self._login)
        with tempfile.TemporaryFile("w") as file:
            json.dump({"auths": {self._host: login} if login else {}}, file)
            file.flush()
            words = [program, *["--insecure-policy"] * (not has_policy), command, f"--authfile=/dev/fd/{file.fileno()}"]
            process = await asyncio.create_subprocess_exec(
                *words,
                *filter(None, arguments),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[file.fileno()],
                cwd=folder,
            )
        try:
            output, errors = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise TransferFailed(_complaint(errors.decode(errors="replace"), login))
        return output

    def _login(self) -> dict[str, str]:
        """From the settings, or else Docker's own, credential helpers included."""
        if self._logins:
            return _entry(self._logins[0].username, self._logins[0].password)
        from docker.auth import load_config
        from docker.errors import DockerException

        try:
            found = {key.lower(): it for key, it in (load_config().resolve_authconfig(self._host) or {}).items()}
        except DockerException as error:
            raise TransferFailed(f"Docker's login for {self._host} cannot be read: {error}") from None
        if token := found.get("identitytoken"):
            return _entry("<token>", "") | {"identitytoken": token}
        return _entry(found["username"], found["password"]) if found.get("username") else {}


def _entry(username: str, password: str) -> dict[str, str]:
    return {"auth": base64.b64encode(f"{username}:{password}".encode()).decode()}


def _complaint(errors: str, login: dict[str, str]) -> str:
    """A registry may repeat what it was sent."""
    found = re.search(r'level=fatal msg="(.*)"', errors)
    text = found[1].replace('\\"', '"').replace("\\n", " ") if found else errors
    password = base64.b64decode(login.get("auth", "")).decode().partition(":")[2]
    for secret in filter(None, [*login.values(), password]):
        text = text.replace(secret, "***")
    return text.strip() or "skopeo failed"
