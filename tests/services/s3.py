"""SeaweedFS on loopback: a real S3 server that checks credentials."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.services import CACHE, free_port, installing, needed, unavailable
from tests.services.process import Server

VERSION = "4.18"
PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3Server:
    def __init__(self, folder):
        needed("s3")
        self._folder = Path(folder).absolute()
        self._ports = {name: free_port() for name in PORTS}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": "megaflow",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            # No client of this server may find the user's own credentials.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_CONFIG_FILE": os.devnull,
        }

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._server = Server(self._command(), self._folder / "weed.log", cwd=self._folder)
        try:
            self._server.wait_for_port(self._ports["s3.port"])
            self._server.wait_until(self._warm_up, (BotoCoreError, ClientError))
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._server.kill()
        for port in self._ports.values():
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def _command(self):
        keys = {
            "accessKey": self.environment["AWS_ACCESS_KEY_ID"],
            "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"],
        }
        users = self._folder / "users.json"
        users.write_text(json.dumps({"identities": [{"name": "tests", "credentials": [keys], "actions": ["Admin"]}]}))
        return [
            _weed(),
            "server",
            "-s3",
            f"-s3.config={users}",
            f"-dir={self._folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",  # or it waits for an election
            "-master.volumeSizeLimitMB=64",
            "-volume.max=500",  # each bucket takes several
            "-volume.minFreeSpace=100MiB",
            "-s3.port.iceberg=0",
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]

    def _warm_up(self):
        """It answers before it can store anything."""
        client = botocore.session.Session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=self.environment["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=self.environment["AWS_SECRET_ACCESS_KEY"],
            config=Config(retries={"total_max_attempts": 1}, defaults_mode="legacy"),
        )
        if not client.list_buckets()["Buckets"]:
            client.create_bucket(Bucket="megaflow")
        for key in ("first", "second"):
            client.put_object(Bucket="megaflow", Key=f"warm-up/{key}", Body=b"warm")


@installing("conda")
def _weed():
    home = CACHE / f"seaweedfs-{VERSION}"
    if weed := shutil.which("weed") or shutil.which("weed", path=home / "bin"):
        return weed
    if not shutil.which("micromamba"):
        unavailable("S3 needs SeaweedFS: put weed on PATH, or micromamba to install it")

    install = [
        "micromamba",
        "create",
        "--yes",
        "--quiet",
        "--prefix",
        home,
        "-c",
        "conda-forge",
        f"seaweedfs={VERSION}",
    ]
    done = subprocess.run(install, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        unavailable(f"SeaweedFS could not be installed: {done.stdout[-1000:]}")
    return home / "bin" / "weed"


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """Its bucket `megaflow` is ready for use."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server
