"""Reports and sessions for people to read. Text from a log stays text in every medium.

A report is one function that returns a `Document`, and `draw` gives that in any medium. A session
is drawn from its `outline`.
"""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from retold.reports.document import Document

Medium = Literal["text", "markdown", "html"]


def draw(document: "Document", medium: Medium, width: int | None = None) -> str:
    """With known secrets masked. Given a screen's `width`, text is styled and made to fit it."""
    from retold.reports.document import masked

    if medium == "html":
        from retold.reports.html.document import document_page

        return document_page(document)
    if medium == "markdown":
        from retold.reports.markdown import document_markdown

        return document_markdown(masked(document))
    from retold.reports.terminal import document_text

    return document_text(document if document.verbatim else masked(document), width)
