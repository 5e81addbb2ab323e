"""Worker processes, and one function run over many files in them.

A pool only starts workers, carries their messages and ends them. What a message means, and in
which order it is answered, is for its user to say. No worker outlives the pool's process, and
nothing that a worker started outlives the worker.

Why not loky or pebble: their workers outlive a killed parent, loky cannot end one task or say which
one crashed, and pebble leaves the children of an ended task running.
"""

from __future__ import annotations

import gc
import os
import pickle
import signal
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from retold.errors import RetoldError
from retold.processes import (
    adopt_orphans,
    collect_rarely,
    cores,
    exit_with_children,
    exit_words,
    kill_trees,
)

if TYPE_CHECKING:
    from socket import socket
    from subprocess import Popen

T = TypeVar("T")

_LEAVE = b"\xff" * 8
"""In place of the length that a message starts with."""
_SECONDS_TO_LEAVE = 5.0


def can_fork() -> bool:
    """A fork starts at once and can run any function, but only on Linux is it safe."""
    method = os.environ.get("RETOLD_START_METHOD") or None
    if method not in (None, "spawn"):
        raise RetoldError(f"RETOLD_START_METHOD is spawn or not set, and cannot be {method!r}")
    return method is None and sys.platform == "linux"


class ParentProcess:
    """The pool, as a worker sees it. Any thread may send and receive."""

    def __init__(self, channel: socket, scratch: Path | None) -> None:
        self._channel, self._scratch = channel, scratch
        self._inbox = SimpleQueue[bytes]()
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> bytes:
        return self._inbox.get()

    def send(self, message: bytes) -> None:
        with self._sending:
            _send(self._channel, message)

    def _listen(self) -> None:
        """In a thread, so that the pool's end is noticed even while the work hangs."""
        head = b""
        try:
            with suppress(ConnectionError), self._channel.makefile("rb") as incoming:
                while (head := incoming.read(8)) not in (b"", _LEAVE):
                    self._inbox.put(incoming.read(int.from_bytes(head)))
        finally:
            if self._scratch and head != _LEAVE:
                import shutil

                shutil.rmtree(self._scratch, ignore_errors=True)
            exit_with_children()


Serve = Callable[[ParentProcess], object]
"""All that a worker does. It must pickle, unless the worker is a fork."""


class Worker:
    """A worker, as the pool sees it."""

    def __init__(self, serve: Serve, fork: bool, scratch: Path | None) -> None:
        from socket import socketpair

        self._unread = bytearray()
        self._process: Popen[bytes] | None = None
        pickled = None if fork else pickle.dumps(serve)
        self.channel, theirs = socketpair()
        self.channel.settimeout(None)
        with theirs:
            if pickled is None:
                self.pid = _fork(serve, theirs, scratch)
            else:
                self._process, self.pid = _spawn(theirs, scratch)
        if pickled:
            self.send(pickled)

    def send(self, message: bytes) -> None:
        _send(self.channel, message)

    def read(self) -> list[bytes] | None:
        """The messages that are now whole, or None if it has died."""
        try:
            data = self.channel.recv(2**20)
        except OSError:
            return None
        self._unread += data
        messages, at, unread = [], 0, self._unread
        while (end := at + 8 + int.from_bytes(unread[at : at + 8])) <= len(unread):
            messages.append(bytes(unread[at + 8 : end]))
            at = end
        del unread[:at]
        return messages if data else None

    def wait(self) -> int:
        if self._process:
            return self._process.wait()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Pool:
    """If its process is killed, the workers delete the folder `scratch` before they leave."""

    def __init__(self, fork: bool, scratch: Path | None = None) -> None:
        from selectors import DefaultSelector

        self.workers: list[Worker] = []
        self._fork, self._scratch = fork, scratch
        self._selector = DefaultSelector()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        """After an error they may be in the middle of anything, so they are not asked to leave."""
        try:
            if error is None:
                self._dismiss()
        finally:
            if self.workers:
                kill_trees(*(worker.pid for worker in self.workers))
            for worker in list(self.workers):
                self._remove(worker)
            self._selector.close()

    def start(self, serve: Serve) -> Worker:
        from selectors import EVENT_READ

        self.workers.append(worker := Worker(serve, self._fork, self._scratch))
        self._selector.register(worker.channel, EVENT_READ, worker)
        return worker

    def receive(self, timeout: float | None = None) -> list[tuple[Worker, list[bytes] | None]]:
        """The workers that were heard from, each with its messages, or None if it has died."""
        return [(key.data, key.data.read()) for key, _ in self._selector.select(timeout)]

    def end(self, worker: Worker) -> tuple[int, list[bytes]]:
        """Kill it, with all that it started. Returns its exit status and its unread messages."""
        kill_trees(worker.pid)
        return self._remove(worker)

    def _remove(self, worker: Worker) -> tuple[int, list[bytes]]:
        self.workers.remove(worker)
        self._selector.unregister(worker.channel)
        with worker.channel:
            status = worker.wait()
            worker.channel.setblocking(False)
            return status, [message for some in iter(worker.read, None) for message in some]

    def _dismiss(self) -> None:
        for worker in self.workers:
            with suppress(ConnectionError):
                worker.channel.sendall(_LEAVE)
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while self.workers and (left := deadline - time.monotonic()) > 0:
            for worker, messages in self.receive(left):
                if messages is None:
                    self._remove(worker)


def _send(channel: socket, message: bytes) -> None:
    # If the other end has died, the next read says so.
    with suppress(ConnectionError):
        channel.sendall(len(message).to_bytes(8) + message)


def _fork(serve: Serve, channel: socket, scratch: Path | None) -> int:
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        _drop_sockets(keep=channel.fileno())
        _work(serve, channel, scratch)
    finally:
        os._exit(1)


def _drop_sockets(keep: int) -> None:
    """Two processes on one connection garble it. To an HTTP client, these now look closed."""
    null = os.open(os.devnull, os.O_RDWR)
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            if 2 < (fd := int(path.name)) != keep and stat.S_ISSOCK(os.fstat(fd).st_mode):
                os.dup2(null, fd, inheritable=False)
    os.close(null)


_BOOT = f"""
import os, pickle, sys
print("\\nworker", os.getpid(), flush=True)
sys.path[:], sys.argv[:], *given = pickle.load(sys.stdin.buffer)
from {__name__} import _spawned
_spawned(*given)
"""


def _spawn(channel: socket, scratch: Path | None) -> tuple[Popen[bytes], int]:
    """The process and the worker's own id. In a Windows venv, the process is only a launcher."""
    import subprocess

    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[] if sys.platform == "win32" else [channel.fileno()],
        # The parent alone answers Ctrl-C.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    assert process.stdin and process.stdout
    with process.stdin as stdin, process.stdout as stdout:
        said = next((line for line in stdout if line.startswith(b"worker ")), None)
        if said is None:
            raise could_not_start(process.wait())
        pid = int(said.split()[1])
        if sys.platform == "win32":
            handle = channel.share(pid)
        else:
            handle = channel.fileno()
        pickle.dump((sys.path, sys.argv, handle, scratch), stdin)
    return process, pid


def could_not_start(status: int) -> RetoldError:
    return RetoldError(f"a worker could not start ({exit_words(status)}); see above")


def _spawned(handle: Any, scratch: Path | None) -> NoReturn:
    import socket

    if sys.platform == "win32":
        channel = socket.fromshare(handle)
    else:
        channel = socket.socket(fileno=handle)
    channel.set_inheritable(False)
    _work(lambda parent: pickle.loads(parent.receive())(parent), channel, scratch)


def _work(serve: Serve, channel: socket, scratch: Path | None) -> NoReturn:
    try:
        # Ctrl-C does not reach a group of its own, and by it a crashed worker's children are found.
        if sys.platform != "win32" and os.getpgrp() != os.getpid():
            os.setsid()
        # The parent's stdout is for its result alone.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
        # Collecting what a fork inherited would copy every page of it.
        gc.freeze()
        collect_rarely()
        adopt_orphans()
        channel.settimeout(None)
        serve(ParentProcess(channel, scratch))
    except RetoldError as error:
        print(f"retold: {error}", file=sys.stderr)
    except BaseException:
        import traceback

        traceback.print_exc()
    finally:
        os._exit(1)


_WORTH_IT = 8 * 2**20
"""Below this many bytes, starting workers takes longer than the work."""
_BATCH = 2**20
_FILE_OVERHEAD = 20_000
"""Opening a file costs about as much as reading this many bytes."""


def each_file(function: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[tuple[Path, T]]:
    """Each path with its result, as they finish. The function and results must pickle."""
    sizes = {path: _size(path) + _FILE_OVERHEAD for path in paths}
    if len(paths) < 2 or cores() < 2 or sum(sizes.values()) < _WORTH_IT:
        return ((path, function(path)) for path in paths)
    # The largest go first, so that no worker is left alone with a giant at the end.
    batches = deque[list[Path]]()
    room = 0
    for path in sorted(paths, key=sizes.__getitem__, reverse=True):
        if room <= 0:
            batches.append([])
            room = _BATCH
        batches[-1].append(path)
        room -= sizes[path]
    # Started now, before a caller starts a progress bar: another thread may hold a lock at a fork.
    pool = Pool(fork=can_fork() and threading.active_count() == 1)
    for _ in range(min(cores(), len(batches))):
        pool.start(partial(_apply, function))
    return _results(pool, batches)


def _results(pool: Pool, batches: deque[list[Path]]) -> Iterator[Any]:
    """A thread feeds the workers, so that they go on while the caller is busy with a result."""
    answers, count = SimpleQueue[bytes | Exception](), len(batches)
    feeder = threading.Thread(target=_feed, args=(pool, batches, answers), daemon=True)
    feeder.start()
    try:
        for _ in range(count):
            answer = answers.get()
            results = pickle.loads(answer) if isinstance(answer, bytes) else answer
            if isinstance(results, Exception):
                raise results
            yield from results
    finally:
        # What has begun is finished, so that no file is left half written.
        batches.clear()
        feeder.join()


def _feed(pool: Pool, batches: deque[list[Path]], answers: SimpleQueue[bytes | Exception]) -> None:
    def send(worker: Worker) -> int:
        try:
            worker.send(pickle.dumps(batches.popleft()))
        except IndexError:
            return 0
        return 1

    try:
        with pool:
            # Two each, so that none waits for us between batches.
            unanswered = sum(map(send, [*pool.workers, *pool.workers]))
            while unanswered:
                for worker, messages in pool.receive():
                    if messages is None:
                        raise RetoldError("a worker process was killed, perhaps for want of memory")
                    for message in messages:
                        unanswered += send(worker) - 1
                        answers.put(message)
    except Exception as error:
        answers.put(error)


def _apply(function: Callable[[Path], object], parent: ParentProcess) -> None:
    while True:
        paths = pickle.loads(parent.receive())
        try:
            answer = pickle.dumps([(path, function(path)) for path in paths])
        except Exception as error:
            answer = pickle.dumps(error)
        parent.send(answer)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
