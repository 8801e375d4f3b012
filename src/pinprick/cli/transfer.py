"""`pinprick transfer`."""

from pinprick.cli import options
from pinprick.cli.terminal import say


def transfer(
    run: options.RunFolder,
    model: options.Model,
    classes: options.Classes = None,
    prompt: options.Prompt = None,
    goal: options.Goal = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    transform: options.Transform = None,
    allow_chance: options.AllowChance = False,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
) -> None:
    """Count the saved attacks of a run that fool another model, among the images that it gets right."""
    from pinprick.audit.transfer import transfer

    found = transfer(
        run, model, batch_size=batch_size, classes=classes, mean=mean, std=std, size=size, transform=transform,
        device=device, allow_chance=allow_chance, prompt=prompt, goal=goal,
    )  # fmt: skip
    for sentence in found.sentences:
        say(sentence)
