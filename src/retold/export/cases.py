"""The cases of a saved eval, exported as the sessions that they are."""

import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

import msgspec

from retold.evals.reading.results import Result
from retold.evals.reading.saved import SavedEval
from retold.export import TARGETS, Exported, Options, exported
from retold.model import events as e
from retold.session.fold import fold


def exported_case(saved: SavedEval, result: Result, to: str, options: Options) -> Exported:
    session = saved.session(result.case)
    if to == "atif" and result.verdict != "na":
        session = fold([*session.events, _with_reward(session.meta, result)])
    return exported(session, to, options)


def _with_reward(meta: e.Meta, result: Result) -> e.Header:
    """The grade goes under `extra.reward`, where Mira puts it."""
    reward = {
        "pass": result.verdict == "passed",
        "score": fmean([score.value for score in result.scores if not score.na] or [0]),
        "scorers": [score.to_document() for score in result.scores],
    }
    kept = (meta.extra or {}).get("atif", {})
    kept = kept | {"extra": kept.get("extra", {}) | {"reward": reward}}
    return e.header(msgspec.structs.replace(meta, extra={"atif": kept}))


def file_names(results: list[Result], to: str) -> Iterator[str]:
    """From their keys. They differ even where a file system ignores letter case."""
    seen = Counter[str]()
    for result in results:
        stem = re.sub(r"[^A-Za-z0-9@=-]+", "_", result.case.key)[:150]
        seen[stem.lower()] += 1
        count = seen[stem.lower()]
        yield f"{stem}{f'~{count}' if count > 1 else ''}{TARGETS[to].suffix}"
