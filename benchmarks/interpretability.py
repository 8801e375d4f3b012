"""The ATOS paper's figure 1: the interpretability score of the group-sparse methods, for the worst target."""

import common

import pinprick
from pinprick.analysis.saliency import interpretability_score, saliency_map

PERCENTILES = (50, 60, 70, 80, 90)
METHODS = ("atos-linf", "strattack", "homotopy", "fwnucl", "gse", "auto")


def main():
    parser = common.parser(__doc__, count=64)
    parser.add_argument("--method", action="append", choices=METHODS, help="repeat for several; all by default")
    parser.add_argument("--max-change", type=float, help="a limit for every method, such as 0.1")
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)

    def measure(method):
        result = pinprick.attack(model, images, labels, method, "region", "worst", arguments.max_change)
        figures = common.figures(result)
        for name, signed in (("zeroed", False), ("signed", True)):
            maps = saliency_map(model, images, labels, result.targets, signed=signed)
            scores = interpretability_score(result.adversarial - images, maps, PERCENTILES)[result.success.cpu()]
            figures[name] = scores.nanmean(0).tolist()
            figures[f"{name} error"] = 1.96 * float(scores.std(0).max()) / max(len(scores), 1) ** 0.5
        return figures

    columns = [f"P = {percentile}" for percentile in PERCENTILES]
    common.print_row("Method", "Successes", "Pixels", "ℓ∞", "Map", *columns, "±", header=True)
    for method in arguments.method or METHODS:
        found = common.stored(
            arguments, f"interpretability {method} {arguments.max_change}", lambda method=method: measure(method)
        )
        for name in ("zeroed", "signed"):
            sizes = f"{found['successes']}/{found['images']}", found["pixels"], found["linf"]
            common.print_row(method, *sizes, name, *found[name], found[f"{name} error"])


if __name__ == "__main__":
    main()
