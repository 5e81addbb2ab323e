"""The user's price file: TOML, with one `[[price]]` table for each model, date and terms."""

import os
from datetime import UTC, date, datetime, time
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import msgspec

from retold.errors import Unreadable
from retold.home import data_folder
from retold.model.usage import unless_standard
from retold.pricing.rates import Dollars, ModalityRates, Period, Rates, Terms


class Price(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    per_search: Dollars | None = None
    audio: ModalityRates = ModalityRates()
    image: ModalityRates = ModalityRates()
    video: ModalityRates = ModalityRates()
    since: date = date.min
    tier: str | None = None
    speed: str | None = None
    host: str | None = None
    region: str | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    price: list[Price] = []


def price_file() -> Path:
    named = os.environ.get("RETOLD_PRICES")
    return Path(named).expanduser() if named else data_folder() / "prices.toml"


def content() -> bytes:
    """Only a file that the user has named must be there."""
    try:
        return price_file().read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if "RETOLD_PRICES" in os.environ:
            raise
        return b""


@cache
def _prices(content: bytes) -> list[Price]:
    if not content:
        return []
    try:
        return msgspec.toml.decode(content.decode("utf-8-sig"), type=_File, strict=False).price
    except ValueError as error:
        raise Unreadable(
            f"{price_file()}: {error}. Each [[price]] needs a model, and input and output in US "
            "dollars per million tokens."
        ) from None


@cache
def periods(content: bytes, terms: Terms) -> list[Period]:
    """A price that names the request's host or region outranks one that holds for any."""
    own = [price for price in _prices(content) if _applies(price, terms)]
    own.sort(key=lambda price: (bool(price.region), bool(price.host), price.since))
    return [_period(price, terms) for price in own]


def _applies(price: Price, terms: Terms) -> bool:
    return (
        _fits(terms.model, price.model)
        and (unless_standard(price.tier), unless_standard(price.speed)) == (terms.tier, terms.speed)
        and _fits(terms.host, price.host)
        and _fits(terms.region or "global", price.region)
    )


def _fits(name: str | None, pattern: str | None) -> bool:
    return pattern is None or fnmatchcase((name or "").lower(), pattern.lower())


def _period(price: Price, terms: Terms) -> Period:
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    write_1h = write if price.cache_write_1h is None else price.cache_write_1h
    text = (price.input, price.output, read, write, write_1h, price.output)
    rates = Rates(0, *text, price.per_search, 0, price.audio, price.image, price.video)
    premium = None if terms.region and not price.region else 1.0
    return Period([rates], datetime.combine(price.since, time(), UTC), premium=premium)
