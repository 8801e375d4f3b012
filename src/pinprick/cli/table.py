"""`pinprick table`."""

from pathlib import Path
from typing import Annotated

import typer

from pinprick.cli import options
from pinprick.cli.options import option

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of the runs.")]
Budgets = Annotated[
    str | None, option("--budgets", "1,3,5", "A column for each. Default: those that were searched, or 1,2,5,10.")
]
Format = Annotated[str, option("--format", "F", "md, csv, or tex for LaTeX with booktabs. Default: md.")]


def table(runs: Runs, budgets: Budgets = None, format: Format = "md") -> None:
    """Print a table of stored runs, with a row for each model and method."""
    from pinprick.report import formats

    typer.echo(formats.table(runs, options.counts(budgets, "--budgets"), format), nl=False)
