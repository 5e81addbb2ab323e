"""The viewer as an HTTP client sees it."""

import os
import re
import shutil
import signal
import socket
import sys
from html import unescape
from subprocess import PIPE

import httpx2
import pytest
from browser import running, serving
from support import RETOLD, ROOT, cli

import retold
from retold.stores.folder import LogFile
from retold.viewer import listing
from retold.viewer.address import Sessions, key_of
from retold.viewer.app import viewer
from retold.viewer.watching import Watched

EXAMPLE = ROOT / "examples" / "session.jsonl"


def write(path, prompt, model="gpt-5"):
    with retold.record(path, session_id=path.stem) as rec:
        rec.user(prompt)
        rec.text("Done.")
        rec.usage(100, 10, model=model)
    return path


@pytest.fixture
def logs(tmp_path):
    write(tmp_path / "logs" / "cats.jsonl", "About cats")
    write(tmp_path / "logs" / "dogs.jsonl", "About dogs", "claude-haiku-4-5")
    return tmp_path / "logs"


@pytest.fixture
def client(logs):
    with serving(viewer([logs], "open sesame")) as url, httpx2.Client(base_url=url) as client:
        client.page = lambda path="/", **query: client.get(
            path, params={"token": "open sesame", **query}
        )
        yield client


def titles(response):
    return re.findall(r"About \w+(?=</b>)", response.text)


@pytest.mark.parametrize("path", ["/", "/sessions/cats", "/changes/cats", "/nothing"])
def test_no_page_is_given_without_the_token(client, path):
    for query in ({}, {"token": ""}, {"token": "open"}, {"token": "é"}):
        assert client.get(path, params=query).status_code == 401


def test_only_loopback_names_are_answered(client):
    def status(host, path="/?token=open+sesame"):
        return client.get(path, headers={"Host": host}).status_code

    assert [status(host) for host in ("localhost:1", "127.0.0.1", "[::1]:80")] == [200] * 3
    assert [status(host) for host in ("a.example", "localhost.a.example:1")] == [400] * 2
    assert status("a.example", "/api/v1/threads/cats") == 400


def test_a_page_cannot_be_framed_and_passes_its_address_to_nobody(client):
    headers = client.page().headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert headers["referrer-policy"] == "no-referrer"


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_no_name_reaches_a_file_outside_the_folder(client, logs):
    outside = write(logs.parent / "outside.jsonl", "About secrets")
    retold.ls(outside)
    (logs / "link.jsonl").symlink_to(outside)
    names = ["outside", "link", "..%2Foutside", "..%2Foutside.jsonl", str(outside)]
    for name in [*names, key_of(str(outside)), key_of(str(logs / "link.jsonl"))]:
        for route in ("sessions", "changes"):
            assert client.page(f"/{route}/{name}").status_code == 404
        key = {"Authorization": "Bearer open sesame"}
        assert client.get(f"/api/v1/threads/{name}", headers=key).status_code == 404
    assert "About secrets" not in client.page().text + client.page(q="secrets").text
    assert "About cats" in client.page("/sessions/cats").text


def test_the_start_of_an_id_names_a_session_if_it_is_unique(client, logs):
    write(logs / "cattle.jsonl", "About cattle")
    assert "About dogs" in client.page("/sessions/do").text
    assert client.page("/sessions/cat").status_code == 404


def test_a_link_out_of_the_folder_adds_nothing_to_its_totals(logs):
    (logs / "link.jsonl").symlink_to(write(logs.parent / "outside.jsonl", "About secrets"))
    shelf = Sessions([logs])
    assert len(shelf.listing({}).sessions) == shelf.usage("day", {}).total.requests == 2


def test_the_chat_api_takes_the_token_as_its_key(client):
    assert client.get("/api/v1/threads/cats").status_code == 401
    found = client.get("/api/v1/threads/cats", headers={"Authorization": "Bearer open sesame"})
    assert [run["output"] for run in found.json()["runs"]] == ["Done."]


def test_the_list_filters_sorts_and_pages(client, monkeypatch):
    assert titles(client.page()) == ["About dogs", "About cats"]
    assert titles(client.page(sort="cost")) == ["About cats", "About dogs"]
    assert titles(client.page(model="haiku")) == ["About dogs"]
    assert titles(client.page(q="CATS")) == ["About cats"]
    assert titles(client.page(q="dogs", model="gpt")) == []
    assert "No session passes" in client.page(until="2001-01-01").text
    monkeypatch.setattr(listing, "PAGE", 1)
    following = re.search(r'href="([^"]*)">Next', client.page().text)[1]
    assert titles(client.get(unescape(following))) == ["About cats"]


def test_search_finds_a_session_by_its_id(client, logs):
    write(logs / "7f3a.jsonl", "About fish")
    assert titles(client.page(q="7F")) == ["About fish"]


def test_usage_is_charted_with_idle_days_as_gaps(tmp_path):
    for name, day in ("a", "2026-11-09"), ("b", "2026-11-12"):
        text = EXAMPLE.read_text("utf-8").replace("2026-11-09", day).replace("5b0c6f0e", name * 8)
        (tmp_path / f"{name}.jsonl").write_text(text.replace('_id":"', f'_id":"{name}'), "utf-8")
    with serving(viewer([tmp_path], "t")) as url:
        html = httpx2.get(f"{url}/?token=t").text
    costs = re.findall(r"2026-11-\d\d: (\$[\d.]+)", html)
    assert costs == ["$0.00"] * 3 + [costs[-1], "$0.00", "$0.00", costs[-1]]
    assert costs[-1] != "$0.00"


def test_what_cannot_be_shown_is_explained(client, logs):
    assert "cannot read 'soon' as a time" in client.page(since="soon").text
    assert client.page("/sessions/cats").status_code == 200
    (logs / "cats.jsonl").unlink()
    gone = client.page(f"/sessions/{key_of(str(logs.resolve() / 'cats.jsonl'))}")
    assert (gone.status_code, "the file is gone" in gone.text) == (422, True)


def test_a_token_costs_one_row(tmp_path):
    with retold.record(shutil.copy(EXAMPLE, tmp_path)) as rec:
        rec.user("And now?")
        rec.text("One")
        watched = Watched(LogFile(tmp_path / EXAMPLE.name))
        since = int(watched.changes(0)["revision"])
        rec.text(" two")
        watched.page("/", "/changes")
        changes = watched.changes(since)
    rows = [html for id, html in changes["parts"].items() if id.startswith("m-")]
    assert ["One two" in html for html in rows] == [True]
    assert changes["order"] is None


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_the_command_prints_an_address_that_works_and_stops_on_ctrl_c():
    command = [*RETOLD, "serve", EXAMPLE, "--port", "{port}"]
    with running(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        address = process.stdout.readline().strip()
        assert address.startswith(f"{process.url}/sessions/")
        assert "Where is order 17?" in httpx2.get(address, timeout=60).text
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]


def test_the_command_explains_a_taken_port_and_a_missing_path(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in cli("serve", EXAMPLE, "--port", port, status=2).stderr
    assert "no such file" in cli("serve", tmp_path / "nothing", status=2).stderr
