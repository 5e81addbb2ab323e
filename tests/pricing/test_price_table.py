"""Over the price library's whole table, each cost is the library's or is marked."""

from collections import Counter
from datetime import UTC, datetime
from itertools import product

import genai_prices
import pytest
from genai_prices.data import providers

from retold.model.usage import Modality, Usage
from retold.pricing import pricer, published
from retold.pricing.rates import MODALITIES, AtLeast

# From after the library's first note of any tier.
TIMES = datetime(2026, 12, 10, 3, tzinfo=UTC), datetime(2027, 1, 2, 17, tzinfo=UTC)
TERMS = [
    ({}, {}),
    ({"speed": "fast"}, {"speed": "fast"}),
    ({"tier": "batch"}, {"processing": "batch"}),
    *(({"tier": t}, {"service_tier": t}) for t in ("flex", "priority", "fast", "ultrafast")),
]


def requests():
    """Each as retold counts it and as the library does."""
    for size in (90_000, 400_000):
        theirs = {"input_tokens": size, "output_tokens": 9000, "cache_read_tokens": 5000}
        yield {"input_tokens": size, "output_tokens": 9000, "cache_read_tokens": 5000}, theirs
    for name in MODALITIES:
        taken = {f"input_{name}_tokens": 7000, f"cache_{name}_read_tokens": 2000}
        yield theirs | {name: Modality(7000, 0, 2000)}, theirs | taken
        yield theirs | {name: Modality(0, 3000)}, theirs | {f"output_{name}_tokens": 3000}


def has_rate(found, time, context, theirs):
    """Whether the library has a rate of its own for each thing that needs one."""
    resold = all(model is not found.model for model in found.provider.models)
    variants = None if resold else found.model.price_variants
    active = (v.when for v in variants or () if not v.constraint or v.constraint.active(time))
    prices = found.model_price
    needed = [key for key in theirs if key.startswith(("input_audio", "output_"))]
    return (not context or context in active) and all(
        getattr(prices, key.replace("_tokens", "_mtok")) is not None
        for key in needed
        if key != "output_tokens"
    )


def cases(number, model):
    """Every combination where the model has rates beyond text, and a few in turn elsewhere."""
    every = list(product(TIMES, TERMS, requests()))
    if model.price_variants or any(name in str(model.prices) for name in MODALITIES):
        return every
    return [every[0], every[1], *(every[(number * 3 + n) % len(every)] for n in range(3))]


def test_each_cost_is_the_librarys_or_is_marked(monkeypatch):
    monkeypatch.setattr(published, "write_private", lambda path, data: None)
    price, seen = pricer(), Counter()
    # A few ids are labels, and no name that a request can have.
    table = [
        (provider.id, model)
        for provider in providers
        for model in provider.models
        if provider.find_model(model.id)
    ]
    for number, (host, model) in enumerate(table):
        for time, (terms, context), (ours, theirs) in cases(number, model):
            found = genai_prices.calc_price(
                genai_prices.Usage(**theirs),
                model.id,
                provider_id=host,
                genai_request_timestamp=time,
                price_context=context,
            )
            cost = price(model.id, time, Usage(**ours, **terms, host=host), 1)
            known, case = (
                has_rate(found, time, context, theirs),
                (host, model.id, time, terms, ours),
            )
            if cost is None or type(cost) is AtLeast:
                seen["marked"] += 1
                assert not (known and found.total_price), case
            else:
                seen["equal"] += 1
                assert known and cost == pytest.approx(float(found.total_price), abs=1e-12), case
    print(len(table), seen)
    assert min(seen["equal"], seen["marked"]) > len(table)


@pytest.mark.parametrize(
    ("host", "provider"),
    [
        ("api.groq.com", "groq"),
        ("openrouter.ai", "openrouter"),
        ("bedrock-runtime.us-east-1.amazonaws.com", "aws"),
        ("aiplatform.googleapis.com", "google"),
        ("shop.openai.azure.com", "azure"),
        ("api.together.ai", "together"),
        ("api.cloudflare.com", "cloudflare"),
        ("shop.cloud.databricks.com", "databricks"),
        ("router.huggingface.co/novita", "huggingface_novita"),
    ],
)
def test_a_host_is_known_by_its_servers_name(host, provider):
    price = pricer()
    for model in next(each for each in providers if each.id == provider).models[:8]:
        by_name, by_id = (Usage(1000, 1000, host=name) for name in (host, provider))
        assert price(model.id, TIMES[0], by_name, 1) == price(model.id, TIMES[0], by_id, 1)


def test_a_tier_holds_from_before_the_library_noted_it_while_the_standard_price_did():
    price, usage = pricer(), Usage(1_000_000, tier="batch")
    assert price("claude-opus-4-6", datetime(2026, 4, 1, tzinfo=UTC), usage, 1) == 2.5
    assert price("claude-opus-4-6", datetime(2026, 3, 1, tzinfo=UTC), usage, 1) is None
