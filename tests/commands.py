"""Runs the command in this process, and writes the files that it is given."""

import csv
import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from pinprick.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def pinprick_command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Outcome(stop.value.code, out.getvalue(), err.getvalue())


def write_model(folder, net, body="return net", name="model"):
    """A FILE.py whose function `load` ends in `body`, with the small network as `net`. Returns the MODEL."""
    from helpers import __file__ as helpers

    save_file(net.state_dict(), folder / f"{name}.safetensors")
    (folder / f"{name}.py").write_text(
        "import runpy, torch\nfrom pathlib import Path\nfrom safetensors.torch import load_file\n\n"
        f"def load():\n    net = runpy.run_path({helpers!r})['build_net']().eval()\n"
        f"    net.load_state_dict(load_file(Path(__file__).with_suffix('.safetensors')))\n    {body}\n"
    )
    return f"{folder / name}.py:load"


def as_bytes(images):
    return (images * 255).round().byte().numpy()


def write_folders(root, images, folders):
    """Image i as FOLDER/i.png."""
    for at, (image, folder) in enumerate(zip(as_bytes(images), np.asarray(folders).astype(str), strict=True)):
        (root / folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(root / folder / f"{at}.png")
    return root


def read_rows(run):
    with (run / "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_png(path):
    return torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1) / 255
