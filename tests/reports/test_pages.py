"""What a session's page holds, read with an HTML parser."""

from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, cli, samples

import retold
from retold.model import events as e
from retold.model.blocks import Citation, Media, Text, ToolCall, ToolResult
from retold.reports.html.prose import MAX_MARKDOWN, prose
from retold.reports.html.session import message_id, session_page
from retold.reports.html.tools import edit_of
from retold.reports.outline import Mark, entries
from retold.reports.words import inert, short
from retold.session.fold import fold

EXAMPLE = ROOT / "examples" / "session.jsonl"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.open = [], "", []
        self.feed(html if isinstance(html, str) else html.decode())
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag not in ("meta", "link", "input", "img", "br", "hr"):
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if self.open[-1:] not in (["script"], ["style"]):
            self.text += data

    def values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]


def session_of(*events):
    return fold([e.header(e.Meta("s")), e.Said("p", [Text("Go")]), *events])


def page_of(*events):
    return Parsed(session_page(session_of(*events), []))


def called(name, arguments, result="done", id="c"):
    return (
        e.Responded(f"ask-{id}", [ToolCall(id, name, arguments)]),
        e.Returned(f"reply-{id}", ToolResult(id, result)),
    )


@pytest.mark.parametrize(
    "path", [EXAMPLE, *samples("logs/**/*.jsonl", "awkward/*.jsonl", "mira/atif/*.json")]
)
def test_a_page_is_whole_and_links_to_every_message_that_says_something(path):
    session = retold.read(path)
    page = Parsed(session_page(session, []))
    ids = page.values("id")
    assert len(ids) == len(set(ids))
    for message in session.history:
        if message.text.strip() or message.calls:
            assert message_id(message.id) in ids
    for call in (call for part in session.tree() for call in part.calls() if not call.emit):
        for result in call.results:
            if isinstance(result.content, str) and not result.content.startswith("{"):
                assert inert(result.content).strip() in page.text


def test_the_export_masks_secrets_and_says_how_many(tmp_path):
    key = "sk-ant-" + "a1" * 20
    with retold.record(tmp_path / "run.jsonl") as rec:
        rec.user(f"Use {key}")
        rec.result(rec.call("env", {}), f"found {key}")
    html = cli("export", tmp_path / "run.jsonl", "--to", "html").stdout
    assert key not in html
    assert "2 secrets masked" in Parsed(html).text


FRAGMENTS = [
    *("<script>", "</script>", "<img src=x onerror=y>", "<!--", "&lt;", '"', "'", "\\", "\0"),
    *("[a](", "![a](", "javascript:x", "JaVaScRiPt:x", "data:text/html,x", "https://a.example/"),
    *("<", ">", ")", "[a]: ", "[a]", "```", "```py\n", "`", "\n", "\n\n", " ", "**", "|", "-:|"),
    *("\u2e201\u2e21", "\u2e209\u2e21", "\ud83d", "&#x202e;", "\u202e", "# ", "- ", "word"),
]
TAGS = """div p br hr a span sup code pre em strong s ul ol li small blockquote h1 h2 h3 h4 h5 h6
    table thead tbody tr th td"""


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(FRAGMENTS), st.data())
def test_markdown_gives_only_harmless_markup(text, source, data):
    place = data.draw(st.integers(0, len(text)))
    parsed = Parsed(prose(text, [Citation(source, source)], [place]))
    for tag, attrs in parsed.tags:
        assert tag in TAGS.split()
        assert set(attrs) <= {"class", "href", "rel", "target", "title", "start"}
        assert attrs.get("href", "https://").startswith("https://")
    assert "\u202e" not in parsed.text


def test_markdown_is_rendered_and_code_is_highlighted():
    html = prose("**a** <b> https://a.example/x.\n\n```python\ndef f(): ...\n```\n|x|\n|-:|\n|1|")
    assert b"<strong>a</strong>" in html
    assert b'<span class="k">def</span>' in html
    assert b'<td class="right">1</td>' in html
    assert "a <b> https://a.example/x." in Parsed(html).text
    assert Parsed(html).values("href") == ["https://a.example/x"]


@pytest.mark.parametrize(
    "text",
    ["**a** " * MAX_MARKDOWN, "> " * 30 + "deep", "- " * 30 + "deep", "[1]: unused"],
    ids=["long", "quotes", "lists", "reference"],
)
def test_what_markdown_would_choke_on_or_drop_is_shown_as_typed(text):
    assert Parsed(prose(text)).text.strip() == text.strip()


def test_a_citation_is_a_footnote_after_its_passage_and_is_listed_once():
    one, two = Citation("https://a.example/", "A"), Citation("https://b.example/", "B")
    blocks = [Text("**Cats.**", (one,)), Text(" Dogs. ", (two, one)), Text("Fish.")]
    page = page_of(e.Responded("r", blocks))
    assert "Cats.1 Dogs.21 Fish.\nAa.exampleBb.example" in page.text


PATCH = "*** Begin Patch\n*** Update File: a.py\n@@\n-x\n+y\n*** End Patch\n"


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ({"old_string": "a\nb\nc", "new_string": "a\nB\nc"}, [" a", "-b", "+B", " c"]),
        ({"old_str": "a\n", "new_str": ""}, ["-a"]),
        ({"content": "a\n\nb\n"}, ["+a", "+", "+b"]),
        ({"edits": [{"old_string": "a", "new_string": "b"}]}, ["@@ ", "-a", "+b"]),
        (PATCH, ["*** Update File: a.py", "@@", "-x", "+y"]),
        ({"input": PATCH}, ["*** Update File: a.py", "@@", "-x", "+y"]),
    ],
)
def test_each_agents_edit_is_a_diff(arguments, lines):
    assert edit_of(arguments).lines == lines


LINES = st.lists(st.sampled_from(["a", "b", "+", "-", " "]), max_size=8)


@given(LINES, LINES, st.sampled_from([1, 200]))
def test_a_diff_holds_both_texts(old, new, repeats):
    old, new = old * repeats, new * repeats
    lines = edit_of({"old_string": "\n".join(old), "new_string": "\n".join(new)}).lines
    assert [line[1:] for line in lines if line[0] != "+"] == old
    assert [line[1:] for line in lines if line[0] != "-"] == new


def test_a_to_do_list_is_a_checklist():
    todos = [
        {"content": "Read", "status": "completed"},
        {"content": "Fix", "status": "in_progress"},
    ]
    page = page_of(*called("TodoWrite", {"todos": todos}))
    assert "1 of 2 done · Fix" in page.text
    assert page.values("data-state") == ["completed", "in_progress"]


def test_json_around_lines_of_output_is_read_without_its_escapes():
    assert "outputone\ntwo" in page_of(*called("shell", {}, '{"output": "one\\ntwo"}')).text
    assert '{"output": "one\\n' in page_of(*called("shell", {}, '{"output": "one\\n')).text


def test_only_a_picture_held_in_the_log_is_shown():
    media = [
        Media("image/png", "AAAA"),
        Media("image/svg+xml", "AAAA"),
        Media("image/png", uri="https://a.example/x.png"),
    ]
    assert page_of(e.Said("m", media)).values("src") == ["data:image/png;base64,AAAA"]


def test_taint_is_marked_once_after_the_call_that_brought_it():
    session = session_of(
        *called("Write", {}, id="1"),
        *called("Read", {}, id="2"),
        *called("Read", {}, id="3"),
        *called("WebFetch", {}, id="4"),
        e.Responded("end", [Text("Done")]),
    )
    shown = list(entries(session))
    assert [
        (before.call.block.id, mark.text)
        for before, mark in zip(shown, shown[1:], strict=False)  # noqa: RUF007
        if isinstance(mark, Mark)
    ] == [("2", "read private content (inferred)"), ("4", "read untrusted content (inferred)")]


def test_taint_with_no_known_cause_is_marked_at_the_end_of_its_run():
    lost = e.Problem("damaged", "a torn record", lost=True)
    *_, last, gap = entries(session_of(lost, e.Responded("end", [Text("Done")])))
    assert last == Mark("taint", "read maybe private and maybe untrusted content")
    assert gap == Mark("gap", "calls or requests may be missing (a torn record)")


def test_unknown_spend_is_not_shown_as_zero():
    text = page_of(e.Responded("end", [Text("Done")])).text
    assert "Tokensunknown" in text
    assert "Costunknown" in text


def test_counts_are_short():
    counts = [0, 999, 1000, 12_345, 999_499, 999_999, 2.5e9, 3e12]
    assert " ".join(map(short, counts)) == "0 999 1k 12.3k 999k 1M 2.5B 3,000B"
