"""Figures and HTML, from a stored run or a result alone."""

from pinprick.report.page import write_report

__all__ = ["write_report"]
