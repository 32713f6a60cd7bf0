"""Hugging Face names, through the real client library and a mock of the Hub on loopback."""

import io
import json
import os
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from subprocess import PIPE, Popen
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from tests.tasksets.instances import INSTANCE

SHA = "a" * 40


def content(path, name):
    row = INSTANCE | {"instance_id": name}
    if not path.endswith(".parquet"):
        return json.dumps(row).encode()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file := io.BytesIO())
    return file.getvalue()


CONFIGS = [
    {
        "config_name": "default",
        "data_files": [{"split": "dev", "path": "data/dev-*"}, {"split": "test", "path": ["data/test-*"]}],
    },
    {"config_name": "more", "data_files": "more/**/*.jsonl"},
]
SETS = {
    "we/carded": {
        "data/dev-0.parquet": "dev",
        "data/test-0.parquet": "first",
        "data/test-1.parquet": "second",
        "more/go/rows.jsonl": "go",
        "more/rows.jsonl": "plain",
    },
    "we/sharded": {"data/lite-00000-of-00001.parquet": "lite", "data/full-00000-of-00001.parquet": "full"},
    "we/loose": {"rows.jsonl": "loose", "dataset_infos.json": "no", "README.md": "no"},
    "we/broken": {"rows.jsonl": ""},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = unquote(urlsplit(self.path).path)
        is_api, repo, verb, revision, path = re.fullmatch(
            r"(/api)?/datasets/(\w+/\w+)(?:/([\w-]+)/(\w+))?(?:/(.*))?", url
        ).groups()
        if repo not in SETS or revision not in (None, SHA, "v1"):
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if repo in SETS else "RepoNotFound"})
        files = {path: content(path, name) for path, name in SETS[repo].items()}
        if not is_api:
            self.server.downloads.append(path)
            start, end = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(files[path])}")))
            return self.answer(206 if "Range" in self.headers else 200, files[path][start : end + 1])
        entries = [{"type": "file", "path": name, "size": len(data), "oid": SHA} for name, data in files.items()]
        info = {"id": repo, "sha": SHA, "siblings": [{"rfilename": name} for name in files]}
        info |= {"cardData": {"configs": CONFIGS}} if repo == "we/carded" else {}
        asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", ())
        answers = {"tree": entries, "paths-info": [entry for entry in entries if entry["path"] in asked]}
        return self.answer(200, json.dumps(answers.get(verb, info)).encode())

    do_POST = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


# The library reads HF_ENDPOINT as it is imported, so it gets a process of its own.
LOADER = """
import json, sys
from megaflow.tasksets import load
from megaflow.schemas.errors import BadInput
for line in sys.stdin:
    source, slice = json.loads(line)
    try:
        print(*(loaded.task.name for loaded in load([source], slice=slice)), flush=True)
    except BadInput as error:
        print(error, flush=True)
"""


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads, server.folder = [], tmp_path_factory.mktemp("hub")
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(server.folder / "home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def told(hub):
    """The names of a source's tasks, or why it is refused."""
    options = {"cwd": hub.folder, "env": os.environ | hub.variables, "stdin": PIPE, "stdout": PIPE, "text": True}
    with Popen([sys.executable, "-c", LOADER], **options) as loader:

        def tell(source, slice=None):
            print(json.dumps([source, slice]), file=loader.stdin, flush=True)
            return loader.stdout.readline().strip()

        yield tell


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("hf:we/carded", "first second"),
        ("hf://datasets/we/carded@v1:dev", "dev"),
        ("hf:we/carded:more:train", "go plain"),
        ("hf:we/carded/more/go", "go"),
        ("hf:we/carded/data/*-0.parquet", "dev first"),
        ("hf:we/sharded:lite", "lite"),
        ("hf:we/loose", "loose"),
    ],
)
def test_a_name_gives_the_rows_of_its_split(told, source, expected):
    assert told(source) == expected


def test_files_past_the_slice_are_not_fetched(hub, told):
    hub.downloads.clear()

    assert told("hf:we/carded", ":1") == "first"
    assert set(hub.downloads) == {"data/test-0.parquet"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf:we/carded:train", "name a split, one of dev, test"),
        ("hf:we/sharded", "name a split, one of full, lite"),
        ("hf:we/carded:less:test", "name a config, one of default, more"),
        ("hf:we/carded/rust", "names no Parquet or JSON file"),
        ("hf:we/carded@v2", "Revision Not Found"),
        ("hf:we/broken", "hf:we/broken/rows.jsonl:1: instance_id: must not be empty"),
        ("hf:carded", "write hf:OWNER/NAME"),
        ("hf:we/lost", "hf:we/lost: cannot be read from Hugging Face"),
    ],
)
def test_a_wrong_name_is_told_what_there_is(told, source, cause):
    assert cause in told(source)


def test_a_mistyped_path_is_not_sent_to_the_hub(told):
    assert told("we/carded") == "we/carded: no such file or folder; for a Hugging Face data set, write hf:we/carded"
    assert told("other/rows.jsonl") == "other/rows.jsonl: no such file or folder"


def test_the_command_line_reads_from_hf_endpoint(megaflow, hub):
    megaflow.variables |= hub.variables

    assert "the task 'dev' cannot run here" in megaflow("run", "hf:we/carded:dev", "--agent", "nop").err
