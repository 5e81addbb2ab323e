import shlex
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from retold.cli.output import print_json, progress
from retold.cli.paths import files_of
from retold.errors import Unreadable

if TYPE_CHECKING:
    from retold.catalog.diagnosis import Diagnosis


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="One JSON document.")
def doctor(path: str, as_json: bool) -> None:
    """Say what is damaged in a log, and why a provider would reject its convo.

    The log is never changed. For a folder, each session with something wrong is shown.

    \b
    Example:
      retold doctor run.jsonl
    """
    from pathlib import Path

    from retold.catalog.diagnosis import diagnose
    from retold.parallel import each_file
    from retold.render.inert import inert
    from retold.render.words import plural

    files = files_of([path])
    found = [one for _, one in progress(each_file(diagnose, files), len(files), "Reading")]
    if all(one.error for one in found):
        raise Unreadable(found[0].error)
    found = sorted((one for one in found if one.is_log), key=lambda one: one.path)
    many = Path(path).expanduser().is_dir()
    ill = [one for one in found if one.problems or one.unsendable or one.error]
    if as_json:
        print_json({"sessions": list(map(_document, found))} if many else _document(found[0]))
        return
    for one in ill if many else found:
        print(
            *(inert(line).replace("\n", " ") for line in _lines(one)),
            sep="\n",
            end="\n" * (1 + many),
        )
    if many:
        print(f"{plural(len(found), 'log')}, {len(ill):,} with something wrong")


def _document(one: "Diagnosis") -> dict[str, object]:
    from msgspec.structs import asdict

    return asdict(one) | {"commands": _commands(one)}


def _commands(one: "Diagnosis") -> list[str]:
    """Those that write a repaired copy."""
    from retold.catalog.diagnosis import PROVIDERS

    targets = [("retold", "repaired.jsonl")] if one.problems else []
    targets += [
        (provider, f"messages.{provider}.json")
        for provider in PROVIDERS
        if any(provider in reason.providers for reason in one.unsendable)
    ]
    return [
        shlex.join(["retold", "export", one.path, "--to", to, "-o", out]) for to, out in targets
    ]


def _lines(one: "Diagnosis") -> Iterator[str]:
    from retold.render.words import plural

    if one.error:
        yield one.error
        return
    yield f"{one.path}: {one.format} session {one.session}"
    yield f"{plural(len(one.problems), 'problem')} in the log{':' if one.problems else '.'}"
    for problem in one.problems:
        line = "" if problem.line is None else f":{problem.line}"
        yield f"  {problem.file}{line}: {problem.kind}: {problem.message}"
    if any(problem.lost for problem in one.problems):
        yield "  A record may be lost, so spend is a lower bound and clean taint is unknown."
    if one.unsendable:
        yield f"{plural(len(one.unsendable), 'reason')} why a provider would reject the convo:"
    else:
        yield "Nothing in the convo needs repair before it is sent."
    for reason in one.unsendable:
        yield f"  message {reason.index} ({', '.join(reason.providers)}): {reason.message}"
    for message, count in Counter(reason.message for reason in one.left_out).items():
        yield f"  Note: {message} ({plural(count, 'message')})"
    if commands := _commands(one):
        yield "To write a repaired copy:"
        yield from (f"  {command}" for command in commands)
