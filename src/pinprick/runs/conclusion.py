"""What a run found, in the three plain sentences with which the terminal and the report both open."""

import shlex

from pinprick.runs.headline import limits
from pinprick.runs.records import Record
from pinprick.runs.regions import explained
from pinprick.runs.stored import Run
from pinprick.runs.summary import best_records, interval, size_of
from pinprick.text.words import counted, number, percent

_FAINT = 0.5  # A change whose largest value is below this is worth calling faint.
_WIDE = 0.1  # An interval that is wider than this calls for more images.


def conclusion(run: Run, place: str) -> list[str]:
    """How many images fell and to how little; what the saved files fool; how far to trust it and what to run next.

    `place` is the run's folder, as the reader would type it.
    """
    summary = run.figures
    if not summary.images:
        return ["The run has no results yet: give the same command again to continue it."]
    files = [summary.saved_files] if summary.best.success else []
    if run.is_explanation:
        return [*explained(run), *files]
    return [_what_fell(run), *files, f"{_trust(run)}; next, {_next_step(run, place)}."]


def _what_fell(run: Run) -> str:
    summary, best, model = run.figures, run.figures.best, run.manifest.model.name
    attacked, words = counted(best.attacked, "image"), run.goal_words
    if not best.attacked and words:
        return f"Nothing was attacked, because {model} {words.unattacked}."
    if not best.attacked:
        return f"Nothing was attacked, because {model} got {'every' if summary.images > 1 else 'the'} image wrong."
    if not best.measured:
        return f"The search showed nothing about {model}: it was inconclusive on all that it attacked ({attacked})."
    fooled = f"made to {words.fooled}" if words else "turned to the target" if run.targeted else "fooled"
    which = f" {words.attacked}" * bool(best.misclassified) if words else " that it got right" * summary.labelled
    if summary.images == 1:
        outcome = f"{model} was {'' if best.success else 'not '}{fooled} on this image"
    else:
        outcome = f"{model} was {fooled} on {best.success:,} of the {attacked}{which}"
    budget = run.settings.budget
    within = "" if budget is None else f" within a budget of {counted(budget, best.unit)}"
    won = sorted(
        (record for record in best_records(run) if record.status == "success"),
        key=lambda record: size_of(record, best.unit),
    )
    if not won:
        return f"{outcome}{within}{limits(run) and f', with {best.unit}s changed{limits(run)}'}."
    return f"{outcome}{within}{_how_little(run, won)}."


def _how_little(run: Run, won: list[Record]) -> str:
    best, middle = run.figures.best, won[(len(won) - 1) // 2]
    size, peak = number(best.median[f"{best.unit}s"]), best.median["linf"] or 1
    typical = "a median of " * (len(won) > 1)
    about = "about " * (run.settings.space == "file" and len(won) > 1)
    faint = f", by {'typically ' * (len(won) > 1)}no more than {255 * peak:.0f}/255"
    return (
        f", with {typical}{size} of {about}{run.units_in(middle, best.unit):,} {best.unit}s changed{limits(run)}"
        + faint * (peak < _FAINT and run.settings.max_change is None)
    )


def _trust(run: Run) -> str:
    summary, best = run.figures, run.figures.best
    if not best.attacked or not best.measured:
        return "That says nothing about robustness"
    low, high = interval(best.success, best.attacked)
    scope = (
        "One image says little about the model"
        if best.attacked == 1
        else f"On images like these, {percent(low, 0)} to {percent(high, 0)} would fall (95% interval)"
    )
    if best.inconclusive:
        return f"{scope}, or more, since the search was inconclusive on {counted(best.inconclusive, 'image')}"
    if not summary.full_effort:
        return f"{scope}, and Pinprick's full search may do far more"
    return f"{scope}, and a stronger attack may {'fool more' if best.failure else f'need fewer {best.unit}s'}"


def _next_step(run: Run, place: str) -> str:
    summary, best = run.figures, run.figures.best
    low, high = interval(best.success, best.attacked)
    if not summary.complete:
        return "give the same command again to finish the run"
    if not best.attacked:
        doubted = "labels" if summary.labelled else "goal and the preprocessing"
        return f"check the {doubted}, and give the same command with more images"
    if not summary.full_effort and run.settings.queries is None:
        return "give the same command with `--method auto` and no `--steps`, which adds that search to this run"
    if not best.measured:
        return "remove the cause that the note below names, and run it again with another `--out`"
    # A folder's name may begin with a dash, which would read as an option.
    verify = f"check the saved files with `pinprick verify {shlex.quote('./' * place.startswith('-') + place)}`"
    return verify + (", or give the same command more images" if high - low > _WIDE else "")
