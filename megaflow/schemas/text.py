"""The characters that a terminal, a browser or a spreadsheet would obey and not show."""

import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

ESCAPES = re.compile(
    r"(?:\x1b\[|\x9b)[0-?]*[ -/]*[@-~]"
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x90-\x9f\n]*(?:\x07|\x9c|\x1b\\)"
    r"|\x1b[ -/]*[0-~]"
)
"""ECMA-48's control sequences, control strings and other escapes. None spans lines, so none can hide later ones."""


def spell_out_controls(text: str) -> str:
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
