"""Opening, reporting, regrading and comparing saved evals. `golden/` must open for ever."""

import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import cli

from retold import Eval, RetoldError, Sample, SavedEval, Transcript, compare, run_eval
from retold import scorers as s
from retold.model import atif as atif_reading

GOLDEN = Path(__file__).with_name("golden")
SECRET = "sk-ant-" + "a1B2" * 8


def test_the_golden_eval_reads_as_it_did_when_it_was_saved():
    saved = SavedEval(GOLDEN)
    assert [(r.case.key, r.verdict, r.attempts, r.cost_usd) for r in saved.results()] == [
        ("golden/recorded@local[tone=dry]", "passed", 1, 0.25),
        ("golden/recorded@gpt-5[tone=dry]", "skipped", 1, 0),
        ("golden/returned@local[tone=dry]", "failed", 1, 0),
        ("golden/returned@gpt-5[tone=dry]", "skipped", 1, 0),
        ("golden/outage@local[tone=dry]", "na", 2, 0.5),
        ("golden/outage@gpt-5[tone=dry]", "skipped", 1, 0),
        ("golden/crash@local[tone=dry]", "failed", 1, 0.25),
        ("golden/crash@gpt-5[tone=dry]", "skipped", 1, 0),
    ]
    assert (saved.summary.verdict, saved.problems) == ("inconclusive", [])
    for name, answer in ("recorded@local", "It shipped."), ("returned@local", "No idea."):
        (result,) = saved.find(name)
        transcript = saved.transcript(result.case)
        assert transcript.final_response == answer
        assert transcript.tool_invocations()[0].arguments == {"id": 17}


def test_a_later_version_is_refused_and_later_keys_are_not(tmp_path):
    folder = shutil.copytree(GOLDEN, tmp_path / "copy")
    for file in folder.iterdir():
        text = file.read_text().replace('"verdict"', '"new":1,"verdict"')
        file.write_text(text, newline="\r\n")
    assert SavedEval(folder).summary == SavedEval(GOLDEN).summary
    manifest = folder / "eval.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    assert "Upgrade retold" in cli("report", folder, status=2).stderr


def test_show_lists_cases_and_opens_one():
    assert cli("show", GOLDEN).stdout.count("golden/") == 8
    shown = cli("show", GOLDEN, "--case", "returned@local").stdout
    assert all(part in shown for part in ("Where is order 17?", "No idea.", "contains('shipped')"))
    assert "did you mean" in cli("show", GOLDEN, "--case", "golden/retuned", status=2).stderr


def test_export_writes_one_case_or_all(tmp_path):
    one = cli("export", GOLDEN, "--case", "returned", "--to", "transcript").stdout
    assert Transcript.from_json(one).metadata == {"by": "hand"}
    cli("export", GOLDEN, "--to", "atif", "-o", tmp_path)
    documents = {path.name[7:12]: json.loads(path.read_text()) for path in tmp_path.iterdir()}
    assert [atif_reading.read(document)[1] for document in documents.values()] == [[]] * 4
    assert documents["recor"]["extra"]["reward"]["pass"] is True
    cli("export", GOLDEN, "--case", "recorded", "--to", "retold", "-o", tmp_path / "case.jsonl")
    assert not cli("score", tmp_path / "case.jsonl", "-c", "tool_called('lookup')").stderr


def test_score_regrades_with_the_edited_file_and_runs_nothing(bench):
    bench.write("""
        def agent(sample, cx):
            note(sample.id)
            return "yes"
        e = Eval("e", agent, samples(1, 2), [lambda sample, t: t.final_response == "no"])
    """)
    bench.run(status=1)
    before = (bench.out / "cases.jsonl").read_bytes()
    bench.file.write_text(bench.file.read_text().replace('"no"', "sample.expected"))
    cli("score", bench.out, "-o", bench.folder / "new")
    assert SavedEval(bench.folder / "new").summary.passed == 2
    failed = cli("score", bench.out, "--check", "contains('no')", status=1)
    assert f"retold show {bench.out} --case e/1" in failed.stdout
    assert (len(bench.notes), (bench.out / "cases.jsonl").read_bytes()) == (2, before)
    assert "add --checks" in cli("score", GOLDEN, status=2).stderr


def test_reports_mask_secrets_and_keep_text_as_text(bench):
    bench.write(f"""
        answer = "=1+1 {SECRET} <img src=x> | \\x1b[2J\\x00 ]]>"
        def agent(sample, cx):
            error = answer if sample.id == "2" else None
            return Transcript(answer, error=error, metrics={{"m": 2}})
        e = Eval("e", agent, samples("=a|b", 2), [s.contains("yes")])
    """)
    names = ["r.txt", "r.md", "r.json", "r.jsonl", "r.csv", "r.xml", "r.html"]
    options = [part for name in names for part in ("--report", bench.folder / name)]
    done = cli("eval", bench.file, "-o", bench.out, *options, status=1)
    assert "2 secrets masked" in done.stdout and done.stderr.count("secrets masked") == 4
    reports = {name[2:]: (bench.folder / name).read_text("utf-8") for name in names}
    for text in reports.values():
        assert SECRET not in text and "REDACTED" in text and "\x1b" not in text
    assert cli("report", bench.out, "--to", "markdown").stdout == reports["md"]
    assert "\\<img" in reports["md"] and "e/=a\\|b" in reports["md"]
    row = next(csv.DictReader(io.StringIO(reports["csv"])))
    assert (row["sample"], row["answer"][:5], row["m"]) == ("'=a|b", "'=1+1", "2.0")
    assert json.loads(reports["json"])["secrets_masked"] == 3
    assert len(ElementTree.fromstring(reports["xml"]).findall(".//failure")) == 2


def test_one_common_fault_hides_no_other_in_the_report(bench):
    bench.write("""
        def agent(sample, cx):
            raise {"rare": KeyError, "outage": InfraError}.get(sample.id, ValueError)("x")
        e = Eval("e", agent, samples(*range(30), "rare", "outage"), [s.non_empty()])
    """)
    shown = cli("eval", bench.file, "--retries", 0, status=3).stdout
    assert "e/rare" in shown and "e/outage" in shown and "25 more did not pass" in shown


def test_what_a_run_returns_is_what_its_folder_holds(tmp_path):
    def agent(sample, cx):
        return Transcript.infra_error("down") if sample.id == "1" else "yes"

    flaky = Eval("e", agent, [Sample(str(n), "?") for n in range(3)], [s.non_empty()])
    run_eval(flaky, tmp_path, retries=0)
    with (tmp_path / "cases.jsonl").open("a") as file:
        file.write('{"result":{"ca')
    results = list(run_eval(flaky, tmp_path, resume=True, retries=0).results())
    assert results == list(SavedEval(tmp_path).results())
    assert [result.attempts for result in results] == [1, 2, 1]


def test_junit_shows_an_outage_as_an_error():
    root = ElementTree.fromstring(cli("report", GOLDEN, "--to", "junit").stdout)
    found = [len(root.findall(f".//{tag}")) for tag in ("testcase", "failure", "error", "skipped")]
    stated = [int(root.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert found == stated == [8, 2, 1, 4]


def by_model(sample, cx):
    """A model named `7` fails the samples below 7, and costs more the fewer it fails."""
    answer = "yes" * (int(sample.id) >= int(cx.model))
    return Transcript(answer, usage={"cost_usd": 1 / (1 + int(cx.model))})


def saved_for(folder, ids, *models):
    samples = [Sample(str(id), "?") for id in ids]
    return run_eval(Eval("e", by_model, samples, [s.non_empty()], models=models), folder)


def test_compare_pairs_by_sample_and_worse_exits_with_1(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    saved_for(old, range(21), "0")
    saved_for(new, range(22, 0, -1), "7")
    found = json.loads(cli("compare", old, new, "--json", status=1).stdout)
    assert (found["verdict"], found["pairs"], found["difference"]) == ("worse", 20, -0.3)
    assert (found["p_value"], found["cost_change"]) == (2 / 64, -0.875) and found["interval"][1] < 0
    assert [flip["sample"] for flip in found["regressed"]] == [f"e/{n}" for n in range(1, 7)]
    assert [found[side]["unmatched"] for side in ("before", "after")] == [["e/0"], ["e/22", "e/21"]]
    assert "BETTER: +30.0 points" in cli("compare", new, old).stdout
    assert "### Eval undecided" in cli("compare", old, old, "--to", "markdown").stdout
    cli("compare", old, GOLDEN, status=3)


def test_compare_picks_models_and_five_flips_decide_nothing(tmp_path):
    both = saved_for(tmp_path / "both", range(20), "0", "5")
    shown = cli("compare", f"{both.folder}@0", f"{both.folder}@5").stdout
    assert "UNDECIDED: -25.0 points" in shown and "to +0.0; p = 0.062" in shown
    assert compare(both, both).pairs == 20
    with pytest.raises(RetoldError, match="Pick one"):
        compare(both, saved_for(tmp_path / "other", range(3), "9"))


def test_a_damaged_record_stays_unscored_however_often_it_is_regraded(tmp_path):
    cases = saved_for(tmp_path / "0", [1], "0").folder / "cases.jsonl"
    cases.write_text(cases.read_text().replace('"events":[', '"events":[7,'))
    for n in range(2):
        check = "-c", "tool_not_called('x')"
        cli("score", tmp_path / str(n), *check, "-o", tmp_path / str(n + 1), status=3)


def test_junit_does_not_count_allowed_outages_as_errors(tmp_path):
    cli("score", GOLDEN, "-c", "non_empty()", "--max-na", 1, "-o", tmp_path, status=1)
    assert (
        ElementTree.fromstring(cli("report", tmp_path, "--to", "junit").stdout)[0].get("errors")
        == "0"
    )
