"""How often `auto` misses a one-pixel or one-element attack that the exhaustive search shows to exist.

The element search costs 96 times the corner search, so it runs only on the images that one corner colour flips. That
choice does not depend on `auto`.
"""

import common
import torch

import pinprick

CHUNKS = {"pixel": 32, "element": 8}  # Images per stored measurement.


def flipped(arguments, model, images, labels, structure):
    """The images, with their labels, that the exhaustive search flips with one change."""
    searches, name = [{"structure": structure}], structure
    if structure == "element" and arguments.extremes:
        # The corners of a pixel of which one channel may change are that element's two extremes.
        searches, name = [{"mask": one[:, None, None]} for one in torch.eye(images.shape[1]).bool()], "extremes"
    found = []
    for number, rows in enumerate(torch.arange(len(images)).split(CHUNKS[structure])):

        def search(rows=rows):
            results = [pinprick.exhaustive(model, images[rows], labels[rows], **how) for how in searches]
            return torch.stack([result.success for result in results]).any(0).tolist()

        found += common.stored(arguments, f"exhaustive {name} {number}", search)
    rows = torch.tensor(found, dtype=torch.bool)
    return images[rows], labels[rows]


def main():
    parser = common.parser(__doc__, count=512)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 200, 1000], help="efforts of auto to try")
    parser.add_argument("--extremes", action="store_true", help="try only 0 and 255 in each element")
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)
    common.print_row("Unit", "Searched", "One suffices", "Steps", "auto finds one", "Missed", "Worst size", header=True)
    for structure in CHUNKS:
        searched = len(images)
        images, labels = flipped(arguments, model, images, labels, structure)
        for steps in arguments.steps if len(images) else []:
            result = pinprick.attack(model, images, labels, structure=structure, steps=steps)
            sizes = result.pixels if structure == "pixel" else result.elements
            hits = int((sizes == 1).sum())
            worst = int(sizes.max()) if result.success.all() else "no success"
            common.print_row(structure, searched, len(images), steps, hits, f"{1 - hits / len(images):.1%}", worst)


if __name__ == "__main__":
    main()
