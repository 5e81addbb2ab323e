"""retold against its peers, side by side. Each job checks that both give the right answer."""

import json
import re
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from measure import PROGRAMS, RETOLD, Command, once, run, side_by_side

COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
HEADERS = [
    "Job",
    "Peer",
    "retold: wall, CPU, MB",
    "Peer: wall, CPU, MB",
    "Times as fast",
    "Target",
    "Met",
]


def row(job, peer, ours, theirs, target):
    ratio = theirs.wall / ours.wall
    figures = [f"{t.wall:.2f} s, {t.cpu:.2f} s, {t.peak_mb:.0f}" for t in (ours, theirs)]
    return [
        job,
        peer,
        *figures,
        f"{ratio:.2f}",
        f"{target:.2g}",
        "yes" if ratio >= target else "NO",
    ]


def tokens(truth):
    return sum(truth[name] for name in COUNTS)


def usage_total(_, output):
    total = json.loads(output)["total"]
    return total["input_tokens"] + total["output_tokens"]


def passed(_, output):
    return int(re.search(r"([\d,]+) passed", output)[1].replace(",", ""))


class Targets:
    """Each public method is a job, and yields its rows."""

    def __init__(self, peers, inputs, repeats):
        self.peers, self.inputs, self.repeats = peers, inputs, repeats

    def _program(self, peer, name=None):
        return self.peers / peer / "bin" / (name or peer)

    def _ccusage(self, corpus, **more):
        return Command(
            [self.peers / "ccusage/node_modules/.bin/ccusage", "claude", "daily", "-O", "-j"],
            {"CLAUDE_CONFIG_DIR": corpus},
            answer=lambda _, output: json.loads(output)["totals"]["totalTokens"],
            **more,
        )

    def first(self):
        corpus, truth = self.inputs.corpus(200)

        def synced(home, _):
            with closing(sqlite3.connect(home / ".agentsview/sessions.db")) as index:
                return (
                    index.execute("select count(*) from tool_calls").fetchone()[0]
                    == truth["tool_calls"]
                )

        def counted(command):
            return Command(
                command.argv, command.env, answer=lambda *got: command.answer(*got) == tokens(truth)
            )

        quiet = {
            "AGENTSVIEW_NO_DAEMON": 1,
            "AGENTSVIEW_TELEMETRY_ENABLED": 0,
            "AGENTSVIEW_DISABLE_UPDATE_CHECK": 1,
        }
        commands = [
            Command(
                [RETOLD, "search", truth["needle"], corpus / "projects", "--json"],
                answer=lambda _, output: len(json.loads(output)["matches"]) == truth["needles"],
            ),
            Command(
                [self._program("agentsview"), "sync"],
                {"CLAUDE_PROJECTS_DIR": corpus / "projects"} | quiet,
                answer=synced,
            ),
            counted(Command([RETOLD, "usage", corpus / "projects", "--json"], answer=usage_total)),
            counted(self._ccusage(corpus)),
        ]
        search, sync, usage, ccusage = side_by_side(commands, self.repeats, True)
        yield row("First `search`", "agentsview `sync`", search, sync, 2.5)
        yield row("First `usage`", "agentsview `sync`", usage, sync, 8)
        yield row("First `usage`", "ccusage", usage, ccusage, 1 / 3)

    def repeated(self):
        corpus, truth = self.inputs.corpus(2000)
        # The file of median size grows, by a line that changes no total.
        sessions = sorted(
            (corpus / "projects").glob("*/*.jsonl"), key=lambda path: path.stat().st_size
        )
        grown = sessions[len(sessions) // 2]

        def grow(_):
            with grown.open("ab") as file:
                file.write(b'{"type":"last-prompt","sessionId":"s","lastPrompt":"more"}\n')

        with tempfile.TemporaryDirectory() as kept:
            argv = [RETOLD, "usage", corpus / "projects", "--json"]
            ours = Command(argv, {"RETOLD_HOME": kept}, grow, usage_total)
            once(ours)
            timings = side_by_side(
                [ours, self._ccusage(corpus, prepare=grow)], self.repeats, tokens(truth)
            )
        yield row("Repeated `usage`, 2 GB, one file grown", "ccusage", *timings, 10)

    def atif(self):
        corpus, truth = self.inputs.corpus(200)

        def calls(document):
            own = sum(len(step.get("tool_calls") or ()) for step in document.get("steps", ()))
            return own + sum(map(calls, document.get("subagent_trajectories") or ()))

        def written(home, _):
            return sum(
                calls(json.loads(path.read_bytes())) for path in (home / "out").rglob("*.json")
            )

        commands = [
            Command(
                [RETOLD, "export", corpus / "projects", "--to", "atif", "-o", "out"], answer=written
            ),
            Command(
                [self._program("atif-make"), "convert", corpus / "projects", "-o", "out", "-q"],
                answer=written,
            ),
        ]
        yield row(
            "Corpus to ATIF",
            "atif-make",
            *side_by_side(commands, self.repeats, truth["tool_calls"]),
            2,
        )

    def html(self):
        largest = Path(self.inputs.corpus(200)[1]["largest"])
        last_word = json.loads(largest.read_bytes().splitlines()[-1])["message"]["content"][0][
            "text"
        ].split()[0]

        def copy(home):
            shutil.copy(largest, home)
            shutil.copytree(largest.with_suffix(""), home / largest.stem)

        def whole(home, _):
            page = (home / f"{largest.stem}.html").read_text("utf-8")
            return len(page) > 5e6 and last_word in page

        commands = [
            Command(
                [RETOLD, "export", largest.name, "--to", "html", "-o", f"{largest.stem}.html"],
                {},
                copy,
                whole,
            ),
            Command([self._program("claude-code-log"), largest.name], {}, copy, whole),
        ]
        yield row(
            "One 20 MB session to HTML",
            "claude-code-log",
            *side_by_side(commands, self.repeats, True),
            10,
        )

    def evals(self):
        ours = [RETOLD, "eval", PROGRAMS / "retold_eval.py", "-o", "saved"]
        pydantic = [self._program("pydantic-evals", "python"), PROGRAMS / "pydantic_eval.py"]
        inspect = [self._program("inspect-ai", "python"), PROGRAMS / "inspect_eval.py"]

        def timed(cases, *argvs):
            return side_by_side(
                [Command(argv, {"CASES": cases}, answer=passed) for argv in argvs],
                self.repeats,
                cases,
            )

        own, separate, merged = timed(10_000, ours, [*pydantic, "separate"], [*pydantic, "merged"])
        yield row("Eval of 10,000 cases", "pydantic-evals", own, separate, 5)
        yield row("Eval of 10,000 cases", "pydantic-evals, one evaluator", own, merged, 2)
        yield row("Eval of 1,000 cases", "Inspect", *timed(1000, ours, inspect), 25)
        with tempfile.TemporaryDirectory() as folder:
            for argv in (ours, [*pydantic, "merged"]):
                run(argv, Path(folder), {"CASES": 10_000})
            again = (
                [RETOLD, "score", f"{folder}/saved"],
                [*pydantic, "rescore", f"{folder}/report.json"],
            )
            yield row("Rescore 10,000 cases", "pydantic-evals", *timed(10_000, *again), 5)

    def start(self):
        example = Path(__file__).parent.parent / "examples/session.jsonl"
        with tempfile.TemporaryDirectory() as kept:
            again = Command([RETOLD, "show", example], {"RETOLD_HOME": kept})
            once(again)
            commands = [Command([RETOLD, "--help"]), again, Command([RETOLD, "show", example])]
            peer = Command([self._program("claude-code-log"), "--help"])
            asked, shown, cold, theirs = side_by_side([*commands, peer], self.repeats * 3)
        yield row("`--help`", "claude-code-log `--help`", asked, theirs, 2)
        yield row("`show` of a small file", "claude-code-log `--help`", shown, theirs, 1)
        yield row(
            "The same, first use of a model's price", "claude-code-log `--help`", cold, theirs, 1
        )

    def capture(self):
        ours, theirs = json.loads(
            once(Command([sys.executable, PROGRAMS / "capture.py"]))[0].output
        )
        figures = [f"{ours:.1f} µs", f"{theirs:.1f} µs", f"{theirs / ours:.2f}", "3"]
        yield [
            "Capture, CPU a chunk",
            "openai SDK's accumulation",
            *figures,
            "yes" if theirs >= 3 * ours else "NO",
        ]

    def fanout(self):
        lost, p50, p99 = json.loads(
            once(Command([sys.executable, PROGRAMS / "fanout.py"]))[0].output
        )
        figures = [f"{lost} lost a frame; p50 {p50} ms, p99 {p99} ms", "", "", "p99 250 ms"]
        yield [
            "1,000 subscribers, 500 tokens a second",
            "",
            *figures,
            "yes" if not lost and p99 < 250 else "NO",
        ]


JOBS = [name for name in vars(Targets) if not name.startswith("_")]
