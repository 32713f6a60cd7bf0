"""One model's tokenizer and chat template. Every method blocks, and is safe to call from several threads."""

import inspect
import secrets
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any, Self

from megaflow.infra.templates.messages import RESULT, Message, plain_message, plain_tool, spell_out_tools
from megaflow.infra.templates.replies import Tools, read_reply
from megaflow.infra.templates.vocabulary import Vocabulary
from megaflow.schemas.errors import BadInput, MegaFlowError, to_install
from megaflow.schemas.models import Context, Prompt, Reply
from megaflow.schemas.settings import ToolFormat

SIGNS: dict[ToolFormat, str] = {"glm": "<arg_key>", "qwen3-coder": "<parameter=", "hermes": '"arguments"'}
"""What each format writes inside `<tool_call>`."""


class Template:
    def __init__(self, tokenizer: Any, tool_format: ToolFormat | None = None) -> None:
        """It takes the tokenizer for its own, and changes it."""
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer, f"{tokenizer.chat_template}{RESULT}")
        self.end_id: int | None = tokenizer.eos_token_id
        self._tokenizer = tokenizer
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}

        self._apply([{"role": "user", "content": "Hello"}], [], {})
        written = self._try_tools()
        self._knows_tools = written is not None
        self.tool_format = tool_format or ("hermes" if written is None else _format_of(written))

    @classmethod
    def load(cls, source: str, chat_template: Path | None = None, tool_format: ToolFormat | None = None) -> Self:
        try:
            import jinja2  # noqa: F401
            from transformers import AutoTokenizer
        except ImportError:
            raise BadInput(f"token-in mode needs a tokenizer: {to_install('tokens')}") from None

        try:
            text = chat_template.read_text(encoding="utf-8") if chat_template else None
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            tokenizer.chat_template = tokenizer.chat_template if text is None else text
            if not tokenizer.chat_template:
                raise BadInput("it has no chat template, so give one as a file")
            return cls(tokenizer, tool_format)
        except Exception as error:
            raise BadInput(f"cannot load the tokenizer and chat template of {source}: {cause_of(error)}") from error

    def encode(self, prompt: Prompt, variables: Mapping[str, Any]) -> list[int]:
        """The whole prompt, up to where the model goes on."""
        return self.vocabulary.encode(self._render(prompt.messages, prompt.tools, variables))

    def extend(self, prompt: Prompt, context: Context, variables: Mapping[str, Any]) -> list[int]:
        """What follows `context.ids`: the end of that turn, the newer messages and a generation prompt."""
        if context.messages > len(prompt.messages):
            raise BadInput("the context stands for more messages than the prompt has")

        # Two short turns stand in for the history, so it does not matter what the template would do to the real one.
        mark = secrets.token_hex(16)
        history = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": mark}]
        text = self._render(history + prompt.messages[context.messages :], prompt.tools, variables)
        if mark not in text:
            raise BadInput("the chat template leaves earlier replies out, so token-in mode cannot use it")

        ids = self.vocabulary.encode(text.rpartition(mark)[2])
        return ids[self._already_sampled(ids, context.ids[-1]) :]

    def parse(self, prompt_ids: list[int], output_ids: list[int], tools: Tools, stop: Sequence[str] = ()) -> Reply:
        """The reply's text, reasoning and tool calls, up to the first of `stop`."""
        is_thinking = self.vocabulary.decode(prompt_ids[-8:], keep_controls=True).rstrip().endswith("<think>")
        return read_reply(self.text_of(output_ids, stop), is_thinking, tools, self.tool_format or "hermes")

    def text_of(self, ids: list[int], stop: Sequence[str] = ()) -> str:
        text = self.vocabulary.decode(ids)
        return text[: min((text.index(string) for string in stop if string and string in text), default=None)]

    def _already_sampled(self, ids: list[int], last: int) -> int:
        """How many of `ids` the reply has supplied, by ending on the token that the template ends its turn with."""
        end = next((place for place, number in enumerate(ids) if number in self.vocabulary.controls), None)
        if end is None or ids[end] != last or self.vocabulary.decode(ids[:end]).strip():
            return 0
        return end + 1

    def _render(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        if reserved := self._reserved & variables.keys():
            raise BadInput(f"a chat template's variables must not set {', '.join(sorted(reserved))}")
        if tools and not self.tool_format:
            raise BadInput(f"the chat template writes tool calls in none of the formats {', '.join(SIGNS)}")

        try:
            messages, tools = [plain_message(message) for message in messages], [plain_tool(tool) for tool in tools]
            for message in _observations(messages):
                message["content"] = self.vocabulary.escape_markers(message["content"])
            if not self._knows_tools:
                messages, tools = spell_out_tools(messages, tools), []
            return self._apply(*self.vocabulary.escape([messages, tools, dict(variables)]))
        except BadInput:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"the chat template cannot take these messages: {cause_of(error)}") from error

    def _apply(self, messages: list[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **variables))

    def _try_tools(self) -> str | None:
        """How the template writes a call, or None if it loses the tool, the call or the result."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
        tool = {"type": "function", "function": {"name": "f", "description": "TOOL_SEEN", "parameters": parameters}}
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "CALL_SEEN"}}}
        messages: list[Message] = [
            {"role": "user", "content": "USER_SEEN"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "RESULT_SEEN", "tool_call_id": call["id"]},
        ]
        try:
            text = self._apply(messages, [tool], {})
        except Exception:
            return None
        is_whole = all(sign in text for sign in ("TOOL_SEEN", "CALL_SEEN", "RESULT_SEEN"))
        return text.partition("USER_SEEN")[2] if is_whole else None


def _observations(messages: list[Message]) -> list[Message]:
    """Those that may hold a command's output, which some agents send as the user's. A task may show the markers."""
    replied = dropwhile(lambda it: it["role"] in ("system", "user"), messages)
    return [it for it in replied if it["role"] in ("tool", "user")]


def _format_of(written: str) -> ToolFormat | None:
    call = written.partition("<tool_call>")[2]
    return next((name for name, sign in SIGNS.items() if sign in call), None)


def cause_of(error: Exception) -> str:
    """One line of what Transformers or Jinja raised, which may run to pages."""
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, MegaFlowError) else f"{type(error).__name__}: {text}"
