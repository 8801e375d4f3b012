"""`auto` against σ-zero, ATOS and Sparse-PGD: mean sizes, ours over theirs, and successes within a budget."""

from functools import partial
from pathlib import Path

import common
import peers
from common import print_row

import pinprick

PARTS = ("elements-100", "elements-1000", "atos", "budgets")
AGAINST_ATOS = [
    ("atos", "pixel", None), ("atos", "pixel", "worst"), ("atos-linf", "pixel", None), ("atos-linf", "region", None),
    ("atos", "region", None), ("atos", "region", "worst"),
]  # fmt: skip


def compare(case, size, ours, theirs):
    print_row(case, size, f"{ours['successes']}/{ours['images']}", ours[size], theirs[size], ours[size] / theirs[size])


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--baselines", type=Path, help="ATOS's figures from its authors' code; otherwise ours runs")
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)
    attacker, baselines = pinprick.Attacker(model), common.baselines(arguments)

    def measured(name, **options):
        return common.measured(arguments, name, attacker, images, labels, **options)

    print_row("Case", "Size", "Successes", "auto", "Peer", "Ratio", header=True)
    for steps in (100, 1000):
        if f"elements-{steps}" in arguments.parts:
            peer = partial(peers.adv_lib_sigma_zero, model, images, labels, steps)
            theirs = common.stored(arguments, f"sigma-zero {steps}", lambda peer=peer: common.figures(peer()))
            ours = measured(f"auto element {steps}", structure="element", steps=steps)
            compare(f"σ-zero, {steps} steps each", "elements", ours, theirs)
            if steps == 100:
                compare("our element attack, 100 steps each", "pixels", measured("auto pixel 100", steps=100), ours)
    for method, structure, target in AGAINST_ATOS if "atos" in arguments.parts else []:
        name = f"{method} {structure} {target or 'untargeted'}"
        case = {"structure": structure, "target": target, "max_change": 15 / 255 if method == "atos-linf" else None}
        theirs = baselines.get(name) or measured(name, method=method, **case)
        ours = measured(f"auto against {name}", steps=200, **case)
        for size in ("pixels", "windows", "clusters") if structure == "region" else ("pixels",):
            compare(name, size, ours, theirs)
    for budget in (1, 3, 5) if "budgets" in arguments.parts else []:
        ours = measured(f"auto within {budget}", budget=budget, steps=200)
        theirs = measured(f"spgd within {budget}", method="spgd", budget=budget, steps=200)
        print_row(
            f"Sparse-PGD, budget {budget}, 200 steps each", "successes", "", ours["successes"], theirs["successes"], ""
        )


if __name__ == "__main__":
    main()
