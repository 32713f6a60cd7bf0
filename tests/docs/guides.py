"""Follows a page as a reader does: saves its files, types its commands, and compares what they print with the page.

A code block is a file if the text before it ends in "`PATH`:". In a `console` block, "$ " starts a command.
"""

import os
import re
import sys
from pathlib import Path

from tests.services.cli import NOT_INHERITED, Process, wait_until

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(?:`(?P<path>[^`\n]+)`:\n\n)?^```(?P<language>\w+)\n(?P<text>.*?)^```$", re.DOTALL | re.MULTILINE)
UNDERLINING = re.compile(r"^[ |]+[~^]+\n", re.MULTILINE)
"""In a traceback. It depends on the version of the sandbox's Python."""


class Reader:
    def __init__(self, megaflow, **variables):
        self.megaflow = megaflow
        self.exports = []
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "COLUMNS": "100",
            "MEGAFLOW_HOME": str(megaflow.home),
            "MEGAFLOW_SANDBOX": "local",
            "MEGAFLOW_LOG_FORMAT": "json",
            **variables,
        }

    def follow(self, path):
        """With UPDATE_GUIDES=1, the page is given the output in place of being compared with it."""
        page = path.read_text()
        seen = BLOCK.sub(self._follow_block, page)
        assert self.megaflow._processes, "the page has no commands"
        if os.environ.get("UPDATE_GUIDES"):
            path.write_text(seen)
        else:
            assert UNDERLINING.sub("", seen) == UNDERLINING.sub("", page)

    def _follow_block(self, block):
        if block["language"] == "console":
            commands = re.findall(r"^\$ (.*)", block["text"], re.MULTILINE)
            return block[0].replace(block["text"], "".join(f"$ {line}\n{self._type(line)}" for line in commands))
        if not block["path"]:
            return block[0]
        file = self.megaflow.folder / block["path"]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(block["text"])
        return block[0]

    def _type(self, line):
        if line.startswith("export "):
            self.exports.append(line)
            return ""
        if line.endswith(" &"):
            worker = self._start(f"exec {line.removesuffix(' &')}")
            wait_until(lambda: '"event": "up"' in worker.err or worker.poll() is not None)
            assert worker.poll() is None, worker.err
            return ""
        process = self._start(line).finished()
        assert process.returncode == 0, f"{line}\n{process.out}{process.err}"
        output = process.out.replace(str(self.megaflow.home), "~/.megaflow").replace(f"{self.megaflow.folder}/", "")
        return "".join(f"{text.rstrip()}\n" for text in output.splitlines())

    def _start(self, line):
        processes, folder = self.megaflow._processes, self.megaflow.folder
        command = ["bash", "-o", "pipefail", "-c", "\n".join([*self.exports, line])]
        processes.append(Process(command, folder / "output" / str(len(processes)), cwd=folder, env=self.variables))
        return processes[-1]
