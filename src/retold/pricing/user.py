"""The user's price file: TOML, with one `[[price]]` table for each model, date and terms."""

from datetime import UTC, date, datetime, time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import msgspec

from retold.errors import Unreadable
from retold.model.usage import unless_standard
from retold.pricing.rates import MODALITIES, ModalityRates, Period, Rates, Terms

Dollars = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]


class _Modality(msgspec.Struct, forbid_unknown_fields=True, frozen=True):
    input: Dollars | None = None
    output: Dollars | None = None
    cache_read: Dollars | None = None


class Price(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    per_search: Dollars | None = None
    audio: _Modality = _Modality()
    image: _Modality = _Modality()
    video: _Modality = _Modality()
    since: date = date.min
    tier: str | None = None
    speed: str | None = None
    host: str | None = None
    region: str | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    price: list[Price] = []


def read(path: Path) -> list[Price]:
    try:
        return msgspec.toml.decode(path.read_text("utf-8-sig"), type=_File, strict=False).price
    except ValueError as error:
        raise Unreadable(
            f"{path}: {error}. Each [[price]] needs a model, and input and output in US dollars "
            "per million tokens."
        ) from None


def periods(prices: list[Price], terms: Terms) -> list[Period]:
    """A price that names the request's host or region outranks one that holds for any."""
    own = [price for price in prices if _applies(price, terms)]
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
    audio, image, video = (
        ModalityRates(*msgspec.structs.astuple(getattr(price, name))) for name in MODALITIES
    )
    text = (price.input, price.output, read, write, write_1h, price.output)
    rates = Rates(0, *text, price.per_search, audio=audio, image=image, video=video)
    premium = None if terms.region and not price.region else 1.0
    return Period([rates], datetime.combine(price.since, time(), UTC), premium=premium)
