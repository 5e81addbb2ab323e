"""All that changes the bill of an exchange, live and in a HAR file."""

import json

import pytest
from provider_support import (
    anthropic_answer,
    candidate,
    captured,
    completion,
    from_har,
    har_entry,
    response_of,
    sse,
)
from support import SAMPLES, cli, needs_samples

import retold
from retold import scorers
from retold.pricing.user import price_file

pytestmark = pytest.mark.parametrize("read", [from_har, captured])

CHAT = {"prompt_tokens": 100_000, "completion_tokens": 10_000}
COUNTS = {"input_tokens": 100_000, "output_tokens": 10_000}
GEMINI = {"promptTokenCount": 100_000, "candidatesTokenCount": 10_000}
FLASH = "gemini-3-flash-preview"


def chat(model, url=None, tier=None, asked=None, **usage):
    answer = completion(model=model, usage=CHAT | usage, service_tier=tier)
    return har_entry(
        "openai", answer, url and f"https://{url}/chat/completions", service_tier=asked
    )


def claude(model, *blocks, url=None, **usage):
    answer = anthropic_answer(*blocks, model=model, usage=COUNTS | usage)
    return har_entry("anthropic", answer, url)


def gemini(model, headers=(), **usage):
    answer = candidate(modelVersion=model, usageMetadata=GEMINI | usage)
    return har_entry("gemini", answer, headers=headers)


def tokens(modality, count):
    return [{"modality": modality, "tokenCount": count}]


def turn(kind, model=None, **counts):
    return {"type": kind, "model": model} | COUNTS | counts


def fallback(category):
    models = {"from": {"model": "claude-opus-4-8"}, "to": {"model": "claude-haiku-4-5"}}
    return {"type": "fallback", "trigger": {"type": "refusal", "category": category}} | models


def fell_back(*blocks, output):
    declined = turn("message", "claude-opus-4-8", output_tokens=output)
    turns = [declined, turn("fallback_message", "claude-haiku-4-5")]
    return claude("claude-haiku-4-5", *blocks, iterations=turns)


EXACT = {
    "standard": (chat("gpt-5", tier="default"), 0.225),
    "flex": (chat("gpt-5", tier="flex"), 0.1125),
    "priority": (chat("gpt-5", tier="priority"), 0.45),
    "asked for and not denied": (chat("gpt-5", asked="priority"), 0.45),
    "asked for and denied": (chat("gpt-5", tier="default", asked="priority"), 0.225),
    "responses": (
        har_entry("responses", response_of(model="gpt-5", usage=COUNTS, service_tier="flex")),
        0.1125,
    ),
    "fast": (claude("claude-opus-4-8", speed="fast"), 1.5),
    "batch": (claude("claude-opus-4-8", service_tier="batch"), 0.375),
    "in the US": (claude("claude-opus-4-8", inference_geo="us"), 0.825),
    "anywhere": (claude("claude-opus-4-8", inference_geo="global", speed="standard"), 0.75),
    "compaction": (
        claude("claude-opus-4-8", speed="fast", iterations=[turn("compaction"), turn("message")]),
        3.0,
    ),
    "advisor": (
        claude("claude-haiku-4-5", iterations=[turn("advisor_message", "claude-opus-4-8")]),
        0.9,
    ),
    "declined partway": (fell_back(fallback("cyber"), output=10_000), 0.9),
    "declined for nothing": (fell_back(fallback("cyber"), output=0), 0.15),
    "declined at a price": (fell_back(fallback("bio"), output=0), 0.65),
    "audio": (
        chat(
            "gpt-audio",
            prompt_tokens_details={"audio_tokens": 100_000},
            completion_tokens_details={"audio_tokens": 10_000},
        ),
        3.84,
    ),
    "cached audio": (
        gemini(
            FLASH,
            cachedContentTokenCount=50_000,
            promptTokensDetails=tokens("AUDIO", 100_000),
            cacheTokensDetails=tokens("AUDIO", 50_000),
        ),
        0.085,
    ),
    "a picture in the prompt": (gemini(FLASH, promptTokensDetails=tokens("IMAGE", 900)), 0.08),
    "a picture drawn": (
        gemini("gemini-3-pro-image-preview", candidatesTokensDetails=tokens("IMAGE", 10_000)),
        1.4,
    ),
    "on demand": (gemini(FLASH, trafficType="ON_DEMAND"), 0.08),
    "groq": (chat("openai/gpt-oss-120b", "api.groq.com/openai/v1", "on_demand"), 0.021),
    "cerebras": (chat("gpt-oss-120b", "api.cerebras.ai/v1"), 0.0425),
    "a gateway": (chat("gpt-5", "llm.example.com/v1", "flex"), 0.1125),
    "a number": (chat("m", cost=0.5), 0.5),
    "text": (chat("m", cost="0.5"), 0.5),
    "free": (chat("gpt-5", cost=0), 0),
    "an object": (chat("m", cost={"input_tokens_cost": 0.1, "total_cost": 0.5}), 0.5),
    "ticks": (chat("m", cost_in_usd_ticks=5_000_000_000), 0.5),
    "an estimate": (chat("m", estimated_cost=0.5), 0.5),
    "another currency": (chat("gpt-5", cost={"total_cost": 9, "currency": "EUR"}), 0.225),
    "nonsense": (chat("gpt-5", cost=True, estimated_cost=-1, cost_usd="nan"), 0.225),
    "own key": (
        chat("m", cost=0.02, is_byok=True, cost_details={"upstream_inference_cost": 0.4}),
        0.42,
    ),
    "the router's key": (
        chat("m", cost=0.4, is_byok=False, cost_details={"upstream_inference_cost": 0.4}),
        0.4,
    ),
    "own key, not costed": (chat("gpt-5", cost=0, is_byok=True), 0.225),
    "stated in Anthropic's format": (claude("m", cost=0.5), 0.5),
}


@pytest.mark.parametrize(("entry", "cost"), EXACT.values(), ids=EXACT)
def test_an_exchange_costs_what_it_was_billed(read, tmp_path, entry, cost):
    spend = read(tmp_path, entry).spend()
    assert (spend.cost_usd, spend.lower_bound, spend.unpriced) == (pytest.approx(cost), False, ())


UNPRICED = {
    "claude-opus-4-6 (speed fast)": claude("claude-opus-4-6", speed="fast"),
    "gpt-5 (tier scale)": chat("gpt-5", tier="scale"),
    "gpt-5 (tier priority)": chat("gpt-5", "shop.openai.azure.com/openai/v1", "priority"),
    "gpt-5 (audio)": chat("gpt-5", prompt_tokens_details={"audio_tokens": 5}),
    "gpt-5": chat("gpt-5", "api.groq.com/openai/v1"),
    f"{FLASH} (image)": gemini(FLASH, candidatesTokensDetails=tokens("IMAGE", 5)),
    f"{FLASH} (tier priority)": gemini(FLASH, trafficType="ON_DEMAND_PRIORITY"),
    f"{FLASH} (tier flex)": gemini(FLASH, headers=[("X-Gemini-Service-Tier", "flex")]),
}
VERTEX = "https://us-east5-aiplatform.googleapis.com/v1/publishers/anthropic/models/m:rawPredict"
AT_LEAST = {
    "a region of Vertex AI": (claude("claude-opus-4-8", url=VERTEX), 0.75),
    "a region of OpenAI": (chat("gpt-5", "eu.api.openai.com/v1"), 0.225),
    "a router's fee": (chat("gpt-5", cost=0.01, is_byok=True), 0.225),
    "a refusal of no known category": (fell_back(output=0), 0.15),
    "a hosted tool": (
        har_entry(
            "responses",
            response_of({"type": "image_generation_call", "id": "i"}, model="gpt-5", usage=COUNTS),
        ),
        0.225,
    ),
}


def everywhere(session, folder):
    """The cost and its marks, which the index and an ATIF export must give too."""
    (log,) = folder.glob("traffic.*")
    cli("export", log, "--to", "atif", "-o", folder / "atif.json")
    spend = session.spend()
    figures = (spend.cost_usd and pytest.approx(spend.cost_usd), spend.lower_bound, spend.unpriced)
    for path in (log, folder / "atif.json"):
        total = json.loads(cli("usage", path, "--json").stdout)["total"]
        assert (total["cost_usd"], total["lower_bound"], tuple(total["unpriced"])) == figures
    again = retold.read(folder / "atif.json").spend()
    assert (again.cost_usd, again.lower_bound, again.unpriced) == figures
    return spend.cost_usd, spend.lower_bound, spend.unpriced


@pytest.mark.parametrize("name", UNPRICED)
def test_what_has_no_known_rate_is_not_priced_as_standard(read, tmp_path, name):
    session = read(tmp_path, UNPRICED[name])
    assert (session.spend().cost_usd, session.spend().unpriced) == (None, (name,))
    score = scorers.cost_within(100)(retold.Sample(id="s", input=""), session.transcript())
    assert not score.passed and name in score.reason


@pytest.mark.parametrize(("entry", "cost"), AT_LEAST.values(), ids=AT_LEAST)
def test_a_surcharge_with_no_known_rate_leaves_a_lower_bound(read, tmp_path, entry, cost):
    spend = read(tmp_path, entry).spend()
    assert (spend.cost_usd, spend.lower_bound) == (pytest.approx(cost), True)


def test_usage_says_that_a_plus_comes_from_a_surcharge(read, tmp_path):
    read(tmp_path, AT_LEAST["a region of OpenAI"][0])
    shown = cli("usage", *tmp_path.glob("traffic.*")).stdout
    assert "A lower bound (+): 1 request with a surcharge that has no known rate." in shown


@pytest.mark.parametrize(
    ("entries", "figures"),
    [
        ([UNPRICED["gpt-5 (audio)"]], (None, False, ("gpt-5 (audio)",))),
        (
            [UNPRICED["gpt-5 (tier scale)"], EXACT["fast"][0], AT_LEAST["a region of OpenAI"][0]],
            (pytest.approx(1.725), True, ("gpt-5 (tier scale)",)),
        ),
    ],
)
def test_the_index_and_atif_have_the_same_marks(read, tmp_path, entries, figures):
    if len(entries) > 1:
        # Requests with one id and the same counts would be taken for copies.
        entries = json.loads(json.dumps(entries).replace("c1", "c0", 1))
    assert everywhere(read(tmp_path, *entries), tmp_path) == figures


@pytest.mark.parametrize(
    ("entry", "price", "cost"),
    [
        (UNPRICED["claude-opus-4-6 (speed fast)"], 'speed = "fast"', 4.5),
        (UNPRICED["gpt-5 (tier scale)"], 'tier = "Scale"', 4.5),
        (UNPRICED["gpt-5"], 'host = "*.groq.com"', 4.5),
        (UNPRICED[f"{FLASH} (image)"], "image.output = 200150", 5.5),
        (AT_LEAST["a region of OpenAI"][0], 'region = "eu"', 4.5),
        (EXACT["standard"][0], 'tier = "flex"', 0.225),
        (EXACT["standard"][0], 'host = "api.groq.com"', 0.225),
        (EXACT["flex"][0], "", 0.1125),
    ],
)
def test_the_users_file_supplies_a_rate_for_its_own_terms(read, tmp_path, entry, price, cost):
    price_file().parent.mkdir(parents=True, exist_ok=True)
    price_file().write_text(f'[[price]]\nmodel = "*"\ninput = 30\noutput = 150\n{price}', "utf-8")
    spend = read(tmp_path, entry).spend()
    assert (spend.cost_usd, spend.lower_bound, spend.unpriced) == (pytest.approx(cost), False, ())


@pytest.mark.parametrize(
    "last",
    [
        {"choices": [{"delta": {}, "finish_reason": "stop", "usage": CHAT | {"cached_tokens": 7}}]},
        {
            "choices": [{"delta": {}, "finish_reason": "stop"}],
            "x_groq": {"usage": CHAT | {"prompt_cache_hit_tokens": 7}},
        },
    ],
)
def test_usage_is_found_wherever_a_server_puts_it(read, tmp_path, last):
    stream = sse({"choices": [{"delta": {"content": "Done"}}]}, last)
    spend = read(tmp_path, har_entry("openai", stream)).spend()
    assert (spend.input_tokens, spend.output_tokens, spend.cache_read_tokens) == (
        100_000,
        10_000,
        7,
    )
    assert not spend.lower_bound


def test_a_compaction_is_billed_and_is_no_turn(read, tmp_path):
    compacted = {"id": "r2", "output": [{"type": "compaction"}], "usage": COUNTS}
    url = "http://127.0.0.1/v1/responses/compact"
    compaction = har_entry("responses", compacted, url, model="gpt-5", second=1)
    session = read(tmp_path, EXACT["standard"][0], compaction)
    assert session.spend().cost_usd == pytest.approx(0.45)
    assert (len(session.history), session.problems) == (2, [])


@pytest.mark.parametrize(("model", "searches"), [("gemini-2.5-flash", 1), (FLASH, 2)])
def test_gemini_bills_grounding_by_the_prompt_and_later_by_the_query(
    read, tmp_path, model, searches
):
    answer = candidate(modelVersion=model, usageMetadata=GEMINI)
    answer["candidates"][0]["groundingMetadata"] = {"webSearchQueries": ["a", "b"]}
    assert read(tmp_path, har_entry("gemini", answer)).attempts[0].usage.web_searches == searches


@needs_samples
@pytest.mark.parametrize(("number", "cost"), [(47, 0.1125), (48, 0.45), (49, 0.241)])
def test_reported_traffic_costs_what_it_was_billed(read, tmp_path, number, cost):
    (path,) = (SAMPLES / "faults").glob(f"{number}_*.har")
    entries = json.loads(path.read_text("utf-8"))["log"]["entries"]
    entries[0]["response"].setdefault("headers", [])
    spend = read(tmp_path, *entries).spend()
    assert (spend.cost_usd, spend.lower_bound, spend.unpriced) == (pytest.approx(cost), False, ())
