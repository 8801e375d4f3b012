"""`pinprick verify`."""

import typer

from pinprick.cli import options
from pinprick.cli.terminal import say
from pinprick.errors import InputError
from pinprick.text.progress import progress_bar
from pinprick.text.words import counted

_MOST_FAULTS_LISTED = 20


def verify(
    run: options.RunFolder,
    model: options.NamedModel = None,
    transform: options.Transform = None,
    goal: options.Goal = None,
    device: options.Device = None,
) -> None:
    """Reload the model and the saved images, and check every claim of a run."""
    from pinprick.runs.stored import read_manifest, read_unchecked

    read_manifest(run)
    try:
        stored = read_unchecked(run)
    except InputError as error:
        say(f"Not verified: {error}")
        raise typer.Exit(1) from None

    from pinprick.audit.claims import Unchecked
    from pinprick.audit.trust import load_for
    from pinprick.audit.verification import faults_of

    loaded = load_for(stored, model, device, transform, goal)
    with progress_bar(f"Checking {counted(len(stored.records), 'row')}", len(stored.records)) as show:
        found = list(dict.fromkeys(faults_of(stored, loaded, show)))
    faults = [sentence for sentence in found if not isinstance(sentence, Unchecked)]
    for fault in faults[:_MOST_FAULTS_LISTED]:
        say(fault)
    if faults:
        say(f"Not verified: {counted(len(faults), 'claim')} of the run failed the check.")
        raise typer.Exit(1)
    for unchecked in found:
        say(f"Note: {unchecked}")
    fooled = counted(sum(record.status == "success" for record in stored.records), "saved attack")
    say(f"Verified: {counted(len(stored.records), 'row')} and the summary. {loaded.name} is fooled by {fooled}.")
