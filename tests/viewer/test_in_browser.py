"""The viewer and the export, driven in Chromium."""

# ruff: noqa: F811

import shutil
import subprocess
import sys

import pytest
from browser import chromium, page, serving, until  # noqa: F401
from support import ROOT, SAMPLES, needs_samples

import retold
from retold.export import export_session
from retold.formats.log import lines_of
from retold.model import events as e
from retold.model.blocks import Citation, Media, Opaque, Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.viewer.app import viewer

expect = pytest.importorskip("playwright.sync_api").expect
EXAMPLE = ROOT / "examples" / "session.jsonl"


@pytest.fixture
def visit(page, tmp_path):
    with serving(viewer([tmp_path], "t")) as url:
        yield lambda path: page.goto(f"{url}{path}{'&' if '?' in path else '?'}token=t")


def content(page):
    return page.locator("main").text_content()


def test_a_run_is_followed_token_by_token_and_a_reload_shows_the_same(page, visit, tmp_path):
    with retold.record(tmp_path / "run.jsonl") as rec:
        rec.user("Where is order 17?")
        rec.text("One")
        visit("/sessions/run")
        rec.text(" moment")
        expect(page.locator(".answer")).to_have_text("One moment")
        call = rec.call("lookup", {"order": 17})
        page.locator(".tool.pending summary").click()
        rec.result(call, "shipped")
        expect(page.locator(".tool.ok .result")).to_be_visible()
        rec.text("It **shipped**.")
    expect(page.locator(".answer strong")).to_have_text("shipped")
    expect(page.locator(".mark.pending")).to_have_count(0)
    live = content(page)
    page.reload()
    assert content(page) == live


def test_following_keeps_the_readers_place_unless_they_are_at_the_end(page, visit, tmp_path):
    with retold.record(tmp_path / "run.jsonl") as rec:
        rec.user("Count")
        rec.text("A line.\n\n" * 100)
        visit("/sessions/run")
        line = page.locator(".answer p").nth(50)
        line.scroll_into_view_if_needed()
        place = line.bounding_box()["y"]
        rec.usage(10, 1, model="gpt-5")
        rec.user("More")
        rec.text("Another.\n\n" * 50)
        rec.usage(20, 1, model="gpt-5")
        expect(page.locator(".chart")).to_have_count(2)
        assert line.bounding_box()["y"] == pytest.approx(place, abs=2)
        page.evaluate("scrollTo(0, 1e9)")
        rec.text("Another.\n\n" * 50 + "The end.")
        expect(page.get_by_text("The end.")).to_be_in_viewport()


def test_a_run_whose_writer_is_killed_turns_interrupted(page, visit, tmp_path):
    program = """if True:
        import retold
        with retold.record("run.jsonl") as rec:
            rec.user("Go")
            rec.call("slow", {})
            print(flush=True)
            input()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        visit("/sessions/run")
        expect(page.locator(".tool.pending")).to_be_visible()
        writer.kill()
    expect(page.locator(".run .badge")).to_have_text("interrupted")
    expect(page.locator(".tool summary")).to_contain_text("no result")


@needs_samples
@pytest.mark.parametrize("pattern", ["claude-code/projects/*Demo/*.jsonl", "codex/**/*019a085e*"])
def test_another_agents_growing_file_ends_as_a_reload_shows_it(page, visit, tmp_path, pattern):
    data = next((SAMPLES / "logs").glob(pattern)).read_bytes()
    half, path = data.index(b"\n", len(data) // 2) + 1, tmp_path / "grows.jsonl"
    path.write_bytes(data[:half])
    visit("/sessions/grows")
    first = page.locator("#rows > .row > .tool").first
    first.locator("summary").click()
    with path.open("ab", buffering=0) as file:
        before = content(page)
        file.write(data[half : half + 50])
        # Half a line is not yet written, so it is no damage. The server reads it for this page.
        torn = page.context.browser.new_page()
        torn.goto(page.url)
        assert content(torn) == before
        torn.close()
        file.write(data[half + 50 :])
        until(lambda: content(page) != before)
    whole = page.context.browser.new_page()
    whole.goto(page.url)
    until(lambda: content(page) == content(whole))
    whole.close()
    expect(first).to_have_attribute("open", "")


@needs_samples
def test_a_subagents_own_file_is_followed_too(page, visit, tmp_path):
    source = next(SAMPLES.glob("logs/claude-code/projects/*/64f42b5c*.jsonl"))
    shutil.copy(source, tmp_path)
    shutil.copytree(source.with_suffix(""), tmp_path / source.stem, copy_function=shutil.copyfile)
    part = max(tmp_path.glob("*/subagents/*.jsonl"), key=lambda path: path.stat().st_size)
    first, *rest = part.read_bytes().splitlines(keepends=True)
    part.write_bytes(first)
    visit(f"/sessions/{source.stem}")
    calls = page.locator(".subagent .tool").count()
    with part.open("ab") as file:
        file.writelines(rest)
    until(lambda: page.locator(".subagent .tool").count() > calls)


def test_search_leads_to_the_place_in_a_closed_tool(page, visit, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    with retold.record(tmp_path / "run.jsonl") as rec:
        rec.user("Look around")
        rec.text("Filler.\n\n" * 60)
        rec.result(rec.call("read", {}), "hay\n" * 200 + "a Needle here")
    visit("/")
    expect(page.locator("a.entry")).to_have_count(2)
    page.keyboard.press("/")
    page.keyboard.type("needle\n")
    expect(page.locator(".hit mark")).to_have_text(["Needle"])
    page.locator(".hit").click()
    expect(page.locator(".found")).to_have_text("1/1")
    expect(page.locator(".result")).to_be_in_viewport()
    assert page.locator(".result pre").evaluate("pre => pre.scrollTop") > 0


def test_a_session_is_read_by_keyboard_and_any_row_is_linked_to(page, visit, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    visit("/sessions/session")
    page.keyboard.press("e")
    page.keyboard.press("Enter")
    expect(page.locator(".tool.error .result")).to_be_visible()
    page.keyboard.press("p")
    expect(page.locator("#run-2")).to_be_focused()
    page.keyboard.press("j")
    expect(page.locator("#run-2 + .row")).to_be_focused()
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    inner = page.locator(".subagent .row").last
    expect(inner).to_be_hidden()
    address = inner.locator(".anchor").evaluate("a => a.href")
    page.goto("about:blank")
    page.goto(address)
    expect(inner).to_be_in_viewport()


def test_nothing_is_wider_than_a_phone(page, visit, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    page.set_viewport_size({"width": 360, "height": 700})
    for path in ("/", "/?q=order", "/sessions/session"):
        visit(path)
        page.keyboard.press("o")
        assert page.evaluate("document.documentElement.scrollWidth") == 360


BAD = (
    "\"'></title></pre><script>window.ran=1</script><img src=https://a.example/x onerror=ran=1>"
    "\n\n[a](javascript:ran=1) ![b](https://a.example/y) <style>*{display:none}</style>"
)


def hostile_events():
    cited = (Citation("javascript:ran=1", BAD), Citation(f"https://a.example/{BAD}", BAD))
    media = [Media(BAD, BAD, BAD, BAD), Media("image/png", uri="https://a.example/z")]
    edit = {"file_path": BAD, "old_string": BAD, "new_string": ""}
    calls = [ToolCall("1", BAD, {BAD: BAD}), ToolCall("2", "Edit", edit)]
    blocks = [Reasoning(BAD), Text(f"{BAD}\n```{BAD}", cited), Opaque(BAD, BAD), *calls]
    return [
        e.header(e.Meta(BAD, BAD, BAD, BAD, workspace=BAD)),
        e.Configured(Config(BAD, BAD, BAD, (ToolSpec(BAD),), settings={BAD: BAD})),
        e.Said(BAD, [Text(BAD), *media]),
        e.Responded(f"r{BAD}", blocks, model=BAD),
        e.header(e.Meta(f"a{BAD}", parent=e.Parent(BAD, "1")), f"a{BAD}"),
        e.Said(BAD, [Text(BAD)], subagent=f"a{BAD}"),
        e.Returned("t", ToolResult("1", [Text(BAD), *media], "error", citations=cited)),
        e.Emitted(BAD, {BAD: [BAD]}),
        e.Problem("damaged", BAD, BAD),
        e.RunEnded("failed", BAD),
    ]


def assert_inert(page):
    assert "<script>window.ran=1</script>" in page.locator("body").text_content()
    assert page.locator("body :is(script, style, img, [onerror])").count() == 0
    assert (
        page.locator("a[href*=javascript]:not([href^=https], [href^='/'], [href^='#'])").count()
        == 0
    )
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(("http://127.0.0.1:", "file:")) for url in page.requested)


def test_hostile_text_in_every_field_stays_text(page, visit, tmp_path):
    header, *rest = lines_of(hostile_events())
    path = tmp_path / "bad.jsonl"
    path.write_bytes(header)
    visit("/sessions/bad")
    path.write_bytes(b"".join([header, *rest]))
    expect(page.locator(".mark.error")).to_be_visible()
    assert_inert(page)
    for address in ("/sessions/bad", "/", "/?q=<script>&model=<img src=x>", "/?q=<script>"):
        visit(address)
        assert_inert(page)
    (tmp_path / "bad.html").write_bytes(export_session(retold.read(path), "html").data)
    page.goto((tmp_path / "bad.html").as_uri())
    assert_inert(page)


def test_the_exports_policy_allows_its_own_script_and_no_other(page, tmp_path):
    html = export_session(retold.read(EXAMPLE), "html").data
    (tmp_path / "a.html").write_bytes(html.replace(b"<main>", b"<main><script>ran=1</script>"))
    page.goto((tmp_path / "a.html").as_uri())
    page.get_by_text("Expand").click()
    expect(page.locator(".result").first).to_be_visible()
    expect(page.locator(".bar")).to_have_css("position", "sticky")
    assert page.evaluate("window.ran") is None
