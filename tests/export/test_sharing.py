"""What is exported for others holds no secret, and nothing in it acts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import ROOT

import retold
from retold.export import TARGETS
from retold.model import events as e
from retold.model.blocks import Reasoning, Text, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.secrets import MASK, Masker
from retold.session.fold import fold

BODY = "Zq7" * 12
KEY = "sk-ant-api03-" + BODY


@pytest.mark.parametrize(
    "form",
    [
        *(
            "sk-ant-api03-{}",
            "sk-proj-{}",
            "sk-{}",
            "AIza{}",
            "hf_{}",
            "ghp_{}",
            "github_pat_11A_{}",
        ),
        *(
            "glpat-{}",
            "xoxb-1-{}",
            "sk_live_{}",
            "npm_{}",
            "ya29.{}",
            "eyJhbGciOiJI.eyJzdWIiOiIx.{}",
        ),
        *(
            "Authorization: Bearer {}",
            "postgres://app:{}@db/x",
            "DB_PASSWORD={}",
            '"api_key": "{}"',
        ),
        "aws_secret_access_key    = {}",
        *("mysql --password {}", "curl -s -u admin:{} x", "AccountKey={}==;", "DB_PASS={}"),
        *("Authorization: token {}", "postgres://app:p@{}@db/x", "<password>{}</password>"),
        *("It is token={}.", "API_KEY={0}.{0}", "password=P@$${}", "'secret' => 'a b {}'"),
        *("a\\nghp_{}", "a%20ghp_{}", "\x1b[31msk-ant\x1b[m\x1b[K-api03-{}", "'Cookie: id={}'"),
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_known_shapes_are_masked_whole_and_counted_once(form):
    masker = Masker()
    masked = masker.text(f"before\n{form.format(BODY)} after")
    assert ("Zq7" in masked, masker.count) == (False, 1)
    assert masked.startswith("before\n") and masked.endswith(" after")


@pytest.mark.parametrize(
    "text",
    [
        "the task-management-framework-of-choice",
        "api_key = os.environ['KEY']",
        "max_tokens=40960000",
        *("API_KEY=$OTHER_KEY1", "token = base64encode(x)", "f(token=the_token)"),
        *("docker run -u 1000:1000 x", "if token == previous1:", "\x1b[31mred\x1b[0m"),
        "token = response.access_token",
        "https://example.com:8080/a@b",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert Masker().text(text) == text


def test_a_secret_needs_no_digit_or_usual_name():
    assert Masker().text("PASSWORD=correcthorse") == f"PASSWORD={MASK}"
    assert Masker().value({"clientSecret": "correcthorse"}) == {"clientSecret": MASK}


@pytest.mark.parametrize(
    "piece", ["sk-", "sk-a-", "token=", "token=a", "eyJ-", "://a:", "curl ", "-SG.", "--token "]
)
def test_a_long_hostile_text_is_masked_to_its_end(piece):
    """At this length a search that is not linear would take hours."""
    assert Masker().text(f"{piece * 200_000}( {KEY}").endswith(f" {MASK}")


def leaky():
    return fold(
        [
            e.header(e.Meta("s", title=KEY)),
            e.Configured(Config("m", system_prompt=KEY)),
            e.Said("q", [Text(KEY)]),
            e.Responded("a", [Reasoning(KEY), Text("key: " + KEY[:5])]),
            e.Delta("a", 1, KEY[5:20]),
            e.Delta("a", 1, KEY[20:]),
            e.Responded("a", [ToolCall("c", "f", {"env": [KEY], "password": "Zq7 short"})]),
            e.Exchanged("a", "print", "Zq7"),
            e.Returned("r", ToolResult("c", f"OUTPUT {KEY}")),
            e.Emitted("card", {KEY: 1}),
            e.Problem("unknown", "odd", record={"x": KEY}),
            e.RunEnded("failed", KEY),
        ]
    )


@pytest.mark.parametrize("to", TARGETS)
def test_no_export_keeps_a_secret_when_redacted_or_made_for_sharing(to):
    data, notes = retold.export_session(leaky(), to, redact=not TARGETS[to].shared)
    # A sample holds only a part of its session.
    assert b"Zq7" not in data and f"{6 if to == 'sample' else 11} secrets masked" in notes


@pytest.mark.parametrize("to", TARGETS)
def test_tool_output_can_be_left_out_of_any_export(to):
    assert b"OUTPUT" not in retold.export_session(leaky(), to, tool_output=False).data


def test_a_users_pattern_masks_text_and_never_structure(tmp_path):
    session = retold.read(ROOT / "examples/session.jsonl")
    (path := tmp_path / "copy").write_bytes(
        retold.export_session(session, "retold", redact=[r"\d+", "user|completed"]).data
    )
    copy = retold.read(path)
    assert copy.history[0].text == f"Where is order {MASK}?"
    assert (copy.problems, [len(run.history) for run in copy.runs]) == (
        [],
        [len(run.history) for run in session.runs],
    )


def test_a_range_of_runs_keeps_its_config_taint_and_subagents():
    session = retold.read(ROOT / "examples/session.jsonl")
    first, second = (
        json.loads(retold.export_session(session, "session", runs=range(n, n + 1)).data)
        for n in (1, 2)
    )
    assert (len(first["subagents"]), len(second["subagents"]), second["problems"]) == (0, 1, [])
    assert second["convo"]["taint"]["untrusted"] is True
    assert second["configs"][0]["model"] == "claude-sonnet-4-5"
    assert second["spend"]["input_tokens"] == session.runs[1].spend().input_tokens
    assert "Where is order" not in json.dumps(second)


PIECES = [
    "<script>",
    "<b",
    ">",
    "`",
    "```",
    "~~~",
    "\n",
    "\n\n",
    "    ",
    "> ",
    "- ",
    "![a](https://a.example)",
    "[a](javascript:x)",
    "\\",
    "a",
    "|",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_text_cannot_act_in_markdown_or_swallow_what_follows(text):
    reply = [Reasoning(text), Text(text), ToolCall("c", text, None, text)]
    session = fold(
        [
            e.header(e.Meta(text)),
            e.Said("q", [Text(text)]),
            e.Responded("a", reply),
            e.Returned("r", ToolResult("c", text)),
        ]
    )
    parser = MarkdownIt("commonmark").enable("table")
    parser.validateLink = lambda url: True
    page = parser.render(retold.export_session(session, "markdown").data.decode())
    assert not any(tag in page for tag in ("<script", "<b>", "<b ", "<img", 'href="javascript'))
    assert page.endswith("0 secrets masked</p>\n")


@pytest.mark.parametrize("to", ["html", "markdown"])
def test_a_shared_page_does_not_say_where_its_log_was_kept(to):
    problem = e.Problem("damaged", "a torn record", "/home/private/run.jsonl", 3)
    page = retold.export_session(fold([e.header(e.Meta("s")), problem]), to).data
    assert b"private/" not in page
    assert to != "html" or b"run.jsonl:3: a torn record" in page


@pytest.mark.parametrize("text", ["<b>" + "`" * 99_000, "<b>" + "![" * 500_000], ids=["`", "!["])
def test_long_hostile_prose_is_exported_as_markdown(text):
    session = fold([e.header(e.Meta("s")), e.Responded("a", [Text(text)])])
    page = retold.export_session(session, "markdown").data.decode()
    assert text[3:] in page and "<b>" not in MarkdownIt().render(page)
