"""`record`: a recorder on a log file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from retold.errors import RetoldError
from retold.home import data_folder
from retold.model.config import ToolSpec
from retold.model.events import Meta, RunEnded
from retold.recording.journal import Journal, new_meta, new_uuid, resume
from retold.recording.plain import plain_text
from retold.recording.recorder import Recorder as Recorder
from retold.stores.folder import Writer

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def record(
    path: str | os.PathLike[str] | None = None,
    *,
    session_id: object = None,
    title: str | None = None,
    run_id: object = None,
    channel: str = "default",
    tools: Iterable[ToolSpec] = (),
) -> "Recording":
    """Record to a log in a `with` or `async with` block. A log that exists is resumed.

    Without a path, the log is named after its session, under `RETOLD_HOME`. Without a
    `session_id`, a new session takes its file's name if that is a UUID.
    """
    id = new_uuid() if session_id is None else plain_text(session_id)
    if path is None:
        if not re.fullmatch(r"\w[\w.-]{0,200}", id):
            raise RetoldError(f"the session id {id!r} cannot name a file: give a path too")
        path = recordings_folder() / f"{id}.jsonl"
    path = Path(path).expanduser()
    if session_id is None and _UUID.fullmatch(path.stem):
        id = path.stem
    meta = new_meta(title and plain_text(title), id)
    return Recording(path, meta, run_id, channel, tuple(tools))


def recordings_folder() -> Path:
    return data_folder() / "recordings"


class Recording:
    """A log that is yet to be opened. Where no block fits, call `open` and `close`."""

    def __init__(
        self, path: Path, meta: Meta, run_id: object, channel: str, tools: tuple[ToolSpec, ...]
    ) -> None:
        self.path = path
        self._meta, self._run_id, self._channel, self._tools = meta, run_id, channel, tools

    def open(self) -> Recorder:
        writer = Writer(self.path)
        try:
            recorder = Recorder(Journal(resume(self.path, writer.write), self._meta, self._channel))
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

    def close(self, error: BaseException | RunEnded | None = None) -> None:
        try:
            self._recorder.close(error)
        finally:
            self._writer.close()

    def __enter__(self) -> Recorder:
        return self.open().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._recorder.__exit__(kind, error, traceback)
        finally:
            self._writer.close()

    async def __aenter__(self) -> Recorder:
        import asyncio

        from retold.recording.off_loop import off_loop

        opening = off_loop(self.open)
        try:
            return (await asyncio.shield(opening)).__enter__()
        except asyncio.CancelledError:
            opening.add_done_callback(lambda done: None if done.exception() else self.close())
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        from retold.recording.off_loop import off_loop

        try:
            self._recorder.__exit__(kind, error, traceback)
        finally:
            await asyncio.shield(off_loop(self._writer.close))
