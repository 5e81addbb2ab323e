"""What a report says, apart from how it looks.

Text is given whole and as it is. Secrets are masked here, before any of it is cut short, and each
medium makes it inert as it writes it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from retold.model.secrets import Masker
from retold.model.value import Json, Value, json_text
from retold.reports import words

if TYPE_CHECKING:
    from retold.session.session import Session

MAX_SESSIONS = 2000
"""In one page. With more, a browser would struggle to open it."""

Tone = Literal["good", "bad", "warn", "dim", "strong", "name", "code"]


class Styled(Value, frozen=True):
    """Text with an emphasis."""

    text: str
    tone: Tone | None


class Badge(Value, frozen=True):
    """A verdict, such as `passed`, `na` or `worse`."""

    status: str

    @property
    def text(self) -> str:
        short = {"passed": "pass", "failed": "FAIL", "na": "n/a", "skipped": "skip"}
        return short.get(self.status, self.status)


class Interval(Value, frozen=True):
    """An estimate between its bounds, on a scale from 0 to 1. A page draws it beside its text."""

    text: str
    estimate: float
    low: float
    high: float


class Bar(Value, frozen=True):
    """A share of the longest bar in its column, which must be the table's last."""

    share: float


Cell = str | int | Styled | Badge | Interval | Bar
"""A narrow screen rounds an `int`."""


def text_of(cell: Cell, bar: int = 20) -> str:
    if isinstance(cell, Bar):
        whole, part = divmod(max(round(cell.share * bar * 8), cell.share > 0), 8)
        return ("█" * whole + " ▏▎▍▌▋▊▉"[part]).rstrip()
    return cell if isinstance(cell, str) else f"{cell:,}" if isinstance(cell, int) else cell.text


class Column(Value, frozen=True):
    """A table's column. A plain name will do for one of ordinary text."""

    name: str
    figures: bool = False
    """It is aligned to the right, and never wrapped."""
    limit: int | None = None
    """Of the characters in a cell of plain text."""
    minor: bool = False
    """A narrow screen leaves it out."""
    room: int | None = None
    """A screen cuts this column where it would wrap, once the others gave way for this much."""
    keep_end: bool = False
    """It is cut from the start, as a path should be."""


def figures(*names: str, minor: bool = False) -> list[Column]:
    return [Column(name, figures=True, minor=minor) for name in names]


class Table(Value, frozen=True):
    """Rows of cells. A column that is empty throughout is left out."""

    columns: Sequence[Column | str]
    rows: Sequence[Sequence[Cell]]
    total: bool = False
    """The last row adds up the others."""
    listed: int | None = None
    """How many rows text and Markdown show. A page shows all."""

    def filled(self) -> Iterator[tuple[Column, Sequence[Cell]]]:
        """Each column that has something in it, with its cells cut to its limit."""
        for at, given in enumerate(self.columns):
            cells = [row[at] for row in self.rows]
            column = Column(given) if isinstance(given, str) else given
            if limit := column.limit:
                cells = [words.one_line(c, limit) if isinstance(c, str) else c for c in cells]
            if any(map(text_of, cells)):
                yield column, cells


class Heading(Value, frozen=True):
    """Of what follows it within a section."""

    text: str
    remark: str = ""


class Note(Value, frozen=True):
    """A sentence or a few, after a verdict if it has one."""

    text: str
    tone: Tone | None = None
    status: str | None = None


class Bullets(Value, frozen=True):
    """A list under a caption."""

    caption: str
    items: list[str]
    folded: bool = False
    """It may be of any length, so text names the first few, and a page opens to all."""


class NamedValues(Value, frozen=True):
    """JSON values by name. Text gives a line to each, and a page shows them whole."""

    values: Json


class Excerpt(Value, frozen=True):
    """Text that was found, with where it is and what is around it."""

    place: str
    before: str
    match: str
    after: str


class Hint(Value, frozen=True):
    """Commands to copy, so they are never wrapped."""

    caption: str
    commands: list[str]


Element = Table | Heading | Note | Bullets | NamedValues | Excerpt | Hint


class Embedded(Value, frozen=True):
    """One line of a page, which opens to its elements above a session's whole transcript."""

    id: str
    status: str
    name: str
    gist: str
    elements: list[Element]
    transcript: "Session | None"
    square: tuple[str, str, str, int] | None = None
    """Its place among the grids that a page draws first: a grid, a row, a column and a rank."""
    heading: Heading | None = None
    """Of this one and those that follow it."""


class Section(Value, frozen=True):
    """One part of a report. A terminal sets it apart by an empty line, and not by its title."""

    title: str
    elements: list[Element]
    sessions: Callable[[], Iterable[Embedded]] | None = None
    """What a page shows in place of the elements. It reads only as many as it has room for."""
    count: int = 0
    """Of those."""


class Tile(Value, frozen=True):
    """A figure to take in at a glance."""

    name: str
    figure: str
    remark: str = ""


class Conclusion(Value, frozen=True):
    """A report's verdict."""

    subject: str
    status: str
    reason: str
    change: Interval | None = None
    """From worse to better, with no change at 0.5."""


class Document(Value, frozen=True):
    """A report. Its sections go from the general to the particular.

    Markdown and a page begin with the conclusion. A terminal leaves the eye at the end, so there a
    report with a conclusion is drawn the other way round.
    """

    title: str
    sections: list[Section]
    notes: list[Element] = []
    conclusion: Conclusion | None = None
    tiles: list[Tile] = []
    """Only a page has room for these, so they repeat what is said elsewhere."""
    time: datetime | None = None
    verbatim: bool = False
    """A terminal shows it unmasked, as it does the user's own logs."""


def masked(document: Document) -> Document:
    """All at once, so that a secret which is found in one place is masked in the others."""
    masker = Masker()
    document = masker.value(document)
    if not masker.count:
        return document
    return replace(document, notes=[Note(f"{words.masked(masker.count)}."), *document.notes])


def for_text(elements: Iterable[Element]) -> Iterator[Element]:
    """For a medium in which nothing folds or scrolls: what may be long is cut short."""
    for element in elements:
        match element:
            case Table(_, rows, _, int(listed)) if len(rows) > listed:
                yield replace(element, rows=rows[:listed])
                yield Note(f"… and {len(rows) - listed:,} more; `--json` lists all.", "dim")
            case Bullets(caption, items, folded=True):
                yield Note(f"{caption}: {words.some(items)}.")
            case NamedValues(values):
                for name, value in values.items():
                    text = value if isinstance(value, str) else json_text(value)
                    yield Note(f"{name}: {words.one_line(text, 200)}")
            case _:
                yield element
