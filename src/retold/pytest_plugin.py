"""The `recorder` fixture. Every pytest run loads this module, so it imports nothing of retold's."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from retold.recording.record import Recorder
    from retold.replaying.recordings import CaseRecording, Recordings

_LOG = pytest.StashKey[Path]()
_RECORDING: "pytest.StashKey[CaseRecording]" = pytest.StashKey()
_RECORDINGS: "pytest.StashKey[Recordings | None]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("retold").addoption
    add("--retold-record", metavar="DIR", help="keep each `recorder` test's model traffic here")
    add("--retold-playback", metavar="DIR", help="answer those tests from here, with no key")
    add(
        "--retold-ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="in playback, compare requests without the text that this regular expression matches",
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    """Before any conftest, since that is where clients are built, and they want their keys."""
    if getattr(early_config.known_args_namespace, "retold_playback", None):
        from retold.replaying.playback import stand_in_keys

        keys = ExitStack()
        keys.enter_context(stand_in_keys())
        early_config.add_cleanup(keys.close)
    yield


def pytest_configure(config: pytest.Config) -> None:
    given = [config.getoption(f"retold_{name}") for name in ("record", "playback", "ignore")]
    if any(given):
        from retold.errors import RetoldError
        from retold.replaying.recordings import recordings_in

        try:
            config.stash[_RECORDINGS] = recordings_in(*given)
        except RetoldError as error:
            raise pytest.UsageError(f"retold: {error}") from None


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (recordings := config.stash.get(_RECORDINGS, None)) and not recordings.playing:
        from retold.replaying.recordings import masked_in
        from retold.reports.words import plural

        count = plural(masked_in(recordings.folder), "secret")
        terminalreporter.write_line(f"retold: {count} masked in {recordings.folder}")


@pytest.fixture
def recorder(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[Recorder]":
    """Records what the test's agent does through `retold.http_client()`, or by hand."""
    from retold.recording.record import record

    test, recordings = request.node, request.config.stash.get(_RECORDINGS, None)
    log = test.stash[_LOG] = tmp_path_factory.mktemp("retold") / "run.jsonl"
    with (
        recordings.of(test.nodeid) if recordings else nullcontext() as kept,
        record(log, title=test.nodeid) as recording,
    ):
        if kept:
            test.stash[_RECORDING] = kept
        yield recording
    # An outage is not worth keeping, least of all in place of a good recording.
    outage = any(run.error and run.error_kind == "infra" for run in recording.session.runs)
    if kept and not kept.player and not outage and log.exists():
        kept.save(log.read_bytes().splitlines(keepends=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    kept = item.stash.get(_RECORDING, None) if call.when == "call" and not report.skipped else None
    if kept and (stale := kept.staleness(report.passed)):
        # Whatever the test made of a refused request, this is the cause.
        report.outcome, report.longrepr = "failed", f"{stale}\nRun it again with --retold-record."
    if report.failed and _LOG in item.stash:
        import shlex

        report.sections.append(("retold", shlex.join(["retold", "show", str(item.stash[_LOG])])))
    return report
