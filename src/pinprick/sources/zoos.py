"""Pretrained models by name, each with the preprocessing and class names of its own configuration."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from pinprick.core.classifier import Model
from pinprick.core.threat import from_bytes
from pinprick.errors import InputError
from pinprick.sources.classes import imagenet
from pinprick.sources.hub_models import ZERO_SHOT_TYPES, Detector, Texts, ZeroShot, encoded
from pinprick.sources.preprocessing import Preprocessing, as_tensor
from pinprick.sources.processors import ModelInput, split_processor
from pinprick.sources.transforms import Transform

_CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_OTHER_MODELS = (
    "choose a model trained to classify images or detect objects, or CLIP or SigLIP. For another, load it in a "
    "function, as FILE.py:FUNCTION, and subclass pinprick.Goal."
)
_ENVIRONMENT = threading.Lock()


@dataclass(frozen=True)
class Parts:
    """A network as its publisher gives it, and what must surround it."""

    network: Model
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: list[str] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    model_input: ModelInput = field(default_factory=ModelInput)
    transform: Transform | None = None  # The user's own way from a photo to what the network takes.
    guide: Model | None = None  # A differentiable twin of a network that has no gradients. It takes the same input.
    remarks: tuple[str, ...] = ()  # What the user should know about how the model was loaded.
    texts: Texts | None = None  # What a zero-shot model chooses among.


@contextmanager
def weights_only() -> Iterator[None]:
    """Make `torch.load` build nothing but tensors, whatever its caller asks for.

    torchvision, RobustBench's standard models and older timm ask for full unpickling and offer no option against it.
    torch's own switch for that case is in the environment, and torch refuses it beside its opposite.
    """
    switches = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with _ENVIRONMENT:
        earlier = {name: os.environ[name] for name in switches if name in os.environ}
        os.environ.update(switches)
        try:
            yield
        finally:
            for name in switches:
                del os.environ[name]
            os.environ.update(earlier)


def from_timm(name: str) -> Parts:
    import timm
    from timm.data.config import resolve_model_data_config
    from timm.data.transforms_factory import create_transform

    network: Any = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        raise InputError(f"timm:{name} gives features, not class scores: choose a model with a classifier.")
    config = resolve_model_data_config(network)
    transform = create_transform(**config, normalize=False)
    channels, height, width = config["input_size"]
    how = f"timm's {config['interpolation']} resize and {config['crop_pct']:.1%} crop to {height}×{width}"
    preprocessing = Preprocessing((height, width), channels, lambda photo: from_bytes(transform(photo)), how)

    names = network.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(network.num_classes)]
    names = list(names or imagenet(network.num_classes).values()) or None
    return Parts(network, preprocessing, names, list(config["mean"]), list(config["std"]))


@contextmanager
def _only_errors_of_transformers() -> Iterator[None]:
    """It warns of unused weights and odd token ids in sound models. Missing weights are refused here anyway."""
    require("transformers", "hf")
    from transformers.utils import logging

    earlier = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(earlier)


@_only_errors_of_transformers()
def from_hugging_face(name: str, texts: Texts = Texts(), device: torch.device | str = "cpu") -> Parts:
    """A classifier, a detector, or a zero-shot model that chooses among `texts`."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config._attn_implementation = None  # A configuration may name a kernel on the hub here, which is remote code.
    saved_as = "".join(config.architectures or ())
    zero_shot = config.model_type in ZERO_SHOT_TYPES and "ForImageClassification" not in saved_as
    task = "ZeroShotImageClassification" if zero_shot else "ImageClassification"
    task = "ObjectDetection" if "ForObjectDetection" in saved_as else task
    loader = getattr(transformers, f"AutoModelFor{task}")
    texts = texts.checked(f"hf:{name}") if zero_shot else texts
    try:
        network, loading = loader.from_pretrained(
            name, config=config, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except ValueError as error:
        if "Unrecognized configuration" not in str(error):
            raise
        raise InputError(f"hf:{name} is a {saved_as or config.model_type}: {_OTHER_MODELS}") from None
    if untrained := [key for key in loading["missing_keys"] if not key.endswith("num_batches_tracked")]:
        raise InputError(f"hf:{name} has no weights for {min(untrained)}: {_OTHER_MODELS}")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # The configuration of a timm model states its channels in timm's own way.
    timm_size = getattr(config, "pretrained_cfg", {}).get("input_size", [3])
    preprocessing, mean, std, model_input = split_processor(processor, getattr(config, "num_channels", timm_size[0]))
    if zero_shot:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        network = ZeroShot(network, encoded(network.to(device), tokenizer, texts.sentences))
        return Parts(network, preprocessing, list(texts.classes or ()), mean, std, model_input, texts=texts)
    network = Detector(network, processor) if task == "ObjectDetection" else network
    names = [config.id2label.get(index, f"class {index}") for index in range(config.num_labels)]
    return Parts(network, preprocessing, None if names[0] == "LABEL_0" else names, mean, std, model_input)


def from_torchvision(name: str) -> Parts:
    from torchvision import models, transforms

    architecture, _, version = name.partition(".")
    if architecture.lower() not in models.list_models(models):
        raise InputError(f"torchvision has no classifier {architecture!r}: use a name such as torchvision:resnet50.")
    weights = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    preset = weights.transforms()
    side = preset.crop_size[0]
    fit = transforms.Compose([transforms.Resize(preset.resize_size, preset.interpolation), transforms.CenterCrop(side)])
    how = f"{preset.interpolation.value} resize to {preset.resize_size[0]} and centre crop to {side}×{side}"
    network = models.get_model(architecture, weights=weights)
    return Parts(
        network,
        Preprocessing((side, side), 3, lambda photo: as_tensor(fit(photo)), how),
        weights.meta["categories"],
        preset.mean,
        preset.std,
    )


def from_robustbench(name: str) -> Parts:
    """NAME, DATASET/NAME or DATASET/THREAT/NAME. RobustBench's models normalise for themselves."""
    require("robustbench", "robustbench")
    if "autoattack" not in sys.modules and find_spec("autoattack") is None:
        # RobustBench 1.1.1 imports `autoattack`, but installs it under this name.
        sys.modules["autoattack"] = import_module("pyautoattack")
    from robustbench.data import get_preprocessing
    from robustbench.model_zoo import model_dicts
    from robustbench.utils import load_model

    *scope, entry = name.split("/")
    places = [
        (dataset, threat)
        for dataset, threats in model_dicts.items()
        for threat, entries in threats.items()
        if entry in entries and {word.lower() for word in scope} <= {dataset.value, threat.value.lower()}
    ]
    if not places:
        raise InputError(f"RobustBench has no model {name!r}: use a name such as cifar10/Linf/Wong2020Fast.")
    dataset, threat = places[0]
    # ./models is where RobustBench itself keeps weights.
    cache = Path("models") if Path("models", dataset.value).is_dir() else Path(torch.hub.get_dir(), "robustbench")
    network = load_model(entry, model_dir=cache, dataset=dataset, threat_model=threat)
    if dataset.value != "imagenet":
        return Parts(network, Preprocessing.cropping((32, 32), 3), _CIFAR10 if dataset.value == "cifar10" else None)
    transform = get_preprocessing(dataset, threat, entry, None)
    height, width = transform(Image.new("RGB", (640, 480))).shape[1:]
    how = f"RobustBench's resize and crop to {height}×{width}"
    fit = Preprocessing((height, width), 3, transform, how)
    return Parts(network, fit, list(imagenet().values()))


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"This model needs the {package} package: in Pinprick's folder, pip install '.[{extra}]'.")


ZOOS: dict[str, Callable[[str], Parts]] = {
    "timm": from_timm,
    "hf": from_hugging_face,
    "torchvision": from_torchvision,
    "robustbench": from_robustbench,
}
