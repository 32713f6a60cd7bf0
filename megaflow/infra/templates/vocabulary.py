"""Text to ids and back, with a way to keep a control token that a message holds as plain text."""

import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

MARKUP = re.compile(r"</?(think|tool_call|arg_key|arg_value)>")
"""What a reply is parsed by, which must survive decoding even where a tokenizer calls it special."""
BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""DeepSeek's role tokens have this shape, and are not marked as special."""
TAG = re.compile(r"<.+>|\[.+\]")


class Vocabulary:
    """Added tokens are looked for before the normalizer runs. So `escape` splits one with a mark that it removes."""

    def __init__(self, backend: Any, template: str = "") -> None:
        """`template` is text that holds every marker that a chat template may write."""
        from tokenizers import AddedToken, normalizers

        added = backend.get_added_tokens_decoder()
        controls = {
            number: token
            for number, token in added.items()
            if (token.special or BARRED.fullmatch(token.content)) and not MARKUP.fullmatch(token.content)
        }
        self.controls = frozenset(controls)
        markers = [
            token
            for number, token in added.items()
            if number in controls
            or MARKUP.fullmatch(token.content)
            or (TAG.fullmatch(token.content) and token.content in template)
        ]
        self._controls_pattern, self._markers_pattern = _any_of(controls.values()), _any_of(markers)
        self._mark = secrets.token_hex(16)
        self._backend = backend

        for token in markers:
            if token.normalized:
                backend.add_tokens(
                    [AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)]
                )
        unmark = normalizers.Replace(self._mark, "")
        backend.normalizer = (
            unmark if backend.normalizer is None else normalizers.Sequence([unmark, backend.normalizer])
        )
        backend.no_truncation()
        backend.no_padding()

    def escape(self, value: Any) -> Any:
        """A copy of some JSON, in whose strings `encode` finds no control token."""
        if isinstance(value, str):
            return self._controls_pattern.sub(self._split, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def escape_markers(self, text: str) -> str:
        """A copy in which `encode` also finds none of the template's other markers, such as `<tool_response>`."""
        return self._markers_pattern.sub(self._split, text)

    def encode(self, text: str) -> list[int]:
        # The batch call lets other threads run, and neither call takes half a surrogate pair.
        [encoding] = self._backend.encode_batch_fast([text.encode(errors="replace").decode()], add_special_tokens=False)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int], keep_controls: bool = False) -> str:
        kept = [number for number in ids if keep_controls or number not in self.controls]
        return str(self._backend.decode(kept, skip_special_tokens=False))

    def _split(self, found: re.Match[str]) -> str:
        return found[0][0] + self._mark + found[0][1:]


def _any_of(tokens: Iterable[Any]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token.content) for token in tokens) or "(?!)")
