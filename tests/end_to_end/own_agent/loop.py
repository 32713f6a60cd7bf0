"""A user's own agent: a loop over OpenAI's API with one tool, in the standard library alone."""

import argparse
import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

TOOL = {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}

parser = argparse.ArgumentParser()
parser.add_argument("--forgetful", action="store_true", help="Keep only the tool calls of each reply.")
parser.add_argument("--second-call-timeout", type=float)
options = parser.parse_args()


def ask(messages):
    body = {"model": os.environ["MEGAFLOW_MODEL"], "messages": messages}
    body["tools"] = [{"type": "function", "function": TOOL}]
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    request = Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json.dumps(body).encode(), headers)
    is_second = sum(message["role"] == "assistant" for message in messages) == 1
    with urlopen(request, timeout=options.second_call_timeout if is_second else None) as it:
        return json.load(it)["choices"][0]["message"]


messages = [{"role": "user", "content": Path(os.environ["MEGAFLOW_INSTRUCTION_FILE"]).read_text()}]
while calls := (reply := ask(messages)).get("tool_calls"):
    messages.append({"role": "assistant", "tool_calls": calls} if options.forgetful else reply)
    for call in calls:
        command = json.loads(call["function"]["arguments"])["command"]
        done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": done.stdout + done.stderr})
