"""The files that an eval's results depend on: its modules, its programs and what its code reads.

Results may be added to only while those are unchanged. They are found by watching the code as it
runs, since a subject may import a module or open a prompt at any time.
"""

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
from types import FrameType
from typing import Any, Literal

Use = Literal["imported", "read", "written"]
Uses = dict[str, Use]
"""By absolute path."""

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
        while frame and _is_standard(frame.f_code.co_filename):
            frame = frame.f_back
        caller = frame.f_code.co_filename if frame else _RETOLD
        if caller.startswith(_RETOLD) or _NO_INPUT.search(file) or not is_own(file):
            return
        # A library reads the user's templates, but also certificates and its own settings.
        if is_own(caller) or file.startswith(self._roots):
            self._note(file, "written" if flags & (os.O_WRONLY | os.O_RDWR) else "read")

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
        if _watches and event in ("open", "subprocess.Popen", "os.system"):
            # Bad arguments are for the call itself to refuse.
            with suppress(OSError, TypeError, ValueError):
                if event == "open":
                    _watches[-1].opened(details[0], details[2], sys._getframe().f_back)
                elif event == "os.system":
                    _watches[-1].started(details[0], None, None)
                else:
                    _watches[-1].started(*details[1:])

    sys.addaudithook(hook)


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not _INSTALLED.search(file)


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
    """A digest of each file as it was first used. One that the eval itself writes has None."""

    def __init__(self, root: Path) -> None:
        self.root = root
        """Names are relative to it where they can be, so that a project may move."""
        self.digests: dict[str, str | None] = {}
        self._began = time.time()

    def add(self, uses: Uses) -> dict[str, str | None]:
        """Returns what is new."""
        new: dict[str, str | None] = {}
        for file, use in uses.items():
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

    def changed(self, digests: Mapping[str, str | None]) -> list[str]:
        """A file that is gone was temporary, or else what needs it will fail."""
        return [
            name
            for name, digest in digests.items()
            if digest and _digest(self.root / name) not in (digest, None)
        ]

    def newer_than(self, moment: float) -> list[str]:
        """For results that were saved with no digests."""
        statuses = {name: _status(self.root / name) for name, kept in self.digests.items() if kept}
        return [name for name, status in statuses.items() if status and status.st_mtime > moment]

    def _is_output(self, path: Path, status: os.stat_result) -> bool:
        """As a log is, that a command was given the name of."""
        return self._began < status.st_mtime <= time.time() and path.suffix not in _SCRIPTS
