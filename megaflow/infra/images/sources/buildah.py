"""Builds a Dockerfile with buildah.

A Dockerfile is untrusted, and buildah does much on its word. So all of buildah runs in bubblewrap, as the namespace's
root, with the machine's programs, one folder, and a network of its own behind the sandboxes' firewall. It has no
more rights there than a sandbox's root, and mounts in a user namespace of its own.
"""

import asyncio
import os
import re
import shlex
import socket
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from pathlib import Path
from shutil import which

from megaflow.infra.images import base_images
from megaflow.infra.images.retries import LOG_CHARACTERS, with_log
from megaflow.infra.images.sources.archive import Archive, Span, chosen, record_of
from megaflow.infra.images.store import confine, layout
from megaflow.infra.images.store.host import HostStore
from megaflow.infra.images.store.image_folder import write_image
from megaflow.infra.images.store.manifest import short_name
from megaflow.infra.images.store.record import Record
from megaflow.infra.namespace.client import Descriptor
from megaflow.infra.namespace.ids import map_text
from megaflow.infra.sandboxes import ImageUnavailable, SandboxLost, slirp
from megaflow.infra.sandboxes.bubblewrap import AS_ROOT, FIRST_PID, file_of, machine_files
from megaflow.infra.sandboxes.cgroups import Cgroup, Cgroups
from megaflow.infra.sandboxes.firewall import Firewall
from megaflow.infra.sandboxes.seccomp import only_root_filter
from megaflow.infra.spool import Content, chunks
from megaflow.schemas.errors import BadInput
from megaflow.schemas.text import ESCAPES

NO_BUILDAH = "buildah is not installed, so local sandboxes build no Dockerfile"

_POLICY = '{"default": [{"type": "insecureAcceptAnything"}]}'
_START = """
set -e
mkdir -p /work/context /work/built/blobs/sha256 /etc/containers
cp /work/etc/{passwd,hosts,resolv.conf} /etc; cp /work/etc/policy.json /etc/containers
tar -xf - --no-same-owner -C /work/context
exec 3>&1
coproc { exec unshare --user --keep-caps bash -c 'echo; read -r; exec bwrap "$@" < /dev/null >&3 2>&3 3>&-' - \\
    --cap-add ALL --dev-bind / / --dev /dev --perms 1777 --tmpfs /dev/shm bash -e /work/etc/script; }
nested=$COPROC_PID
read -r <&"${COPROC[0]}"
for map in uid_map gid_map; do cat /work/etc/$map > /proc/$nested/$map; done
echo >&"${COPROC[1]}"
wait $nested
"""
"""Buildah remounts /dev, which it may do only with one that was mounted in its own user namespace."""
_SCRIPT = """
buildah() {{ command buildah --root /work/storage --runroot /work/run --storage-driver overlay "$@"; }}
{bases}
shopt -s nullglob
for note in /work/storage/overlay/*/diff/tree-*; do
    rm -r ${{note%/*}}; ln -s /trees/${{note##*/diff/tree-}} ${{note%/*}}
done
buildah bud --isolation chroot --format docker --pull-never --identity-label=false {options} \\
    --tag localhost/megaflow-built --file /work/etc/Dockerfile /work/context
buildah push --quiet --disable-compression localhost/megaflow-built oci:/work/built:image
"""
"""The host's trees take the place of the stand-ins, so that no base is copied."""
_BASE = """
buildah tag "$(buildah pull --quiet dir:/work/base{number})" {name}
for blob in {blobs}; do : > /work/built/blobs/sha256/$blob; done
"""
"""Its layers are stand-ins, each with an empty file named for a tree. A blob that has a file is not written."""


class Build:
    """One, in a folder that belongs to the namespace."""

    def __init__(self, host: HostStore, firewall: Firewall, memory_mb: int, folder: Path) -> None:
        self.log = ""
        self._host, self._folder, self._firewall, self._memory_mb = host, folder, firewall, memory_mb
        self._cgroups = Cgroups.find()
        self._no_network: str | None = None
        self._originals: dict[str, str] = {}
        """The digests of the bases' layers, by those that buildah knows them by."""

    async def run(
        self, context: Content, bases: Mapping[str, Record], timeout: float
    ) -> tuple[Record, dict[str, Span]]:
        """The caller holds the bases' leases. Return the image, and where its new layers are."""
        try:
            async with asyncio.timeout(timeout):
                await self._prepare(context, bases)
                status = await self._confined(context)
        except TimeoutError:
            raise self._failure(f"not done in {timeout:g} s") from None
        if status:
            errors = re.findall(r"(?mi)^(?:error|bwrap)\b.*", self.log)
            raise self._failure(errors[-1].removeprefix("Error: ")[:500] if errors else f"buildah ended with {status}")
        record, spans = await asyncio.to_thread(self._result)
        layers = [self._originals.get(layer, layer) for layer in record.layers]
        fingerprints = {name: base.fingerprint for name, base in bases.items()}
        return record.model_copy(update={"layers": layers, "bases": fingerprints}), spans

    def _failure(self, cause: str) -> ImageUnavailable:
        if not self._host.namespace.ids.has_range:
            cause += " (root was its only user, since this user has no range in /etc/subuid)"
        if self._no_network:
            cause += f" (it had no network: {self._no_network})"
        return with_log(ImageUnavailable(f"cannot build the task's Dockerfile: {cause}"), self.log)

    async def _prepare(self, context: Content, bases: Mapping[str, Record]) -> None:
        if (dockerfile := await asyncio.to_thread(base_images.dockerfile_in, context)) is None:
            raise BadInput("its context has no Dockerfile")
        if len(dockerfile.encode(errors="surrogateescape")) >= base_images.MAX_DOCKERFILE_BYTES - 3:
            raise BadInput("its Dockerfile is 1 MB or larger")
        imports = []
        for number, (name, base) in enumerate(bases.items()):
            layers = list(dict.fromkeys(reversed(base.layers)))[::-1]
            writers = [partial(_write_stand_in, layer) for layer in layers]
            stand_ins = await write_image(
                self._host.namespace.own(self._folder / f"base{number}"), base.config, writers
            )
            self._originals.update(zip(stand_ins, layers, strict=True))
            blobs = " ".join(layer.removeprefix("sha256:") for layer in stand_ins)
            imports.append(_BASE.format(number=number, name=shlex.quote(_without_digests(name)), blobs=blobs))

        files = {"Dockerfile": _with_bases_renamed(dockerfile), "policy.json": _POLICY}
        files |= {"passwd": "root:x:0:0::/root:/bin/sh\n", "hosts": "127.0.0.1 localhost\n"}
        files["resolv.conf"] = slirp.resolv_conf()
        ids = self._host.namespace.ids.nested()
        files |= {"uid_map": map_text(ids.users), "gid_map": map_text(ids.groups)}
        options = [] if "memory" in self._cgroups.parents else [f"--ulimit data={self._memory_mb * 2**20}"]
        if not ids.has_range:  # Apt downloads as a user of its own.
            files["apt"] = 'APT::Sandbox::User "root";\n'
            options.append("--volume /work/etc/apt:/etc/apt/apt.conf.d/00megaflow")
        files["script"] = _SCRIPT.format(options=" ".join(options), bases="".join(imports))
        for name, text in files.items():
            (path := self._host.namespace.own(self._folder / "etc") / name).write_text(text, errors="surrogateescape")
            path.chmod(0o644)

    async def _confined(self, context: Content) -> int:
        async with AsyncExitStack() as stack:
            tar = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            await asyncio.to_thread(tar.writelines, chunks(context))
            tar.seek(0)
            cgroup = Cgroup(self._cgroups)
            stack.push_async_callback(asyncio.to_thread, cgroup.remove, 5)
            cgroup.create(self._memory_mb, os.cpu_count() or 1)
            entrances = [Descriptor(stack.enter_context(it.open("wb")).fileno()) for it in cgroup.entrances]
            output, info, block = (stack.enter_context(closing(_Line())) for _ in range(3))
            passed = {"--info-fd": info.far, "--block-fd": block.far}
            if not self._host.namespace.ids.has_range:
                code = stack.enter_context(file_of(only_root_filter(os.uname().machine)))
                passed["--seccomp"] = Descriptor(code.fileno())
            layers = list(self._originals.values())
            command, ends = _command(self._folder.name, layers), (Descriptor(tar.fileno()), output.far)
            arguments = self._host.lowerdir(layers), command, passed, ends, entrances

            running = asyncio.create_task(self._host.call(confine.run, *arguments))
            running.add_done_callback(output.end)
            running.add_done_callback(info.end)
            stack.push_async_callback(asyncio.wait, [running])
            stack.callback(running.cancel)
            await self._connect(info, stack)
            block.near.send(b"go")
            while data := await output.read():
                self.log = (self.log + ESCAPES.sub("", data.decode(errors="replace")))[-LOG_CHARACTERS:]
            if (status := await running) and cgroup.has_run_out_of_memory:
                raise self._failure(f"it needs more than images.build_memory_mb, which is {self._memory_mb}")
            return status

    async def _connect(self, info: "_Line", stack: AsyncExitStack) -> None:
        """Bubblewrap names its first process, and waits."""
        said = b""
        while not (first := FIRST_PID.search(said)):
            if not (data := await info.read()):
                return
            said += data
        if missing := slirp.missing_programs(self._firewall):
            self._no_network = f"{' and '.join(missing)} must be installed"
            return
        network = slirp.Slirp()
        stack.push_async_callback(network.close)
        try:
            await network.connect(int(first[1]), self._firewall, when_ended=lambda: None)
        except SandboxLost as error:
            self._no_network = str(error)

    def _result(self) -> tuple[Record, dict[str, Span]]:
        if (self._folder / "built").is_symlink():
            raise BadInput("its build has tampered with the result")
        archive = Archive(self._folder / "built")
        image = chosen(archive.images(), None)
        record = record_of(image.config, "build")
        return record, {layer: it for layer, it in archive.spans(image, record).items() if layer not in self._originals}


class _Line:
    """A stream between this process and bubblewrap."""

    def __init__(self) -> None:
        self.near, self._far = socket.socketpair()
        self.near.setblocking(False)
        self.far = Descriptor(self._far.fileno())

    async def read(self) -> bytes:
        return await asyncio.get_running_loop().sock_recv(self.near, 2**16)

    def end(self, _: object) -> None:
        with suppress(OSError):
            self._far.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.near.close()
        self._far.close()


async def _write_stand_in(layer: str, target: int) -> None:
    os.write(target, tarfile.TarInfo(f"tree-{short_name(layer)}").tobuf() + bytes(2 * tarfile.BLOCKSIZE))


def _command(draft: str, layers: list[str]) -> list[str]:
    trees = [(f"{confine.STORE}/{layout.TREES}/{it}", f"/trees/{it}") for it in map(short_name, layers)]
    programs = _program("bwrap", "bubblewrap is not installed"), _program("buildah", NO_BUILDAH)
    folders = dict.fromkeys(
        str(path.parents[1] / it) for path in programs for it in ("bin", "lib")
    )  # As conda has them.
    return [
        *(str(programs[0]), "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--hostname", "build"),
        *("--die-with-parent", "--new-session", "--chdir", "/", *AS_ROOT, *machine_files()),
        *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/sys", "--dir", "/run", "--dir", "/tmp", "--dir", "/root"),
        *(word for folder in folders for word in ("--ro-bind-try", folder, folder)),
        *(word for tree in trees for word in ("--ro-bind", *tree)),
        *("--bind", f"{confine.STORE}/{layout.DRAFTS}/{draft}", "/work", "--symlink", "/work", "/var/tmp"),
        *("--setenv", "HOME", "/root"),
        *("--setenv", "PATH", ":".join([*(str(path.parent) for path in programs), "/usr/bin", "/bin"])),
        *("/bin/bash", "-c", f"set -o pipefail; ({_START}) 2>&1 | cat"),
    ]


def _program(name: str, if_missing: str) -> Path:
    if not (path := which(name)):
        raise BadInput(if_missing)
    return Path(path).resolve()


def _without_digests(text: str) -> str:
    """Buildah cannot give an image a name with a digest."""
    return text.replace("@sha256:", "-sha256-")


def _with_bases_renamed(dockerfile: str) -> str:
    return re.sub(r"(?mi)^[ \t]*(FROM|ARG|COPY)\s(.*\\\s*\n)*.*", lambda line: _without_digests(line[0]), dockerfile)
