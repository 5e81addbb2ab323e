"""HAR files and plain lists of messages."""

import base64
import json

import pytest
from mock_provider import Reply
from provider_support import PATHS, streamed
from support import load, samples, write_lines

import retold
from retold.errors import Unreadable


def entry(texts, reply, second=0):
    roles = ("user", "assistant")
    messages = [{"role": roles[text.isupper()], "content": text} for text in texts]
    body = json.dumps({"model": "m", "messages": messages})
    return {
        "startedDateTime": f"2026-01-01T00:00:{second:02}Z",
        "time": 500,
        "request": {
            "method": "POST",
            "url": "https://h/v1/chat/completions?key=KEY",
            "headers": [{"name": "authorization", "value": "KEY"}],
            "postData": {"text": body},
        },
        "response": {
            "status": 200,
            "content": {"text": b"".join(streamed("openai", Reply(reply))).decode()},
        },
    }


@pytest.fixture
def read(tmp_path):
    def read(document):
        path = tmp_path / "file.json"
        path.write_text(json.dumps(document), "utf-8")
        return retold.read(path)

    return read


def har(*entries):
    return {"log": {"entries": list(entries)}}


def outputs(session):
    return [run.chat().output for run in session.runs]


@pytest.mark.parametrize("path", samples("providers/*.har"))
def test_recorded_traffic_is_one_clean_conversation(path):
    session = retold.read(path)
    assert (session.format, session.problems, session.subagents) == ("har", [], [])
    assert len([a for a in session.attempts if not a.aside]) == len(load(path)["log"]["entries"])
    assert len(session.configs) <= 1
    assert all(message.counts or message.standing == "inherited" for message in session.history)


def test_conversations_that_are_mixed_up_are_kept_apart(read):
    page = {"request": {"method": "GET", "url": "https://h/v1/responses"}}
    session = read(
        har(entry("aAb", "B", 2), page, entry("a", "A"), entry("x", "X", 1), entry("xXy", "Y", 3))
    )
    assert [outputs(part) for part in session.tree()] == [["A", "B"], ["X", "Y"]]
    assert (session.runs[0].duration_ms, session.spend().input_tokens) == (500, 40)
    assert "KEY" not in repr(session.events)


def test_a_title_that_is_asked_for_first_is_not_the_session(read):
    session = read(
        har(entry("t", "T"), entry("a", "A", 1), entry("x", "X", 2), entry("aAb", "B", 3))
    )
    assert [outputs(part) for part in session.tree()] == [["A", "B"], ["T"], ["X"]]
    assert (session.meta.id, session.problems, session.spend().input_tokens) == (
        "file",
        [],
        40,
    )


def test_a_body_in_base64(read):
    packed = entry("a", "É")
    content = packed["response"]["content"]
    content |= {"text": base64.b64encode(content["text"].encode()).decode(), "encoding": "base64"}
    assert outputs(read(har(packed))) == ["É"]


def test_what_is_damaged_or_missing_costs_only_its_entry(read):
    garbled, empty, unanswered = entry("a", "A"), entry("aAb", "B", 1), entry("aAbBc", "C", 2)
    garbled["request"]["postData"]["text"] = "{"
    empty["response"]["content"] = {}
    unanswered["response"] = {"status": 0}
    session = read(har(7, garbled, empty, unanswered))
    assert [problem.message[:7] for problem in session.problems] == [
        "entry 1",
        "entry 2",
        "entry 3",
    ]
    assert [m.text for m in session.convo.messages if m.text] == list("aAbBc")
    assert session.runs[-1].error == "the request got no response"


def test_a_har_of_other_traffic(read):
    with pytest.raises(Unreadable, match="no request to a model"):
        read(har({"request": {"method": "POST", "url": "https://h/login"}}))


CALL = {
    "id": "t",
    "type": "function",
    "function": {"name": "Bash", "arguments": '{"command":"ls"}'},
}
OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "List"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "t", "content": "a.txt"},
    {"role": "assistant", "content": "One file."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Welcome."},
]


@pytest.mark.parametrize("provider", PATHS)
@pytest.mark.parametrize("shape", ["list", "object", "lines"])
def test_a_list_reads_alike_in_every_shape(provider, shape, read, tmp_path):
    messages = retold.messages_for(read(OPENAI), provider)
    if shape == "lines":
        session = retold.read(write_lines(tmp_path / "lines.jsonl", messages))
    else:
        session = read(messages if shape == "list" else {"model": "m", "messages": messages})
    assert (outputs(session), session.problems) == (["One file.", "Welcome."], [])
    (call,) = session.calls()
    assert (call.profile.kind, call.results[0].text) == ("shell", "a.txt")
    assert session.convo.taint.private and session.convo.taint.inferred
    assert not session.spend().reported
    assert retold.messages_for(session, provider) == messages


def test_a_bad_message_costs_only_itself(read, tmp_path):
    messages = [*OPENAI[:2], {"role": "narrator", "content": "x"}, 3, *OPENAI[2:]]
    session = read(messages)
    assert (outputs(session), len(session.problems)) == (["One file.", "Welcome."], 2)
    path = write_lines(tmp_path / "lines.jsonl", messages)
    path.write_bytes(path.read_bytes() + b'{"role": "us')
    assert sorted(problem.line for problem in retold.read(path).problems) == [3, 4, 10]
