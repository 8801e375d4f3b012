"""Models that come as code: a function in a .py file, an exported program, or TorchScript."""

import sys
import warnings
import zipfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from pinprick.core.classifier import Model
from pinprick.core.outputs import tensor_in
from pinprick.errors import InputError
from pinprick.sources.preprocessing import Preprocessing
from pinprick.sources.transforms import Transform
from pinprick.sources.zoos import Parts
from pinprick.text.words import one_line

WEIGHTS_ALONE = "Weights alone are no model: write a function in FILE.py that loads them."


def from_python(file: Path, function: str) -> Parts:
    build = _named_in(file, function)
    model = build if isinstance(build, nn.Module) else build()
    if not callable(model):
        raise InputError(f"{function}() in {file} returns a {type(model).__name__}: it must return the model.")
    return described(model)


def transform_from(spec: str) -> Transform:
    """The transform that FILE.py:NAME names."""
    file, _, name = spec.strip().rpartition(":")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise InputError(f"--transform is {spec!r}: give FILE.py:NAME, with a file that exists.")
    try:
        with redirect_stdout(sys.stderr):
            return _named_in(path, name)
    except (Exception, SystemExit) as error:
        raise InputError(f"--transform {spec} does not load: {one_line(error)}") from error


def module_in(file: Path) -> ModuleType:
    """Run the file, as a module."""
    module = ModuleType(f"pinprick_model_{file.stem}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))  # As when the file is run as a script: it may import its neighbours.
    # From the source, not from cached bytecode, which outlives an edit made within the same second.
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def _named_in(file: Path, function: str) -> Callable[..., Any]:
    module = module_in(file)
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    found: Callable[..., Any] | None = getattr(module, function, None)
    if not callable(found):
        raise InputError(f"{file} has no function {function!r}: write FILE.py:FUNCTION with one of {own}.")
    return found


def described(model: Model) -> Parts:
    """A model may describe itself with the attributes `class_names`, and `input_size` or `transform`."""
    names, size = getattr(model, "class_names", None), getattr(model, "input_size", None)
    preprocessing = getattr(model, "preprocessing", None)
    transform = None
    if not isinstance(preprocessing, Preprocessing):  # A hardened model has its source's.
        transform = found if callable(found := getattr(model, "transform", None)) else None
        preprocessing = preprocessing_for(size if isinstance(size, tuple | list) and len(size) == 3 else (None,) * 3)
    return Parts(
        model,
        preprocessing,
        None if names is None else [str(names[index]) for index in range(len(names))],
        transform=transform,
    )


def from_exported(file: Path, device: torch.device) -> Parts:
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(file), device)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise InputError(f"{file} must take one tensor of shape (N, C, H, W): export it again with such an example.")
    batch, *shape = inputs[0].shape
    if isinstance(batch, int):
        least, most = batch, batch
    else:
        allowed = program.range_constraints[batch.node.expr]
        least, most = int(allowed.lower), int(min(allowed.upper, sys.maxsize))
    return Parts(AnyBatch(program.module(), least, most), preprocessing_for(shape))


def from_torchscript(file: Path, device: torch.device) -> Parts:
    # torch.save writes the same kind of archive under the same suffix, but without the constants of a program.
    if not (
        zipfile.is_zipfile(file) and any(each.endswith("/constants.pkl") for each in zipfile.ZipFile(file).namelist())
    ):
        raise InputError(f"{file.name} is not TorchScript. {WEIGHTS_ALONE}")
    with warnings.catch_warnings(
        action="ignore"
    ):  # torch deprecates the format, which is no news to one who audits it.
        return described(torch.jit.load(file, map_location=device))


class AnyBatch(nn.Module):
    """Splits and pads batches to the sizes for which a program was exported."""

    def __init__(self, program: nn.Module, least: int, most: int) -> None:
        super().__init__()
        self.program, self.least, self.most = program, least, most

    def forward(self, images: Tensor) -> Tensor:
        scores = []
        for part in images.split(min(self.most, len(images))):
            padding = part[:1].detach().expand(max(self.least - len(part), 0), -1, -1, -1)
            padded = torch.cat([part, padding]).contiguous()
            scores.append(tensor_in(self.program(padded), len(padded))[: len(part)])
        return torch.cat(scores)


def preprocessing_for(shape: Any) -> Preprocessing:
    """For a model that takes (C, H, W) images. A side that is no number is left open."""
    channels, height, width = (side if isinstance(side, int) else None for side in shape)
    return Preprocessing.cropping((height, width), channels) if height and width else Preprocessing(channels=channels)
