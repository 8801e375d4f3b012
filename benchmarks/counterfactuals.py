"""Do a model's counterfactuals look like their target? Ask another model, which they were not made for."""

from pathlib import Path

import common
import torch

import pinprick
from pinprick.runs.summary import interval
from pinprick.sources.models import load_model


def share(holds):
    low, high = interval(int(holds.sum()), len(holds))
    return f"{holds.float().mean():.0%} ({low:.0%} to {high:.0%})"


def main():
    parser = common.parser(f"{__doc__} --model is that judge.", count=100)
    parser.add_argument("--explain", action="append", required=True, help="a MODEL to explain; repeat for several")
    parser.add_argument("--pictures", type=Path, help="a folder for a picture of each model's first counterfactuals")
    parser.add_argument("--classes", type=lambda names: names.split(","), help="class names for those, with commas")
    parser.add_argument("--size", type=float, default=6, help="the ℓ2 norm at which the changes are compared")
    arguments = parser.parse_args()
    judge, images, labels = common.load(arguments)
    answer = pinprick.Attacker(judge).logits
    before = answer(images).softmax(1)
    offsets = torch.randint(1, before.shape[1], labels.shape, generator=torch.Generator().manual_seed(0))
    targets = (labels + offsets.to(labels.device)) % before.shape[1]

    def measure(spec):
        found = pinprick.explain(load_model(spec, arguments.device).network, images, targets)
        if arguments.pictures:
            arguments.pictures.mkdir(parents=True, exist_ok=True)
            found.plot(8, arguments.classes).savefig(arguments.pictures / f"{spec.rsplit(':', 1)[-1]}.png", dpi=70)
        won, after = found.success, answer(found.adversarial).softmax(1)
        gain = (after - before).gather(1, targets[:, None])[won, 0]
        # A control: how often mere damage makes the judge say some other image's target.
        other = targets.roll(1)
        unrelated = won & (other != targets) & (other != labels)
        # Another: a robust model's changes are larger, so every change is also tried at one size.
        change = (found.adversarial - images) * (arguments.size / found.l2.clamp(min=1e-9)).view(-1, 1, 1, 1)
        scaled = answer((images + change).clamp(0, 1)).argmax(1)
        return common.figures(found) | {
            "asked": int((found.labels != targets).sum()),
            "says": share((after.argmax(1) == targets)[won]),
            "scaled": share((scaled == targets)[won]),
            "rises": share(gain > 0),
            "gain": float(gain.mean()),
            "control": share((after.argmax(1) == other)[unrelated]),
        }

    common.print_row(
        "Explained", "Found", "Pixels", "ℓ2", "Judge says T", f"The same, scaled to ℓ2 = {arguments.size:g}",
        "Its probability of T rises", "Mean rise", "Judge says an unrelated class", header=True,
    )  # fmt: skip
    for spec in arguments.explain:
        found = common.stored(arguments, f"counterfactuals {spec}", lambda spec=spec: measure(spec))
        cells = [found[key] for key in ("pixels", "l2", "says", "scaled", "rises", "gain", "control")]
        common.print_row(spec, f"{found['successes']}/{found['asked']}", *cells)


if __name__ == "__main__":
    main()
