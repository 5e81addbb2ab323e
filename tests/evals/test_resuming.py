"""A resume keeps results only while all that they depend on is as it was."""

import os
import py_compile
import re
import shutil
import time

import pytest
from support import cli

from retold import Command, Eval, RetoldError, Sample, run_eval
from retold import scorers as s

AGENT = """
    {top}
    here = Path(__file__).parent
    def agent(sample, cx):
        note(sample.id)
        if sample.id == "2" and not os.environ.get("UP"):
            raise InfraError("down")
        {body}
    e = Eval("e", agent, samples(1, 2), [s.contains("yes")])
"""
UP = {"UP": "1"}


def begun(bench, body, top=""):
    files = {
        "words.py": "ANSWER = 'yes'",
        "run.py": "from words import ANSWER; print(ANSWER)",
        "prompt.txt": "yes",
        ".env": "KEY=wrong",
    }
    for name, text in files.items():
        (bench.folder / name).write_text(text)
    py_compile.compile(bench.folder / "words.py")
    bench.write(AGENT.format(top=top, body=body))
    bench.run("--retries", 0, status=3)


@pytest.mark.parametrize(
    ("top", "body", "edited"),
    [
        ("import words", "return words.ANSWER", "words.py"),
        ("", "import words; return words.ANSWER", "words.py"),
        (
            "import importlib.util as u; WORDS = Path(__file__).with_name('words.py')",
            "spec = u.spec_from_file_location('w', WORDS); w = u.module_from_spec(spec); "
            "spec.loader.exec_module(w); return w.ANSWER",
            "words.py",
        ),
        ("TEXT = Path(__file__).with_name('prompt.txt').read_text()", "return TEXT", "prompt.txt"),
        ("", "return (here / 'prompt.txt').read_text()", "prompt.txt"),
        ("", "return Command([sys.executable, here / 'run.py'])(sample, cx)", "run.py"),
        ("", "return Command([sys.executable, here / 'run.py'])(sample, cx)", "words.py"),
        (
            "import subprocess",
            "return subprocess.check_output([sys.executable, '-m', 'run'], cwd=here, text=True)",
            "words.py",
        ),
    ],
)
def test_an_edited_input_is_refused_until_it_is_put_back(bench, top, body, edited):
    begun(bench, body, top)
    original = (path := bench.folder / edited).read_text()
    path.write_text(original + "\n# edited")
    assert f": {edited} changed" in bench.refused("--resume")
    path.write_text(original)
    bench.run("--resume", env=os.environ | UP)
    assert sorted(bench.notes) == ["1", "2", "2"]


def test_keys_unused_files_and_what_the_eval_writes_may_change(bench):
    begun(
        bench,
        "(here / '.env').read_text(); (here / 'notes').read_text(); return 'yes'",
    )
    for name in ".env", "words.py":
        (bench.folder / name).write_text("KEY='right'")
    bench.run("--resume", env=os.environ | UP)


def test_a_project_that_has_moved_is_still_held_to_its_modules(bench, tmp_path_factory):
    begun(bench, "import words; return words.ANSWER")
    moved = shutil.copytree(bench.folder, tmp_path_factory.mktemp("moved") / "project")
    (moved / "words.py").write_text("ANSWER = 'no'")
    done = cli("eval", moved / bench.file.name, "-o", moved / "out", "--resume", status=2)
    assert "words.py changed" in done.stderr


def test_results_with_no_digests_go_by_the_time_of_each_module(bench):
    begun(bench, "return words.ANSWER", "import words")
    (bench.out / "inputs.jsonl").unlink()
    os.utime(bench.folder / "words.py", (time.time() + 5,) * 2)
    assert "words.py changed" in bench.refused("--resume")
    os.utime(bench.folder / "words.py", (0, 0))
    bench.run("--resume", env=os.environ | UP)


def test_without_a_file_a_helper_or_a_commands_environment_counts(tmp_path):
    def resumed(first, second, folder):
        samples, checks = [Sample("1", "?")], [s.non_empty()]
        run_eval(Eval("e", first, samples, checks), tmp_path / folder)
        return run_eval(Eval("e", second, samples, checks), tmp_path / folder, resume=True)

    def using(helper):
        return lambda sample, cx: helper()

    with pytest.raises(RetoldError, match="helpers or settings of e"):
        resumed(using(lambda: "yes"), using(lambda: "no"), "helper")
    with pytest.raises(RetoldError, match="helpers or settings of e"):
        resumed(*(Command(["git", "--version"], env={"MODE": mode}) for mode in "ab"), "mode")
    keyed = (Command(["git", "--version"], env={"API_KEY": key}) for key in "ab")
    assert [result.attempts for result in resumed(*keyed, "key").results()] == [1]


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import glob; glob.glob(os.path.dirname(__file__) + '/p[[]1]/*.txt')", "pass"),
        ("import glob", "glob.glob('**/*.txt', root_dir=here, recursive=True)"),
        ("", "os.listdir(here / 'p[1]')"),
        ("", "list(os.scandir(here / 'p[1]'))"),
        ("", "list(os.walk(here))"),
        ("", "list((here / 'p[1]').iterdir())"),
        ("", "list((here / 'p[1]').glob('*.txt'))"),
        ("", "list(here.rglob('*.txt'))"),
    ],
)
def test_a_file_that_comes_to_or_leaves_a_listed_folder_is_refused(bench, top, body):
    (folder := bench.folder / "p[1]").mkdir()
    (folder / "old.txt").touch()
    begun(bench, f"{body}; return 'yes'", top)
    (folder / "old.txt").rename(folder / "new.txt")
    assert re.search(r"\bnew.txt and \S+old.txt changed", bench.refused("--resume"))
    (folder / "new.txt").rename(folder / "old.txt")
    bench.run("--resume", env=os.environ | UP)


def test_what_an_eval_leaves_in_a_folder_that_it_lists_is_no_change(bench):
    body = (
        "import words; list(os.walk(here)); (here / sample.id).mkdir(exist_ok=True); return 'yes'"
    )
    begun(bench, body, "os.listdir(Path(__file__).parent)")
    bench.run("--resume", "--retries", 0, "--report", bench.folder / "report.md", status=3)
    for name in ".DS_Store", "__pycache__/new.pyc", "out/notes.md":
        (bench.folder / name).touch()
    bench.run("--resume", env=os.environ | UP)


def test_an_import_lists_nothing_and_a_glob_only_what_it_matches(bench):
    begun(bench, "import words; list(here.glob('*.txt')); return 'yes'")
    (bench.folder / "other.py").touch()
    bench.run("--resume", env=os.environ | UP)
