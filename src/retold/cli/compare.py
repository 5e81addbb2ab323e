from pathlib import Path

import click

from retold.cli.evals import emit, format_of, open_saved, printing_to, warn_of_secrets
from retold.cli.output import FAILED, INCONCLUSIVE, exiting

FORMATS = ("text", "markdown", "json", "html")


@click.command()
@click.argument("before", metavar="A")
@click.argument("after", metavar="B")
@click.option(
    "--to",
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    help="By default, what the name of OUT says, or else text.",
)
@click.option("-o", "--output", metavar="OUT", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="The same as --to json.")
def compare(before: str, after: str, to: str | None, output: Path | None, as_json: bool) -> None:
    """Say whether saved eval B is better or worse than A.

    Worse exits with 1, and inconclusive with 3. DIR@MODEL picks one model of a
    saved eval that has several.

    \b
    Examples:
      retold compare main-results pr-results
      retold compare results@gpt-5-mini results@gpt-5
    """
    import msgspec

    from retold.evals.compare import compare
    from retold.model.secrets import Masker
    from retold.render.eval_report import comparison_report, markdown_report, print_report

    to = "json" if as_json else to or (format_of(output, FORMATS) if output else "text")
    (old, old_model), (new, new_model) = _side(before), _side(after)
    found = compare(open_saved(old), open_saved(new), (old_model, new_model))
    with exiting({"worse": FAILED, "inconclusive": INCONCLUSIVE}.get(found.verdict, 0)):
        if to == "text":
            with printing_to(output):
                print_report(comparison_report(found))
        elif to == "markdown":
            emit([markdown_report(comparison_report(found)).encode()], output)
        elif to == "html":
            from retold.render.html import comparison_page

            emit([comparison_page(found).encode()], output)
        else:
            masker = Masker()
            emit([msgspec.json.format(msgspec.json.encode(masker.value(found))), b"\n"], output)
            warn_of_secrets(masker.count)


def _side(given: str) -> tuple[str, str | None]:
    """Both a folder's name and a model's may have an @ in them."""
    cuts = [at for at in range(len(given), 0, -1) if given[at : at + 1] in ("", "@")]
    at = next((at for at in cuts if Path(given[:at]).expanduser().exists()), len(given))
    return given[:at], given[at + 1 :] or None
