"""A user's own agent, which runs one command. Where its task says TWICE, it then starts a second conversation."""

import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen


def ask(text):
    tool = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}
    body = {"model": os.environ["MEGAFLOW_MODEL"], "messages": [{"role": "user", "content": text}], "tools": [tool]}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    with urlopen(
        Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json.dumps(body).encode(), headers)
    ) as it:
        return json.load(it)["choices"][0]["message"]


task = Path(os.environ["MEGAFLOW_INSTRUCTION_FILE"]).read_text()
subprocess.run(["bash", "-c", json.loads(ask(task)["tool_calls"][0]["function"]["arguments"])["command"]])
if "TWICE" in task:
    ask("Sum it up.")
