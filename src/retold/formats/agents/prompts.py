"""Agents and editors put context into the person's own message. This takes the two apart."""

import re

from msgspec.structs import replace

from retold.model.blocks import Block, Text


def split_context(blocks: list[Block], context: re.Pattern[str]) -> tuple[list[Block], list[Block]]:
    """What the person typed, and the context: all that the pattern matches at a text's start.

    Readers yield the context second: before the prompt it would belong to the previous run.
    """
    typed: list[Block] = []
    added: list[Block] = []
    for block in blocks:
        if type(block) is not Text or not (found := context.match(block.text)):
            typed.append(block)
            continue
        added.append(replace(block, text=found[0]))
        if rest := block.text[found.end() :].lstrip():
            typed.append(replace(block, text=rest))
    return typed, added
