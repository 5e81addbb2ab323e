"""The one HTML renderer, behind the export, the eval report and the viewer. Pages are UTF-8."""

from retold.render.html.session import session_page

__all__ = ["session_page"]
