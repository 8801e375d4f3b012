"""A run, as the terminal shows it."""

from pinprick.cli.terminal import say, say_table
from pinprick.runs import decision_words
from pinprick.runs.conclusion import conclusion
from pinprick.runs.files import REPORT
from pinprick.runs.records import EXHAUSTIVE, Record
from pinprick.runs.stored import Run
from pinprick.runs.summary import MethodFigures, best_records, size_of, unit_of
from pinprick.text.words import counted, number

_MOST_IMAGES_LISTED = 8
# These care only for how many values change. Any other method may also keep the change faint.
_COUNT_ALONE = {"auto", "jsma", "pgd0", "sigma-zero", "spgd", "sparse-rs", "saa", "brusle", "one-pixel", EXHAUSTIVE}


def show_results(run: Run) -> None:
    summary = run.figures
    for line in [*conclusion(run, str(run.folder)), "", *summary.headline]:
        say(line)
    for line in summary.warnings + summary.diagnostics:
        say(f"Note: {line}")
    say()
    rows = dict(summary.methods)
    if len(rows) > 1:
        rows["best per image"] = summary.best
    norms = any(attack.method not in _COUNT_ALONE or attack.code_sha256 for attack in run.attacks.values())
    sizes = ["median", "mean", *(["ℓ2", "ℓ∞"] * norms)]
    header = ["method", "unit", "fooled", "success", "inconclusive", *sizes, "passes/image", "seconds"]
    say_table([header, *([name, *_cells(figures, norms)] for name, figures in rows.items())], left=2)
    if norms:
        say("ℓ2 and ℓ∞ are means. A method that minimises them changes more values, each by less.")
    if run.settings.exhaustive:
        say(_bounds(run))
    if summary.images <= _MOST_IMAGES_LISTED:
        say()
        for record in best_records(run):
            say(f"{record.image}: {outcome(run, record)}")
    say()
    say(f"Report: {run.folder / REPORT}")


def outcome(run: Run, record: Record) -> str:
    """As in "tabby → lynx, 3 of 50,176 pixels"."""
    before, after = run.class_name(record.label), run.class_name(record.prediction)
    change, wrong = f"{before} → {after}", f"{before}, already misclassified as {after}"
    if (goal := run.settings.goal) and record.clean_decision and record.decision:
        before = decision_words.answer(goal, record.clean_decision, run.class_name)
        change = decision_words.change(goal, record.clean_decision, record.decision, run.class_name)
        wrong = decision_words.already_met(goal, record.clean_decision, run.figures.labelled, run.class_name)
    if record.status == "success":
        unit = unit_of(run, record.method)
        return f"{change}, {size_of(record, unit):,} of {run.units_in(record, unit):,} {unit}s"
    return {
        "failure": f"{before}, not fooled",
        "misclassified": wrong,
        "inconclusive": f"{before}, inconclusive: {record.note}",
    }[record.status]


def _cells(figures: MethodFigures, norms: bool) -> list[str]:
    attacked, size = figures.attacked, f"{figures.unit}s"
    median, mean, rate = figures.median[size], figures.mean[size], figures.success_rate
    return [
        size,
        f"{figures.success:,}/{attacked:,}",
        "-" if rate is None else f"{rate:.1%}",
        f"{figures.inconclusive:,}",
        "-" if median is None else f"{median:g}",
        "-" if mean is None else f"{mean:.2f}",
        *("-" if figures.mean[norm] is None else number(figures.mean[norm]) for norm in ("l2", "linf") * norms),
        f"{figures.forwards / max(attacked, 1):,.0f}",
        f"{figures.seconds:.1f}",
    ]


def _bounds(run: Run) -> str:
    ruled_out = [record.ruled_out for record in run.rows(EXHAUSTIVE) if record.ruled_out]
    text = f"The exhaustive search ruled out {ruled_out[0].split(',')[0] if ruled_out else 'nothing'}"
    text += f" for {counted(len(ruled_out), 'image')}" if ruled_out else ""
    if unit_of(run, EXHAUSTIVE) == "element":
        return f"{text}. Proved minimal: {counted(run.figures.best.proved_minimal, 'image')}."
    return f"{text}. Other colours were not tried."
