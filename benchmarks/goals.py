"""Attack photos on a detector or a zero-shot model: `auto` against two rivals, and the cost of a step.

    python benchmarks/goals.py hf:facebook/detr-resnet-50 PHOTOS --count 6
    python benchmarks/goals.py hf:google/siglip-base-patch16-224 PHOTOS --count 32
    python benchmarks/goals.py hf:facebook/detr-resnet-50 PHOTOS --count 1 --cost --steps 20

The model's own answers stand in for labels, and a zero-shot model chooses among the photos' folders, which are
WordNet ids. A detector gets only photos of the commonest size, which can share a batch. The rivals get as many steps as
`auto` may take, or as it took if that is more.
"""

import argparse
import resource
import sys
import time
import timeit
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from common import print_row
from PIL import Image

from pinprick import Attacker, Auto
from pinprick.core.codec import as_photo
from pinprick.driver.options import Options, method_with
from pinprick.driver.photos import PhotoAttacker
from pinprick.sources.hub_models import Texts
from pinprick.sources.models import load_model


def photos_for(model, folder, count):
    """The first photos of the commonest size that leave something to attack."""
    sizes = {path: Image.open(path).size for path in sorted(Path(folder).rglob("*.JPEG"))}
    usual, photos = Counter(sizes.values()).most_common(1)[0][0], []
    any_size = model.preprocessing.size[0] == model.preprocessing.size[1]
    for path in (path for path in sizes if any_size or sizes[path] == usual):
        photo = model.preprocessing.photo(path)
        if len(photos) < count and attacked(model, [photo], "auto", None, budget=0).status != ["misclassified"]:
            photos.append(photo)
    return photos


def attacked(model, photos, method, steps, **options):
    files = PhotoAttacker(Attacker(model.probed), model.pipeline("file"), None, model.device)
    options = Options(method=method_with(method, steps), **options)
    ((_, result, _),) = files.run(photos, None, options, list(range(len(photos))))
    return result


def compare(model, photos, steps=None):
    print_row("Method", "Fooled", "Mean pixels", "Median", "Forwards", "Backwards", "Seconds", "Each", header=True)
    for method in ("auto", "sigma-zero", "spgd"):
        result = attacked(model, photos, method, steps)
        sizes = result.pixels[result.success.cpu()].float()
        forwards, backwards = result.forwards.float().mean().item(), result.backwards.float().mean().item()
        print_row(
            f"{method} ({result.form}, {result.loop})", f"{len(sizes)} of {len(photos)}", sizes.mean().item(),
            sizes.nanmedian().item(), forwards, backwards, result.seconds, result.pixels.tolist(),
        )  # fmt: skip
        for remark in (*result.diagnostics, *filter(None, result.notes)):
            print(remark, file=sys.stderr)
        if method == "auto":
            steps = max(steps or Auto.usual_steps, round((forwards + backwards) / 2))


def cost(model, photos, steps):
    """The processor time of a whole attack, over that of as many bare passes of the model."""
    network, shown = model.network.requires_grad_(False), []
    images = torch.stack([model.pipeline("file")(as_photo(photo)) for photo in photos])

    def own_pass(backward):
        output = network(images.clone().requires_grad_(backward))
        return getattr(output, "logits", output).sum().backward() if backward else None

    def seconds(backward):
        return min(timeit.repeat(lambda: own_pass(backward), timer=time.process_time, repeat=3, number=1)) / len(images)

    forward, both = seconds(False), seconds(True)
    # A quicker form copies the model, so the passes are counted from before one is made.
    network.register_forward_pre_hook(lambda module, inputs: shown.append(len(inputs[0])))
    model = replace(model)
    attacked(model, photos, "auto", None, budget=0)  # The model is prepared once, whatever the length of a run.
    shown.clear()
    start = time.process_time()
    # Changes of a few grey levels are never found at once, so the search takes all of its steps.
    result = attacked(model, photos, "auto", steps, max_change=16 / 255)
    spent, backwards = time.process_time() - start, int(result.backwards.sum())
    ratio = spent / (sum(shown) * forward + backwards * (both - forward))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print_row("Own pass (s)", "Forwards", "Backwards", "Cost over the model's own", "Peak memory (GB)", header=True)
    print_row(both, sum(shown), backwards, ratio, peak)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos")
    parser.add_argument("--count", type=int, default=6)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--cost", action="store_true", help="measure the cost of a step on the CPU")
    arguments = parser.parse_args()
    classes = sorted(folder.name for folder in Path(arguments.photos).iterdir() if folder.is_dir())
    model = load_model(arguments.model, "cpu" if arguments.cost else None, texts=Texts(classes))
    (cost if arguments.cost else compare)(model, photos_for(model, arguments.photos, arguments.count), arguments.steps)


if __name__ == "__main__":
    main()
