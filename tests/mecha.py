"""Writing mecha's records, and a model of what they mean."""

import json
import random

META = {
    "record": "meta",
    "id": "s",
    "created_at": "2026-01-01T00:00:00Z",
    "provider": "p",
    "model": "m",
    "workspace": "/w",
}


def message(role, *blocks):
    return {
        "role": role,
        "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks],
    }


def said(role, *blocks):
    return {"record": "message", **message(role, *blocks)}


def use(id, name, **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def turn(id, name):
    return [
        said("assistant", use(id, name)),
        said("user", {"type": "tool_result", "tool_use_id": id, "content": "x"}),
    ]


COUNTS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


BAD_BLOCKS = [{"type": "audio"}, {"type": "text", "text": 1}, {"type": "tool_use", "id": "x"}, 7]


HARMLESS = [
    *("", "not json", "[1]", '{"record": "notes"}', '{"record": []}', '{"record": "title"}'),
    '{"record": "config", "effort": "some"}',
    '{"record": "config", "max_turns": -1}',
    '{"record": "message", "role": "user", "content": "text"}',
    '{"record": "outcome", "turns": 1.5}',
    '{"record": "outcome", "usage": {"input_tokens": 1}}',
    '{"record": "outcome", "taint": {"private": null}}',
    '{"record": "rewrite", "messages": [3]}',
]


LOSSES = ['{"record": "tai', '{"record": "taint", "private": 1}']


class Mecha:
    """Writes a line at random, and keeps what reading the lines so far must give."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.messages, self.positions, self.checkpoints, self.outcomes = [], [], [], []
        self.taint, self.rename, self.tools = (False, False), None, set()

    def block(self, role):
        pick, id = self.random.choice, f"c{self.random.randrange(10**9)}"
        if role == "assistant":
            tool = {"type": "tool_use", "id": id, "name": id, "input": pick([1, 1.0, True])}
        else:
            call = pick([*sorted(self.tools), "c"])
            tool = {"type": "tool_result", "tool_use_id": call, "content": pick("xy")}
        return pick(
            [tool, tool, *[{"type": "text", "text": pick("ab\u2028")}] * 3, pick(BAD_BLOCKS)]
        )

    def message(self):
        role = self.random.choice(["user", "assistant"] * 6 + ["system"])
        size = self.random.choice([0, 1, 1, 1, 2, 3])
        return {"role": role, "content": [self.block(role) for _ in range(size)]}

    def readable(self, messages):
        for m in messages:
            content = [block for block in m["content"] if block not in BAD_BLOCKS]
            if m["role"] != "system" and (content or not m["content"]):
                self.tools |= {b["name"] for b in content if b["type"] == "tool_use"}
                yield m | {"content": content}

    def line_message(self):
        message = self.message()
        self.messages += self.readable([message])
        return {"record": "message", **message}

    def line_rewrite(self):
        old, pick = self.messages, self.random.choice
        written = pick([old, old[: pick(range(len(old) + 1))], old[:1] + old[pick([2, 3]) :]])
        written = [pick([m] * 8 + [self.message()]) for m in written]
        written += [self.message() for _ in range(pick([0, 0, 1, 3]))]
        new = list(self.readable(written))
        if new or not written:
            if len(new) < len(old):
                limit = len(new) if json.dumps(new) == json.dumps(old[: len(new)]) else 0
                self.positions = [min(at, limit) for at in self.positions]
            self.messages, self.checkpoints = new, []
        return {"record": "rewrite", "messages": written}

    def line_extend(self):
        index = len(self.messages) - self.random.choice([1, 1, 2])
        if index < 0 or index != len(self.messages) - 1:
            return {"record": "extend", "index": index, "blocks": []}
        last = self.messages[-1]
        blocks = [self.block(last["role"])]
        added = next(self.readable([last | {"content": blocks}]), {"content": []})
        self.messages[-1] = last | {"content": last["content"] + added["content"]}
        self.checkpoints = []
        return {"record": "extend", "index": index, "blocks": blocks}

    def line_config(self):
        self.positions.append(len(self.messages))
        return {"record": "config", "model": str(len(self.positions) - 1), "later": 1}

    def line_taint(self):
        flags = [self.random.random() < 0.2 for _ in range(2)]
        self.taint = tuple(new or old for new, old in zip(flags, self.taint, strict=True))
        self.checkpoints.append((len(self.messages), self.taint))
        return {"record": "taint", "private": flags[0], "untrusted": flags[1]}

    def line_outcome(self):
        pick = self.random.choice
        outcome = {
            "usage": {name: pick([1, 20]) for name in COUNTS},
            "cost_usd": pick([None, 0.5]),
            "stop_cause": pick(["loop", "later", None]),
            "taint": {"untrusted": True},
        }
        self.outcomes.append(outcome)
        return {"record": "outcome", **outcome}

    def line_title(self):
        self.rename = self.random.choice(["web: new", "new"])
        return {"record": "title", "title": self.rename}

    def line_bad(self):
        line = self.random.choice(HARMLESS + LOSSES)
        if line in LOSSES:
            self.taint = tuple(flag or None for flag in self.taint)
        return line

    def text(self):
        kinds = [name for name in dir(self) if name.startswith("line_")] + ["line_message"] * 7
        lines = [getattr(self, self.random.choice(kinds))() for _ in range(30)]
        lines.insert(self.random.randrange(31), META | {"title": "web: old"})
        return "\n".join(x if type(x) is str else json.dumps(x, ensure_ascii=False) for x in lines)
