"""How much `auto` and its peers achieve on the first images of a data set, at each level of access to the model."""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
from common import print_row
from PIL import Image
from torchvision import transforms

import pinprick
from pinprick.sources.models import load_model

CROP = transforms.Compose(
    [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224), transforms.PILToTensor()]
)


class Restricted(torch.nn.Module):
    """A model that shows only its scores or its class. It is run channels-last, which is quicker on a CPU."""

    def __init__(self, model, access):
        super().__init__()
        self.model, self.access = model.to(memory_format=torch.channels_last), access

    def forward(self, images):
        with torch.no_grad():
            logits = self.model(images.contiguous(memory_format=torch.channels_last))
        return logits.argmax(1) if self.access == "labels" else logits


def first_images(path, count):
    """Images and labels from an .npz. Photos in class folders are cropped, and take the model's own predictions."""
    if path.is_dir():
        return torch.stack([CROP(Image.open(file).convert("RGB")) for file in sorted(path.glob("*/*"))[:count]]), None
    data = np.load(path)
    return torch.tensor(data["images"][:count]).permute(0, 3, 1, 2), torch.tensor(data["labels"][:count]).long()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a MODEL, as `pinprick attack` takes it")
    parser.add_argument("data", type=Path, help="an .npz of images and labels, or ImageNet folders")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--access", choices=["gradients", "scores", "labels"], default="gradients")
    parser.add_argument("--methods", nargs="+", default=["auto"])
    for name in ("budgets", "steps", "queries"):
        parser.add_argument(f"--{name}", type=int, nargs="+", default=[None])
    for name in ("mean", "std"):
        parser.add_argument(f"--{name}", type=float)
    for name in ("target", "guide", "device"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--nested", action="store_true", help="attack only the images that the row above has fooled")
    parser.add_argument("--sizes", action="store_true", help="also print each image's size")
    arguments = parser.parse_args()

    loaded = load_model(arguments.model, arguments.device, arguments.mean, arguments.std)
    model = loaded.network if arguments.access == "gradients" else Restricted(loaded.network, arguments.access)
    guide = loaded.guide if arguments.guide is None else load_model(arguments.guide, arguments.device).network
    images, labels = first_images(arguments.data, arguments.count)
    skipped = 0
    print_row("Method", "Budget", "Steps", "Queries", "Left", "Mean", "Median", "Passes", "Seconds", header=True)
    for case in itertools.product(arguments.methods, arguments.budgets, arguments.steps, arguments.queries):
        options = dict(zip(("method", "budget", "steps", "queries"), case, strict=True))
        result = pinprick.attack(model, images, labels, target=arguments.target, guide=guide, **options)
        attacked = torch.tensor([status != "misclassified" for status in result.status])
        sizes = result.pixels.float().masked_fill(~result.success, torch.inf)[attacked]
        passes = (result.forwards + result.backwards)[attacked].float().mean()
        figures = sizes[sizes.isfinite()].mean(), np.median(sizes), passes, result.seconds
        left = f"{skipped + int(sizes.isinf().sum())} of {skipped + len(sizes)}"
        if arguments.nested:
            skipped += int(sizes.isinf().sum())
            images, labels = images[result.success], result.labels[result.success]
        print_row(*(each or "-" for each in case), left, *map(float, figures), *[sizes.tolist()] * arguments.sizes)


if __name__ == "__main__":
    main()
