"""The files that an eval's results depend on: its modules, its programs, what it reads and lists.

Results may be added to only while those are unchanged. They are found by watching the code as it
runs, since a subject may import a module or open a prompt at any time.
"""

import glob
import json
import os
import re
import shutil
import stat
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from hashlib import file_digest
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal

Use = Literal["imported", "read", "written", "listed"]
Uses = dict[str, Use]
"""By absolute path. A listing has `_LISTING` and the glob pattern that gives it."""

_RETOLD = str(Path(__file__).parents[2]) + os.sep
_STANDARD = sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), "<frozen "
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_NO_INPUT = re.compile(
    r"^/(proc|sys|dev)/|__pycache__"
    # Putting a key right is what many a resume comes after.
    r"|(?i:\.env(rc|\.[\w.]+)?$|[\\/_.-](keys?|tokens?|secrets?|credentials?)(\.(json|txt|toml|ya?ml))?$)"
)
_SCRIPTS = frozenset({".py", ".sh", ".bash", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl"})
_PATH = re.compile(r"[^\s'\"=;|&<>()]*[./\\][^\s'\";|&<>()]+")
_LISTING = "glob:"
_LISTS = frozenset({"os.listdir", "os.scandir"})
_GLOBS = frozenset({"glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"})
_WATCHED = _LISTS | _GLOBS | {"open", "subprocess.Popen", "os.system"}
_IMPORTING = re.compile(r"importlib|pkgutil|zipimport")
_GLOBBING = re.compile(r"[\\/]glob\.py:|:r?glob$")
_LARGEST_READ = 64 * 2**20


def is_own(file: str) -> bool:
    """Whether this is the user's code: not Python's, retold's or an installed package's."""
    return not file.startswith((*_STANDARD, _RETOLD)) and not _INSTALLED.search(file)


class Watch:
    """What this process has used since it was last asked."""

    def __init__(self, root: Path, scratch: Path | None) -> None:
        self._scratch = (str(scratch) + os.sep,) if scratch else ()
        self._roots = str(root) + os.sep, str(Path.cwd()) + os.sep
        self._modules = set(sys.modules)
        self._count = len(sys.modules)
        self._uses: Uses = {}
        self._told: set[tuple[str, Use]] = set()
        self._commands: list[tuple[Any, ...]] = []

    def take(self) -> Uses:
        if len(sys.modules) != self._count:
            self._count, fresh = len(sys.modules), sys.modules.keys() - self._modules
            self._modules |= fresh
            for file in _files_of(fresh):
                self._note(file, "imported")
        while self._commands:
            for file in programs(*self._commands.pop()):
                self._note(file, "read")
        uses, self._uses = self._uses, {}
        return uses

    def opened(self, given: object, flags: int, frame: FrameType | None) -> None:
        if not isinstance(given, str | bytes | os.PathLike):
            return
        file = str(Path(os.fsdecode(given)).absolute())
        if file.endswith(".pyc"):
            # A module that raises, or is loaded by its path, never shows among the modules.
            file = source_from_cache(file)
        if self._is_input(file, frame):
            self._note(file, "written" if flags & (os.O_WRONLY | os.O_RDWR) else "read")

    def listed(self, event: str, details: tuple[Any, ...], frame: FrameType | None) -> None:
        """A glob counts by its pattern, so that other files may come and go beside its own."""
        within = [f"{code.co_filename}:{code.co_name}" for code in _standard_calls(frame)]
        if any(map(_IMPORTING.search, within)):
            return
        if event in _LISTS:
            if any(map(_GLOBBING.search, within)):
                return
            folder, pattern = details[0], "*"
        elif event == "glob.glob/2":
            folder, pattern = details[2], os.fsdecode(details[0])
        else:
            folder, pattern = details[0], ("**/" if "rglob" in event else "") + str(details[1])
        whole = str(Path(glob.escape(str(Path(os.fsdecode(folder or "")).absolute())), pattern))
        if (
            whole.isprintable()
            and not whole.startswith(self._scratch)
            and self._is_input(whole, frame)
        ):
            self._note(_LISTING + whole, "listed")

    def _is_input(self, file: str, frame: FrameType | None) -> bool:
        while frame and _is_standard(frame.f_code.co_filename):
            frame = frame.f_back
        caller = frame.f_code.co_filename if frame else _RETOLD
        if caller.startswith(_RETOLD) or _NO_INPUT.search(file) or not is_own(file):
            return False
        # A library reads the user's templates, but also certificates and its own settings.
        return is_own(caller) or file.startswith(self._roots)

    def started(self, arguments: Any, folder: Any, environment: Any) -> None:
        listed = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
        self._commands.append(([*map(os.fsdecode, listed)], folder, environment))

    def _note(self, file: str, use: Use) -> None:
        if file.startswith(self._scratch) or (file, use) in self._told:
            return
        if self._uses.get(file) != "written":
            self._told.add((file, use))
            self._uses[file] = use


_watches: list[Watch] = []


@contextmanager
def watching(root: Path, scratch: Path | None = None) -> Iterator[Watch]:
    """`root` is the eval's folder. Nothing in `scratch` is an input."""
    _listen()
    _watches.append(watch := Watch(root, scratch))
    try:
        yield watch
    finally:
        _watches.remove(watch)


@cache
def _listen() -> None:
    """Once, as a hook cannot be removed."""

    def hook(event: str, details: tuple[Any, ...]) -> None:
        if _watches and event in _WATCHED:
            # Bad arguments are for the call itself to refuse.
            with suppress(OSError, TypeError, ValueError):
                if event == "open":
                    _watches[-1].opened(details[0], details[2], sys._getframe().f_back)
                elif event == "os.system":
                    _watches[-1].started(details[0], None, None)
                elif event == "subprocess.Popen":
                    _watches[-1].started(*details[1:])
                else:
                    _watches[-1].listed(event, details, sys._getframe().f_back)

    sys.addaudithook(hook)


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not _INSTALLED.search(file)


def _standard_calls(frame: FrameType | None) -> Iterator[CodeType]:
    """From this frame back to the first that is not Python's own."""
    while frame and _is_standard(frame.f_code.co_filename):
        yield frame.f_code
        frame = frame.f_back


def _files_of(modules: Iterable[str]) -> Iterator[str]:
    for name in modules:
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(_RETOLD) and not _is_standard(file):
            yield str(Path(file).absolute())


def own_modules() -> Uses:
    """Without the running script, which is edited to ask for a resume."""
    script = set(_files_of(["__main__"]))
    files = _files_of(list(sys.modules))
    return {file: "imported" for file in files if is_own(file) and file not in script}


def programs(
    arguments: list[str], folder: str | None, environment: Mapping[str, str] | None
) -> set[str]:
    """The files that a command line names, and the scripts that those name in turn."""
    here, environment = Path(folder or "").absolute(), environment or os.environ
    words = [*arguments, *(word for text in arguments for word in _PATH.findall(text[:4096]))]
    with suppress(OSError, ValueError):
        words.append(shutil.which(arguments[0], path=environment.get("PATH")) or "")
    if "-m" in arguments[:-1]:
        module = arguments[arguments.index("-m") + 1].partition(".")[0]
        folders = [str(here), *environment.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
        if spec := PathFinder.find_spec(module, folders):
            packages = map(Path, spec.submodule_search_locations or ())
            words += [spec.origin or "", *(str(f) for p in packages for f in p.rglob("*.py"))]
    named = [here / word for word in words if _status(here / word) and not _NO_INPUT.search(word)]
    found = set(named)
    while named:
        named += (more := _named_by(named.pop()) - found)
        found |= more
    return set(map(str, found))


@cache
def _named_by(script: Path) -> frozenset[Path]:
    """What another process imports cannot be watched, so its source is searched for names."""

    def among(folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.stem in names and path.suffix in _SCRIPTS and path.is_file():
                yield path
            elif path.name in names and path.is_dir() and not path.is_symlink():
                yield from among(path)

    if script.suffix in _SCRIPTS and is_own(str(script)):
        with suppress(OSError):
            text = script.read_text("utf-8", "replace")
            names = {"__init__", *re.findall(r"[\w-]+", text)}
            paths = [script.parent / word for word in _PATH.findall(text)]
            others = [path.resolve() for path in paths if path.suffix in _SCRIPTS and _status(path)]
            return frozenset([*among(script.parent), *others])
    return frozenset()


def _status(path: Path) -> os.stat_result | None:
    """Of a regular file."""
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status
    return None


def _digest(path: Path) -> str | None:
    if (status := _status(path)) is None:
        return None
    if status.st_size > _LARGEST_READ:
        return f"{status.st_size} bytes at {status.st_mtime_ns}"
    try:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None


class Inputs:
    """A digest of each file as it was first used. One that the eval itself writes has None.

    A listing has the names that it gave, as JSON.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        """Names are relative to it where they can be, so that a project may move."""
        self.digests: dict[str, str | None] = {}
        self._began = time.time()

    def add(self, uses: Uses) -> dict[str, str | None]:
        """Returns what is new."""
        new: dict[str, str | None] = {}
        for file, use in uses.items():
            if use == "listed":
                name = file.replace(_LISTING + glob.escape(str(self.root)) + os.sep, _LISTING)
                if name not in self.digests:
                    new[name] = json.dumps(self._listing(name))
                continue
            path = Path(file)
            name = (path.relative_to(self.root) if self.root in path.parents else path).as_posix()
            if (status := _status(path)) is None or self.digests.get(name, "") is None:
                continue
            if use == "written" or (use == "read" and self._is_output(path, status)):
                new[name] = None
            elif name not in self.digests:
                new[name] = _digest(path)
        self.digests |= new
        return new

    def list_again(self) -> dict[str, str | None]:
        """As a run ends, since what came or went meanwhile is its own doing."""
        names = [name for name in self.digests if name.startswith(_LISTING)]
        return {name: json.dumps(self._listing(name)) for name in names}

    def changed(self, digests: Mapping[str, str | None], output: Path) -> list[str]:
        """A file that is gone was temporary, or what needs it will fail. In a listing it counts."""
        found, output = [], output.resolve()
        written = {(self.root / name).resolve() for name, kept in digests.items() if kept is None}
        own = written | {folder for path in (*written, output) for folder in path.parents}
        for name, digest in digests.items():
            if digest and name.startswith(_LISTING):
                for other in sorted({*json.loads(digest)} ^ {*self._listing(name)}):
                    path = (self.root / other).resolve()
                    if path not in own and not path.is_relative_to(output):
                        found.append(other)
            elif digest and _digest(self.root / name) not in (digest, None):
                found.append(name)
        return list(dict.fromkeys(found))

    def _listing(self, name: str) -> list[str]:
        # Unlike `Path.glob`, this takes a full path, and passes over hidden files.
        pattern = name.removeprefix(_LISTING)
        found = glob.glob(pattern, root_dir=self.root, recursive=True)  # noqa: PTH207
        return sorted(file for file in found if not _NO_INPUT.search(os.sep + file))

    def newer_than(self, moment: float) -> list[str]:
        """For results that were saved with no digests."""
        statuses = {name: _status(self.root / name) for name, kept in self.digests.items() if kept}
        return [name for name, status in statuses.items() if status and status.st_mtime > moment]

    def _is_output(self, path: Path, status: os.stat_result) -> bool:
        """As a log is, that a command was given the name of."""
        return self._began < status.st_mtime <= time.time() and path.suffix not in _SCRIPTS
