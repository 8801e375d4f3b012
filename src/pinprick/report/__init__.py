"""Figures, tables and HTML, from a stored run or a result alone."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from pinprick.report.page import write_report as write_report

# The page's libraries load on first use, so that a table does not wait for them.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"page": ["write_report"]})
