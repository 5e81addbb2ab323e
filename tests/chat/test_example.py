"""The example chat app, in Chromium."""

import os
import sys
from contextlib import contextmanager
from uuid import uuid4

import httpx2
import pytest
from browser import chromium, free_port, page, running  # noqa: F401
from playwright.sync_api import expect
from support import ROOT

import retold

# ruff: noqa: F811

WATCH = """() => {
  window.seen = [];
  new MutationObserver((changes) => {
    for (const node of changes.flatMap((change) => [...change.addedNodes]))
      seen.push([node.className, node.textContent]);
  }).observe(document.querySelector("#runs"), { childList: true, subtree: true });
}"""


@contextmanager
def example(logs, port=None):
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", "{port}", "--no-access-log"]
    settings = {"CHAT_LOGS": str(logs), "CHAT_MODEL": "", "PYTHONDONTWRITEBYTECODE": "1"}
    with running(command, port, cwd=ROOT / "examples/chat_app", env=os.environ | settings) as app:
        yield app


@pytest.fixture
def url(tmp_path):
    with example(tmp_path) as app:
        yield app.url


def visit(page, url):
    page.goto(url)
    expect(page.locator("#connection")).to_have_text("Live")


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def settled(page):
    """The conversation's HTML, once no run is pending."""
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return page.locator("#runs").inner_html()


def test_a_run_streams_in_and_a_reload_shows_the_same(page, url, tmp_path):
    visit(page, url)
    page.evaluate(WATCH)
    page.get_by_role("button", name="Where is order 17?").click()
    expect(page.locator(".card")).to_contain_text("Walnut desk lamp")
    ask(page, "And 99?")
    expect(page.locator(".chip.error")).to_be_visible()
    ask(page, "Simulate an outage")
    expect(page.locator(".failed")).to_contain_text("Sorry, something went wrong")
    live, seen = settled(page), page.evaluate("seen")
    assert ["bubble", "Let me "] in seen
    assert [kind for kind, _ in seen if "chip" in kind][:2] == ["chip pending", "chip ok"]
    page.reload()
    assert settled(page) == live

    (log,) = tmp_path.glob("*.jsonl")
    session = retold.read(log)
    assert [run.status for run in session.runs] == ["completed", "completed", "failed"]
    assert not session.problems and not session.rewrites
    assert "overloaded" in session.runs[-1].error
    assert "shop's customers" in session.configs[-1].system_prompt

    stranger = httpx2.get(f"{url}/chat/api/v1/threads/{log.stem}")
    question = {"run": str(uuid4()), "text": "Hello"}
    intruder = httpx2.post(f"{url}/threads/{log.stem}/questions", json=question)
    assert (stranger.status_code, intruder.status_code) == (403, 403)


def test_a_reload_and_a_crash_in_mid_answer_lose_nothing(page, tmp_path):
    port = free_port()
    with example(tmp_path, port) as app:
        visit(page, app.url)
        ask(page, "Where is order 23?")
        expect(page.locator(".chip")).to_be_visible()
        page.reload()
        whole = settled(page)
        assert whole.count("Let me look that up.") == whole.count("Linen apron") == 1
        with retold.record(next(tmp_path.glob("*.jsonl"))) as rec:
            rec.user("From another worker")
            rec.text("Before ")
            expect(page.locator(".bubble").last).to_have_text("Before")
            app.kill()
            expect(page.locator("#connection")).to_have_text("Reconnecting")
            rec.text("and after.")
            with example(tmp_path, port):
                expect(page.locator(".bubble").last).to_have_text("Before and after.")
                rec.end_run()
                assert settled(page).startswith(whole)


def test_markup_in_any_field_stays_text(page, url, tmp_path):
    markup = '<script>hit=1</script><img src="/remote.png"><a href="javascript:hit=1">[a](b)</a>'
    visit(page, url)
    thread = page.request.post(f"{url}/threads").json()["thread"]
    with retold.record(tmp_path / f"{thread}.jsonl") as rec:
        rec.user(markup)
        rec.text(markup)
        rec.call(markup)
        rec.data("order_card", dict.fromkeys(["number", "item", "stage", "arrives"], markup))
        expect(page.locator(".card h3")).to_have_text(markup)
    live = settled(page)
    page.reload()
    assert settled(page) == live
    assert page.locator("#runs").inner_text().count(markup) == 6
    assert page.locator("#runs :is(script, img, a)").count() == 0
    assert not [address for address in page.requested if "remote" in address]
