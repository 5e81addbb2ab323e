"""Which sessions and requests a question is about."""

import re
from contextlib import suppress
from datetime import date, datetime, timedelta
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path
from typing import TypedDict

from retold.errors import RetoldError
from retold.model.value import Value

When = str | date | None


class FilterOptions(TypedDict, total=False):
    """The filters as people give them."""

    since: When
    until: When
    project: str | None
    agent: str | None
    model: str | None


class Filters(Value, frozen=True):
    since: float = -inf
    until: float = inf
    """The first moment that is left out, in seconds since 1970."""
    project: str | None = None
    agent: str | None = None
    model: str | None = None

    def covers(self, time: float) -> bool:
        return self.since <= time < self.until


def filters_of(
    since: When = None,
    until: When = None,
    project: str | None = None,
    agent: str | None = None,
    model: str | None = None,
) -> Filters:
    start = _period(since, "since")[0] if since else -inf
    end = _period(until, "until")[1] if until else inf
    if start >= end:
        raise RetoldError(f"since ({since}) is later than until ({until})")
    if project and Path(project).parts[:1] in ((), ("..",), ("~",)):
        project = str(Path(project).expanduser().resolve())
    return Filters(start, end, project and (project.rstrip("/\\") or project), agent, model)


def fits(wanted: str | None, name: str | None) -> bool:
    """Part of the name in any letter case or, with `*` or `?`, a pattern for all of it."""
    if not wanted:
        return True
    wanted, name = wanted.casefold(), (name or "").casefold()
    return wanted in name or fnmatchcase(name, wanted)


_AGO = re.compile(r"(\d+)\s*(h|d|w)(?:ours?|ays?|eeks?)?(?: ago)?")
_DAY = re.compile(r"(\d{4})[-/.](\d\d?)(?:[-/.](\d\d?))?|(\d{4})(\d\d)(\d\d)")
_HOURS = {"h": 1, "d": 24, "w": 168}
_WRITTEN_OUT = {"%d %b %Y": "%Y-%m-%d", "%b %d %Y": "%Y-%m-%d", "%b %Y": "%Y-%m"}


def _period(given: str | date, name: str) -> tuple[float, float]:
    """Where a day or a month starts and ends in local time. A moment does both at once."""
    try:
        first, after = _bounds(str(given).strip().lower())
        return first.timestamp(), after.timestamp()
    except (ValueError, OverflowError, OSError):
        raise RetoldError(
            f"{name}: cannot read {given!r} as a time. Put the year first (2026-03-01, 2026-03, "
            "2026-03-01T14:30), or use today, yesterday, this month, last month, 12h, 7d or 2w."
        ) from None


def _in_figures(text: str) -> str:
    """A day or month that is given in words, with the year first."""
    today = date.today()
    named = {
        "today": str(today),
        "yesterday": str(today - timedelta(1)),
        "this month": f"{today:%Y-%m}",
        "last month": f"{today - timedelta(today.day):%Y-%m}",
    }
    words = " ".join(re.split(r"[\s,-]+", text))
    for form, figures in _WRITTEN_OUT.items():
        for spelling in (form, form.replace("%b", "%B")):
            with suppress(ValueError):
                return datetime.strptime(words, spelling).strftime(figures)
    return named.get(words, text)


def _bounds(text: str) -> tuple[datetime, datetime]:
    text = _in_figures(text)
    if len(text) == 4 and text.isdecimal():
        return datetime(int(text), 1, 1), datetime(int(text) + 1, 1, 1)
    if match := _DAY.fullmatch(text):
        year, month, *day = map(int, filter(None, match.groups()))
        first = datetime(year, month, day[0] if day else 1)
        return first, first + timedelta(1) if day else (first + timedelta(31)).replace(day=1)
    if match := _AGO.fullmatch(text):
        moment = datetime.now().astimezone() - timedelta(hours=int(match[1]) * _HOURS[match[2]])
    else:
        moment = datetime.fromisoformat(text.upper())
    return moment, moment
