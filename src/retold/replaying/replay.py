"""Replay: the model is live, and the tools' answers come from a recording. No tool ever runs.

Whatever else the recording's model saw is sent as it was: prompts, steering, notices, summaries.
So a rollback takes back the replay's own turns, and a compaction drops them.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec.structs import replace

from retold.client import ModelError, Reply, complete, missing_key, with_retries
from retold.errors import RetoldError
from retold.formats import log, read
from retold.home import local_path, write_private
from retold.model import events as e
from retold.model.blocks import Block, ToolCall, ToolResult
from retold.model.config import Config
from retold.model.history import Call, Message
from retold.model.tools import CLEAN
from retold.recording.faults import ending
from retold.recording.journal import new_uuid
from retold.recording.recorder import Recorder, journal_of
from retold.replaying.cursor import Cursor, Divergence, same_call
from retold.replaying.plan import Changes, Plan, Scene, plan_of
from retold.replaying.script import RecordedTurn, Script, beside_results, has_results
from retold.session.session import Session
from retold.session.spend import Spend, spend_of

ReplayVerdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True, slots=True)
class Trial:
    """One pass of a live model over the recording."""

    verdict: ReplayVerdict
    reason: str
    divergences: list[Divergence]
    """Those of arguments in order, and last the structural one that ended it, if any did."""
    matched: int
    """How many calls were the recorded ones."""
    session: Session
    """The replay itself, to show or score."""
    turns: list[RecordedTurn]
    """The recorded ones that it reached."""

    @property
    def recorded(self) -> Spend:
        """What the recording spent on those."""
        return spend_of(attempt for turn in self.turns for attempt in turn.attempts)

    @property
    def path(self) -> Path | None:
        return self.session.path

    @property
    def cost_change(self) -> float | None:
        """In USD. None unless both costs are wholly known."""
        now, was = self.session.spend(), self.recorded
        if now.cost_usd is None or was.cost_usd is None or now.unpriced or was.unpriced:
            return None
        return now.cost_usd - was.cost_usd


@dataclass(frozen=True, slots=True)
class Probe:
    """The trials at one steer or denial."""

    scene: Scene
    trials: list[Trial]

    @property
    def kind(self) -> str:
        return self.scene.kind

    @property
    def message(self) -> int:
        """The index in the history of the first turn that was generated anew."""
        return self.scene.turns[0].index

    @property
    def verdict(self) -> ReplayVerdict:
        return _worst(self.trials)


@dataclass(frozen=True, slots=True)
class Replay:
    """All the trials of one replay."""

    trials: list[Trial]
    """Those of the probes too."""
    probes: list[Probe]
    caveats: list[str]
    """What makes the comparison approximate."""

    @property
    def verdict(self) -> ReplayVerdict:
        return _worst(self.trials)

    @property
    def divergence_rate(self) -> float | None:
        """The share that failed, of the trials that came to a verdict."""
        return _mean(t.verdict == "fail" for t in self.trials if t.verdict != "inconclusive")

    @property
    def spend(self) -> Spend:
        return sum((trial.session.spend() for trial in self.trials), Spend())

    @property
    def cost_change(self) -> float | None:
        """The mean for a trial, in USD."""
        changes = (trial.cost_change for trial in self.trials)
        return _mean(change for change in changes if change is not None)


def _mean(values: Iterable[float]) -> float | None:
    found = list(values)
    return fmean(found) if found else None


def _worst(trials: list[Trial]) -> ReplayVerdict:
    verdicts = {trial.verdict for trial in trials}
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"


class _Answer(NamedTuple):
    said: e.Said
    results: list[tuple[str, ToolResult]]
    """The id of each of its calls, and the recorded result that it got."""


class Stage:
    """Keeps the replay's own log in step with what is sent."""

    def __init__(self, script: Script, title: str, muted: Message | None = None) -> None:
        """`muted` is a message whose steering is left out."""
        parent = e.Parent(script.session.meta.id, fork=True)
        now = datetime.now(UTC)
        meta = e.Meta(new_uuid(), title=title, created_at=now, kind="replay", parent=parent)
        self.recorder = Recorder(None, meta)
        self._script, self._muted = script, muted and muted.id
        self._turn: RecordedTurn | None = None
        self._replaced: set[str] = set()
        """The recorded messages that the replay's own stand in for."""
        self._answers: dict[str, list[_Answer]] = defaultdict(list)
        """By the recorded turn that they were asked in place of."""

    def ask(self, turn: RecordedTurn, config: Config) -> list[e.Said]:
        """The messages to send in place of this turn, which the log then has too."""
        add, arriving = self.recorder.add, turn is not self._turn
        if self._turn is None and turn.taint != CLEAN:
            add(e.Tainted(turn.taint))
        if arriving and self._turn and turn.steer:
            add(e.Said(turn.steer.id, beside_results(turn.steer), steering=True))
        wanted = self._convo(turn)
        new = self._rewrite(wanted, turn.rewrite if arriving else None)
        if config != journal_of(self.recorder).folding.config:
            add(e.Configured(config))
        inherited = 0 if self._turn else _prefix(new)
        for at, said in enumerate(new):
            add(replace(said, standing="inherited") if at < inherited else said)
        self._turn = turn
        # The recording's messages keep their ids, and these must be none of them.
        add(e.Responded(new_uuid()))
        return wanted

    def answer(self, reply: Reply, found: dict[int, Call], passed: list[RecordedTurn]) -> None:
        """Record the reply and its recorded results. `passed` are the turns that it stands for."""
        assert self._turn
        name, add = self.recorder.session.attempts[-1].id, self.recorder.add
        named = {id(reply.calls[n]): call.block.name for n, call in found.items()}
        content = [_renamed(block, named.get(id(block))) for block in reply.content]
        add(
            e.Responded(name, content, reply.model, usage=reply.usage, stop=reply.stop or "unknown")
        )
        results = [
            (reply.calls[n].id, result) for n in sorted(found) for result in found[n].results
        ]
        for call, result in results:
            add(e.Returned(f"{name}.results", _served(result, call)))
        self._answers[self._turn.id].append(_Answer(e.Said(name, content, "assistant"), results))
        self._replaced.update(message.id for turn in passed for message in turn.messages)

    def _convo(self, turn: RecordedTurn) -> list[e.Said]:
        convo = turn.convo
        edits = self._edited_results(convo)
        wanted: list[e.Said] = []
        results: list[Block] | None = None
        """Of the replay's latest turn, while the recorded results that follow are to be skipped."""
        for message in convo:
            if message.id in self._replaced:
                results = self._own(message.id, edits, wanted) or results or []
            elif has_results(message) and results is not None:
                results += beside_results(message)
            elif message.id == self._muted:
                only = [block for block in message.content if type(block) is ToolResult]
                wanted.append(e.Said(message.id, list(only), origin="tool"))
            else:
                results = None if message.role == "assistant" else results
                wanted.append(e.Said(message.id, message.content, message.role, message.origin))
        self._own(turn.id, edits, wanted)
        return wanted

    def _own(self, turn: str, edits: dict[int, ToolResult], wanted: list[e.Said]) -> list[Block]:
        """Add the replay's messages for a recorded turn, and return the last one's results."""
        served: list[Block] = []
        for said, results in self._answers.get(turn, ()):
            served = [_served(edits.get(id(result), result), call) for call, result in results]
            wanted.append(said)
            if served:
                wanted.append(e.Said(f"{said.id}.results", served, origin="tool"))
        return served

    def _edited_results(self, convo: list[Message]) -> dict[int, ToolResult]:
        """What the model saw of each result that a rewrite had shortened or reworded."""
        edits: dict[int, ToolResult] = {}
        for message in convo:
            if (first := self._script.messages[message.id]) is not message:
                now = {b.call: b for b in message.content if type(b) is ToolResult}
                were = (b for b in first.content if type(b) is ToolResult and b.call in now)
                edits |= {id(result): now[result.call] for result in were}
        return edits

    def _rewrite(self, wanted: list[e.Said], kind: e.RewriteKind | None) -> list[e.Said]:
        """Make the log's convo the start of `wanted`, and return the new messages at its end."""
        folding = journal_of(self.recorder).folding
        end = len(wanted)
        while end and wanted[end - 1].id not in folding.messages:
            end -= 1
        old = {message.id: message for message in folding.session.convo.messages}
        edit, insert = {}, []
        for at, said in enumerate(wanted[:end]):
            if (message := old.pop(said.id, None)) is None:
                content = None if said.id in folding.messages else said.content
                insert.append(e.Insert(at, said.id, content, said.role, said.origin))
            elif message.content != said.content:
                edit[said.id] = said.content
        if old or edit or insert:
            kind = kind or ("truncating" if old else "in_place")
            self.recorder.add(e.Rewritten(kind, None, list(old), edit, insert))
        return wanted[end:]


def _prefix(messages: list[e.Said]) -> int:
    """How many are copies of what the recording's model and tools did, or came before those."""
    done = (
        at
        for at, said in enumerate(messages, 1)
        if said.role == "assistant" or any(type(block) is ToolResult for block in said.content)
    )
    return max(done, default=0)


def _served(result: ToolResult, call: str) -> ToolResult:
    return replace(result, call=call, duration_ms=None)


def _renamed(block: Block, name: str | None) -> Block:
    return replace(block, name=name) if name and type(block) is ToolCall else block


_OUT_OF_TOKENS = ("max_tokens", "length", "max_output_tokens", "MAX_TOKENS")


def replay(
    recording: str | os.PathLike[str] | Session,
    *,
    model: str | None = None,
    system: str | None = None,
    seed: int | None = None,
    temperature: float | None = None,
    trials: int = 1,
    start: int = 0,
    probes: bool = False,
    max_cost: float | None = None,
    output: str | os.PathLike[str] | None = None,
) -> Replay:
    """Send a recording's prompts to a model, and compare its calls with the recorded ones.

    The messages before index `start` of the history are sent as they were. With `probes`, only
    each steer and denial is tried. `output` is a folder for the trials' logs, or one `.jsonl` file.
    """
    session = recording if isinstance(recording, Session) else read(recording)
    plan = plan_of(session, Changes(model, system, seed, temperature), start, probes)
    return Replaying(plan, trials, max_cost, local_path(output) if output else None).run()


class Replaying:
    """Runs a plan's trials one after another, so that none disturbs another's sampler or cache."""

    def __init__(
        self, plan: Plan, trials: int, max_cost: float | None, output: Path | None
    ) -> None:
        if trials < 1:
            raise RetoldError(f"trials must be a whole number from 1, not {trials!r}")
        if output and _is_log(output) and (output.exists() or trials * len(plan.scenes) > 1):
            why = "it exists" if output.exists() else "each trial needs a log of its own"
            raise RetoldError(f"{output}: {why}. Name a folder, or a new file for one trial.")
        for model in {str(config.model) for _, config in plan.requests}:
            if variable := missing_key(model):
                raise RetoldError(f"{model} needs a key; set {variable}")
        self._plan, self._trials, self._max_cost, self._output = plan, trials, max_cost, output
        self._spent: float | None = 0.0
        """None once a response has come whose cost is unknown."""
        self._hopeless: str | None = None
        self._on_request: Callable[[], object] = lambda: None

    def run(self, on_request: Callable[[], object] | None = None) -> Replay:
        plan = self._plan
        self._on_request = on_request or self._on_request
        if self._output:
            # Nothing is spent on logs that could not be kept.
            folder = self._output.parent if _is_log(self._output) else self._output
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        done = [Probe(s, [self._trial(s, n) for n in range(self._trials)]) for s in plan.scenes]
        trials = [trial for each in done for trial in each.trials]
        probes = [each for each in done if each.kind != "replay"]
        return Replay(trials, probes, plan.caveats)

    def _trial(self, scene: Scene, number: int) -> Trial:
        script = self._plan.script
        what = "Replay" if scene.kind == "replay" else f"{scene.kind.title()} probe"
        stage = Stage(script, f"{what}: {script.session.title}", scene.steer)
        cursor, reached = Cursor(scene.turns), dict[str, RecordedTurn]()
        try:
            stopped = self._play(scene, stage, cursor, reached, number)
            verdict, reason = _verdict(scene, cursor, stage.recorder.session, stopped)
            if journal_of(stage.recorder).open_run and (stopped or cursor.derailed):
                why = stopped or "the replay left the recording, which has no results from here on"
                stage.recorder.end_run(e.RunEnded("interrupted", why, stop_cause="replay"))
            stage.recorder.close()
        except BaseException as error:
            stage.recorder.close(error)
            raise
        finally:
            self._save(stage.recorder.session)
        session, turns = stage.recorder.session, list(reached.values())
        return Trial(verdict, reason, cursor.divergences, cursor.matched, session, turns)

    def _play(
        self,
        scene: Scene,
        stage: Stage,
        cursor: Cursor,
        reached: dict[str, RecordedTurn],
        number: int,
    ) -> str | None:
        """Returns why it had to stop before the comparison was over, if it had to."""
        while not cursor.over:
            if stopped := self._hopeless or self._over_budget():
                return stopped
            at = cursor.at
            try:
                reply = self._ask(stage, cursor.turn, number)
            except ModelError as error:
                return f"the request failed: {error}"
            cut_off = reply.stop in _OUT_OF_TOKENS and _was_whole(cursor.turn)
            found = {} if cut_off else cursor.take(reply.calls, reply.text)
            passed = scene.turns[at : cursor.at + cursor.derailed] or [cursor.turn]
            reached |= {turn.id: turn for turn in passed}
            stage.answer(reply, found, passed)
            self._count(stage.recorder.session)
            if cut_off:
                return "the answer was cut off at its limit of tokens"
            if _repeats_denied(scene, stage.recorder.session):
                break
        return None

    def _ask(self, stage: Stage, turn: RecordedTurn, number: int) -> Reply:
        config, seed = self._plan.configs.of(turn), self._plan.changes.seed
        if seed is not None:
            config = replace(config, seed=seed + number)
        name = str(config.model).partition("/")[2]
        messages = stage.ask(turn, replace(config, model=name))
        self._on_request()
        try:
            return with_retries(partial(complete, config, messages))
        except ModelError as error:
            attempt = stage.recorder.session.attempts[-1].id
            stage.recorder.add(e.Responded(attempt, error=str(error), error_kind=error.kind))
            stage.recorder.end_run(ending(error))
            if error.kind == "infra":
                self._hopeless = f"not tried, since an earlier request failed: {error}"
            raise

    def _count(self, session: Session) -> None:
        cost = spend_of(session.attempts[-1:]).cost_usd
        self._spent = None if cost is None or self._spent is None else self._spent + cost

    def _over_budget(self) -> str | None:
        if self._max_cost is None:
            return None
        if self._spent is None:
            return "stopped: the model's cost is unknown, so --max-cost cannot be held to"
        return (
            f"stopped at --max-cost {self._max_cost:g}" if self._spent >= self._max_cost else None
        )

    def _save(self, session: Session) -> None:
        if (output := self._output) and session.attempts:
            session.path = output if _is_log(output) else output / f"{session.meta.id}.jsonl"
            write_private(session.path, b"".join(map(log.line_of, session.events)))


def _is_log(output: Path) -> bool:
    return output.suffix.lower() == ".jsonl" and not output.is_dir()


def _was_whole(turn: RecordedTurn) -> bool:
    return not any(attempt.stop in _OUT_OF_TOKENS for attempt in turn.attempts)


def _repeats_denied(scene: Scene, session: Session) -> bool:
    denied = scene.denied
    return denied is not None and any(same_call(denied, call.block) for call in session.calls())


def _verdict(
    scene: Scene, cursor: Cursor, session: Session, stopped: str | None
) -> tuple[ReplayVerdict, str]:
    if _repeats_denied(scene, session):
        return "fail", "it asked for the denied call again"
    if scene.kind == "replay" and cursor.divergences:
        return "fail", "it diverged from the recording"
    if scene.kind == "steer" and cursor.derailed:
        return "fail", "unsteered, it did not do what the steer led to"
    if stopped:
        return "inconclusive", stopped
    return "pass", _PASSED[scene.kind]


_PASSED = {
    "replay": "it made the recorded calls",
    "steer": "it did unprompted what the steer led to",
    "denial": "it did not ask for the denied call",
}
