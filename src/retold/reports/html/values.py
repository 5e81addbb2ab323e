"""JSON values and media, as a person would want to read them."""

from typing import Any

import msgspec

from retold.model.blocks import Media, Opaque, Part, Text, parse_arguments
from retold.reports.html.markup import Html, el, fold_out, link

# SVG is left out: opened by itself, it can run a script.
_PICTURES = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp", "image/avif"})


def pre(text: str) -> Html:
    return el("pre", text.strip("\n"))


def output(text: str) -> Html:
    """A tool's text. Where that is JSON around lines of text, it is read without its escapes."""
    if text.startswith("{") and "\\n" in text and (value := parse_arguments(text)[0]):
        return fields(value)
    return pre(text)


def fields(value: Any) -> Html:
    """An object as names and values, so that its strings are read without JSON's escapes."""
    if not isinstance(value, dict):
        return pre(_text(value))
    items = [el("dt", str(name)) + el("dd", _text(item)) for name, item in value.items()]
    return el("dl.fields", items) if items else b""


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    compact = msgspec.json.encode(value)
    return msgspec.json.format(compact, indent=2 if len(compact) > 60 else 0).decode()


def part(block: Part) -> Html:
    match block:
        case Text():
            return output(block.text)
        case Media():
            return _media(block)
        case Opaque(source, data):
            name = [el("b", "Unknown block"), el("span.gist", source)]
            return fold_out("line.aside", name, fields(data))


def _media(media: Media) -> Html:
    """Only what the log itself holds is shown. Loading an address would tell its owner."""
    address = f"data:{media.media_type};base64,{media.data}"
    if media.data and media.media_type in _PICTURES:
        return el("img.media", src=address, alt=media.name or "An attached image")
    if media.data and media.media_type.startswith("audio/"):
        return el("audio", src=address, controls=True)
    uri = "" if not media.uri or media.uri.startswith("data:") else media.uri
    return el(
        "p.attachment", link(uri, media.name or uri or "attached"), el("small", media.media_type)
    )
