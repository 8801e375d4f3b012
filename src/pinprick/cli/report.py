"""`pinprick report`."""

from pathlib import Path
from typing import Annotated

import typer

from pinprick.cli.options import option
from pinprick.cli.terminal import say

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of the runs.")]
Page = Annotated[
    Path | None,
    option("--out", "FILE", "An .html file or a folder. Default: report.html in the run, or here for several runs."),
]


def report(runs: Runs, out: Page = None) -> None:
    """Write report.html from stored runs; with several, side by side."""
    from pinprick.report import write_report

    say(f"Report: {write_report(runs, out)}")
