"""A process that runs cases one at a time, so that killing it ends exactly one.

It is sent batches of tasks over a socket. It answers each task with an outcome, and sends an
empty frame when it is idle; whatever is then left of the batch was not started.
"""

import gc
import os
import queue
import shutil
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from retold.evals.running.inputs import Watch, watching
from retold.evals.running.job import CaseOutcome, Job, Task
from retold.evals.running.spool import Spool
from retold.parallel import collect_rarely
from retold.processes import adopt_orphans, kill_trees, reap_orphans

FORKS = sys.platform == "linux"
"""A fork starts at once and can run any function, but only on Linux is it safe."""
_LONGEST_BATCH = 0.1
"""Seconds. Cases that turn out slow go back, to be shared among the workers."""

_Batches = queue.SimpleQueue[list[Task]]

_encode = msgspec.msgpack.Encoder().encode
_decode_outcome = msgspec.msgpack.Decoder(CaseOutcome).decode
_decode_batch = msgspec.msgpack.Decoder(list[Task]).decode


class Worker:
    """The runner's end."""

    def __init__(self, job: Job, spool: Path) -> None:
        self.spool = spool
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(None)
        with theirs:
            self._process = None if FORKS else _spawn(job, theirs, spool)
            self.pid = self._process.pid if self._process else _fork(job, theirs, spool)
        self.tasks: deque[Task] = deque()
        """What it has been sent and not answered. The first is running."""
        self.since = time.monotonic()
        """When it began that task."""
        self.started = self.answered = self.idle = self.scoring = False
        self._buffer = bytearray()

    def send(self, tasks: list[Task]) -> None:
        self.tasks += tasks
        self.since, self.idle = time.monotonic(), False
        # If it has died, the next read says so.
        with suppress(ConnectionError):
            self.socket.sendall(_frame(_encode(tasks)))

    def receive(self) -> list[tuple[Task, CaseOutcome]] | None:
        """The answers that have arrived, or None if it has died."""
        try:
            data = self.socket.recv(2**20)
        except OSError:
            return None
        self._buffer += data
        answers, at, buffer = [], 0, self._buffer
        while (end := at + 8 + int.from_bytes(buffer[at : at + 8])) <= len(buffer):
            if end > at + 8:
                answers.append((self.tasks.popleft(), _decode_outcome(buffer[at + 8 : end])))
                self.answered = True
            else:
                self.started = self.idle = True
            at = end
        if at:
            del buffer[:at]
            self.since, self.scoring = time.monotonic(), False
        return answers if data else None

    def wait(self) -> int:
        """Its status, once it has been killed. Its answers can still be read."""
        self.socket.setblocking(False)
        if self._process:
            return self._process.wait()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _frame(data: bytes) -> bytes:
    return len(data).to_bytes(8) + data


def _fork(job: Job, channel: socket.socket, spool: Path) -> int:
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        _drop_sockets(keep=channel.fileno())
        _serve(job, channel, spool)
    except BaseException:
        traceback.print_exc()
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


def _spawn(job: Job, channel: socket.socket, spool: Path) -> "subprocess.Popen[bytes]":
    import pickle

    packed = job.packed
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import _spawned; _spawned()"],
        stdin=subprocess.PIPE,
        stdout=2,
        pass_fds=[] if sys.platform == "win32" else [channel.fileno()],
        start_new_session=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if sys.platform == "win32":
        handle = channel.share(process.pid)
    else:
        handle = channel.fileno()
    assert process.stdin
    with process.stdin as pipe:
        pickle.dump((handle, spool, packed), pipe)
    return process


def _spawned() -> NoReturn:
    import pickle

    handle, spool, packed = pickle.load(sys.stdin.buffer)
    if sys.platform == "win32":
        channel = socket.fromshare(handle)
    else:
        channel = socket.socket(fileno=handle)
    channel.set_inheritable(False)
    _serve(Job.unpacked(packed), channel, spool)


def _serve(job: Job, channel: socket.socket, path: Path) -> NoReturn:
    # The runner's stdout is for its result alone.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
    # Collecting what a fork inherited would copy every page of it.
    gc.freeze()
    collect_rarely()
    adopt_orphans()
    channel.settimeout(None)
    batches = _Batches()
    listener = threading.Thread(target=_listen, args=(channel, batches, path.parent), daemon=True)
    listener.start()
    with suppress(ConnectionError), watching(job.root, path.parent) as watch:
        _answer(job, channel, batches, Spool(path), watch)
    listener.join()
    sys.exit(1)


def _answer(
    job: Job, channel: socket.socket, batches: _Batches, spool: Spool, watch: Watch
) -> None:
    while True:
        reap_orphans()
        channel.sendall(_frame(b""))
        batch = batches.get()
        end = time.monotonic() + _LONGEST_BATCH
        for task in batch:
            outcome = job.run(task, spool)
            if uses := watch.take():
                outcome = replace(outcome, uses=uses)
            channel.sendall(_frame(_encode(outcome)))
            if outcome.retry or time.monotonic() > end:
                break


def _listen(channel: socket.socket, batches: _Batches, scratch: Path) -> None:
    """In a thread, so that a worker notices the runner's death even while a case hangs."""
    try:
        with suppress(ConnectionError), channel.makefile("rb") as incoming:
            while size := int.from_bytes(incoming.read(8)):
                batches.put(_decode_batch(incoming.read(size)))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        kill_trees(os.getpid())
