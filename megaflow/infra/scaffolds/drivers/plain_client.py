# mypy: ignore-errors
"""Runs in the sandbox: stands in for LiteLLM, which takes seconds to import, where a config asks little of it.

It has the names that mini-swe-agent uses, and treats a reply as LiteLLM does.
"""

import json
import re
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

MODEL_CLASSES = {"litellm", "litellm_textbased"}
MODEL_NAMES = {"openai/policy", "openai/claude"}
OPTIONS = {
    *("api_base", "api_key", "timeout", "drop_params", "parallel_tool_calls"),
    *("temperature", "top_p", "max_tokens", "seed", "presence_penalty", "frequency_penalty"),
}
THOUGHT = re.compile(r"<(?:think|thinking|budget:thinking)>(.*?)</(?:think|thinking|budget:thinking)>(.*)", re.DOTALL)


class Refused(Exception):
    """Asking again would not help."""

    message = ""


exceptions = SimpleNamespace(
    UnsupportedParamsError=Refused,
    NotFoundError=Refused,
    PermissionDeniedError=Refused,
    ContextWindowExceededError=Refused,
    AuthenticationError=Refused,
)
cost_calculator = SimpleNamespace(completion_cost=lambda *_, **__: 0.0)  # LiteLLM has no price for those names either.


class Fields(dict):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self.get(name)

    def model_dump(self, **_):
        return dict(self)


def can_serve(model, variables):
    """`model` is that section of the config."""
    return (
        (model.get("model_class") or "litellm") in MODEL_CLASSES
        and model["model_name"] in MODEL_NAMES
        and model["model_kwargs"].keys() <= OPTIONS
        and not (model.get("litellm_model_registry") or model.get("multimodal_regex"))
        and not any(name.startswith("LITELLM_") for name in variables)
    )


def completion(*, model, api_base, api_key, timeout, drop_params=None, **options):
    address = urlsplit(api_base)
    body = {"model": model.partition("/")[2]} | {name: value for name, value in options.items() if value is not None}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    connection = HTTPConnection(address.netloc, timeout=timeout)
    try:
        connection.request("POST", f"{address.path}/chat/completions", json.dumps(body).encode(), headers)
        answer = connection.getresponse()
        text = answer.read().decode()
    finally:
        connection.close()
    if answer.status != 200:
        raise (Refused if answer.status in (401, 403, 404) else OSError)(f"HTTP {answer.status}: {text}")

    response = json.loads(text, object_hook=Fields)
    response.choices[0]["message"] = _as_sent_back(response.choices[0].message)
    return response


def _as_sent_back(message):
    content, reasoning = message.content, message.get("reasoning_content", message.reasoning)
    if reasoning is None and (thought := THOUGHT.match(content or "")):
        reasoning, content = thought.groups()
    return Fields(
        role="assistant",
        content=content,
        reasoning_content=reasoning,
        thinking_blocks=message.thinking_blocks,
        tool_calls=[part for call in message.tool_calls or [] for part in _unbundled(call)] or None,
    )


def _unbundled(call):
    """Some of OpenAI's models wrap several calls in one."""
    if call.function.name != "multi_tool_use.parallel":
        return [call]
    try:
        uses = [(it["recipient_name"], it["parameters"]) for it in json.loads(call.function.arguments)["tool_uses"]]
        functions = [Fields(name=name.removeprefix("functions."), arguments=json.dumps(given)) for name, given in uses]
    except (ValueError, LookupError, TypeError, AttributeError):
        return [call]
    return [Fields(id=f"{call.id}_{place}", type="function", function=it) for place, it in enumerate(functions)]
