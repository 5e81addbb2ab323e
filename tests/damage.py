"""Seeded damage to a file."""

import json
import os

ROUNDS = int(os.environ.get("RETOLD_TEST_ROUNDS", "12"))


ODD = [
    None,
    True,
    -1,
    0,
    1.5,
    2**70,
    "",
    "x",
    "\ud800",
    "0001-01-01T00:00:00+23:00",
    [],
    [None],
    [[]],
    {},
    {"type": 1},
]


def places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def bend_values(records, rng):
    found = list(places(records))
    for owner, key in rng.choices(found, k=rng.randint(1, 6)):
        if isinstance(owner, dict) and rng.random() < 0.3:
            owner.pop(key, None)
        else:
            other, at = rng.choice(found)
            swapped = other.get(at) if isinstance(other, dict) else other[at]
            owner[key] = json.loads(json.dumps(swapped if rng.random() < 0.3 else rng.choice(ODD)))


def damaged(data, rng):
    try:
        records = [json.loads(data)]
    except ValueError:
        records = [json.loads(line) for line in data.split(b"\n") if line.strip()][:60]
    bend_values(records, rng)
    lines = [json.dumps(record).encode() for record in records]
    if rng.random() < 0.3:
        lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
    data = b"\n".join(lines)
    if len(lines) > 1 and rng.random() < 0.3:
        at = rng.randrange(len(data))
        data = data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(200) :]
    return data
