"""A container's files as an image whose settings are those of the image that it came from."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from docker.errors import DockerException

from megaflow.infra.docker_api import ENGINE_ERRORS


@contextmanager
def snapshot(client: Any, container: str, config: dict[str, Any], name: str) -> Iterator[None]:
    """The engine holds it as `name` meanwhile.

    A commit takes on the container's labels, user and entry point, and no option takes them off again. So its layers
    are loaded once more under new settings.
    """
    commit = client.commit(container)["Id"]
    try:
        client.tag(commit, *name.rsplit(":", 1))  # A load that refuses the name would leave its image behind.
        found = client.inspect_image(commit)
        layers = found["RootFS"]["Layers"]
        settings = {key.lower(): found[key] for key in ("Architecture", "Variant", "Os", "Created") if found.get(key)}
        settings |= {"config": config, "rootfs": {"type": "layers", "diff_ids": layers}}
        settings["history"] = [{"created": found["Created"]}] * len(layers)
        if "io.containerd.snapshotter" in str(client.info()["DriverStatus"]):
            _load_whole(client, commit, settings, name)
        else:  # Docker's own store does not look for the files of layers that it has.
            _load(client, settings, name, layers, None)
        yield
    finally:
        for image in (name, commit):
            with suppress(*ENGINE_ERRORS):
                client.remove_image(image, noprune=True)


def _load_whole(client: Any, commit: str, settings: dict[str, Any], name: str) -> None:
    with tempfile.TemporaryFile() as file:
        file.writelines(client.get_image(commit))
        file.seek(0)
        with tarfile.open(fileobj=file) as saved:
            [manifest] = json.load(_content(saved, "manifest.json"))
            _load(client, settings, name, manifest["Layers"], saved)


def _load(client: Any, settings: dict[str, Any], name: str, layers: list[str], saved: tarfile.TarFile | None) -> None:
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": layers}]
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for path, content in {"config.json": settings, "manifest.json": manifest}.items():
                data, member = json.dumps(content).encode(), tarfile.TarInfo(path)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
            if saved:
                for layer in dict.fromkeys(layers):
                    tar.addfile(saved.getmember(layer), _content(saved, layer))
        file.seek(0)
        for entry in client.load_image(file):
            if "error" in entry:
                raise DockerException(entry["error"])


def _content(tar: tarfile.TarFile, path: str) -> IO[bytes]:
    content = tar.extractfile(path)
    assert content
    return content
