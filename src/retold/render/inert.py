"""Text that cannot act on a terminal, or make what is around it read in another order."""

import re

MAX_MARKDOWN = 100_000
"""Longer text is shown as it was typed: the parser can be slow on what is not Markdown."""

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def inert(text: str) -> str:
    return _CONTROLS.sub("", _ESCAPES.sub("", text))
