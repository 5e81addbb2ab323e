import json
import shutil

import pytest
from agents import Chat, Rollout
from claude import Log
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli

import retold
from retold.index.text import hits, packed, pattern_of
from retold.model.blocks import Text
from retold.model.events import Said
from retold.session.fold import fold


def test_every_kind_of_text_is_found_with_its_session_and_run(tmp_path):
    log = Log()
    log.user("Hello")
    log.reply("Hello")
    log.user("Find the Heron, the heron")
    log.reply({"type": "thinking", "thinking": "herons wade"})
    log.tool("Bash", "3 HERONS", command="grep heron birds")
    log.reply("One her", "on")
    log.save(tmp_path / "s1.jsonl")
    matches = retold.search("heron", tmp_path).matches
    assert [(m.kind, m.tool, m.match) for m in matches] == [
        ("prompt", None, "Heron"),
        ("reasoning", None, "heron"),
        ("arguments", "Bash", "heron"),
        ("result", "Bash", "HERON"),
        ("answer", None, "heron"),
    ]
    assert {(m.session, m.run) for m in matches} == {("s1", 2)}
    first = matches[0]
    assert (first.before, first.after, first.occurrences) == ("Find the ", ", the heron", 2)


@pytest.mark.parametrize(
    "text",
    ['say "hi"', "C:\\new", "a%_b", "(.*", "-rf", "--force", "x OR", "é", "日", "🎉", "a\nb", "'"],
)
def test_text_is_literal(tmp_path, text):
    log = Log()
    log.tool("Bash", command=f"left {text} right", n=[{"deep": text}])
    log.tool("Bash", command="say hi C:new axxb force rf x e ab")
    log.save(tmp_path / "s1.jsonl")
    (match,) = retold.search(text, tmp_path).matches
    assert (match.match, match.occurrences) == (text, 2)


@pytest.mark.parametrize(
    ("typed", "held"), [("ДАННЫЕ", "данные"), ("Café", "CAFE\u0301"), ("οδοσ", "ΟΔΟΣ")]
)
def test_case_and_composition_do_not_matter(tmp_path, typed, held):
    log = Log()
    log.user(f"a {held} b")
    log.save(tmp_path / "s1.jsonl")
    assert [match.match for match in retold.search(typed, tmp_path).matches] == [held]


TEXT = st.text("aAbЖж日 \n.\0", min_size=1, max_size=12)


@settings(max_examples=150)
@given(st.lists(TEXT, max_size=6), TEXT.map(lambda text: text[:2]))
def test_search_agrees_with_a_plain_scan(texts, wanted):
    session = fold(Said(str(n), [Text(text)]) for n, text in enumerate(texts))
    found = {h.passage.message: h.occurrences for h in hits(pattern_of(wanted), *packed(session))}
    counts = {str(n): text.lower().count(wanted.lower()) for n, text in enumerate(texts)}
    assert found == {id: count for id, count in counts.items() if count}


def test_subagents_match_and_copies_and_forks_do_not_repeat(tmp_path):
    parent = Rollout()
    parent.turn("Count the otters", "Two")
    fork = Rollout(50, forked_from_id=parent.id)
    fork.records += parent.records
    fork.turn("Again", "Three")
    parent.prompt("Delegate")
    child = parent.spawn()
    child.turn("Help", "One otter")
    paths = [log.save(tmp_path / "a") for log in (parent, fork, child)]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    matches = retold.search("otter", tmp_path).matches
    assert [(m.session, m.run, m.subagent) for m in matches] == [
        (parent.id, 1, None),
        (parent.id, 2, child.id),
    ]
    assert [m.standing for m in retold.search("otter", paths[1]).matches] == ["inherited"]


def test_the_command_gives_every_match_and_prints_no_escapes(tmp_path):
    chat = Chat()
    for n in range(300):
        chat.user(f"\x1b]0;title\x07\x1b[2J rm -rf {n}")
    chat.save(tmp_path)
    assert len(json.loads(cli("search", "-rf", tmp_path, "--json").stdout)["matches"]) == 300
    done = cli("search", "rm -rf 299", tmp_path)
    assert "run 300 prompt: rm -rf 299" in done.stdout
    assert chat.id[:8] in done.stdout
    assert "\x1b" not in done.stdout
    assert done.stderr == "1 match in 1 session\n"
    assert "no text" in cli("search", "", tmp_path, status=2).stderr
