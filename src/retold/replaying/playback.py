"""Playback: the program is live, and the model's answers come from a recording."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from retold.capture.clients import answered_by
from retold.capture.command import exit_status, record_command, run_command
from retold.capture.proxy import Proxy
from retold.client import SERVICES
from retold.errors import RetoldError
from retold.formats import find, read
from retold.home import local_path
from retold.replaying.player import Patterns, Player, patterns_of

_STAND_IN = "retold-playback-needs-no-key"
_keys_lock = threading.Lock()
_key_holders = 0


def playback(path: str | os.PathLike[str], *, ignore: Patterns = ()) -> "Playback":
    """In a `with` or `async with` block, retold's HTTP clients are answered from this log.

    `path` may be a folder of logs. Requests are compared without the text that the patterns in
    `ignore` match. One that differs gets an error at once, and the block raises `StaleRecording`.
    So it does if only some of a log's requests were made.
    """
    return Playback(player_for(local_path(path), ignore))


def player_for(
    path: Path, ignore: Patterns, on_error: Callable[[RetoldError], object] | None = None
) -> Player:
    patterns = patterns_of(ignore)
    logs = (read(file).events for file in (find([path]) if path.is_dir() else [path]))
    player = Player(str(path), logs, patterns, on_error)
    if not player.recorded:
        raise RetoldError(
            f"{path}: it holds no provider's bytes to play back. They are in logs that were "
            "captured with `retold record` or `retold.http_client()`, and not redacted."
        )
    return player


class Playback(AbstractContextManager[Player]):
    """The block in which requests are answered from a recording."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self._entered = ExitStack()

    def __enter__(self) -> Player:
        self._entered.enter_context(stand_in_keys())
        self._entered.enter_context(answered_by(self._player))
        return self._player

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        __tracebackhide__ = True
        self._entered.close()
        if self._player.errors and (error is None or isinstance(error, Exception)):
            # Whatever the program made of the refusal, this is the cause.
            raise self._player.errors[0] from error
        if error is None and not self._player.asked:
            raise self._player.stale("no request came; give the SDK `retold.http_client()`")
        if error is None and (unfinished := self._player.unfinished()):
            raise unfinished

    async def __aenter__(self) -> Player:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def play_command(player: Player, command: Sequence[str], output: str | None = None) -> int:
    """Run a program against the recording, and return its exit status."""
    with stand_in_keys():
        if output:
            recorded = record_command(command, output, player)
            if recorded.errors:
                raise recorded.errors[0]
            return recorded.status
        with Proxy(None, answerer=player) as proxy:
            return exit_status(run_command(command, proxy.environment))


@contextmanager
def stand_in_keys() -> Iterator[None]:
    """An SDK will not start without a key, so each one that is missing is set to a dummy."""
    global _key_holders
    with _keys_lock:
        _key_holders += 1
        for service in SERVICES.values():
            if not any(map(os.environ.get, service.keys)):
                # One of them only: Google's SDK complains where both of its own are set.
                os.environ[min(service.keys)] = _STAND_IN
    try:
        yield
    finally:
        with _keys_lock:
            _key_holders -= 1
            for name, value in dict(os.environ).items():
                if value == _STAND_IN and not _key_holders:
                    del os.environ[name]
