"""`record`: a recorder on a log. Opening one that exists is the same fold as ever."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from retold.errors import RetoldError
from retold.home import data_folder
from retold.model import events as e
from retold.model.config import ToolSpec
from retold.model.tools import UNKNOWN
from retold.recording.faults import interruption
from retold.recording.journal import Journal, OpenLog, new_meta, new_uuid
from retold.recording.plain import plain_text
from retold.recording.recorder import Recorder as Recorder
from retold.session.fold import Fold
from retold.session.session import Session
from retold.stores import Log, Store, Writer, off_loop
from retold.stores.follower import Follower
from retold.stores.opening import Location, log_at

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def record(
    path: Location | None = None,
    *,
    store: Location | Store | None = None,
    session_id: object = None,
    title: str | None = None,
    run_id: object = None,
    channel: str = "default",
    tools: Iterable[ToolSpec] = (),
) -> "Recording":
    """Record to a log in a `with` or `async with` block. A log that exists is resumed.

    With a `store`, `path` is the log's name there. Without a path, the log is named after its
    session, in the store or under `RETOLD_HOME`. Without a `session_id`, a new session takes its
    log's name if that is a UUID.
    """
    id = new_uuid() if session_id is None else plain_text(session_id)
    if path is None and store is None:
        if not re.fullmatch(r"\w[\w.-]{0,200}", id):
            raise RetoldError(f"the session id {id!r} cannot name a file: give a path too")
        path = recordings_folder() / f"{id}.jsonl"
    log = log_at(id if path is None else path, store)
    if session_id is None and _UUID.fullmatch(name := Path(str(path)).stem):
        id = name
    return Recording(log, new_meta(title and plain_text(title), id), run_id, channel, tuple(tools))


def recordings_folder() -> Path:
    return data_folder() / "recordings"


class Recording:
    """A log that is yet to be opened. Where no block fits, call `open` and `close`."""

    def __init__(
        self, log: Log, meta: e.Meta, run_id: object, channel: str, tools: tuple[ToolSpec, ...]
    ) -> None:
        self.log, self.path = log, log.path
        self._meta, self._run_id, self._channel, self._tools = meta, run_id, channel, tools

    def open(self) -> Recorder:
        """Become the log's one writer."""
        writer = self.log.append()
        try:
            recorder = Recorder(Journal(_resumed(self.log, writer), self._meta, self._channel))
            recorder.session.path, recorder.session.format = self.path, "retold"
            if self._tools:
                recorder.configure(tools=self._tools)
            if self._run_id is not None:
                recorder.start_run(self._run_id)
        except BaseException:
            writer.close()
            raise
        self._writer, self._recorder = writer, recorder
        return recorder

    def close(self, error: BaseException | e.RunEnded | None = None) -> None:
        """End the open run, as failed or interrupted if there is an `error`, and free the log."""
        with closing(self._writer):
            self._recorder.close(error)

    def __enter__(self) -> Recorder:
        return self.open().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with closing(self._writer):
            self._recorder.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Recorder:
        import asyncio

        opening = off_loop(self.open)
        try:
            return (await asyncio.shield(opening)).__enter__()
        except asyncio.CancelledError:
            opening.add_done_callback(lambda done: None if done.exception() else self.close())
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        try:
            self._recorder.__exit__(kind, error, traceback)
        finally:
            await asyncio.shield(off_loop(self._writer.close))


def _resumed(log: Log, writer: Writer) -> OpenLog:
    """The log so far, with what its last writer left open closed off."""
    follower, fold = Follower(log), Fold()
    for event in follower.take_over():
        fold.feed(event)
    opened = OpenLog(writer.write, fold, follower.reader.seq)
    opened.commit = writer.commit
    for end in follower.reader.interruptions():
        # It was over when its writer died, however long ago that was.
        run = fold.run_of(end.subagent)
        opened.write(replace(end, time=run and run.last_active_at), end.run, end.subagent)
    for event in _taking_over(fold.session):
        opened.write(event, None, None)
    return opened


def _taking_over(session: Session) -> Iterator[e.Event]:
    """What a log that was converted from another format needs before ours can follow."""
    if session.runs and session.runs[-1].status == "pending":
        yield interruption()
    if session.meta.checkpointed:
        last = len(session.convo.messages) - 1
        if last >= 0 and session.taint_timeline.covering(last) is None:
            yield e.Tainted(UNKNOWN)
        # From here on each result carries its own taint.
        yield replace(e.header(replace(session.meta, checkpointed=False)), time=None)
