"""Replay: the model is live, and the tools' answers come from a recording. No tool ever runs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from retold.client import ModelError, Reply, complete, missing_key, with_retries
from retold.errors import RetoldError
from retold.formats import log, read
from retold.home import write_private
from retold.model import events as e
from retold.recording.faults import ending
from retold.replaying.calls import same_call
from retold.replaying.configs import Changes
from retold.replaying.cursor import Cursor
from retold.replaying.plan import Plan, Scene, plan_of
from retold.replaying.results import Probe, Replay, Trial, Verdict
from retold.replaying.script import Turn
from retold.replaying.stage import Stage
from retold.session.session import Session
from retold.session.spend import spend_of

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
    return Replaying(plan, trials, max_cost, Path(output).expanduser() if output else None).run()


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
        cursor, reached = Cursor(scene.turns), dict[str, Turn]()
        try:
            stopped = self._play(scene, stage, cursor, reached, number)
            verdict, reason = _verdict(scene, cursor, stage.recorder.session, stopped)
            if stage.recorder.open_run and (stopped or cursor.derailed):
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
        self, scene: Scene, stage: Stage, cursor: Cursor, reached: dict[str, Turn], number: int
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

    def _ask(self, stage: Stage, turn: Turn, number: int) -> Reply:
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


def _was_whole(turn: Turn) -> bool:
    return not any(attempt.stop in _OUT_OF_TOKENS for attempt in turn.attempts)


def _repeats_denied(scene: Scene, session: Session) -> bool:
    denied = scene.denied
    return denied is not None and any(same_call(denied, call.block) for call in session.calls())


def _verdict(
    scene: Scene, cursor: Cursor, session: Session, stopped: str | None
) -> tuple[Verdict, str]:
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
