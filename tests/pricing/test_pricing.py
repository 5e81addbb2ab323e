import random
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import genai_prices
import pytest
from support import ROOT

from retold import Unreadable
from retold.model.usage import Usage
from retold.pricing import pricer
from retold.pricing.user import price_file

MODELS = [
    *("claude-sonnet-4-5-20250929", "claude-opus-4-6", "claude-haiku-4-5", "gpt-4o", "gpt-5-codex"),
    *("gpt-5.5", "gemini-2.5-pro", "gemini-2.5-flash", "deepseek-chat"),
]
NOW = datetime(2026, 6, 1, tzinfo=UTC)


@pytest.mark.parametrize("model", MODELS)
def test_each_price_is_the_librarys_own(model):
    rng, price = random.Random(model), pricer()
    for _ in range(150):
        fresh, read, short, long = (rng.choice([0, rng.randrange(150_000)]) for _ in range(4))
        usage = Usage(
            fresh + read + short + long, 900, read, short + long, long, 300, rng.randrange(3)
        )
        time = NOW + timedelta(hours=rng.randrange(-12_000, 6000))
        theirs = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=900,
            output_reasoning_tokens=300,
            cache_read_tokens=read,
            cache_write_tokens=short + long,
            cache_write_1h_tokens=long,
            web_searches=usage.web_searches,
        )
        expected = genai_prices.calc_price(theirs, model, genai_request_timestamp=time).total_price
        assert price(model, time, usage, 1) == pytest.approx(float(expected), abs=1e-12)


@pytest.mark.parametrize(
    "model",
    ["openai/gpt-4o", "models/gemini-2.5-pro", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"],
)
def test_gateway_names_are_priced(model):
    assert pricer()(model, NOW, Usage(1000, 1000), 1) > 0


def test_a_reported_cost_wins_and_an_unknown_one_is_not_zero():
    assert pricer()("gpt-4o", NOW, Usage(5, 5, cost_usd=7.0), 1) == 7.0
    assert pricer()("../home-made", NOW, Usage(5, 5), 1) is None


def test_a_sum_of_requests_is_priced_by_their_mean_size():
    # A million input tokens cost $1.25, or $2.50 in prompts of over 200,000.
    price, usage = pricer(), Usage(600_000, 0)
    assert price("gemini-2.5-pro", NOW, usage, 2) == pytest.approx(1.5)
    assert price("gemini-2.5-pro", NOW, usage, 4) == pytest.approx(0.75)


def write_prices(text):
    price_file().parent.mkdir(parents=True, exist_ok=True)
    price_file().write_text(text, "utf-8-sig", newline="\r\n")


def test_the_users_prices_are_dated_and_come_first():
    write_prices(
        '[[price]]\nmodel = "GPT-4o*"\ninput = 1\noutput = 2\ncache_read = 0.5\n'
        "since = 2026-05-01\n"
    )
    usage, price = Usage(2_000_000, 1_000_000, 1_000_000), pricer()
    assert price("gpt-4o", NOW, usage, 1) == 3.5
    assert price("gpt-4o", NOW - timedelta(days=60), usage, 1) == 13.75


def test_a_bad_price_file_is_named():
    write_prices('[[price]]\nmodel = "m"\ninptu = 1\n')
    with pytest.raises(Unreadable, match=r"prices\.toml.*inptu"):
        pricer()("m", NOW, Usage(), 1)


def test_the_library_is_loaded_only_for_a_cost_and_only_once():
    def loads(expression):
        code = f"import retold, sys; retold.read(sys.argv[1]).{expression}"
        code += "; print('genai_prices' in sys.modules)"
        return subprocess.check_output(
            [sys.executable, "-c", code, ROOT / "examples/session.jsonl"]
        ).strip()

    assert [loads("runs[0].chat()"), loads("spend()"), loads("spend()")] == [
        b"False",
        b"True",
        b"False",
    ]
