"""The one HTML renderer, behind the export, the eval report and the viewer.

Each page is imported when it is asked for, so that exporting a session loads no eval code.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from retold.reports.html.comparison import comparison_page
    from retold.reports.html.evals import eval_page
    from retold.reports.html.session import session_page

__all__ = ["comparison_page", "eval_page", "session_page"]

_MODULES = {"comparison_page": "comparison", "eval_page": "evals", "session_page": "session"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
