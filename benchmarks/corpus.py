"""A seeded folder of Claude Code logs, and the totals that it holds.

The text is invented Markdown, code and tool output. The shape is Claude Code's: one line for each
block of a response, usage repeated on each, tool output stored twice, subagents in files of their
own, and a few large sessions among many small ones.
"""

import json
import random
import string
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import accumulate
from pathlib import Path

NEEDLE = "xqplantedword"
MODELS = ["claude-sonnet-4-5-20250929", "claude-opus-4-5-20251101", "claude-haiku-4-5-20251001"]
FORMS = {
    "prose": ["{} " * 13 + "{}.", "{} {} {} `{}.{}()` {} {} {}:\n", "1. {} *{}* {} {} {} {}"],
    "code": [
        "class {}({}):",
        "    async def {}(self, {}, *{}):",
        "        {}, {} = await self.{}({}[0], '{}')",
        "        for {} in {}.{}():  # {} {} {}",
        "            yield {} + 1",
        "",
    ],
    "output": ["{}/{}.py:17:5: {} {} {}", "[warn] {} {} {} <{}>", "ok 12 - {} {} {} {}"],
}


class Words:
    """Text with a natural spread of common and rare words, cut from long stretches."""

    def __init__(self, rng):
        self.rng = rng
        lexicon = [
            "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(40_000)
        ]
        lexicon[300:300] = ["über", "τιμή", "価格", "✔"]
        weights = list(accumulate(1 / rank for rank in range(3, len(lexicon) + 3)))

        def filled(form):
            return form.format(*rng.choices(lexicon, cum_weights=weights, k=form.count("{}")))

        self.stretches = {
            kind: "\n".join(map(filled, rng.choices(forms, k=40_000)))
            for kind, forms in FORMS.items()
        }

    def about(self, typical, kind="prose"):
        stretch = self.stretches[kind]
        length = min(80_000, int(typical * self.rng.lognormvariate(0, 1.1)) + 10)
        start = self.rng.randrange(len(stretch) - length)
        return stretch[start : start + length].strip()


class Writer:
    """One log file."""

    def __init__(self, words, truth, session, clock, agent=None):
        self.words, self.rng, self.truth = words, words.rng, truth
        self.session, self.clock, self.agent = session, clock, agent
        self.model = MODELS[2] if agent else self.rng.choice(MODELS[:2])
        self.lines, self.size, self.parent, self.context = [], 0, None, 12_000

    def token(self):
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))

    def line(self, kind, **fields):
        self.clock += timedelta(milliseconds=self.rng.randrange(50, 9000))
        record = {
            "type": kind,
            "uuid": self.token(),
            "parentUuid": self.parent,
            "sessionId": self.session["id"],
            "isSidechain": self.agent is not None,
            "timestamp": f"{self.clock:%Y-%m-%dT%H:%M:%S}.{self.clock.microsecond // 1000:03}Z",
            "cwd": self.session["cwd"],
            "gitBranch": "main",
            "userType": "external",
            "version": "2.1.60",
        }
        record |= fields | ({"agentId": self.agent} if self.agent else {})
        self.lines.append(
            json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
        )
        self.parent, self.size = record["uuid"], self.size + len(self.lines[-1])

    def prompt(self, content, **fields):
        self.line("user", message={"role": "user", "content": content}, **fields)

    def response(self, calls):
        blocks = list(calls)
        if not calls or self.rng.random() < 0.45:
            blocks.insert(0, {"type": "text", "text": self.words.about(120 if calls else 600)})
        if self.rng.random() < 0.3:
            thought = self.words.about(350)
            blocks.insert(
                0,
                {
                    "type": "thinking",
                    "thinking": thought,
                    "signature": self.rng.randbytes(len(thought) // 2 + 80).hex(),
                },
            )
        usage = {
            "input_tokens": self.rng.randrange(1, 10),
            "cache_creation_input_tokens": self.rng.randrange(200, 2500),
            "cache_read_input_tokens": self.context,
            "output_tokens": len(str(blocks)) // 4,
        }
        self.context += usage["cache_creation_input_tokens"]
        self.truth.update(usage, tool_calls=len(calls))
        message = {
            "id": f"msg_{self.token()}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
        }
        request = f"req_{self.token()}"
        for block in blocks:
            last = block is blocks[-1]
            ending = {
                "content": [block],
                "stop_reason": ("tool_use" if calls else "end_turn") if last else None,
                "usage": usage if last else usage | {"output_tokens": 1},
            }
            self.line("assistant", message=message | ending, requestId=request)

    def tool(self):
        """A call, what the model sees of its result, and the copy kept for the interface."""
        about, path = self.words.about, f"{self.session['cwd']}/m{self.rng.randrange(99)}.py"
        name = self.rng.choices(["Bash", "Read", "Edit", "Grep"], [7, 6, 4, 3])[0]
        if name == "Edit":
            old, new = about(250, "code"), about(300, "code")
            given = {"file_path": path, "old_string": old, "new_string": new}
            copy = {"filePath": path, "oldString": old, "newString": new}
            return name, given, "Edited.", copy | {"originalFile": about(5000, "code")}
        output = about(3000, "code") if name == "Read" else about(700, "output")
        if self.rng.random() < 0.003:
            output += f" {NEEDLE}"
            self.truth["needles"] += 1
        if name == "Read":
            lines = output.split("\n")
            file = {"filePath": path, "content": output, "startLine": 1}
            file |= {"numLines": len(lines), "totalLines": len(lines)}
            shown = "\n".join(f"{n:>6}→{line}" for n, line in enumerate(lines, 1))
            return name, {"file_path": path}, shown, {"type": "text", "file": file}
        given = {"command": about(50, "output")} if name == "Bash" else {"pattern": about(4)}
        return name, given, output, {"stdout": output, "stderr": "", "interrupted": False}

    def turn(self, tools):
        calls = [
            {"type": "tool_use", "id": f"toolu_{self.token()}", "name": name, "input": given}
            for name, given, *_ in tools
        ]
        self.response(calls)
        for call, (*_, output, copy) in zip(calls, tools, strict=True):
            self.prompt(
                [{"type": "tool_result", "tool_use_id": call["id"], "content": output}],
                toolUseResult=copy,
            )

    def subagent(self, folder):
        child = Writer(self.words, self.truth, self.session, self.clock, self.token()[:8])
        task = child.run(folder, self.rng.randrange(3, 25))
        child.save(folder / self.session["id"] / "subagents" / f"agent-{child.agent}.jsonl")
        self.size += child.size
        return "Task", {"prompt": task}, self.words.about(1500), {"agentId": child.agent}

    def run(self, folder, turns):
        self.prompt(task := self.words.about(150))
        for _ in range(turns):
            if self.context > 150_000:
                self.parent, self.context = None, 12_000
                self.line("system", subtype="compact_boundary", content="Conversation compacted")
                self.prompt(self.words.about(5000), isCompactSummary=True)
            if self.agent is None and self.rng.random() < 0.015:
                self.turn([self.subagent(folder)])
            else:
                self.turn([self.tool() for _ in range(self.rng.choice([1, 1, 1, 1, 1, 2, 3]))])
        self.response([])
        return task

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(self.lines))


def write(root: Path, sizes: list[float], seed: int = 0) -> dict:
    """One session of about each size, in bytes, under `root/projects`. The first is `largest`."""
    rng, truth, paths = random.Random(seed), Counter(), []
    words = Words(rng)
    for size in sizes:
        project = f"app{rng.randrange(9)}"
        session = {
            "id": str(uuid.UUID(int=rng.getrandbits(128), version=4)),
            "cwd": f"/src/{project}",
        }
        start = datetime(2026, 6, 1, tzinfo=UTC) + timedelta(minutes=rng.randrange(90 * 1440))
        writer, folder = Writer(words, truth, session, start), root / "projects" / f"-src-{project}"
        while writer.size < size:
            writer.run(folder, min(rng.randrange(1, 20), int(size // 12_000)))
        paths.append(folder / f"{session['id']}.jsonl")
        writer.save(paths[-1])
    return {**truth, "sessions": len(sizes), "largest": str(paths[0]), "needle": NEEDLE}


def usual(megabytes: float, seed: int = 0) -> list[float]:
    """Sizes with a long tail: one session of 20 MB at most, and a median near 250 kB."""
    rng, sizes = random.Random(seed), [min(20e6, megabytes * 1e5)]
    while (left := megabytes * 1e6 - sum(sizes)) > 0:
        sizes.append(min(left, sizes[0] / 2, 250_000 * rng.lognormvariate(0, 1.45)))
    return sizes
