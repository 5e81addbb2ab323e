"""The `recorder` fixture. Every pytest run loads this module, so it imports nothing of retold's."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from retold.recording.recorder import Recorder

_LOG = pytest.StashKey[Path]()


@pytest.fixture
def recorder(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[Recorder]":
    """Records what the test's agent does through `retold.http_client()`, or by hand."""
    from retold.recording.recorder import record

    log = request.node.stash[_LOG] = tmp_path_factory.mktemp("retold") / "run.jsonl"
    with record(log, title=request.node.nodeid) as recording:
        yield recording


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and _LOG in item.stash:
        import shlex

        report.sections.append(("retold", shlex.join(["retold", "show", str(item.stash[_LOG])])))
    return report
