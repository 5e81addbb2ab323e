"""One document, as terminal text, Markdown and HTML."""

import re
import subprocess
import sys

import pytest
from support import ROOT

from retold import Eval, Sample
from retold import scorers as s
from retold.evals.running.runner import run_eval
from retold.reports import document as doc
from retold.reports import draw
from retold.reports.evals import eval_report, grade_report

MEDIA = "text", "markdown", "html"
KEY = "sk-ant-" + "a1" * 20


def of(*elements, **more):
    return doc.Document("Title", [doc.Section("Part", list(elements))], **more)


def screen(document, width):
    lines = re.sub(r"\x1b\[[\d;]*m", "", draw(document, "text", width)).splitlines()
    return [line.rstrip() for line in lines]


def everywhere(text):
    cells = [text, doc.Styled(text, "bad"), doc.Interval(text, 0.5, 0, 1)]
    elements = [
        doc.Table([text, "b", "c"], [cells]),
        doc.Heading(text, text),
        doc.Note(text, status="na"),
        doc.Bullets(text, [text]),
        doc.Bullets(text, [text], folded=True),
        doc.NamedValues({text: text}),
        doc.Excerpt(text, text, text, text),
        doc.Hint(text, ["retold ls"]),
    ]
    end = doc.Conclusion(text, "failed", text)
    return doc.Document(text, [doc.Section(text, elements)], elements, end, [doc.Tile(text, text)])


@pytest.mark.parametrize(("medium", "width"), [*((m, None) for m in MEDIA), ("text", 200)])
def test_every_element_is_masked_and_inert(medium, width):
    drawn = draw(everywhere(f"\x1b[2J\u202e<img src=x> {KEY}"), medium, width)
    assert KEY[7:] not in drawn and "\x1b[2J" not in drawn and "\u202e" not in drawn
    assert "secrets masked" in drawn
    assert medium == "text" or not re.search(r"(?<!\\)<img", drawn)


@pytest.mark.parametrize("medium", MEDIA)
def test_a_secret_is_masked_before_its_cell_is_cut(medium):
    drawn = draw(of(doc.Table([doc.Column("a", limit=16)], [[f"key {KEY} and more"]])), medium)
    assert "sk-ant" not in drawn and "1 secret masked" in drawn and "and more" not in drawn


def test_only_a_terminal_shows_a_verbatim_document_unmasked():
    document = of(doc.Note(KEY), verbatim=True)
    assert [KEY in draw(document, medium) for medium in MEDIA] == [True, False, False]


def test_the_verdict_is_last_in_a_terminal_and_first_in_markdown():
    table = doc.Table(["Name", "Empty", *doc.figures("Count")], [["a", "", 1200], ["bb", "", 0]])
    sections = [doc.Section("General", [table]), doc.Section("Particular", [doc.Note("Why.")])]
    end = doc.Conclusion("Eval", "failed", "too few")
    document = doc.Document("t", sections, [doc.Hint("See", ["retold ls"])], end)
    assert draw(document, "text") == (
        "Why.\n\nName  Count\na     1,200\nbb        0\n\nSee: retold ls\nFAILED: too few\n"
    )
    assert draw(document, "markdown").split("\n\n") == [
        *("### Eval failed", "too few", "#### General"),
        "| Name | Count |\n| --- | ---: |\n| a | 1,200 |\n| bb | 0 |",
        *("#### Particular", "Why.", "See:", "```sh\nretold ls\n```\n"),
    ]


def test_text_lists_the_first_few_and_a_page_all():
    names = [f"name{n}" for n in range(12)]
    table = doc.Table(["a"], [[f"row{n}"] for n in range(3)], listed=2)
    text, markdown, html = (draw(of(table, doc.Bullets("Odd", names, True)), m) for m in MEDIA)
    for drawn in text, markdown:
        assert "row2" not in drawn and "and 1 more" in drawn and "name9 and 2 more." in drawn
    assert "row2" in html and "name11" in html


def test_a_narrow_screen_rounds_then_drops_then_cuts_and_a_pipe_does_none():
    path = "/a/long/way/to/the/project"
    columns = [doc.Column("Path", room=80, keep_end=True), *doc.figures("In")]
    columns += [*doc.figures("Cached", minor=True), ""]
    document = of(doc.Table(columns, [[path, 1_234_567, 1_000_000, doc.Bar(1)]]))
    whole = f"{path}  1,234,567  1,000,000  {'█' * 20}"
    assert draw(document, "text").splitlines()[1] == screen(document, 80)[1] == whole
    assert screen(document, 55)[1] == f"{path}  1.23M      1M  {'█' * 12}"
    assert screen(document, 47)[1] == f"{path}  1.23M  {'█' * 12}"
    assert screen(document, 30)[1] == f"…{path[-14:]}  1.23M  {'█' * 6}"


def test_a_screen_wraps_notes_but_not_commands():
    long = "word " * 12 + "end"
    lines = screen(of(doc.Note(long), doc.Hint("See", [long])), 40)
    assert [len(line) for line in lines] == [39, 23, 68]


@pytest.mark.parametrize("medium", MEDIA)
def test_one_case_shows_every_score_and_what_was_expected(medium, tmp_path):
    checks = [s.contains("yes"), s.contains("please")]
    sample = Sample("a", "?", expected="politeness")
    saved = run_eval(Eval("e", lambda *_: "yes", [sample], checks), tmp_path)
    for report in eval_report(saved), grade_report(saved, next(saved.results())):
        drawn = draw(report, medium)
        assert all(
            text in drawn for text in ("contains('yes')", "contains('please')", "politeness")
        )
        assert "95% interval" not in drawn


@pytest.mark.parametrize("command", ["show", "export --to html", "export --to markdown"])
def test_a_session_is_drawn_with_no_code_for_running_or_reading_evals(command):
    arguments = [*command.split(), str(ROOT / "examples/session.jsonl")]
    code = (
        f"import sys, retold.cli; retold.cli.cli({arguments}, standalone_mode=False);"
        "print([name for name in sys.modules if name.endswith(('.saved', '.evals.running'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).rstrip().endswith(b"[]")
