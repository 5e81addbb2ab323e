import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_provider import Reply
from provider_support import PATHS, Tape
from support import samples

import retold
from retold.conversations.additions import affinity
from retold.errors import Unreadable
from retold.formats.log import line_of
from retold.model import events as e
from retold.model.blocks import Text, ToolCall, ToolResult
from retold.model.config import Config, ToolSpec
from retold.model.tools import Capabilities
from retold.providers import PROVIDERS
from retold.providers.outgoing import request_body

every_provider = pytest.mark.parametrize("provider", PATHS)


def user(text):
    return {"role": "user", "content": text}


def model(text, *calls):
    asked = [{"id": id, "function": {"name": name, "arguments": "{}"}} for name, id in calls]
    return {"role": "assistant", "content": text, "tool_calls": asked or None}


def tool(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def turns(*texts):
    return [(model if text.isupper() else user)(text) for text in texts]


def talked(*prompts):
    """Each prompt was answered with itself in capitals."""
    tape, said = Tape(), []
    for prompt in prompts:
        tape.send(turns(*said, prompt), prompt.upper())
        said += [prompt, prompt.upper()]
    return tape


def kinds(events):
    return [getattr(event, "kind", None) or type(event).__name__ for event in events]


def statuses(tape):
    return [run.status for run in tape.session.runs]


def body_for(tape, *more):
    messages = [*tape.session.convo.messages, *(e.Said("", [block]) for block in more)]
    return request_body(tape.provider.name, Config("m", system_prompt="Be brief."), messages)


@every_provider
def test_a_tool_loop_records_each_fact_once(provider):
    tape, calls = Tape(provider), [("find", {"q": 1}), ("find", {"q": 2})]
    first = tape.send(body_for(tape, Text("q")), Reply("Wait.", calls, "Hm."))
    ids = [call.block.id for call in tape.session.calls()]
    second = tape.send(body_for(tape, ToolResult(ids[0], "one"), ToolResult(ids[1], "two")), "So.")
    third = tape.send(body_for(tape, Text("more")), "No.")
    assert list(map(kinds, (first, second, third))) == [
        ["Configured", "Said"],
        ["Returned"] * 2,
        ["Said"],
    ]
    assert tape.convo == ["q", "Hm.+Wait.+find+find", "one+two", "So.", "more", "No."]
    assert [call.results[0].text for call in tape.session.calls()] == ["one", "two"]
    assert (statuses(tape), tape.session.configs[0].system_prompt) == (
        ["completed"] * 2,
        "Be brief.",
    )


def test_markers_and_reserialisation_are_no_change():
    tape, marker = Tape("anthropic"), {"cache_control": {"type": "ephemeral"}}
    system, tools = {"type": "text", "text": "S"}, {"name": "f", "input_schema": {}}
    prompt = user([{"type": "text", "text": "q"} | marker])
    reply = Reply("Two words", [("f", {"a": 1, "b": 2}, "t")], "Hm.")
    tape.send([prompt], reply, system=[system | marker], tools=[tools | marker], stream=True)
    call = {"type": "tool_use", "id": "own", "name": "f", "input": {"b": 2.0, "a": 1, "c": None}}
    prose = [{"type": "text", "text": word, "citations": None} for word in ("Two", "words\n")]
    result = {"type": "tool_result", "tool_use_id": "own", "content": "r"} | marker
    again = [user("q"), {"role": "assistant", "content": [*prose, call]}, user([result])]
    (returned,) = tape.send(again, system="S", tools=[tools])
    assert returned.result == ToolResult("t", "r")


def test_gemini_results_without_ids_pair_by_name_and_its_chunks_are_one_answer():
    tape = Tape("gemini")
    contents = [{"role": "user", "parts": [{"text": "q"}]}]
    tape.send({"contents": contents}, Reply("A b", [("f", {}), ("g", {}), ("f", {})]))
    parts = [{"text": "A"}, {"text": " b"}, *({"function_call": {"name": name}} for name in "fgf")]
    answers = [("g", {"error": "no"}), ("f", {"result": "1"}), ("f", {"n": 2})]
    contents += [{"role": "model", "parts": [part]} for part in parts]
    contents += [{"parts": [{"functionResponse": {"name": n, "response": r}} for n, r in answers]}]
    assert kinds(tape.send({"contents": contents}, "Ok")) == ["Returned"] * 3
    told = [(call.results[0].text, call.status) for call in tape.session.calls()]
    assert told == [("1", "unknown"), ("no", "error"), ('{"n":2}', "unknown")]
    assert kinds(tape.send({"contents": contents})) == ["truncating"]


def test_history_in_a_first_request_is_inherited_up_to_its_last_prompt():
    tape = Tape()
    tape.send([*turns("a", "A", "b"), model("", ("web_fetch", "1")), tool("1", "page")], "B")
    assert (tape.standing("inherited"), statuses(tape)) == (["a", "A"], ["completed"])
    assert tape.session.transcript().tool_calls == ["web_fetch"]
    assert tape.session.convo.taint.untrusted


@pytest.mark.parametrize(
    "failure",
    [
        Reply(status=529),
        Reply("B was cut", cut=3),
        Reply("A", cut=2),
        Reply(reasoning="Hm so", cut=2),
    ],
)
def test_a_retry_withdraws_the_failed_attempt(failure):
    tape = talked("a")
    for reply in (failure, failure, "B"):
        tape.send(turns("a", "A", "b"), reply)
    assert (tape.convo, tape.session.rewrites) == (["a", "A", "b", "B"], [])
    assert (statuses(tape), len(tape.session.attempts)) == (["completed"] * 2, 4)


def test_a_cut_answer_that_is_resent_stays():
    tape = Tape()
    tape.send(turns("a"), Reply("HALF of it", cut=2))
    assert kinds(tape.send(turns("a", "HALF", "go on"), "REST")) == ["Said"]


def test_a_prefill_and_its_continuation_are_one_answer():
    tape = Tape()
    tape.send(turns("a", "PRE"), Reply("X y", cut=2))
    tape.send(turns("a", "PRE"), "FIX")
    assert kinds(tape.send(turns("a", "PREFIX", "b"))) == ["Said"]
    assert tape.standing("withdrawn") == ["X"]


@pytest.mark.parametrize(
    ("sent", "kind", "gone", "runs"),
    [
        ("a A b B c", "truncating", "C", "ccc"),
        ("a A b B edited", "truncating", "c C", "ccfc"),
        ("b B c C d", "summarising", "a A", "cccc"),
        ("a c C d", "summarising", "A b B", "cccc"),
        ("summary c C d", "summarising", "a A b B", "cccc"),
        ("summary OK c C d", "summarising", "a A b B", "cccc"),
        ("summary d", "summarising", "a A b B c C", "cccc"),
        ("unrelated", "summarising", "a A b B c C", "cccc"),
        ("a A shorter B c C d", "in_place", "", "cccc"),
        ("a A b B c TIDIED d", "in_place", "", "cccc"),
        ("context a A b B c C d", "in_place", "", "cccc"),
    ],
)
def test_rewrites(sent, kind, gone, runs):
    tape, sent = talked("a", "b", "c"), sent.split()
    tape.send(turns(*sent), "Z")
    assert [rewrite.kind for rewrite in tape.session.rewrites] == [kind]
    assert tape.convo == [*sent, "Z"]
    assert tape.standing("withdrawn" if kind == "truncating" else "compacted") == gone.split()
    assert "".join(status[0] for status in statuses(tape)) == runs
    assert kinds(tape.send(turns(*sent, "Z", "next"))) == ["Said"]


def test_a_summary_is_no_prompt():
    tape = talked("a", "b")
    tape.send(turns("summary", "b", "B", "c"))
    assert [m.origin for m in tape.session.convo.messages] == [
        "summary",
        "person",
        "model",
        "person",
    ]


def test_questions_after_the_same_examples_all_count():
    tape = Tape()
    for question in "ab":
        tape.send(turns("x", "X", question), question.upper())
    assert (statuses(tape), tape.standing("compacted")) == (["completed"] * 2, ["a", "A"])


def test_a_conversation_that_is_taken_up_again_is_not_copied():
    tape = Tape()
    tape.send(turns("a"), Reply(calls=[("f", {}, "1")]))
    tape.send(turns("side"), "SIDE")
    tape.send([user("a"), model(None, ("f", "1")), tool("1", "r")], "A")
    assert tape.convo == ["a", "f", "r", "A"]
    assert (len(tape.session.history), next(tape.session.calls()).status) == (6, "unknown")


def test_results_that_a_rewrite_brings_in_are_taint():
    tape = talked("a")
    tape.send(
        [user("x"), model(None, ("web_fetch", "1")), tool("1", "page"), *turns("a", "A", "b")]
    )
    assert tape.session.convo.taint.untrusted


def test_text_that_comes_with_results_steers():
    tape = Tape()
    tape.send(turns("a"), Reply(calls=[("f", {}, "1")]))
    sent = [user("a"), model(None, ("f", "1")), tool("1", "r"), user("hurry")]
    tape.send(sent, "A")
    assert (tape.convo, len(tape.session.runs)) == (["a", "f", "r+hurry", "A"], 1)
    assert kinds(tape.send([*sent, *turns("A", "b")])) == ["Said"]


@pytest.mark.parametrize("wording", ["b", "Context. Question: b"])
@pytest.mark.parametrize("before", [[], ["a"], ["b"]])
def test_a_prompt_recorded_by_hand_merges(before, wording):
    tape = talked(*before)
    said = tape.convo
    tape.feed(e.Said("hand", [Text("b")]))
    tape.send(turns(*said, wording), "Z")
    assert [run.prompt.text for run in tape.session.runs] == [*before, "b"]
    assert tape.convo == [*said, wording, "Z"]
    assert tape.session.runs[-1].prompt.config.model == "m"
    assert kinds(tape.send(turns(*said, wording, "Z", "c"))) == ["Said"]


def test_a_prompt_by_hand_is_the_last_of_its_kind():
    tape = Tape()
    tape.feed(e.Said("hand", [Text("yes")]))
    tape.send(turns("yes", "SURE?", "yes"), "DONE")
    assert (tape.standing("inherited"), tape.standing("current")) == (
        ["yes", "SURE?"],
        ["yes", "DONE"],
    )
    tape.feed(e.Said("again", [Text("yes")]))
    tape.send(turns("yes"), "AGAIN")
    assert [run.chat().output for run in tape.session.runs] == ["DONE", "AGAIN"]


def test_another_prompt_after_a_refused_one_is_a_new_run():
    tape = Tape()
    tape.send(turns("a"), Reply(status=400))
    tape.send(turns("b"), "B")
    assert (tape.convo, statuses(tape)) == (["b", "B"], ["failed", "completed"])


@pytest.mark.parametrize("wording", ["boom", "Error: boom"])
def test_results_recorded_by_hand_merge_and_keep_their_status(wording):
    tape = Tape()
    tape.send(turns("a"), Reply(calls=[("f", {}, id) for id in "123"]))
    tape.feed(
        e.Returned("r3", ToolResult("3", '{"n":1}')),
        e.Returned("r2", ToolResult("2", "boom", "error")),
    )
    asked = model(None, *(("f", id) for id in "123"))
    sent = [user("a"), asked, tool("1", "new"), tool("2", wording), tool("3", '{"n": 1}')]
    changes = tape.send(sent, "A")
    assert kinds(changes) == ["in_place"] * (wording != "boom") + ["Returned"]
    assert [[r.status for r in call.results] for call in tape.session.calls()] == [
        ["unknown"],
        ["error"],
        ["ok"],
    ]
    assert kinds(tape.send([*sent, *turns("A", "b")])) == ["Said"]


def test_work_recorded_by_hand_that_is_never_sent_still_counts():
    tape = Tape()
    call = e.Responded("call", [ToolCall("1", "retrieve", {})])
    tape.feed(e.Said("hand", [Text("a")]), call, e.Returned("r", ToolResult("1", "doc")))
    tape.send(turns("doc, a"), "A")
    assert (statuses(tape), tape.session.transcript().tool_calls) == (["completed"], ["retrieve"])


def test_a_result_for_an_ended_run_joins_its_call_and_goes_before_the_prompt():
    for by_hand in (False, True):
        tape = Tape()
        tape.send(turns("a"), Reply(calls=[("f", {}, "1")]))
        tape.feed(
            e.RunEnded("interrupted"), e.RunStarted("two"), *[e.Said("h", [Text("b")])] * by_hand
        )
        tape.send([user("a"), model(None, ("f", "1")), tool("1", "late"), user("b")], "B")
        assert tape.convo == ["a", "f", "late", "b", "B"]
        assert (next(tape.session.calls()).status, tape.session.runs[1].prompt.text) == (
            "unknown",
            "b",
        )


def test_a_config_changes_only_when_it_does_and_keeps_what_was_declared():
    private = Capabilities(private_data=True)
    declared = (ToolSpec("mail", kind="read", capabilities=private), ToolSpec("card", emit=True))
    tape, tools = Tape(), [{"function": {"name": "mail", "description": "Reads."}}]
    tape.feed(e.Configured(Config(tool_specs=declared)))
    tape.send(turns("a"), "A")
    tape.send(turns("a", "A", "b"), "B", tools=tools, temperature=0)
    tape.send(turns("a", "A", "b", "B", "c"), tools=tools, temperature=0.0, stream=True)
    session = tape.session
    mail, card = session.configs[-1].tool_specs
    assert (mail.description, mail.kind, mail.capabilities, card.emit) == (
        "Reads.",
        "read",
        private,
        True,
    )
    assert (session.config_positions, session.rewrites) == ([0, 0, 2], [])
    assert len(request_body("openai", session.configs[-1], [])["tools"]) == 1


@pytest.mark.parametrize(
    ("provider", "body"),
    [
        (
            "anthropic",
            {
                "messages": [],
                "mcp_servers": [{"url": "https://u:KEY@h/m?k=KEY", "authorization_token": "KEY"}],
            },
        ),
        (
            "responses",
            {"tools": [{"type": "mcp", "authorization": "KEY", "headers": {"X": "KEY"}}]},
        ),
        (
            "gemini",
            {
                "contents": [],
                "tools": [{"mcp_servers": [{"transport": {"headers": {"X": "KEY"}}}]}],
            },
        ),
        ("openai", {"messages": [], "api_key": "KEY", "extra_headers": {"X": "KEY"}}),
    ],
)
def test_no_credential_reaches_a_config(provider, body):
    (configured,) = Tape(provider).send(body)
    assert b"KEY" not in line_of(configured)


@pytest.mark.parametrize("held", [{"previous_response_id": "resp_1"}, {"conversation": "c"}])
def test_the_provider_holds_the_conversation(held):
    tape = Tape("responses")
    tape.send(
        {"input": "a", "conversation": held.get("conversation")}, Reply(calls=[("f", {}, "1")])
    )
    body = {"input": [{"type": "function_call_output", "call_id": "1", "output": "r"}]} | held
    assert affinity(tape.fold.folding(), tape.request(body)) == 1
    tape.send(body, Reply("Cut short", cut=4))
    tape.send(body, "A")
    assert (tape.convo, tape.session.rewrites) == (["a", "f", "r", "A"], [])


def test_following_an_earlier_or_unknown_response():
    tape = Tape("responses")
    for prompt, previous in (("a", None), ("b", "resp_1"), ("c", "resp_1")):
        tape.send({"input": prompt, "previous_response_id": previous}, prompt.upper())
    assert (tape.convo, tape.standing("withdrawn")) == (["a", "A", "c", "C"], ["b", "B"])
    tape.send({"input": "d", "previous_response_id": "resp_2"}, "D")
    assert (tape.convo, tape.session.problems) == (["a", "A", "b", "B", "d", "D"], [])
    assert kinds(tape.send({"input": "e", "previous_response_id": "other"})) == ["missing", "Said"]


def test_references_to_stored_items_are_no_change():
    tape = Tape("responses")
    tape.send({"input": "a"}, Reply("A", reasoning="Hm."))
    references = [{"type": "item_reference", "id": id} for id in ("rs_1", "msg_1")]
    assert kinds(tape.send({"input": [user("a"), *references, user("b")]})) == ["Said"]


def test_affinity():
    def score(tape, *texts):
        return affinity(tape.fold.folding(), tape.request(turns(*texts)))

    tape, twin = talked("a", "b"), talked("x", "b")
    assert 1 == score(tape, *"aAbBc") > score(twin, *"aAbBc")
    assert 1 > score(tape, "summary", *"bBc") > 0
    assert score(tape, "a") == score(tape, *"yYz") == 0
    assert score(talked("a"), *"aAbBc") < 1
    tape.send(turns(*"aAbBc"))
    assert score(tape, *"aAbBc") == 0
    examples = Tape()
    examples.send(turns("x", "YES", "a"), "YES")
    assert score(examples, "x", "YES", "b") == 0
    failed = Tape()
    failed.send(turns("a"), Reply(status=500))
    assert (score(failed, "a"), score(failed, "b"), score(failed, *"aAb")) == (1, 0, 0)


@pytest.mark.parametrize("same_answer", [False, True])
@pytest.mark.parametrize("shorten", ["never", "window", "summary"])
def test_the_log_grows_linearly(shorten, same_answer):
    tape, said, sizes = Tape(), [], []
    for turn in range(120):
        if shorten == "window":
            said = said[-20:]
        elif shorten == "summary" and len(said) > 20:
            said = [f"summary {turn}", *said[-4:]]
        answer = "THE ANSWER" if same_answer else f"ANSWER {turn}"
        sizes.append(sum(map(len, map(line_of, tape.send(turns(*said, f"ask {turn}"), answer)))))
        said += [f"ask {turn}", answer]
    assert sum(sizes[80:]) < 1.25 * sum(sizes[40:80])
    assert statuses(tape) == ["completed"] * 120
    assert sum(message.role == "assistant" for message in tape.session.history) == 120


UNITS = st.sampled_from(
    [
        *([user(text)] for text in ("a", "b", "c", "")),
        *([model(text)] for text in ("A", "B", "")),
        [user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])],
        [{"role": "system", "content": "s"}],
        *([model(None, ("f", id)), tool(id, text)] for id in "12" for text in "rs"),
    ]
)
REPLIES = st.sampled_from(
    ["A", "B", "", Reply("A B", cut=2), Reply(status=500), Reply(calls=[("f", {}, "1")])]
)
STEPS = st.tuples(
    st.integers(0, 6), st.integers(0, 6), st.lists(UNITS, max_size=3), REPLIES, st.booleans()
)


@settings(max_examples=400)
@given(st.lists(STEPS, max_size=6))
def test_after_any_request_the_convo_is_what_it_sent(steps):
    def said(messages):
        blocks = [(m.role == "assistant", block) for m in messages for block in m.content]
        return "".join(getattr(b, "name", None) or b.text for _, b in blocks).replace(" ", "")

    tape, units = Tape(), []
    for number, (start, end, inserted, reply, by_hand) in enumerate(steps):
        units[start:end] = inserted
        sent = [message for unit in units for message in unit]
        if by_hand:
            tape.feed(e.Said(f"hand{number}", [Text("a")]))
        tape.send(sent)
        assert said(tape.session.convo.messages) == said(tape.request(sent).messages)
        # Blank messages have no identity, so a repeat that holds some may move them about.
        assert tape.send(sent, reply) == [] or any(message["content"] == "" for message in sent)
        assert tape.session.problems == []
        if isinstance(reply, str):
            units.append([model(reply)])


@pytest.mark.parametrize("har", samples("providers/*.har"))
def test_resuming_with_our_own_list_changes_nothing_that_was_said(har):
    session = retold.read(har)
    tape = Tape(session.meta.provider, session.events)
    config = session.configs[-1] if session.configs else Config("m")
    body = request_body(session.meta.provider, config, session.convo.messages)
    changes = tape.send(body)
    if session.runs[-1].status == "completed" and session.configs:
        assert [kind for kind in kinds(changes) if kind != "Configured"] == []
    assert tape.send(body) == []


@every_provider
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 9999,
        json.dumps({"messages": [1], "input": [1], "contents": [1]}),
    ],
    ids=range(5),
)
def test_a_body_that_is_no_request(provider, body):
    with pytest.raises(Unreadable, match="not a request"):
        PROVIDERS[provider].request(body)
