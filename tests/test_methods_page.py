"""The table in docs/methods.md comes from the methods' declarations. Run this file to write it again."""

import re
from pathlib import Path

from pinprick.methods import METHODS

PAGE = Path(__file__).parent.parent / "docs" / "methods.md"


def table():
    rows = [["Method", "Settings", "Structures", "Target", "`max_change`", "`mask`", "Scores only", "How it works"]]
    rows.append(["---"] * len(rows[0]))
    for name, kind in METHODS.items():
        can = kind.supports
        answers = ["yes" if able else "no" for able in (can.targets, can.max_change, can.mask, can.scores_only)]
        rows.append([f"`{name}`", f"`{kind.__name__}`", ", ".join(can.structures), *answers, kind.summary])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_page_holds_the_declarations():
    assert table() in PAGE.read_text("utf-8"), "run `python tests/test_methods_page.py`"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(^\|.*\n)+", lambda _: table(), PAGE.read_text("utf-8"), count=1), "utf-8")
