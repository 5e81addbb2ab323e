"""Why each provider would turn down a list of messages, written apart from retold's own code."""

import json
import re

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class Rejected(Exception):
    pass


def fault_in(provider, messages, body=None):
    """The first reason to reject them, or None."""
    try:
        need(messages, "there are no messages")
        json.dumps(messages, ensure_ascii=False).encode()
        RULES[provider](messages, body or {})
    except (Rejected, UnicodeEncodeError) as reason:
        return str(reason)
    except (KeyError, TypeError, AttributeError) as error:
        return f"a message is misshapen: {error!r}"
    return None


def need(condition, reason):
    if not condition:
        raise Rejected(reason)


def _anthropic(messages, body):
    need(messages[0]["role"] == "user", "the first message must be the user's")
    waiting, used, served = [], set(), set()
    for message in messages:
        role, content = message["role"], message["content"]
        need(role in ("user", "assistant"), f"unexpected role {role}")
        need(content, "a message's content is empty")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for block in blocks:
            kind = block["type"]
            if kind == "tool_result":
                need(block["tool_use_id"] in waiting, "a tool_result has no tool_use before it")
                need(block.get("content") or not block.get("is_error"), "an error has no content")
                waiting.remove(block["tool_use_id"])
                continue
            need(role == "assistant" or not waiting, "a tool_use has no tool_result right after it")
            if kind == "text":
                need(block["text"].strip(), "a text block is blank")
            elif kind == "thinking":
                need(role == "assistant" and block["signature"], "thinking has no signature")
            elif kind == "tool_use":
                need(role == "assistant", "a tool_use is in a user's message")
                need(NAME.fullmatch(block["id"]) and NAME.fullmatch(block["name"]), "a bad name")
                need(block["id"] not in used, "tool_use ids must be unique")
                need(isinstance(block["input"], dict), "a tool's input must be an object")
                used.add(block["id"])
                waiting.append(block["id"])
            elif kind.endswith("_tool_use"):
                served.add(block["id"])
            elif kind.endswith("_tool_result"):
                need(block["tool_use_id"] in served, "a server tool's result has no call")
        need(role == "assistant" or not waiting, "a tool_use has no tool_result right after it")
    need(not waiting, "a tool_use has no tool_result right after it")
    if role == "assistant" and kind == "text":
        need(block["text"] == block["text"].rstrip(), "final assistant content ends in white space")


def _openai(messages, body):
    waiting = []
    for message in messages:
        role = message["role"]
        need(
            role in ("system", "developer", "user", "assistant", "tool"), f"unexpected role {role}"
        )
        if role == "tool":
            need(message["tool_call_id"] in waiting, "a tool message answers no call")
            waiting.remove(message["tool_call_id"])
        else:
            need(not waiting, "each tool call must be followed by its tool message")
        calls = message.get("tool_calls")
        need(calls != [], "tool_calls is empty")
        need(calls or message.get("content") not in (None, []), "a message has no content")
        for call in calls or ():
            called = call[call["type"]]
            need(0 < len(call["id"]) <= 40 and NAME.fullmatch(called["name"]), "a bad id or name")
            need(isinstance(called.get("arguments", called.get("input")), str), "bad arguments")
            waiting.append(call["id"])
    need(not waiting, "each tool call must be followed by its tool message")


def _responses(items, body):
    waiting, held = set(), body.get("previous_response_id") or body.get("conversation")
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        kind = item.get("type", "message")
        if kind == "message":
            need(item["role"] in ("system", "developer", "user", "assistant"), "unexpected role")
            parts = [] if isinstance(item["content"], str) else item["content"]
            said = [part["type"] in ("output_text", "refusal") for part in parts]
            need(all(each == (item["role"] == "assistant") for each in said), "a wrong part type")
        elif kind == "reasoning":
            need(item["id"] and following.get("role") != "user", "reasoning leads to no item")
        elif kind.endswith("_call_output"):
            need(held or item["call_id"] in waiting, "no call was found for an output")
            waiting.discard(item["call_id"])
        elif "call_id" in item:
            need(NAME.fullmatch(item.get("name", "native")), "a bad name")
            waiting.add(item["call_id"])
    need(not waiting, "no output was found for a call")


def _gemini(contents, body):
    waiting = []
    for number, content in enumerate(contents):
        need(content.get("role", "user") in ("user", "model"), "unexpected role")
        need(content["parts"], "a content has no parts")
        answers = [p["functionResponse"] for p in content["parts"] if "functionResponse" in p]
        need(sorted(a["name"] for a in answers) == waiting, "calls and responses do not match")
        need(all(isinstance(a["response"], dict) for a in answers), "a response is no object")
        calls = [part["functionCall"] for part in content["parts"] if "functionCall" in part]
        need(number or not calls, "a function call must come after a user's turn")
        need(all(isinstance(call.get("args", {}), dict) for call in calls), "args is no object")
        waiting = sorted(call["name"] for call in calls)
    need(not waiting, "calls and responses do not match")


RULES = {"anthropic": _anthropic, "openai": _openai, "responses": _responses, "gemini": _gemini}
