"""How long a run's report takes to write, how large it is, and how long Chromium takes to show it."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from common import print_row
from playwright.sync_api import sync_playwright

from pinprick.report import write_report

PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    print_row("Run", "Results shown", "MB", "Seconds to write", "Seconds to open (median of 5)", header=True)
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for run in parser.parse_args().runs:
            start = time.perf_counter()
            report = write_report([run], scratch)
            writing, opening = time.perf_counter() - start, []
            for _ in range(5):
                with browser.new_page() as page:
                    page.goto(report.as_uri())
                    opening.append(page.evaluate(PAINTED) / 1000)
                    cards = page.locator(".card").count()
            print_row(run.name, cards, report.stat().st_size / 1e6, writing, statistics.median(opening))


if __name__ == "__main__":
    main()
