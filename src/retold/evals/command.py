"""Any program as a subject. It runs in a fresh folder, with no shell."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from msgspec.structs import replace

from retold.errors import RetoldError, Unreadable
from retold.evals.eval import Context
from retold.formats.source import Source
from retold.model.sample import Sample
from retold.model.transcript import Transcript
from retold.model.value import json_text
from retold.recording.context import ungraded
from retold.recording.plain import plain_text
from retold.recording.recorder import Recorder

ResultSource = Literal["stdout", "atif", "traffic"]
MAX_TEXT = 16 * 2**20
"""Of what a command prints, and of all the files that are kept from one case."""
_STDERR_KEPT = 2000
_PAST = "sample.json"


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
        from retold.recording.capture import current_answerer
        from retold.recording.conversations import Conversations
        from retold.recording.proxy import Proxy

        with Proxy(Conversations(recorder), environment, current_answerer()) as proxy:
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
        with ExitStack() as files:
            # Not pipes, which a process that it left running would hold open.
            given, out, err = (files.enter_context(tempfile.TemporaryFile()) for _ in range(3))
            given.write(sample.prompt.encode() if self.stdin else b"")
            given.seek(0)
            try:
                status = subprocess.call(
                    arguments,
                    stdin=given,
                    stdout=out,
                    stderr=err,
                    cwd=places["workdir"],
                    env=environment,
                )
            except (OSError, ValueError) as error:
                return "", f"cannot start {arguments[0]}: {error}"
            if out.tell() > MAX_TEXT:
                return "", f"the command printed over {MAX_TEXT >> 20} MiB"
            out.seek(0)
            err.seek(max(0, err.tell() - _STDERR_KEPT))
            printed, said = (file.read().decode(errors="replace").strip() for file in (out, err))
        return printed, f"{exit_words(status)}: {said}".removesuffix(": ") if status else None

    def _kept_files(self, work: Path) -> Iterator[tuple[str, str]]:
        files, room = self.files, MAX_TEXT
        globs = ["**/*"] * files if isinstance(files, bool) else files
        globs = [globs] if isinstance(globs, str) else globs
        for path in sorted({path for glob in globs for path in work.glob(glob)}):
            if _is_within(path, work) and path.is_file() and (size := path.stat().st_size) <= room:
                with suppress(UnicodeDecodeError, OSError):
                    yield plain_text(path.relative_to(work).as_posix()), path.read_bytes().decode()
                    room -= size


def exit_words(status: int) -> str:
    with suppress(ValueError):
        return f"signal {signal.Signals(-status).name}"
    return f"exit {status}"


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
