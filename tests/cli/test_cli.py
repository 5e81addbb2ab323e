import json
import os
import shutil
import subprocess
import sys

import pytest
from claude import Log
from support import RETOLD, ROOT, cli

from retold.cli import COMMANDS
from retold.cli.sessions import FORMATS
from retold.export import TARGETS

EXAMPLE = ROOT / "examples/session.jsonl"
posix = pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal or file modes")


def test_importing_retold_and_asking_for_help_load_nothing_heavy():
    code = (
        "import sys, retold.cli; retold.cli.cli(['--help'], standalone_mode=False);"
        "print(sorted({'msgspec', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("[]\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(command):
    assert f"retold {command}" in cli(command, "--help").stdout.partition("Example")[2]


def test_the_command_offers_every_export():
    assert set(FORMATS) == set(TARGETS)


def test_show():
    shown = cli("show", EXAMPLE).stdout
    for part in (
        "> Where is order 17?",
        "✓ lookup",
        "✗ shell",
        "claude-haiku-4-5 → claude-sonnet-4-5",
        "15,747 tokens in",
        "$0.0",
    ):
        assert part in shown
    assert "PX-40217: left" not in shown and "\x1b" not in shown
    assert "PX-40217: left" in cli("show", EXAMPLE, "--tools").stdout
    last = cli("show", EXAMPLE, "--run", "-1", "--reasoning").stdout
    assert "calendar days" in last and "Run 1" not in last
    assert "has 2" in cli("show", EXAMPLE, "--run", 3, status=2).stderr


@posix
def test_log_text_cannot_act_on_a_terminal(tmp_path):
    import pty

    log = Log()
    log.user("[/srv/x] \x1b]0;title\x07 \x1b[2J")
    log.reply("**bold** <style> list[int] &#27;[2J")
    screen = bytearray()

    def keep(fd):
        screen.extend(data := os.read(fd, 65536))
        return data

    assert (
        pty.spawn([*RETOLD, "show", str(log.save(tmp_path / "s1.jsonl"))], keep, lambda fd: b"")
        == 0
    )
    assert all(text in screen for text in (b"[/srv/x]", b"<style>", b"list[int]", b"\x1b[1mbold"))
    assert b"\x1b[2J" not in screen and b"\x1b]0" not in screen


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\xff", "binary"),
        (b"a,b\n1,2\n", "not in a known format"),
        (b'{"a": 1}\n{"a": 2}\n', "not in a known format"),
        (b'{\n "steps": [\n', "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b"\x1f\x8bnot gzip", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "input.json"
    if content is not None:
        path.write_bytes(content)
    for command in (["show"], ["export", "--to", "atif"], ["score", "--check", "succeeded"]):
        done = cli(*command, path, status=2)
        assert (done.stdout, done.stderr.count("\n")) == ("", 1)
        assert cause in done.stderr and str(path) in done.stderr


def test_problems_go_to_stderr_and_do_not_fail(tmp_path):
    (path := tmp_path / "torn.jsonl").write_bytes(EXAMPLE.read_bytes()[:-20])
    done = cli(
        "export",
        path,
        "--to",
        "chat",
        env=os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"},
    )
    assert len(json.loads(done.stdout)) == 2 and "torn.jsonl:30: a torn record" in done.stderr


@posix
def test_many_sessions_go_to_a_folder_in_private_files(tmp_path):
    for name in ("a/run.jsonl", "b/run.jsonl"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(EXAMPLE, tmp_path / name)
    (tmp_path / "a/notes.json").write_text("{}")
    folders = tmp_path / "a", tmp_path / "b"
    assert "-o DIR" in cli("export", *folders, "--to", "atif", status=2).stderr
    assert "notes.json" in cli("export", *folders, "--to", "atif", "-o", tmp_path / "out").stderr
    assert {p.name: p.stat().st_mode & 0o777 for p in (tmp_path / "out").iterdir()} == {
        "run.json": 0o600,
        "run~2.json": 0o600,
    }


def test_an_export_never_overwrites_its_source(tmp_path):
    path = shutil.copy(EXAMPLE, tmp_path / "run.jsonl")
    for source, output in ((path, path), (tmp_path, tmp_path)):
        assert (
            "being read"
            in cli("export", source, "--to", "retold", "--redact", "-o", output, status=2).stderr
        )
    assert path.read_bytes() == EXAMPLE.read_bytes()


def test_score_exit_statuses(tmp_path):
    assert "lookup was call 1" in cli("score", EXAMPLE, "--check", 'tool_called("lookup")').stdout
    assert "FAIL" in cli("score", EXAMPLE, "--check", 'never(kind="write")', status=1).stdout
    assert "no scorer" in cli("score", EXAMPLE, "--check", "nope()", status=2).stderr
    (own := tmp_path / "own.py").write_text("def crashes(sample, transcript):\n    return 1 / 0\n")
    assert "ZeroDivisionError" in cli("score", EXAMPLE, "--checks", own, status=3).stdout
    own.write_text("\nimport nowhere\n")
    assert (
        "own.py:2: ModuleNotFoundError" in cli("score", EXAMPLE, "--checks", own, status=2).stderr
    )


def test_a_saved_transcript_scores_as_its_session(tmp_path):
    cli("export", EXAMPLE, "--to", "transcript", "-o", tmp_path / "t.json")
    checks = [
        f"--check={check}"
        for check in (
            "cost_within(0.01)",
            "latency_within(20000)",
            "no_exfiltration",
            'never(matches="grep")',
        )
    ]
    session, saved = (
        json.loads(cli("score", path, *checks, "--json", status=1).stdout)
        for path in (EXAMPLE, tmp_path / "t.json")
    )
    assert session["cases"][0]["scores"] == saved["cases"][0]["scores"]


def test_a_folder_is_scored_in_workers_and_one_bad_file_stops_nothing(tmp_path):
    for number in range(6):
        log = Log(f"s{number}")
        log.user("q")
        log.tool("Bash", "x" * 2**21, command="rm -rf /" if number == 3 else "ls")
        log.save(tmp_path / f"s{number}.jsonl")
    (tmp_path / "other.json").write_text("[1]")
    (tmp_path / "headless.jsonl").write_text('{"record": "taint"}\n')
    (own := tmp_path / "own.py").write_text("checks = [lambda sample, t: sample.input == ['q']]\n")
    done = cli(
        "score",
        tmp_path,
        "--check",
        'never(kind="shell", matches="rm")',
        "--checks",
        own,
        "--json",
        status=1,
    )
    assert json.loads(done.stdout)["summary"] == {"passed": 5, "failed": 1, "na": 1, "skipped": 1}


def test_a_closed_pipe_is_no_error(tmp_path):
    log = Log()
    log.user("line\n" * 100_000)
    command = [*RETOLD, "show", log.save(tmp_path / "s1.jsonl")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
