"""Reports for programs: CSV, and a saved eval as JSON, JSON Lines, CSV and JUnit.

An eval is written a piece at a time. Text stays text: a spreadsheet runs no cell as a formula.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from retold.model.secrets import Masker
from retold.model.value import Json, json_text
from retold.reports.words import inert, show_command

if TYPE_CHECKING:
    from retold.evals.reading.results import Result
    from retold.evals.reading.saved import SavedEval


_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def csv_text(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Numbers stay numbers, and None is an empty cell. Lines end in CRLF, so write it as bytes."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in (headers, *rows))
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return value
    text = inert(given := str(value))
    return f"'{text}" if given.startswith(_FORMULA) or text.lstrip().startswith(_FORMULA) else text


_encode = msgspec.json.Encoder().encode
_NOT_XML = re.compile("[\ufffe\uffff]")


def _case(result: "Result", masker: Masker) -> Json:
    case, text, spend = result.case, masker.text, result.spend
    scores = [score.to_document() for score in result.scores]
    for score in scores:
        score["scorer"], score["reason"] = text(score["scorer"]), text(score["reason"])
    return {
        "key": text(case.key),
        "eval": case.variant.eval,
        "sample": text(case.sample),
        "model": case.variant.model,
        "params": case.variant.params and masker.value(case.variant.params),
        "trial": case.trial,
        "seed": case.seed,
        "verdict": result.verdict,
        "passed": result.verdict == "passed",
        "error": result.error and text(result.error),
        "error_kind": result.error_kind if result.error is not None else None,
        "attempts": result.attempts,
        "input_tokens": spend.input_tokens if spend.reported else None,
        "output_tokens": spend.output_tokens if spend.reported else None,
        "cost_usd": spend.cost_usd,
        "judge_cost_usd": result.judge_spend.cost_usd,
        "duration_ms": result.duration_ms,
        "tool_calls": result.tool_calls,
        "scores": scores,
        "metrics": result.metrics,
    }


def _full_cases(saved: "SavedEval", masker: Masker) -> Iterator[Json]:
    for result in saved.results():
        sample = saved.sample(result.case)
        texts = {
            "input": sample.prompt,
            "expected": sample.expected,
            "answer": saved.transcript(result.case).final_response,
        }
        # First, since a reason may quote a secret without the name that gives it away.
        texts = masker.value(texts)
        yield _case(result, masker) | texts


def json_report(saved: "SavedEval", masker: Masker, origin: Path | None = None) -> Iterator[bytes]:
    head = {"summary": masker.value(saved.summary), "folder": str(origin or saved.folder)}
    yield msgspec.json.format(_encode(head))[:-2] + b',\n  "cases": ['
    results, comma = saved.results(), b"\n    "
    while cases := [_encode(_case(result, masker)) for result in islice(results, 500)]:
        yield comma + b",\n    ".join(cases)
        comma = b",\n    "
    yield b'\n  ],\n  "secrets_masked": %d\n}\n' % masker.count


def jsonl_report(saved: "SavedEval", masker: Masker) -> Iterator[bytes]:
    return (_encode(case) + b"\n" for case in _full_cases(saved, masker))


def csv_report(saved: "SavedEval", masker: Masker) -> Iterator[bytes]:
    """A row for each case, with a column for each check and each metric."""
    labels = {planned.name: planned.checks for planned in saved.manifest.evals}
    checks = list(dict.fromkeys(label for some in labels.values() for label in some))
    metrics = sorted({name for variant in saved.summary.variants for name in variant.metrics})
    first = ["key", "eval", "sample", "model", "params", "trial", "verdict", "input", "expected"]
    first += ["answer", "attempts", "input_tokens", "output_tokens", "cost_usd", "duration_ms"]

    def row(case: Json) -> list[object]:
        scores = dict(zip(labels[case["eval"]], case["scores"], strict=False))
        failed = (f"{s['scorer']}: {s['reason']}" for s in case["scores"] if not s["pass"])
        return [
            *(json_text(v) if isinstance(v := case[name], dict | list) else v for name in first),
            "; ".join(failed) if case["error"] is None else case["error"],
            *(s["value"] if (s := scores.get(c)) and not s.get("na") else None for c in checks),
            *map(case["metrics"].get, metrics),
        ]

    headers = [*first, "reason", *map(masker.text, checks), *metrics]
    yield csv_text(headers, map(row, _full_cases(saved, masker))).encode()


def junit_report(saved: "SavedEval", masker: Masker) -> Iterator[bytes]:
    """N/A is an `error` unless the gate allows it, so that no outage is shown as green."""
    from xml.sax.saxutils import escape, quoteattr

    def shown(value: object) -> str:
        return _NOT_XML.sub("", inert(masker.text(str(value))))

    def tag(name: str, /, **attributes: object) -> str:
        given = {key: value for key, value in attributes.items() if value is not None}
        return f"<{name}{''.join(f' {key}={quoteattr(shown(v))}' for key, v in given.items())}>"

    def remark(kind: str, reason: str) -> str:
        """Some CI servers show the attribute, and GitLab the text."""
        text = shown(reason)
        return f"<{kind} message={quoteattr(text)}>{escape(text)}</{kind}>"

    s = saved.summary
    excused = s.verdict != "inconclusive"
    kinds = {"failed": "failure", "skipped": "skipped", "na": "skipped" if excused else "error"}
    # What is wrong with the run as a whole is a test case of its own.
    whole = {}
    if s.not_run:
        cause = f": {saved.manifest.stopped}" if saved.manifest.stopped else ""
        whole["not run"] = f"{s.not_run:,} cases were not run{cause}"
    elif not excused and not s.na:
        whole["verdict"] = s.reason
    na = s.na - s.not_run + len(whole)
    totals = {
        "tests": s.scored + s.skipped + na,
        "failures": s.failed,
        "errors": 0 if excused else na,
        "skipped": s.skipped + na if excused else s.skipped,
    }
    name = ", ".join(planned.name for planned in saved.manifest.evals)
    start = tag("testsuites", **totals) + "\n" + tag("testsuite", name=name, **totals)
    yield f'<?xml version="1.0" encoding="utf-8"?>\n{start}\n'.encode()
    for r in saved.results():
        seconds = None if r.duration_ms is None else r.duration_ms / 1000
        text = tag("testcase", classname=r.case.variant.label, name=r.case.key, time=seconds)
        if r.verdict in kinds:
            text += remark(kinds[r.verdict], f"{r.reason}\n{_see(saved, r)}")
        yield f"{text}</testcase>\n".encode()
    for title, reason in whole.items():
        text = tag("testcase", classname=name, name=title) + remark(kinds["na"], reason)
        yield f"{text}</testcase>\n".encode()
    yield b"</testsuite>\n</testsuites>\n"


DATA_REPORTS: dict[str, Callable[["SavedEval", Masker], Iterator[bytes]]] = {
    "json": json_report,
    "jsonl": jsonl_report,
    "csv": csv_report,
    "junit": junit_report,
}


def logs_json(saved: "SavedEval") -> Json:
    """For `score` on logs, where a case goes by its path and its session."""
    summary = saved.summary
    cases = [
        {
            "path": result.log.path,
            "session": result.log.session,
            "verdict": result.verdict,
            "passed": result.verdict == "passed",
            "scores": [score.to_document() for score in result.scores],
            "problems": result.log.problems,
            "error": result.error,
        }
        for result in saved.results()
        if result.log
    ]
    return {
        "summary": {name: getattr(summary, name) for name in ("passed", "failed", "na", "skipped")},
        "verdict": summary.verdict,
        "judge_spend": summary.judge_spend,
        "checks": saved.manifest.evals[0].checks,
        "cases": cases,
    }


def _see(saved: "SavedEval", result: "Result") -> str:
    return (
        show_command(result.log.path) if result.log else show_command(saved.folder, result.case.key)
    )
