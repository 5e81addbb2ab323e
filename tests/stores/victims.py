"""For each log named on stdin, fork a process that records to it until it is killed."""

import json
import os
import random
import sys

import filelock  # noqa: F401 (imported once here, and not in every fork)

from retold import Capabilities, ToolSpec, record

TOOLS = [
    ToolSpec("mail", capabilities=Capabilities(private_data=True)),
    ToolSpec("add", capabilities=Capabilities()),
]


def say(line):
    os.write(1, f"{line}\n".encode())


def work(log, chance):
    with record(log, tools=TOOLS) as rec:
        steps = [
            lambda: rec.user("prompt"),
            lambda: rec.text("é" * chance.choice([1, 10, 20_000])),
            lambda: rec.result(rec.call("mail" if chance.random() < 0.1 else "add")),
            lambda: rec.compact("summary"),
            rec.rollback,
        ]
        while True:
            chance.choice(steps)()
            last = rec.session.events[-1]
            say(json.dumps([last.seq, type(last).__name__, rec.session.convo.taint.private]))


for seed, line in enumerate(sys.stdin):
    if (pid := os.fork()) == 0:
        say(os.getpid())
        work(line.strip(), random.Random(seed))
    os.waitpid(pid, 0)
    say("killed")
