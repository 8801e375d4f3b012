"""`pinprick detect`."""

from dataclasses import replace

from pinprick.cli import options
from pinprick.cli.terminal import say, say_table
from pinprick.errors import InputError
from pinprick.runs.files import DETECTION
from pinprick.text.progress import progress_bar


def detect(
    run: options.RunFolder,
    model: options.NamedModel = None,
    transform: options.Transform = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
) -> None:
    """Score a run's clean and attacked images with three detectors, and add the figures to its report."""
    from pinprick.runs.stored import read_run

    stored = read_run(run)
    if not stored.manifest.complete:
        raise InputError(f"{run} is unfinished: give its command again to finish it, and then detect.")
    if stored.settings.goal is not None:
        raise InputError(f"The detectors watch the top class, and the goal of {run} is {stored.settings.goal}.")

    from pinprick.analysis import detection
    from pinprick.audit.trust import model_of
    from pinprick.report import write_report
    from pinprick.report.detection import detection_view
    from pinprick.runs import findings

    loaded = replace(model_of(stored, model, device, transform), batch_size=batch_size)
    with progress_bar("Scoring clean and attacked images", 1) as show:
        found = detection.detect(stored, loaded, show)
    findings.write_findings(stored, DETECTION, found)
    view = detection_view(found)
    for warning in view.warnings:
        say(f"Note: {warning}")
    for table in view.tables:
        say()
        say(f"{table.title}, with 95% intervals. {table.note}")
        say_table(table.text)
    say()
    say(f"Report: {write_report([run])}")
