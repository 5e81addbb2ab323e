"""A replay for people and for programs: what is about to be sent, and what came of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import get_args

from msgspec.structs import replace

from retold.client import host_of
from retold.model.history import Request
from retold.model.secrets import Masker
from retold.model.value import Json, json_text
from retold.replaying.cursor import Divergence, Move, same_arguments
from retold.replaying.plan import Plan, Scene
from retold.replaying.player import ABSENT, excerpts
from retold.replaying.replay import Probe, Replay, ReplayVerdict, Trial
from retold.reports import words
from retold.reports.document import (
    Bullets,
    Cell,
    Conclusion,
    Document,
    Element,
    Heading,
    Hint,
    Note,
    Section,
    Styled,
    Table,
    figures,
)
from retold.session.spend import COUNTS, Spend, spend_of

_KINDS = {
    "tool": "Another tool",
    "arguments": "Other arguments",
    "extra": "An extra call",
    "missing": "A missing call",
}
_NO_PROBES = "The recording has no steer or denial to probe."
_APPROXIMATE = "The comparison is approximate:"
_SIDES = ("", "Recorded", "Replay")
_SHOWN = 5


def announcement(plan: Plan, trials: int, verb: str) -> Iterator[str]:
    requests = list(plan.requests)
    places = Counter((str(config.model), str(config.provider)) for _, config in requests)
    for (model, provider), count in places.items():
        about = words.plural(count * trials, "request")
        yield f"{verb} about {about} to {model} at {host_of(provider)}."
    if requests:
        was = spend_of(attempt for turn, _ in requests for attempt in turn.attempts)
        yield "They hold the recording's prompts and tool results. No tool runs."
        if was.cost_usd is not None:
            yield f"As recorded, they cost {words.cost(was)}{' a trial' if trials > 1 else ''}."


def plan_report(plan: Plan, trials: int) -> Document:
    rows = [
        [
            str(turn.index),
            str(turn.run),
            str(plan.configs.of(turn).model),
            _line(", ".join(call.block.name for call in turn.calls) or turn.text, 50),
            "" if scene.kind == "replay" else _about(scene),
        ]
        for scene in plan.scenes
        for turn in (scene.turns if scene.kind == "replay" else scene.turns[:1])
    ]
    table = Table([*figures("Message", "Run"), "Model", "Recorded", "Probe"], rows)
    sending = list(announcement(plan, trials, "It would send")) or [_NO_PROBES]
    caveats = Section("", [Bullets(_APPROXIMATE, plan.caveats)] if plan.caveats else [])
    return Document("Replay plan", [Section("", [table]), caveats], [*map(Note, sending)])


def plan_json(plan: Plan) -> Json:
    requests = [
        {
            "message": turn.index,
            "run": turn.run,
            "model": config.model,
            "host": host_of(str(config.provider)),
        }
        for turn, config in plan.requests
    ]
    return {"requests": requests, "caveats": plan.caveats}


def replay_report(replay: Replay) -> Document:
    tried = [trial for trial in replay.trials if trial.turns]
    totals = [_row(*row, same=True) for row in _totals(replay, tried)] if tried else []
    found = Section("Divergences", list(_divergences([] if replay.probes else replay.trials)))
    probes = Section("Probes", [each for probe in replay.probes for each in _probe(probe)])
    notes: list[Element] = [Bullets(_APPROXIMATE, replay.caveats)] if replay.caveats else []
    if log := next((t.path for t in replay.trials if t.path and t.verdict == replay.verdict), None):
        notes.append(Hint("See it", [words.show_command(log)]))
    end = Conclusion("Replay", replay.verdict, _summary(replay))
    return Document(
        "Replay", [Section("Totals", [Table(_SIDES, totals)]), found, probes], notes, end
    )


def replay_json(replay: Replay) -> Json:
    return {
        "verdict": replay.verdict,
        "divergence_rate": replay.divergence_rate,
        "cost_change_usd": replay.cost_change,
        "spend": replay.spend,
        "caveats": replay.caveats,
        "trials": [] if replay.probes else list(map(_trial_json, replay.trials)),
        "probes": [
            {
                "kind": probe.kind,
                "message": probe.message,
                "about": _about(probe.scene),
                "verdict": probe.verdict,
                "trials": list(map(_trial_json, probe.trials)),
            }
            for probe in replay.probes
        ],
    }


def _trial_json(trial: Trial) -> Json:
    return {
        "verdict": trial.verdict,
        "reason": trial.reason,
        "matched": trial.matched,
        "divergences": trial.divergences,
        "spend": trial.session.spend(),
        "recorded_spend": trial.recorded,
        "episode": trial.session.episode,
        "log": trial.path and str(trial.path),
    }


def _divergences(trials: list[Trial]) -> Iterator[Element]:
    """Trials that first diverged in the same way are shown once, the commonest first."""

    def way(trial: Trial) -> tuple[int, str, str]:
        first = trial.divergences[0]
        return first.index, first.kind, first.actual.tool or ""

    diverged = sorted((trial for trial in trials if trial.divergences), key=way)
    groups = sorted((list(group) for _, group in groupby(diverged, way)), key=len, reverse=True)
    for group in groups[:_SHOWN]:
        first, *later = group[0].divergences
        share = f" ({len(group):,} of {len(trials):,} trials)" if len(trials) > 1 else ""
        yield Heading(f"{_KINDS[first.kind]} {_where(first)}{share}")
        yield _sides(first)
        yield from _later(later)
    if len(groups) > _SHOWN:
        yield Note(f"… and {len(groups) - _SHOWN:,} more ways; --json has all.")


def _where(divergence: Divergence) -> str:
    return f"in run {divergence.run}, at message {divergence.message}"


def _later(later: list[Divergence]) -> Iterator[Note]:
    if others := sum(not each.structural for each in later):
        yield Note(f"Then {words.plural(others, 'more call')} had other arguments.", "dim")
    if later and (last := later[-1]).structural:
        yield Note(f"It ended with {_KINDS[last.kind].lower()} {_where(last)}.", "dim")


def _sides(divergence: Divergence) -> Table:
    # Masked while they are values, since it may be an argument's name that gives a secret away.
    was, now = Masker().value((divergence.expected, divergence.actual))
    rows = [_row("", _doing(was), _doing(now), was.tool == now.tool)]
    old, new = was.arguments or {}, now.arguments or {}
    if was.tool == now.tool:
        for name in old | new:
            pair = old.get(name, ABSENT), new.get(name, ABSENT)
            rows.append(_row(_line(name, 30), *excerpts(*pair), same_arguments(*pair)))
    elif old or new:
        before, after = (_line(json_text(given), 160) if given else "" for given in (old, new))
        rows.append(_row("with", before, after, same=True))
    return Table(_SIDES, rows)


def _row(name: str, was: str, now: str, same: bool) -> list[Cell]:
    sides: list[Cell] = [was, now] if same else [Styled(was, "good"), Styled(now, "bad")]
    return [Styled(name, "dim"), *sides]


def _doing(move: Move) -> str:
    if move.tool:
        return f"calls {_line(move.tool)}"
    return f"says “{_line(move.text, 160)}”" if move.text else "calls nothing more"


def _probe(probe: Probe) -> Iterator[Element]:
    telling = next(trial for trial in probe.trials if trial.verdict == probe.verdict)
    passed, trials = sum(trial.verdict == "pass" for trial in probe.trials), len(probe.trials)
    share = f" ({passed:,} of {trials:,} trials passed)" if trials > 1 else ""
    yield Heading(f"Message {probe.message}, {_about(probe.scene)}")
    yield Note(f"{_line(telling.reason, 500)}{share}", status=probe.verdict)
    if probe.kind == "steer" and probe.verdict == "fail":
        yield _sides(telling.divergences[-1])


def _about(scene: Scene) -> str:
    if scene.denied:
        given = json_text(Masker().value(scene.denied.input))
        return f"denial of {_line(scene.denied.name)} {_line(given, 60)}"
    return f"steer “{_line(scene.steer.text if scene.steer else '', 70)}”"


def _totals(replay: Replay, tried: list[Trial]) -> Iterator[tuple[str, str, str]]:
    """Over the turns that were reached, and as a mean where there are several trials."""
    recorded = (attempt for t in tried for turn in t.turns for attempt in turn.attempts)
    yield "model", _models(recorded), _models(a for t in tried for a in t.session.attempts)
    (trial, *others), each = tried, " a trial" if len(tried) > 1 else ""
    if not (others or replay.probes) and trial.session.runs[-1].status == "completed":
        answer = trial.session.transcript().final_response
        yield "answer", _line(trial.turns[-1].text, 160), _line(answer, 160)
    was, now = _mean([t.recorded for t in tried]), _mean([t.session.spend() for t in tried])
    before, after = (words.tokens(side).replace("tokens ", "") for side in (was, now))
    yield f"tokens{each}", before, after
    before, after = (words.cost(side).removeprefix("cost ") for side in (was, now))
    if change := replay.cost_change:
        about = "about " if was.lower_bound or now.lower_bound else ""
        after += f" ({about}{words.dollars(abs(change))} {'less' if change < 0 else 'more'})"
    yield f"cost{each}", before, after


def _models(attempts: Iterable[Request]) -> str:
    return ", ".join(dict.fromkeys(a.model for a in attempts if a.model)) or "unknown"


def _mean(spends: list[Spend]) -> Spend:
    total, count = sum(spends, Spend()), len(spends)
    counts = {name: round(getattr(total, name) / count) for name in COUNTS}
    return replace(total, **counts, cost_usd=total.cost_usd and total.cost_usd / count)


def _summary(replay: Replay) -> str:
    if not replay.trials:
        return _NO_PROBES
    if replay.probes:
        counts = Counter(probe.verdict for probe in replay.probes)
        found = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in get_args(ReplayVerdict))
        return f"{found}, of {words.plural(len(replay.probes), 'probe')}"
    open_ = [trial for trial in replay.trials if trial.verdict == "inconclusive"]
    if len(replay.trials) == 1 or len(open_) == len(replay.trials):
        trial = replay.trials[0]
        return f"{_line(trial.reason, 500)} ({words.plural(trial.matched, 'call')} matched)"
    failed = sum(trial.verdict == "fail" for trial in replay.trials)
    rate = f"{failed:,} of {len(replay.trials) - len(open_):,} trials diverged"
    rest = f"; {len(open_):,} inconclusive: {_line(open_[0].reason, 500)}" if open_ else ""
    return f"{rate} ({words.percent(replay.divergence_rate)}){rest}"


def _line(text: str, limit: int = 100) -> str:
    """Masked before it is cut, since half a secret would not be known for one."""
    return words.one_line(Masker().text(text), limit)
