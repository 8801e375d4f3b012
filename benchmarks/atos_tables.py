"""The ATOS paper's tables 2 to 5, with `auto` and the published figures beside each method.

Every method runs at its defaults. `--methods`, `--tables` and `--cases` pick a part, so that several processes can
fill one `--store`; a last run without them prints everything. Table 6 is ours: the methods that the paper leaves out.
"""

from dataclasses import dataclass
from functools import cache

import common

import pinprick
from pinprick.methods import METHODS

CASES = {"untargeted": None, "best": "best", "average": "random", "worst": "worst"}
PUBLISHED_CASES = ("untargeted", "worst")


@dataclass(frozen=True)
class Table:
    title: str
    sizes: tuple[str, ...]
    rows: tuple[str, ...]  # A method, and after a space a structure other than its own.
    limited: tuple[str, ...] = ()  # The methods that get a `max_change`; the others keep the change faint themselves.


TABLES = {
    2: Table("Sparse", ("pixels", "elements"), ("pgd0", "gsa", "atos element", "atos", "auto element", "auto")),
    3: Table("Sparse and faint", ("pixels", "linf"), ("pgd0", "gsa", "atos-linf", "auto"), ("pgd0", "gsa", "auto")),
    4: Table("Group-sparse", ("pixels", "windows"), ("fwnucl", "gse", "atos region", "auto region")),
    5: Table(
        "Group-sparse and faint",
        ("pixels", "windows", "linf"),
        ("strattack", "homotopy", "atos-linf region", "auto region"),
        ("homotopy", "auto"),
    ),
    6: Table(
        "Other methods",
        ("pixels", "elements"),
        ("spgd", "sigma-zero", "cw-l0", "greedyfool", "sparsefool", "jsma", "ead", "sparse-rs", "one-pixel"),
    ),
}

# `max_change` in grey levels, from the paper's ℓ∞ columns: for the untargeted and best cases, and for the other two.
LIMITS = {"cifar10": {3: (8, 13), 5: (8, 18)}, "vit": {3: (5, 10), 5: (7, 17)}}

# Untargeted and worst case: the success rate, then the table's sizes. None stands for an ℓ2,0 that repeats the pixels.
PUBLISHED = {
    "cifar10": {
        (2, "pgd0"): ((100, 7, 21), (100, 22, 65)),
        (2, "gsa"): ((100, 15, 21), (100, 38, 51)),
        (2, "atos element"): ((100, 10, 14), (100, 25, 35)),
        (2, "atos"): ((100, 6, 18), (100, 16, 47)),
        (3, "pgd0"): ((95.3, 113, 0.032), (100, 175, 0.051)),
        (3, "gsa"): ((100, 76, 0.031), (100, 133, 0.051)),
        (3, "atos-linf"): ((100, 48, 0.032), (100, 114, 0.049)),
        (4, "fwnucl"): ((78.9, 139, 404), (14.4, 182, 462)),
        (4, "gse"): ((98.6, 29, 150), (98.7, 75, 267)),
        (4, "atos region"): ((100, 15, 146), (100, 52, 259)),
        (5, "strattack"): ((100, 170, 477, 0.053), (100, 301, 602, 0.096)),
        (5, "homotopy"): ((63, 309, 374, 0.029), (51, 160, 483, 0.069)),
        (5, "atos-linf region"): ((100, 101, 329, 0.033), (100, 172, 470, 0.069)),
    },
    "vit": {
        (2, "pgd0"): ((100, 170, 509), (100, 2966, 8883)),
        (2, "gsa"): ((99.9, 142, 165), (100, 520, 631)),
        (2, "atos element"): ((100, 283, 371), (100, 705, 899)),
        (2, "atos"): ((100, 211, 605), (100, 501, 1475)),
        (3, "pgd0"): ((100, 1368, 0.02), (100, 16868, 0.039)),
        (3, "gsa"): ((99.9, 594, 0.02), (100, 1501, 0.039)),
        (3, "atos-linf"): ((100, 459, 0.021), (100, 1373, 0.04)),
        (4, "fwnucl"): ((86.1, 16734, 18956), (22.5, 16197, 17586)),
        (4, "gse"): ((100, 374, 1107), (99.7, 2325, 5113)),
        (4, "atos region"): ((100, 860, None), (100, 2644, None)),
        (5, "strattack"): ((100, 6111, 9581, 0.042), (100, 17672, 23967, 0.109)),
        (5, "atos-linf region"): ((100, 1249, 1715, 0.029), (100, 3829, 4835, 0.066)),
    },
}


def cell(rate, *sizes):
    texts = ["?" if size is None else f"{size:.3g}" if size < 100 else f"{size:.0f}" for size in sizes]
    return f"{rate:.3g}%" + (f": {', '.join(texts)}" if rate else "")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--paper", choices=PUBLISHED, default="cifar10", help="whose limits and figures to use")
    parser.add_argument("--tables", nargs="+", type=int, choices=TABLES, default=list(TABLES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--slow", nargs="+", choices=METHODS, default=[], help="methods that take fewer images")
    parser.add_argument("--slow-count", type=int, default=8, help="how many those take")
    parser.add_argument("--form", help="the form of the model to search; by default the quickest")
    arguments = parser.parse_args()

    @cache
    def subject():
        model, images, labels = common.load(arguments)
        return pinprick.Attacker(model, form=arguments.form), images, labels

    def measured(number, row, case):
        method, _, structure = row.partition(" ")
        limited = method in TABLES[number].limited
        limit = LIMITS[arguments.paper][number][case in ("average", "worst")] / 255 if limited else None
        count = arguments.slow_count if method in arguments.slow else arguments.count

        def measure():
            attacker, images, labels = subject()
            result = attacker.attack(images[:count], labels[:count], method, structure or None, CASES[case], limit)
            return common.figures(result)

        return common.stored(arguments, f"{arguments.paper} table {number} {row} {case} {count}", measure)

    for number in arguments.tables:
        table = TABLES[number]
        print(f"\nTable {number}. {table.title}. Each cell is the success rate: mean {', '.join(table.sizes)}.\n")
        papers = [case for case in arguments.cases if case in PUBLISHED_CASES and number != 6]
        titles = [title for case in arguments.cases for title in [case.capitalize()] + ["Paper"] * (case in papers)]
        common.print_row("Method", "Images", *titles, f"Passes, {arguments.cases[0]}", header=True)
        for row in table.rows:
            method, cells, measurements = row.split()[0], [], []
            if method not in arguments.methods:
                continue
            for case in arguments.cases:
                if CASES[case] and not METHODS[method].supports.targets:
                    cells.append("")
                else:
                    found = measured(number, row, case)
                    cells.append(cell(100 * found["successes"] / found["images"], *map(found.get, table.sizes)))
                    measurements.append(found)
                if case in papers:
                    published = PUBLISHED[arguments.paper].get((number, row))
                    cells.append(cell(*published[PUBLISHED_CASES.index(case)]) if published else "")
            if measurements:
                first = measurements[0]
                passes = f"{first['forwards']:.0f}, {first['backwards']:.0f}"
                common.print_row(f"`{method}`" + row[len(method) :], first["images"], *cells, passes)


if __name__ == "__main__":
    main()
