"""The parts of a multimodal input or output, as Mira writes them."""

from typing import Any

from retold.model.value import Value


class Source(Value, frozen=True):
    uri: str | None = None
    data: str | None = None
    """Base64."""

    def __post_init__(self) -> None:
        if (self.uri is None) == (self.data is None):
            raise ValueError("a source has exactly one of `uri` and `data`")


class BasePart(Value, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class TextPart(BasePart, frozen=True, tag="text"):
    text: str


class ImagePart(BasePart, frozen=True, tag="image"):
    media_type: str
    source: Source


class AudioPart(BasePart, frozen=True, tag="audio"):
    media_type: str
    source: Source


class FilePart(BasePart, frozen=True, tag="file"):
    media_type: str
    source: Source
    name: str = ""


class JsonPart(BasePart, frozen=True, tag="json"):
    json: Any


Part = TextPart | ImagePart | AudioPart | FilePart | JsonPart
