"""Reading on from where a source was left gives what one reading gives."""

import tempfile
from pathlib import Path

import pytest
from agents import Chat, Rollout
from claude import Log, use
from hypothesis import given, settings
from hypothesis import strategies as st
from offences import WITH_SUBAGENTS, claude_code, codex, gemini, mecha, own
from support import write_lines

import retold
from retold.formats import Bookmark, source
from retold.model.events import Problem, Said


def revised_claude(root):
    """Each of its later lines changes what an earlier one meant."""
    log, task = Log(), use("Task", prompt="Tidy up")
    log.user("<command-name>/tidy</command-name>")
    log.reply(task, stop="tool_use")
    log.records.append({"type": "queue-operation", "operation": "enqueue", "content": "And this"})
    log.result(task["id"], "Agent type unknown", error=True)
    log.user("And this")
    log.reply("Done")
    log.reply("In the wrong order")
    log.records[-2:] = log.records[:-3:-1]
    log.records.append({"type": "ai-title", "aiTitle": "Tidying", "sessionId": "s1"})
    child = Log(isSidechain=True, agentId="a1")
    child.user("Warm up")
    child.save(root / "s1/subagents/agent-a1.jsonl")
    return log.save(root / "s1.jsonl")


def revised_codex(root):
    rollout = Rollout()
    rollout.event("user_message", message="Shown first")
    rollout.message("user", "Shown first")
    rollout.answer("Yes")
    rollout.turn("<my_tag>typed</my_tag>", "No")
    rollout.event("thread_rolled_back", num_turns=1)
    return rollout.save(root)


def revised_gemini(root):
    chat = Chat()
    prompt = chat.user("Hello")
    chat.add(chat.reply("Hi") | {"content": "Hi there"})
    chat.add({"$rewindTo": prompt["id"]})
    chat.user("Again")
    return chat.save(root)


WRITERS = [own, claude_code, codex, gemini, mecha, revised_claude, revised_codex, revised_gemini]


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def written(path):
    events = retold.read(path).events
    return [one for one in events if type(one) is not Problem or one.kind != "unfinished"]


def events_or_error(read):
    try:
        return read()
    except retold.Unreadable as error:
        return str(error)


@pytest.mark.parametrize("write", [*WRITERS, *WITH_SUBAGENTS])
@settings(max_examples=15)
@given(data=st.data())
def test_any_split_into_appends_gives_the_events_of_one_reading(write, data):
    with tempfile.TemporaryDirectory() as root:
        whole = (path := write(Path(root))).read_bytes()
        ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
        # Lengths change with the ids, so places are drawn as fractions.
        torn = data.draw(st.lists(st.floats(0, 1), max_size=2))
        skipped = data.draw(st.sets(st.integers(0, 25)))
        cuts = {end for n, end in enumerate(ends) if n not in skipped}
        cuts |= {int(part * len(whole)) for part in torn}
        path.write_bytes(b"")
        bookmark, events = Bookmark(path), []

        def read_on():
            new, again = bookmark.read()
            events[:] = new if again else events + new
            return events

        for cut in sorted({*cuts, len(whole)}):
            append(path, whole[path.stat().st_size : cut])
            assert events_or_error(read_on) == events_or_error(lambda: written(path))


@pytest.mark.parametrize("write", [claude_code, codex, gemini])
def test_only_a_new_line_is_decoded_and_given(write, tmp_path, monkeypatch):
    *lines, last = (path := write(tmp_path)).read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines))
    before, _ = (bookmark := Bookmark(path)).read()
    append(path, last)
    decoded, decode = [], source.Source._decoded

    def spy(self, decoder, lines, number):
        decoded.append(number)
        return decode(self, decoder, lines, number)

    with monkeypatch.context() as patch:
        patch.setattr(source.Source, "_decoded", spy)
        new, again = bookmark.read()
    assert decoded[-1] == len(lines)
    assert (len(new), again, before + new) == (1, False, retold.read(path).events)
    assert bookmark.read() == ([], False)


def test_a_late_line_that_revises_an_event_starts_again(tmp_path):
    log = Log()
    log.user("<command-name>/tidy</command-name>")
    bookmark = Bookmark(path := log.save(tmp_path / "s1.jsonl"))
    assert [event.origin for event in bookmark.read()[0] if type(event) is Said] == ["harness"]
    log.reply("Tidied")
    log.save(path)
    events, again = bookmark.read()
    assert (again, [event.origin for event in events if type(event) is Said]) == (True, ["person"])


def test_a_file_that_was_replaced_starts_again(tmp_path):
    (bookmark := Bookmark(path := claude_code(tmp_path))).read()
    log = Log("s2")
    for number in range(40):
        log.user(f"Prompt {number}")
    write_lines(path, log.records)
    assert bookmark.read() == (retold.read(path).events, True)


def test_a_subagents_new_line_is_seen(tmp_path):
    (bookmark := Bookmark(path := WITH_SUBAGENTS[0](tmp_path))).read()
    append(tmp_path / "s1/subagents/agent-a1.jsonl", b"not JSON\n")
    assert bookmark.read() == (retold.read(path).events, True)


def test_a_half_written_line_starts_nothing_again(tmp_path):
    whole = (path := claude_code(tmp_path)).read_bytes()
    path.write_bytes(whole[:-20])
    (bookmark := Bookmark(path)).read()
    append(path, whole[-20:])
    assert bookmark.read() == (retold.read(path).events[-1:], False)
