"""Each stated limit at its real size, in a process whose memory and CPU time are capped."""

import json
import sys

import pytest
import zstandard
from support import ROOT, cli

import retold
from retold.model import events as e
from retold.session.fold import fold

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits and sparse files")

MIB = 2**20
FIRST, *REST = (ROOT / "examples/session.jsonl").read_bytes().splitlines(keepends=True)


def capped(*args, status=2, megabytes=900):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes * MIB,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    return cli(*args, status=status, preexec_fn=cap)


def sparse(path, start, size, end=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
        file.seek(size)
        file.write(end)
    return path


def test_a_line(tmp_path):
    path = sparse(tmp_path / "log.jsonl", FIRST + b'{"a":"', 600 * MIB, b"\n" + b"".join(REST))
    done = capped("export", path, "--to", "chat", status=0)
    assert "log.jsonl:2: the line is over 256 MiB" in done.stderr
    assert len(json.loads(done.stdout)) == 2


def test_a_document(tmp_path):
    path = sparse(tmp_path / "big.json", b'{\n "steps": [' + b" " * 9000, 1100 * MIB)
    assert "1 GiB" in capped("show", path).stderr


def test_a_compressed_file(tmp_path):
    (path := tmp_path / "log.jsonl.zst").write_bytes(
        zstandard.compress(FIRST) + zstandard.compress(b" " * (8 * MIB) + b"\n") * 1000
    )
    assert "unfolds to over" in capped("show", path).stderr


@pytest.mark.parametrize("depth", [400, 900, 1100, 100_000])
def test_nesting_on_either_side_of_the_limit(tmp_path, depth):
    nested = (
        b'{"type":"data","tool":"t","seq":2,"payload":' + b'{"a":' * depth + b"1" + b"}" * depth
    )
    (path := tmp_path / "log.jsonl").write_bytes(FIRST + nested + b"}\n" + b"".join(REST[1:]))
    for to in ("markdown", "session"):
        assert "Where is order 17?" in capped("export", path, "--to", to, status=0).stdout


def test_subagents_within_subagents():
    metas = (e.Meta(str(n), parent=e.Parent(str(n - 1))) for n in range(1, 3000))
    session = fold([e.header(e.Meta("0")), *(e.header(meta, meta.id) for meta in metas)])
    assert len(list(session.tree())) == len(list(session.trajectory().tree())) == 3000
    assert retold.export_session(session, "markdown").data.count(b"Subagent") == 2999


def test_a_check_expression():
    check = f"contains('{'a' * 20_000}')"
    assert "10,000 characters" in capped("score", ROOT / "examples", "--check", check).stderr


@pytest.mark.parametrize(
    ("samples", "trials", "cause"),
    [("[Sample('1', 'q')]", 10**8, "10,000,000"), ("load_samples('big.csv')", 1, "1 GiB")],
)
def test_an_eval(tmp_path, samples, trials, cause, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sparse(tmp_path / "big.csv", b"id,input\n", 1100 * MIB)
    (tmp_path / "big.py").write_text(
        "from retold import Eval, Sample, load_samples, scorers\n"
        f"big = Eval('big', print, {samples}, [scorers.succeeded()], trials={trials})\n"
    )
    assert cause in capped("eval", "big.py").stderr


ASKS_TOO_MUCH = """
import http.client, os, urllib.parse
url = urllib.parse.urlsplit(os.environ["OPENAI_BASE_URL"])
proxy = http.client.HTTPConnection(url.netloc, timeout=60)
proxy.request("POST", url.path + "/chat/completions", headers={"content-length": str(2**31)})
response = proxy.getresponse()
print(response.status, response.read().decode())
"""


def test_a_request_through_the_proxy(monkeypatch):
    from mock_provider import MockProvider

    with MockProvider([]) as provider:
        for name, value in provider.env.items():
            monkeypatch.setenv(name, value)
        done = capped("record", "--", sys.executable, "-c", ASKS_TOO_MUCH, status=0, megabytes=1800)
    assert done.stdout.startswith("400") and "1024 MiB" in done.stdout and not provider.requests
