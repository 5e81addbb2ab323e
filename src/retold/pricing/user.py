"""The user's price file: TOML, with one `[[price]]` table for each model and date."""

from datetime import UTC, date, datetime, time
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import msgspec

from retold.errors import Unreadable
from retold.pricing.rates import Period, Rates

Dollars = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]


class Price(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None
    since: date = date.min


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


def periods(prices: list[Price], model: str) -> list[Period]:
    own = [price for price in prices if fnmatchcase(model.lower(), price.model.lower())]
    return [_period(price) for price in sorted(own, key=lambda price: price.since)]


def _period(price: Price) -> Period:
    read = price.input if price.cache_read is None else price.cache_read
    write = price.input if price.cache_write is None else price.cache_write
    write_1h = write if price.cache_write_1h is None else price.cache_write_1h
    rates = Rates(0, price.input, price.output, read, write, write_1h, reasoning=price.output)
    return Period([rates], since=datetime.combine(price.since, time(), UTC))
