"""What a replay will send and where, worked out before anything is sent."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby
from typing import Literal

from retold.errors import RetoldError
from retold.model.blocks import ToolCall
from retold.model.config import Config
from retold.model.history import Message
from retold.replaying.configs import Changes, Configs
from retold.replaying.script import Script, Turn, script_of
from retold.session.session import Session

_TAKE_A_SEED = ("openai", "gemini")
_NAMES_SHOWN = 6


@dataclass(frozen=True, slots=True)
class Scene:
    """Turns to generate anew. All that came before the first is sent as it was recorded."""

    kind: Literal["replay", "steer", "denial"]
    turns: list[Turn]
    steer: Message | None = None
    """What to leave out."""
    denied: ToolCall | None = None
    """What the model should not ask for."""


@dataclass(frozen=True, slots=True)
class Plan:
    script: Script
    scenes: list[Scene]
    configs: Configs
    changes: Changes
    caveats: list[str]
    """What makes the comparison approximate."""

    @property
    def requests(self) -> Iterator[tuple[Turn, Config]]:
        """Of one trial, if it goes as the recording did."""
        return ((turn, self.configs.of(turn)) for scene in self.scenes for turn in scene.turns)


def plan_of(session: Session, changes: Changes, start: int = 0, probes: bool = False) -> Plan:
    script = script_of(session)
    if not script.turns:
        raise RetoldError(f"{session.path or 'the session'}: the model never answered in it")
    prompted = list(dropwhile(lambda turn: not any(turn.backwards()), script.turns))
    if not prompted:
        raise RetoldError(f"{session.path or 'the session'}: it lacks what the model was asked")
    turns = [turn for turn in prompted if turn.index + len(turn.messages) > start]
    if start < 0 or not turns:
        raise RetoldError(
            f"there is nothing to replay from message {start}: they count from 0, "
            f"and the model's last turn is message {script.turns[-1].index}"
        )
    scenes = list(_probes(turns)) if probes else [Scene("replay", turns)]
    configs = Configs(script, changes)
    played = list({turn.id: turn for scene in scenes for turn in scene.turns}.values())
    caveats = [*_of_configs(played, configs, changes), *_of_turns(played, scenes, session)]
    return Plan(script, scenes, configs, changes, caveats if played else [])


def _probes(turns: list[Turn]) -> Iterator[Scene]:
    """Each goes on to the end of its run."""
    for _, group in groupby(turns, lambda turn: turn.run):
        run = list(group)
        for at, turn in enumerate(run):
            if turn.steer:
                yield Scene("steer", run[at:], steer=turn.steer)
            for call in turn.calls:
                if call.status == "denied":
                    yield Scene("denial", run[at:], denied=call.block)


def _of_configs(turns: list[Turn], configs: Configs, changes: Changes) -> Iterator[str]:
    sent = list(map(configs.of, turns))
    if changes.system is None and any(not (t.config.system_prompt or t.captured) for t in turns):
        yield "No system prompt was recorded, so none is sent. Give one with --system."
    if configs.guessed:
        yield f"These tools' schemas were not recorded, and are guessed: {_some(configs.guessed)}."
    if configs.withheld:
        yield f"Left out, since the provider may run them for real: {_some(configs.withheld)}."
    if any(
        turn.config.effort and not config.effort for turn, config in zip(turns, sent, strict=True)
    ):
        yield "The recorded effort is another provider's, and is not sent."
    if not all(map(_is_pinned, sent)):
        yield "No seed or temperature of 0 pins the sampler, so a divergence may be chance."


def _of_turns(turns: list[Turn], scenes: list[Scene], session: Session) -> Iterator[str]:
    if any(turn.steer and turn.steer is not s.steer for s in scenes for turn in s.turns):
        yield "The person steered. That is sent at the same point, whatever the model now did."
    if any(turn.rewrite == "summarising" for turn in turns):
        yield "After a compaction the model reads the recorded summary, not one of the replay."
    if any(call.block.server for turn in turns for m in turn.messages for call in m.calls):
        yield "Calls that the provider ran itself are not compared."
    if session.subagents:
        yield "Subagents are not replayed: their results are recorded, and their cost left out."
    if any(problem.lost for problem in session.problems):
        yield "The recording is damaged, and may lack messages that the model saw."


def _is_pinned(config: Config) -> bool:
    return config.temperature == 0 or (config.seed is not None and config.provider in _TAKE_A_SEED)


def _some(names: dict[str, None]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(list(names)[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
