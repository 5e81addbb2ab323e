import csv
import io
import json
import shutil
import subprocess
import sys
import time
from datetime import date, timedelta

import pytest
from agents import Chat, Rollout
from claude import Log, use
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, SAMPLES, cli, load, needs_samples, samples

import retold
from retold.cli.output import print_document
from retold.errors import RetoldError
from retold.formats import find
from retold.formats import formats as known_formats
from retold.index.filters import filters_of
from retold.reports.logs import listing_report


def claude(path, *replies, session=None, **common):
    """Each reply is `(response id, input tokens, output tokens)`, and makes one call."""
    log = Log(session or path.stem, **common)
    log.user("Go")
    for id, input, output in replies:
        log.reply(use("Read", f"call_{id}"), id=id, input=input, output=output)
    return log.save(path)


@pytest.fixture
def zone(monkeypatch):
    if not hasattr(time, "tzset"):
        pytest.skip("the time zone cannot be set here")
    yield lambda name: (monkeypatch.setenv("TZ", name), time.tzset())
    monkeypatch.undo()
    time.tzset()


@needs_samples
@pytest.mark.parametrize("agent", ["claude-code", "codex", "gemini-cli"])
def test_each_folder_gives_its_total(agent):
    expected = load(SAMPLES / "logs" / agent / "expected.json")["total"]
    for by in ("day", "model", "project", "agent", "session"):
        report = retold.usage(SAMPLES / "logs" / agent, by=by)
        total = report.total
        assert expected["tokens"] == {
            "input": total.input_tokens - total.cache_read_tokens - total.cache_write_tokens,
            "output": total.output_tokens,
            "cache_read": total.cache_read_tokens,
            "cache_write": total.cache_write_tokens,
        }
        assert total.tool_calls == sum(r.tool_calls for r in report.rows) == expected["tool_calls"]
        assert total.input_tokens == sum(row.input_tokens for row in report.rows)
        assert total.cost_usd == pytest.approx(sum(row.cost_usd or 0 for row in report.rows))


def check_agrees(path):
    session, total = retold.read(path), retold.usage(path).total
    spend = session.spend()
    assert total.cost_usd == pytest.approx(spend.cost_usd)
    for name in set(spend.__struct_fields__) - {"cost_usd"}:
        assert getattr(total, name) == getattr(spend, name), (path, name)
    assert total.tool_calls == sum(1 for span in session.tree() for _ in span.calls())
    return session.format


@needs_samples
def test_one_file_of_any_format_costs_what_its_session_does():
    skipped = {one.path for one in retold.ls(SAMPLES).skipped}
    files = [path for path in find([SAMPLES.resolve()]) if str(path) not in skipped]
    formats = {check_agrees(path) for path in [*files, ROOT / "examples/session.jsonl"]}
    assert formats >= {format.name for format in known_formats()} - {"messages", "transcript"}


@pytest.mark.parametrize(
    "stated",
    [
        {"total_prompt_tokens": 900, "total_completion_tokens": 90},
        {"total_cost_usd": 2.5},
        {"total_prompt_tokens": 900, "total_cost_usd": 2.5},
    ],
)
@pytest.mark.parametrize("model", ["gpt-5.2", "home-made"])
def test_totals_that_a_source_states_win(tmp_path, stated, model):
    metrics = {"prompt_tokens": 100, "completion_tokens": 10}
    steps = [
        {"source": "agent", "message": "A", "metrics": metrics},
        {"source": "agent", "message": "B"},
    ]
    trajectory = {
        "schema_version": "ATIF-v1.6",
        "session_id": "t",
        "agent": {"name": "a", "version": "1", "model_name": model},
        "steps": [step | {"step_id": n} for n, step in enumerate(steps, 1)],
        "final_metrics": stated,
    }
    (path := tmp_path / "t.json").write_text(json.dumps(trajectory))
    check_agrees(path)


@pytest.mark.parametrize("tool", samples("../tools/make_corpus.py"))
def test_a_generated_corpus_gives_its_truth(tmp_path, tool):
    command = [sys.executable, tool, "--out", tmp_path, "--megabytes", "9", "--seed", "31"]
    subprocess.run(command, check=True, capture_output=True)
    truth = load(tmp_path / "truth.json")
    report = json.loads(cli("usage", tmp_path, "--by", "session", "--json").stdout)
    assert {r["key"]: (r["output_tokens"], r["tool_calls"]) for r in report["rows"]} == {
        id: (own["output_tokens"], own["tool_calls"]) for id, own in truth["sessions"].items()
    }
    assert truth["needles"] == {
        word: len(retold.search(word, tmp_path).matches) for word in truth["needles"]
    }


@settings(max_examples=15)
@given(
    st.lists(
        st.dictionaries(st.integers(1, 5), st.integers(1, 3), min_size=1), min_size=1, max_size=4
    )
)
def test_a_response_counts_once_at_its_fullest(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("logs")
    for n, outputs in enumerate(files):
        claude(folder / f"s{n}.jsonl", *((f"r{id}", id, out) for id, out in outputs.items()))
    ids = {id for outputs in files for id in outputs}
    report = retold.usage(folder)
    assert (report.total.input_tokens, report.total.tool_calls) == (sum(ids), len(ids))
    assert report.total.output_tokens == sum(max(f.get(id, 0) for f in files) for id in ids)
    assert report.counted.copies == sum(map(len, files)) - len(ids)


def test_a_reused_id_with_other_counts_is_no_copy_and_the_older_session_pays(tmp_path):
    claude(tmp_path / "z-first.jsonl", ("r1", 10, 1))
    claude(tmp_path / "a-resumed.jsonl", ("r1", 10, 1), ("r2", 200, 1))
    claude(tmp_path / "gateway.jsonl", ("r1", 3000, 1))
    rows = retold.usage(tmp_path, by="session").rows
    assert {r.key: r.input_tokens for r in rows} == {
        "z-first": 10,
        "a-resumed": 200,
        "gateway": 3000,
    }


def test_responses_without_ids_are_copies_only_within_one_session(tmp_path):
    first, second = Rollout(), Rollout()
    for log in (first, second):
        log.turn("Same", "Same")
    shutil.copy(first.save(tmp_path), tmp_path / "copy.jsonl")
    second.save(tmp_path)
    report = retold.usage(tmp_path)
    assert (report.total.input_tokens, report.counted.copies, report.counted.sessions) == (
        200,
        1,
        2,
    )


def test_trials_that_share_an_id_and_a_prompt_are_no_copies(tmp_path):
    for trial in (1, 2):
        metrics = {"prompt_tokens": 100, "completion_tokens": trial}
        step = {"step_id": 1, "source": "agent", "message": "A", "metrics": metrics}
        trajectory = {"schema_version": "ATIF-v1.6", "session_id": "task", "steps": [step]}
        (tmp_path / f"{trial}.json").write_text(json.dumps(trajectory))
    report = retold.usage(tmp_path)
    assert (report.total.input_tokens, report.counted.sessions) == (200, 2)


def test_days_and_filters_go_by_each_request_in_local_time(tmp_path, zone):
    log = Log()
    for when, input in [("18:14:00", 1), ("18:16:00", 10), ("18:22:00", 100)]:
        log.reply("Hi", input=input, timestamp=f"2026-05-01T{when}Z")
    log.save(tmp_path / "s1.jsonl")

    def days(**filters):
        return {row.key: row.input_tokens for row in retold.usage(tmp_path, **filters).rows}

    zone("UTC0")
    assert days() == days(since=date(2026, 5, 1), until="2026-05-01") == {"2026-05-01": 111}
    assert days(since="2026-05-01T18:15:30", until="2026-05-01 18:20") == {"2026-05-01": 10}
    zone("NPT-5:45")
    assert days() == days(since="2026-05", until="2026/5") == {"2026-05-01": 1, "2026-05-02": 110}
    assert days(since="20260502") == {"2026-05-02": 110}
    assert days(since="7d", until="today") == {}


@pytest.mark.parametrize("text", ["01/02/2026", "2026-13-01", "soon", "9999999999999d"])
def test_an_unclear_time_is_refused(text):
    with pytest.raises(RetoldError, match="Put the year first"):
        filters_of(since=text)


def test_filters_choose_projects_agents_and_models(tmp_path, monkeypatch):
    log = Log(cwd=str(tmp_path.resolve()))
    log.reply("A", input=1, model="claude-haiku-4-5")
    log.reply("B", input=10, model="claude-opus-4-5")
    log.save(tmp_path / "s1.jsonl")
    codex = Rollout()
    codex.turn("Go", "Gone")
    codex.save(tmp_path)
    monkeypatch.chdir(tmp_path)
    for filters, tokens in [
        ({"model": "OPUS"}, 10),
        ({"model": "gpt-*"}, 100),
        ({"agent": "claude"}, 11),
        ({"project": "srv/api/"}, 100),
        ({"project": "."}, 11),
    ]:
        assert retold.usage(tmp_path, **filters).total.input_tokens == tokens
        assert len(retold.ls(tmp_path, **filters).sessions) == 1


def test_prices_follow_the_price_file_without_reading_the_logs_again(tmp_path, home, monkeypatch):
    log = Log()
    log.reply("Hi", input=10**6, output=0, model="home-made")
    log.save(tmp_path / "s1.jsonl")
    total = retold.usage(tmp_path).total
    assert (total.cost_usd, total.unpriced) == (None, ("home-made",))
    monkeypatch.delattr("retold.index.database.read")
    for price in (2, 3):
        prices = f'[[price]]\nmodel = "home-made"\ninput = {price}\noutput = 0\n'
        monkeypatch.setenv("RETOLD_PRICES", str(path := home / f"{price}.toml"))
        path.write_text(prices)
        assert retold.usage(tmp_path).total.cost_usd == price


def test_the_table_explains_its_total_and_csv_keeps_text_as_text(tmp_path):
    log = Log(cwd="=cmd()")
    log.reply("Cut short", stop=None)
    log.reply("Hi", model="home-made")
    shutil.copy(log.save(tmp_path / "s1.jsonl"), tmp_path / "copy.jsonl")
    silent = Rollout()
    silent.message("assistant", "No counts")
    silent.save(tmp_path)
    out = cli("usage", tmp_path, "--by", "agent").stdout
    assert "█" in out
    assert out.splitlines()[2].split() == ["codex", "1", "?", "?", "?", "?", "0", "?"]
    for words in (
        "Counted 3 requests in 2 sessions (3 files)",
        "2 requests that another file holds too",
        "1 request without final counts; 1 request without any usage",
        "Not in the cost: home-made",
    ):
        assert words in out
    rows = csv.DictReader(io.StringIO(cli("usage", tmp_path, "--by", "project", "--csv").stdout))
    assert [(r["key"], r["input_tokens"]) for r in rows] == [("'=cmd()", "20"), ("/srv/api", "")]


def test_csv_says_what_a_row_is_before_what_it_spent(tmp_path):
    claude(tmp_path / "s1.jsonl", ("r1", 10, 1))
    assert cli("usage", tmp_path, "--by", "agent", "--csv").stdout.splitlines() == [
        "key,title,requests,input_tokens,cache_read_tokens,cache_write_tokens,output_tokens,"
        "reasoning_tokens,tool_calls,cost_usd,reported,lower_bound,unpriced",
        "claude-code,,1,10,0,0,1,0,1,4.5e-05,true,false,",
    ]


def test_a_session_that_lost_its_only_request_is_a_lower_bound_in_every_view(tmp_path):
    path = claude(tmp_path / "s1.jsonl")
    path.write_bytes(path.read_bytes() + b'{"type": "assistant", "mess\n')
    report = retold.usage(path)
    views = [retold.read(path).spend(), *retold.ls(path).sessions, report.total, *report.rows]
    assert [(one.lower_bound, one.reported) for one in views] == [(True, False)] * 4


def test_a_cost_that_lacks_a_surcharge_is_counted(tmp_path):
    log = Log()
    log.reply("Hi")
    log.reply("Hi", model="claude-opus-4-6")
    log.records[-1]["message"]["usage"]["inference_geo"] = "moon"
    check_agrees(path := log.save(tmp_path / "s1.jsonl"))
    report = retold.usage(path)
    assert (report.counted.surcharged, report.total.lower_bound) == (1, True)


def test_copies_that_went_different_ways_are_both_listed_and_checked(tmp_path):
    claude(tmp_path / "start.jsonl", ("a", 10, 1), session="same")
    claude(tmp_path / "left.jsonl", ("a", 10, 1), ("b", 20, 1), session="same")
    claude(tmp_path / "right.jsonl", ("a", 10, 1), ("c", 40, 1), session="same")
    assert sorted(one.input_tokens for one in retold.ls(tmp_path).sessions) == [30, 50]
    assert retold.usage(tmp_path).total.input_tokens == 70
    policy = ("--agent", "claude", "--check", 'tool_called("Read")', "--json")
    assert json.loads(cli("score", tmp_path, *policy).stdout)["summary"]["passed"] == 2
    cli("show", "same")


@pytest.mark.parametrize(("id", "paid"), [("7c0a0c1e-1111-4111-8111-111111111111", 1), ("m", 2)])
def test_without_response_ids_only_a_uuid_marks_a_copy_in_another_session(tmp_path, id, paid):
    for chat in (Chat(), Chat()):
        chat.user("Go")
        chat.reply("Done", id=id)
        chat.save(tmp_path)
    assert retold.usage(tmp_path).total.requests == paid


@pytest.mark.parametrize(
    ("typed", "since", "until"),
    [
        *[(day, "2026-03-01", "2026-03-01") for day in ("1 March 2026", "Mar 1, 2026")],
        ("march 2026", "2026-03-01", "2026-03-31"),
        ("2026", "2026-01-01", "2026-12-31"),
    ],
)
def test_a_period_may_be_written_out(typed, since, until):
    assert filters_of(typed, typed) == filters_of(since, until)


def test_last_month_ends_where_this_one_starts():
    last = date.today().replace(day=1) - timedelta(1)
    assert filters_of("last month", "last month") == filters_of(last.replace(day=1), last)
    assert filters_of(until="last month").until == filters_of("this month").since


def test_a_list_fits_its_terminal_with_wide_characters(tmp_path, capsys, monkeypatch):
    log = Log()
    log.user("檢查" * 40)
    sessions = retold.ls(log.save(tmp_path / "wide.jsonl")).sessions
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_document(listing_report(sessions))
    assert len(capsys.readouterr().out.splitlines()) == 2
