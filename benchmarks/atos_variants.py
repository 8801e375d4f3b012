"""The variants of ATOS with their defaults, beside the authors' code if its figures are given."""

from pathlib import Path

import common
from common import print_row

import pinprick

VARIANTS = [
    ("atos", "element", None), ("atos", "pixel", None), ("atos", "pixel", "worst"),
    ("atos", "region", None), ("atos", "region", "worst"),
    ("atos-linf", "element", None), ("atos-linf", "pixel", None), ("atos-linf", "region", None),
]  # fmt: skip


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--baselines", type=Path, help="JSON: {model function: {variant: {size: mean}}}")
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)
    attacker, baselines = pinprick.Attacker(model), common.baselines(arguments)
    print_row("Variant", "Successes", "Elements", "Pixels", "Windows", "Clusters", "ℓ∞", "Steps", header=True)
    for method, structure, target in VARIANTS:
        name = f"{method} {structure} {target or 'untargeted'}"
        ours = common.measured(arguments, name, attacker, images, labels, method, structure, target)
        theirs = baselines.get(name, {})
        sizes = [
            f"{ours[size]:.3g}" + (f" ({theirs[size]:.3g})" if size in theirs else "")
            for size in ("elements", "pixels", "windows", "clusters", "linf")
        ]
        print_row(name, f"{ours['successes']}/{ours['images']}", *sizes, round(ours["backwards"]))


if __name__ == "__main__":
    main()
