"""`pinprick explain`."""

from typing import Annotated

from pinprick.cli import options
from pinprick.cli.options import option
from pinprick.cli.terminal import say
from pinprick.runs.files import REPORT
from pinprick.text.progress import rank_and_world_size
from pinprick.text.words import percent

Targets = Annotated[
    list[str] | None,
    option("--target", "T", "A class by name or index, or best, worst or random; repeat for several. Default: best."),
]
Confidence = Annotated[str, option("--confidence", "P", "The probability that the target must reach. Default: 0.9.")]
Methods = Annotated[
    list[str] | None,
    option("--method", "NAME", "One that takes regions and a target; repeat for several. Default: counterfactual."),
]
_MOST_LISTED = 40


def explain(
    data: options.Data,
    model: options.Model,
    out: options.Out,
    target: Targets = None,
    confidence: Confidence = "0.9",
    method: Methods = None,
    settings: options.Settings = None,
    max_change: options.MaxChange = None,
    mask: options.Mask = None,
    steps: options.Steps = None,
    limit: options.Limit = None,
    classes: options.Classes = None,
    prompt: options.Prompt = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    seed: options.Seed = 0,
) -> None:
    """Find a region whose change is enough for the model to say T, and measure whether that region matters."""
    sure, largest = options.fraction(confidence, "--confidence"), options.fraction(max_change, "--max-change")

    from pinprick.audit.alignment import reaching_run
    from pinprick.audit.explanation import explain_into, question
    from pinprick.audit.plan import named_methods
    from pinprick.cli.results import outcome
    from pinprick.cli.settings import with_settings
    from pinprick.methods.counterfactual import Counterfactual
    from pinprick.runs.conclusion import conclusion
    from pinprick.runs.regions import Relevance, read_relevance
    from pinprick.sources.masks import mask_for
    from pinprick.sources.opening import SourceOptions, open_data, open_model

    names = options.method_names(method or [Counterfactual.name])
    named = named_methods(
        [Counterfactual() if name.strip().lower() == Counterfactual.name else name for name in names], steps
    )
    methods = with_settings(list(named.values()), settings or [])
    # It is the model's own decision that is explained, right or wrong.
    sources = SourceOptions(limit=limit, classes=classes, prompt=prompt, mean=mean, std=std, size=size, device=device)
    loaded = open_model(model, sources, batch_size)
    feed = open_data(data, loaded, reaching_run(out.expanduser(), sources), labelled=False)
    allowed = mask_for(feed, mask)
    posed = [question(each, None, confidence=sure, max_change=largest, mask=allowed, seed=seed) for each in methods]
    run = explain_into(out, loaded, feed, target or ["best"], posed, limit)
    if rank_and_world_size()[0] != 0:
        return

    for line in [*conclusion(run, str(run.folder)), ""]:
        say(line)
    measured, several = read_relevance(run), len({attack.method for attack in run.attacks.values()}) > 1
    for record in run.records[:_MOST_LISTED]:
        if record.status == "success":
            by = f" ({run.attacks[record.method].method})" * several
            say(f"{record.image}: {outcome(run, record)}, confidence {percent(record.confidence)}{by}")
            say(f"  {measured.get((record.index, record.method), Relevance())}")
        elif record.target == record.label:
            say(f"{record.image}: the model already says {run.class_name(record.label)}")
        else:
            say(f"{record.image}: {outcome(run, record)} ({record.method})")
    for line in run.manifest.diagnostics:
        say(f"Note: {line}")
    say(f"Report: {run.folder / REPORT}")
