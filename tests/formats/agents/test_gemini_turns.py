"""Who said what in a Gemini CLI chat, how its calls and runs end, and what it may lack."""

import os

import pytest
from agents import Chat, deleting, linked_from, said

import retold
from retold.formats import find, parts_of


@pytest.fixture
def chat():
    chat = Chat()
    chat.user("Go")
    return chat


@pytest.mark.parametrize(
    ("output", "logged", "status"),
    [
        ("Output: (empty)\nExit Code: 1\nProcess Group PGID: 7", "success", "error"),
        (
            "<untrusted_context>\nOutput: no\nExit Code: 127\n</untrusted_context>",
            "success",
            "error",
        ),
        ("Stdout: a\nExit Code: 2\nSignal: (none)\nBackground PIDs: (none)", "success", "error"),
        ("Stdout: a\nExit Code: (none)\nSignal: 15\nBackground PIDs: (none)", "success", "error"),
        ("Command was automatically cancelled because it took too long", "success", "error"),
        ("Stdout: a\nExit Code: 1\nExit Code: 0\nSignal: (none)", "success", "ok"),
        ("Output: a log\nExit Code: 1\ngoes on\nProcess Group PGID: 7", "success", "ok"),
        ("Output: a", None, "unknown"),
    ],
)
def test_a_commands_status(tmp_path, chat, output, logged, status):
    chat.tool("run_shell_command", {"command": "make"}, {"output": output}, status=logged)
    assert [call.status for call in retold.read(chat.save(tmp_path)).calls()] == [status]


@pytest.mark.parametrize("notice_first", [True, False])
def test_esc_stops_the_run_and_keeps_the_answer_so_far(tmp_path, chat, notice_first):
    chat.reply("Owls are")
    chat.records.insert(3 - notice_first, chat.message("info", "Request cancelled."))
    chat.user("Again")
    chat.reply("Owls hoot")
    runs = retold.read(chat.save(tmp_path)).runs
    assert [(run.status, run.transcript().final_response) for run in runs] == [
        ("stopped", "Owls are"),
        ("completed", "Owls hoot"),
    ]


@pytest.mark.parametrize(
    ("notice", "stop", "cause"),
    [
        ("⚠️  Response stopped due to safety reasons.", "SAFETY", "safety"),
        ("⚠️  Response truncated due to token limits.", "MAX_TOKENS", "max_tokens"),
        ("The session has reached the maximum number of turns: 3.", None, "max_turns"),
    ],
)
def test_a_block_or_a_limit_is_the_stop_cause(tmp_path, chat, notice, stop, cause):
    chat.reply("Owls are")
    chat.add(chat.message("info", notice))
    (run,) = retold.read(chat.save(tmp_path)).runs
    assert (run.attempts[0].stop, run.stop_cause) == (stop, cause)


@pytest.mark.parametrize(
    "added",
    [
        "<hook_context>rules</hook_context>",
        "I ran the following shell command:\n```sh\nls\n```\n\nThis produced: a",
        "Here is the user's editor context as a JSON object. {}",
        "!ls",
    ],
)
def test_what_is_no_prompt_starts_no_run(tmp_path, added):
    chat = Chat()
    chat.user(added)
    chat.user("Go")
    chat.reply("Gone")
    session = retold.read(chat.save(tmp_path))
    assert (said(session)[0], len(session.runs), session.title) == (("harness", added), 1, "Go")


def test_context_in_a_prompts_own_message_is_apart_from_it(tmp_path):
    chat, hook = Chat(), "<hook_context>rules</hook_context>"
    parts = [f"{hook}\n\nRead @a", "\n--- Content from referenced files ---", "text of a"]
    chat.add(chat.message("user", [{"text": part} for part in parts]))
    session = retold.read(chat.save(tmp_path))
    assert said(session) == [("person", "Read @a"), ("harness", "\n".join([hook, *parts[1:]]))]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "x", "type": "action", "content": "rm -rf out"},
        {"id": "x", "type": "gemini", "content": [{"executableCode": {"code": "rm -rf out"}}]},
        {"$patch": {"updates": [{"id": "gone", "content": "a"}]}},
    ],
)
def test_what_may_have_been_a_call_is_a_gap_in_its_run(tmp_path, chat, record):
    chat.add(record)
    chat.reply("Gone")
    chat.user("Two")
    chat.reply("2")
    assert deleting(retold.read(chat.save(tmp_path))) == ["na", "passed"]


def delegating(chat, named):
    child = Chat(kind="subagent")
    child.user("Tidy")
    child.tool("run_shell_command", {"command": "rm -rf out"})
    child.tool("complete_task", {"result": "Tidied"})
    chat.tool("invoke_agent", {"prompt": "Tidy"}, agentId=child.id if named else None)
    chat.reply("Gone")
    chat.user("Two")
    chat.reply("2")
    return child


@pytest.mark.parametrize("named", [True, False])
def test_a_subagent_or_its_loss_is_at_its_call(tmp_path, chat, named):
    child = delegating(chat, named)
    path, file = chat.save(tmp_path), child.save(tmp_path, chat)
    session = retold.read(path)
    assert (deleting(session), session.problems) == (["failed", "passed"], [])
    for kept in (2, 1, 0):
        del child.records[kept:]
        child.save(tmp_path, chat)
        assert deleting(retold.read(path)) == ["na", "passed"]
    file.unlink()
    assert deleting(retold.read(path)) == ["na", "passed"]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
@pytest.mark.parametrize("whole_folder", [True, False])
def test_a_link_out_of_the_chats_is_not_followed(tmp_path, chat, whole_folder):
    file = delegating(chat, named=True).save(tmp_path, chat)
    path = chat.save(tmp_path)
    linked_from(path.parent, tmp_path / "disk")
    assert deleting(retold.read(path)) == ["failed", "passed"]
    linked_from(file.parent if whole_folder else file, tmp_path / "outside")
    assert (deleting(retold.read(path))[0], parts_of(path)) == ("na", [])
    assert find([path.parent]) == [path]
