"""What each part of `auto` is worth: the mean size with that part switched off."""

from dataclasses import replace

import common
from common import print_row

import pinprick

WITHOUT = {
    "nothing": {},
    "probes": {"probes": False},
    "the memory of gains": {"idle_rate": 1.0, "evidence_decay": 0.0},
    "moving values": {"value_rate": 0.0},
    "the anchor": {"anchor": 0.0},
    "noise": {"noise": 0.0},
    "further starts": {"restart_share": 0.0},
    "exchanges": {"exchange_share": 0.0},
    "corrections of nearby pixels": {"correction_radius": 0.01},
}


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--without", nargs="+", choices=WITHOUT, default=list(WITHOUT))
    parser.add_argument("--structure", default="element", choices=["element", "pixel"])
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)
    attacker, options = pinprick.Attacker(model), {"structure": arguments.structure, "steps": arguments.steps}
    print_row("Without", "Successes", f"Mean {arguments.structure}s", header=True)
    for part in arguments.without:
        method = type("Ablated", (pinprick.Auto,), {"recipe": replace(pinprick.Auto.recipe, **WITHOUT[part])})()
        figures = common.measured(arguments, f"without {part} {options}", attacker, images, labels, method, **options)
        print_row(part, f"{figures['successes']}/{figures['images']}", figures[f"{arguments.structure}s"])


if __name__ == "__main__":
    main()
