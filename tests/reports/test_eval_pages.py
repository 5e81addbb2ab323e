"""The eval report and the comparison, as a browser shows them."""

# ruff: noqa: F811

import pytest
from browser import chromium, page  # noqa: F401

from retold import Eval, Sample
from retold import scorers as s
from retold.evals.reading.compare import compare
from retold.evals.reading.saved import SavedEval
from retold.evals.running.runner import run_eval
from retold.reports import document, draw
from retold.reports.evals import comparison_report, eval_report

expect = pytest.importorskip("playwright.sync_api").expect
KEY = "sk-ant-" + "a1" * 20
BAD = "<script>ran=1</script><img src=https://a.example/x>"


def evaluated(folder, failing):
    def agent(sample, cx):
        cx.recorder.result(cx.recorder.call("lookup", {}), f"row {sample.id}")
        cx.recorder.metric("relevance", 0.25)
        if sample.id not in failing:
            return "It has shipped."
        # The stream cuts the secret in two.
        cx.recorder.text(f"{BAD} {KEY[:12]}")
        cx.recorder.text(KEY[12:])

    samples = [Sample(id, f"Where is {id}?") for id in ("a", "b", "c", BAD)]
    return run_eval(Eval("support", agent, samples, [s.contains("shipped")], trials=2), folder)


@pytest.fixture
def show(page, tmp_path):
    def opened(report):
        html = draw(report, "html")
        assert KEY[12:] not in html
        (tmp_path / "page.html").write_text(html, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("body :is(script, img)").count() == 0

    return opened


def test_a_square_of_the_grid_opens_its_scores_above_its_transcript(page, show, tmp_path):
    show(eval_report(evaluated(tmp_path / "saved", {"b"})))
    expect(page.locator("h1")).to_have_text("support failed")
    expect(page.locator(".byline").first).to_contain_text("4 secrets masked")
    expect(page.get_by_role("row", name="support 75%")).to_contain_text("30.1% to 95.4%")
    expect(page.get_by_role("row", name="relevance support")).to_contain_text("0.25")
    expect(page.locator(".square")).to_have_count(8)
    page.locator(".square[data-status=failed]").last.click()
    case = page.locator(".case[open]")
    expect(case.locator("summary b").first).to_have_text("support/b#1")
    expect(case.locator(".answer")).to_have_text(f"{BAD} [REDACTED]")
    assert "row b" in case.locator(".result").text_content()
    scores, transcript = (case.locator(part).bounding_box() for part in (".wide", ".transcript"))
    assert scores["y"] < transcript["y"]


def test_a_full_page_keeps_the_failures_and_counts_the_rest(page, show, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "MAX_SESSIONS", 2)
    show(eval_report(evaluated(tmp_path / "saved", {"c"})))
    expect(page.locator(".case > summary b")).to_have_text(["support/c#0", "support/c#1"])
    expect(page.locator("p.remark")).to_contain_text("6 cases")


def test_a_damaged_sample_costs_only_its_own_transcripts(page, show, tmp_path):
    samples = evaluated(tmp_path / "saved", set()).folder / "samples.jsonl"
    samples.write_bytes(samples.read_bytes()[1:])
    show(eval_report(SavedEval(samples.parent)))
    expect(page.locator(".case .transcript")).to_have_count(6)
    expect(page.locator(".case p.problems")).to_have_count(2)


def test_a_comparison_sums_up_each_side_by_the_check_that_changed(page, show, tmp_path):
    def run(answer):
        checks = [s.contains("shipped"), s.contains("please")]
        return run_eval(Eval("e", lambda *_: answer, [Sample("a", "?")], checks), tmp_path / answer)

    show(comparison_report(compare(run("please"), run("go"))))
    expect(page.locator("#rows > h3")).to_have_text("e/a contains('please'): 1/1 → 0/1")
    expect(page.locator(".case > summary .badge")).to_have_text(["passed", "failed"])


def test_a_comparison_shows_both_sides_of_each_change(page, show, tmp_path):
    before, after = evaluated(tmp_path / "old", {"a"}), evaluated(tmp_path / "new", {"b", BAD})
    show(comparison_report(compare(before, after)))
    expect(page.locator(".tiles")).to_contain_text("75% → 50%")
    expect(page.get_by_role("row", name="support pass rate")).to_contain_text("-25.0")
    expect(page.locator("#rows > h2")).to_have_text(["Regressed", "Improved"])
    verdicts = ["passed", "failed", "passed", "failed", "failed", "passed"]
    expect(page.locator(".case > summary .badge")).to_have_text(verdicts)
    expect(page.locator(".case .transcript")).to_have_count(6)
