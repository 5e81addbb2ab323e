"""Any program as a subject. It runs in a fresh folder, with no shell."""

import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from msgspec.structs import replace

from retold.errors import RetoldError, Unreadable
from retold.evals.defining.eval import Context
from retold.formats.source import Source
from retold.model.events import Gap
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.model.value import json_text
from retold.processes import exit_words, find_program, kill_trees
from retold.recording.plain import plain_text
from retold.recording.record import Recorder
from retold.recording.recorder import journal_of, ungraded

ResultSource = Literal["stdout", "atif", "traffic"]
MAX_TEXT = 16 * 2**20
"""Of what a command prints, and of all the files that are kept from one case."""
_STDERR_KEPT = 2000
_PAST = "sample.json"
_CMD_SYNTAX = re.compile(r'["%&|<>^\r\n]')
"""Windows gives a batch file's arguments to its shell, where no quoting makes these safe."""
STDOUT_GAP = Gap(
    'a Command that is graded by its stdout shows none; give it result="traffic" or "atif"'
)


@dataclass(frozen=True)
class Command:
    """In `arguments`, `{prompt}`, `{workdir}`, `{model}` and `{trajectory}` are filled in."""

    arguments: Sequence[str | os.PathLike[str]]
    _: KW_ONLY
    result: ResultSource = "stdout"
    """What is graded: what it prints, the ATIF file that it writes, or its model traffic."""
    stdin: bool = False
    """Send it the prompt there too."""
    files: bool | Sequence[str] = False
    """Keep the text files that it leaves in its folder: all, or those that match these globs."""
    env: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str) or not self.arguments:
            raise RetoldError('a Command takes a list, as in Command(["my-agent", "{prompt}"])')
        if self.result not in get_args(ResultSource):
            raise RetoldError(f"a Command's result is one of {', '.join(get_args(ResultSource))}")

    @property
    def label(self) -> str:
        return f"{shlex.join(map(str, self.arguments))} ({self.result})"

    def __call__(self, sample: Sample, cx: Context) -> Transcript | str | None:
        work, trajectory = cx.scratch / "work", cx.scratch / "trajectory.json"
        if not work.exists():
            _seed(work, sample)
        trajectory.unlink(missing_ok=True)
        past = {"earlier": sample.earlier, "recorded_calls": sample.recorded_calls}
        (cx.scratch / _PAST).write_text(json_text(past), "utf-8")
        if self.result == "stdout":
            cx.recorder.add(STDOUT_GAP)
        places = {"workdir": str(work), "trajectory": str(trajectory)}
        with self._environment(cx, places) as environment:
            printed, error = self._run(sample, cx, places, environment)
        for name, text in self._kept_files(work):
            cx.recorder.file(name, text)
        if self.result == "atif":
            return _from_atif(trajectory, error)
        if self.result == "stdout":
            return printed if error is None else Transcript(printed, error=error)
        if error is None and not cx.recorder.session.runs[-1].attempts:
            error = "no model traffic was seen: the command must honour its provider's base URL"
        return None if error is None else Transcript.failed(error)

    @contextmanager
    def _environment(self, cx: Context, places: dict[str, str]) -> Iterator[Mapping[str, str]]:
        environment = os.environ | {
            "PWD": places["workdir"],
            "RETOLD_MODEL": cx.model or "",
            "RETOLD_PARAMS": json_text(cx.params),
            "RETOLD_TRIAL": str(cx.trial),
            "RETOLD_SEED": "" if cx.seed is None else str(cx.seed),
            "RETOLD_TRAJECTORY_PATH": places["trajectory"],
            "RETOLD_SAMPLE_PATH": str(cx.scratch / _PAST),
            **self.env,
        }
        recorder = cx.recorder if self.result == "traffic" else ungraded.get()
        if not isinstance(recorder, Recorder):
            yield environment
            return
        from retold.capture.clients import current_answerer
        from retold.capture.proxy import Proxy
        from retold.capture.traffic import Traffic

        with Proxy(Traffic.into(journal_of(recorder)), environment, current_answerer()) as proxy:
            yield proxy.environment

    def _run(
        self, sample: Sample, cx: Context, places: dict[str, str], environment: Mapping[str, str]
    ) -> tuple[str, str | None]:
        """What it printed, and why it failed if it did."""
        values = places | {"prompt": sample.prompt, "model": cx.model or ""}
        # In one pass, so that a prompt which mentions {workdir} stays as it is.
        name = re.compile(rf"\{{({'|'.join(values)})\}}")
        arguments = [name.sub(lambda m: values[m[1]], str(given)) for given in self.arguments]
        if Path(arguments[0]).name != arguments[0] and Path(arguments[0]).exists():
            arguments[0] = str(Path(arguments[0]).absolute())
        # One that is not found from here may be in the working folder.
        arguments[0] = find_program(arguments[0], environment) or arguments[0]
        if Path(arguments[0]).suffix.lower() in (".bat", ".cmd") and any(
            _CMD_SYNTAX.search(values[key])
            for given in self.arguments
            for key in name.findall(str(given))
        ):
            return "", f"cmd.exe would run part of an argument of {arguments[0]}; use stdin=True"
        with tempfile.TemporaryFile() as given, _Output() as out, _Output() as err:
            given.write(sample.prompt.encode() if self.stdin else b"")
            given.seek(0)
            try:
                process = subprocess.Popen(
                    arguments,
                    stdin=given,
                    stdout=out.end,
                    stderr=err.end,
                    cwd=places["workdir"],
                    env=environment,
                )
            except (OSError, ValueError) as error:
                return "", f"cannot start {arguments[0]}: {error}"
            out.read(MAX_TEXT, lambda: kill_trees(process.pid) if process.poll() is None else None)
            err.read(_STDERR_KEPT)
            status = process.wait()
            printed, said = out.text(), err.text()
        if out.overflowed:
            return "", f"the command printed over {MAX_TEXT >> 20} MiB"
        return printed, f"{exit_words(status)}: {said}".removesuffix(": ") if status else None

    def _kept_files(self, work: Path) -> Iterator[tuple[str, str]]:
        files, room = self.files, MAX_TEXT
        globs = ["**/*"] if files is True else [files] if isinstance(files, str) else files or []
        for path in sorted({path for glob in globs for path in work.glob(glob)}):
            if _is_within(path, work) and path.is_file() and (size := path.stat().st_size) <= room:
                with suppress(UnicodeDecodeError, OSError):
                    yield plain_text(path.relative_to(work).as_posix()), path.read_bytes().decode()
                    room -= size


class _Output:
    """The last bytes that a command wrote to a pipe.

    A process that it left running would hold the pipe open, so we mark the end ourselves.
    """

    def __init__(self) -> None:
        source, self.end = os.pipe()
        self.overflowed = False
        self._source = os.fdopen(source, "rb", 0)
        self._mark, self._kept = os.urandom(16), bytearray()
        self._ended, self._reading = threading.Event(), False

    def __enter__(self) -> "_Output":
        return self

    def __exit__(self, *error: object) -> None:
        os.close(self.end)
        if not self._reading:
            self._source.close()

    def read(self, limit: int, on_overflow: Callable[[], None] | None = None) -> None:
        self._reading = True
        threading.Thread(target=self._drain, args=(limit, on_overflow), daemon=True).start()

    def text(self) -> str:
        """Once the command has exited."""
        os.write(self.end, self._mark)
        self._ended.wait()
        return self._kept.decode(errors="replace").strip()

    def _drain(self, limit: int, on_overflow: Callable[[], None] | None) -> None:
        kept, mark = self._kept, self._mark
        with self._source as source:
            while chunk := source.read(2**16):
                kept += chunk
                if ended := (at := kept.find(mark, -len(chunk) - len(mark))) >= 0:
                    del kept[at:]
                if len(kept) > limit:
                    del kept[:-limit]
                    if on_overflow and not self.overflowed:
                        on_overflow()
                    self.overflowed = True
                if ended:
                    break
            self._ended.set()
            # A server that it left for its next turn may go on logging, though not without end.
            room = MAX_TEXT
            while room > 0 and (chunk := source.read(2**16)):
                room -= len(chunk)


def _seed(work: Path, sample: Sample) -> None:
    work.mkdir()
    for name, text in sample.files.items():
        if not _is_within(path := work / name, work):
            raise RetoldError(f"the sample's file {name!r} would be outside its working folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _from_atif(path: Path, error: str | None) -> Transcript:
    if not path.is_file():
        return Transcript.failed(error or "the command wrote no file at RETOLD_TRAJECTORY_PATH")
    try:
        return replace(Transcript.from_trajectory(Source(path).document), error=error)
    except Unreadable as unreadable:
        return Transcript.failed(error or str(unreadable))
