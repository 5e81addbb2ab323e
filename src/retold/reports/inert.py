"""Text that cannot act on a terminal, or make what is around it read in another order."""

import re

from retold.model.secrets import UNSEEN

MAX_MARKDOWN = 100_000
"""Longer text is shown as it was typed: the parser can be slow on what is not Markdown."""

_UNSEEN = re.compile(UNSEEN)


def inert(text: str) -> str:
    return _UNSEEN.sub("", text)
