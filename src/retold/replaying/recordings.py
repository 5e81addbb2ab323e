"""A folder with one recording for each case of an eval, or for each test."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from hashlib import sha1
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import msgspec
from msgspec.structs import replace

from retold.capture.clients import Client, answered_by
from retold.capture.tape import Tape
from retold.errors import RetoldError
from retold.formats import read
from retold.formats.log import line_of
from retold.home import local_path, write_private
from retold.model.events import Event, Header
from retold.recording.recorder import Recorder, current, setting, ungraded
from retold.replaying.masking import masked_recording
from retold.replaying.player import Patterns, Player, patterns_of
from retold.scoring.judge import judge_client

_decode = msgspec.json.Decoder(Event).decode


class CaseRecording(NamedTuple):
    """One case or test, which is being played back or else recorded."""

    file: Path
    player: Player | None
    beside: Recorder
    """It gets the requests that are no part of what is graded, such as a judge's."""

    def save(self, log: Sequence[bytes]) -> None:
        """Given the lines of the log that was graded. It is made to be committed, so is masked."""
        more = enumerate(Tape(self.beside.session.events).exchanges, len(log) + 1)
        bare = (replace(each, seq=seq, attempt="", run=None, subagent=None) for seq, each in more)
        events, count = masked_recording([*map(_decode, log), *bare])
        if count and type(header := events[0]) is Header:
            extra = (header.session.extra or {}) | {"masked": count}
            events[0] = replace(header, session=replace(header.session, extra=extra))
        write_private(self.file, b"".join(map(line_of, events)))

    def staleness(self, passed: bool) -> RetoldError | None:
        """Why the recording does not fit. What failed by itself may well have stopped early."""
        if (player := self.player) is None:
            return None
        if passed and player.unused and not player.errors:
            return player.not_made(player.unused, player.recorded)
        return next(iter(player.errors), None)


class Recordings(NamedTuple):
    folder: Path
    playing: bool
    """Otherwise they are being made."""
    ignore: list[re.Pattern[str]]

    @contextmanager
    def of(self, name: str) -> Iterator[CaseRecording]:
        # Names that a file system would take for the same still get a file each.
        readable = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[-100:]
        digest = sha1(name.encode(), usedforsecurity=False).hexdigest()[:8]
        file = self.folder / f"{readable}.{digest}.jsonl"
        player = self._player(file) if self.playing else None
        with (
            answered_by(player) if player else nullcontext(),
            Recorder() as beside,
            setting(ungraded, beside),
            setting(judge_client, _judges_client()),
        ):
            yield CaseRecording(file, player, beside)

    def _player(self, file: Path) -> Player:
        """One whose recording is missing or unreadable is stale from the start."""
        try:
            return Player(self.folder.name, [read(file).events], self.ignore)
        except RetoldError as error:
            player = Player(self.folder.name, [])
            why = str(error) if file.exists() else f"there is no {file.name}"
            player.errors.append(player.stale(why))
            return player


def recordings_in(
    record: str | os.PathLike[str] | None,
    playback: str | os.PathLike[str] | None,
    ignore: Patterns = (),
) -> Recordings | None:
    if record and playback:
        raise RetoldError("choose either to record or to play back")
    if (patterns := patterns_of(ignore)) and not playback:
        raise RetoldError("patterns are ignored only in playback; a recording keeps everything")
    if not (given := record or playback):
        return None
    folder = local_path(given).absolute()
    if record:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    elif not folder.is_dir():
        raise RetoldError(f"{given}: no such folder of recordings. Record them first.")
    return Recordings(folder, not record, patterns)


def masked_in(folder: Path) -> int:
    """How many secrets were masked in its recordings. Each says so in its header."""
    count = 0
    for file in folder.glob("*.jsonl"):
        with file.open("rb") as lines, suppress(msgspec.DecodeError):
            if type(header := _decode(lines.readline())) is Header:
                count += (header.session.extra or {}).get("masked", 0)
    return count


def holds_traffic(folder: Path) -> bool:
    return any(b'"type":"exchange"' in file.read_bytes() for file in folder.glob("*.jsonl"))


class _JudgesClient(Client):
    """A test calls its judge inside the block of the very recorder that is judged."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        with setting(current, ungraded.get()):
            return super().send(request, **options)


_judges_client = cache(_JudgesClient)
