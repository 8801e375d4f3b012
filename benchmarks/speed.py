"""Pinprick against the fastest installable peer: in turn, in one run, with the same model, images and threads."""

import math
import platform
import statistics
from functools import partial

import common
import peers
import torch
from common import print_row

import pinprick

LADDER = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640, 1000)
STEPPERS = {"atos": None, "atos region": "region", "auto": None, "sigma-zero": None}
ROWS = ("auto", "ead", "jsma", "sparsefool", "step")


def spread(ratios):
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"


def quality(result):
    return f"{int(result.success.sum())}/{len(result)}, {common.figures(result)['elements']:.2f}"


def race(name, ours, theirs, attacker, repeats):
    """`ours` takes an attacker: a new one pays for probing, the choice of form and graphs, a used one does not."""
    first, later = [], []
    ours(attacker())
    for _ in range(repeats):
        peer, used = theirs(), attacker()
        first.append(peer.seconds / ours(used).seconds)
        result = ours(used)
        later.append(peer.seconds / result.seconds)
    print_row(name, spread(later), spread(first), quality(result), quality(peer), f"{result.form}, {result.loop}")


def auto_row(model, images, labels, attacker, repeats):
    theirs = partial(peers.adv_lib_sigma_zero, model, images, labels)
    earlier = [theirs()]
    goal = common.figures(earlier[0])["elements"]
    for steps in LADDER:
        result = attacker().attack(images, labels, structure="element", steps=steps)  # New, as in the race.
        if result.success.all() and common.figures(result)["elements"] <= goal:
            break
    race(
        f"auto, {steps} steps, against σ-zero's 1,000",
        lambda one: one.attack(images, labels, structure="element", steps=steps),
        lambda: earlier.pop() if earlier else theirs(),
        attacker,
        repeats,
    )


def plain_passes(model, images, count):
    """The floor: fp32, eager, frozen weights, and the gradient for the images alone."""
    for _ in range(count):
        given = images.clone().requires_grad_()
        torch.autograd.grad(model(given)[:, 0].sum(), given)


def plain_forwards(model, images, count):
    with torch.no_grad():
        for _ in range(count):
            model(images.clone())


def step_rows(model, images, labels, attacker, arguments):
    """The plain time of an attack's passes over its whole time, in which checks and the verdict count as well."""
    print()
    print_row("A step against a plain pass, by batch", *STEPPERS, "Form", header=True)
    for batch in arguments.batches or ([1, 32, 256] if images.is_cuda or images.shape[-1] < 100 else [1, 4]):
        rows = torch.arange(batch) % len(images)
        steps, used, cells = arguments.steps if images.is_cuda else min(arguments.steps, 6400 // batch), attacker(), []
        passes = max(3, steps // 8)
        used.attack(images[rows], labels[rows], "atos", steps=math.ceil(800 / batch))  # Enough to choose a form.
        for name, structure in STEPPERS.items():
            method = pinprick.Atos(retries=0) if name.startswith("atos") else name
            ours = partial(used.attack, images[rows], labels[rows], method, structure, "worst", steps=steps)
            if images.is_cuda:
                ours()  # Captures the graphs.
            plain_passes(model, images[rows], 2)
            ratios = []
            for _ in range(arguments.repeats):
                whole, forward = (
                    common.timed(partial(plain, model, images[rows], passes), images.device)[1] / passes
                    for plain in (plain_passes, plain_forwards)
                )
                result = ours()
                bare = whole * result.backwards + forward * (result.forwards - result.backwards)
                ratios.append(bare.mean().item() / result.seconds)
            cells.append(spread(ratios))
        print_row(batch, *cells, f"{result.form}, {result.loop}")


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--batches", type=int, nargs="+", help="for the step rows; 1 32 256, or 1 4 for photos on a CPU"
    )
    parser.add_argument("--steps", type=int, default=200, help="for the step rows")
    parser.add_argument("--form", help="pin the form that Pinprick searches")
    arguments = parser.parse_args()
    model, images, labels = common.load(arguments)
    model.requires_grad_(False)
    attacker = partial(pinprick.Attacker, model, form=arguments.form)

    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{arguments.model}, {len(images)} images, torch {torch.__version__},", end=" ")
    print(torch.cuda.get_device_name() if images.is_cuda else cpu, end="\n\n")
    print_row("Work", "Speed-up", "On a first call", "Our successes, elements", "Theirs", "Form", header=True)
    if "auto" in arguments.rows:
        auto_row(model, images, labels, attacker, arguments.repeats)
    for name, pair in peers.SAME_SETTINGS.items():
        if name in arguments.rows:
            ours, theirs = partial(pair.ours, images=images, labels=labels), partial(pair.theirs, model, images, labels)
            race(f"{name} against {pair.library}", ours, theirs, attacker, arguments.repeats)
    if "step" in arguments.rows:
        step_rows(model, images, labels, attacker, arguments)


if __name__ == "__main__":
    main()
