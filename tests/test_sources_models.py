"""Every form of MODEL gives what its own library gives on the same photo."""

import json
import sys
from enum import Enum
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import write_model
from PIL import Image
from safetensors.torch import save_file

import pinprick
from pinprick import InputError
from pinprick.sources.models import load_model

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(15, 20, 3), dtype=np.uint8)).resize((500, 375))


def answer(model, photo=PHOTO):
    output = model.network(torch.from_numpy(model.preprocessing.apply(photo))[None] / 255)
    return getattr(output, "logits", output)


def test_timm(tmp_path):
    import timm

    net = timm.create_model("test_resnet", num_classes=3).eval()
    config = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.1, 0.2, 0.3]}
    config |= {"std": [0.3, 0.2, 0.1], "num_classes": 3}
    card = {"architecture": "test_resnet", "num_classes": 3, "label_names": list("abc"), "pretrained_cfg": config}
    (tmp_path / "config.json").write_text(json.dumps(card))
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    model = load_model(f"timm:local-dir:{tmp_path}")
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    assert torch.allclose(answer(model), net(transform(PHOTO)[None]), atol=1e-5)
    assert model.class_names == list("abc")

    saved = model.preprocessing.apply(PHOTO)
    assert np.array_equal(model.preprocessing.apply(Image.fromarray(saved.transpose(1, 2, 0))), saved)


@pytest.fixture
def hub_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label={0: "cat", 1: "dog"}, initializer_range=0.5, **sizes)
    net = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3], image_std=[0.3, 0.2, 0.1])
    net.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    return tmp_path, net, processor


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_hugging_face_whatever_kernel_its_configuration_names(hub_folder):
    folder, net, processor = hub_folder
    edit_config(folder, attn_implementation=f"{folder}/kernel", _attn_implementation_internal=f"{folder}/kernel")
    model = load_model(f"hf:{folder}")
    assert torch.allclose(answer(model), net(**processor(PHOTO, return_tensors="pt")).logits, atol=1e-4)
    assert model.class_names == ["cat", "dog"]


def test_hugging_face_code_is_not_run(hub_folder):
    folder, _, _ = hub_folder
    (folder / "custom.py").write_text(f"open({str(folder / 'mark')!r}, 'w')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(InputError, match="custom code"):
        load_model(f"hf:{folder}")
    assert not (folder / "mark").exists()


def test_hugging_face_pickles_and_missing_classifiers_are_refused(hub_folder):
    folder, net, _ = hub_folder
    net.vit.save_pretrained(folder)
    with pytest.raises(InputError, match="no weights for classifier"):
        load_model(f"hf:{folder}")
    (folder / "model.safetensors").unlink()
    torch.save(net.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_model(f"hf:{folder}")


def test_torchvision_from_its_cache(tmp_path, monkeypatch):
    from torchvision import models

    net, weights = models.squeezenet1_1().eval(), models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(net.state_dict(), tmp_path / "hub" / "checkpoints" / weights.url.rsplit("/")[-1])
    model = load_model("torchvision:squeezenet1_1")
    assert torch.allclose(answer(model), net(weights.transforms()(PHOTO)[None]), atol=1e-5)
    assert model.class_names[281] == "tabby"


def test_robustbench_finds_a_name_among_its_data_sets(monkeypatch, net):
    """RobustBench pins an old timm, so its three entry points stand in for it."""
    data, threat = Enum("Data", {"ten": "cifar10", "hundred": "cifar100"}), Enum("Threat", {"Linf": "Linf"})
    asked = []
    package = SimpleNamespace(
        __spec__=ModuleSpec("robustbench", None),
        model_dicts={each: {threat.Linf: {"Net": None}} for each in data},
        load_model=lambda name, model_dir, dataset, threat_model: asked.append(dataset) or net,
        get_preprocessing=None,
    )
    for name in ("autoattack", "robustbench", "robustbench.data", "robustbench.model_zoo", "robustbench.utils"):
        monkeypatch.setitem(sys.modules, name, package)
    assert load_model("robustbench:Net").class_names[3] == "cat"
    assert load_model("robustbench:CIFAR100/linf/Net").preprocessing.size == (32, 32)
    assert asked == [data.ten, data.hundred]
    with pytest.raises(InputError, match="no model 'imagenet/Net'"):
        load_model("robustbench:imagenet/Net")


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("batch", min=3, max=4)},)], ids=["fixed", "bounded"])
def test_an_exported_program_takes_any_batch(tmp_path, net, batch, dynamic):
    images, labels = batch
    torch.export.save(torch.export.export(net, (images[:3].clone(),), dynamic_shapes=dynamic), tmp_path / "net.pt2")
    model = load_model(str(tmp_path / "net.pt2"))
    assert model.preprocessing.size == (12, 12)
    for count in (1, 5, 8):
        assert torch.allclose(model.network(images[:count]), net(images[:count]), atol=1e-5)
    result = pinprick.attack(model.network, images, labels, steps=20)
    assert (net(result.adversarial).argmax(1) != labels).all()


@pytest.mark.parametrize("body", ["return net", "return lambda images: net(images)"])
def test_mean_and_std_go_inside_a_model_from_a_file(tmp_path, net, batch, body):
    model = load_model(write_model(tmp_path, net, body), mean="[0.1, 0.2, 0.3]", std="1/4")
    expected = net((batch[0] - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) * 4)
    assert torch.allclose(model.network(batch[0]), expected, atol=1e-4)


def test_a_model_from_a_file_describes_itself(tmp_path, net):
    model = load_model(write_model(tmp_path, net, "net.class_names, net.input_size = 'wxyz', (3, 12, 12); return net"))
    assert (model.class_names, answer(model).shape) == (list("wxyz"), (1, 4))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("resnet18", {}, "use timm:NAME"),
        ("weights.pth", {}, "Weights alone are no model"),
        ("timm:no_such_net", {}, "does not load.*no_such_net"),
        ("torchvision:no_such_net", {}, "no classifier"),
        ("absent.py:load", {}, "does not exist"),
        ("model.py", {}, "model.py:load"),
        ("model.py:build", {}, r"no function 'build'.*\['load'\]"),
        ("model.py:load", {"mean": "0.5"}, "go together"),
        ("model.py:load", {"mean": "0.5", "std": "0"}, "above 0"),
        ("model.py:load", {"size": 100_000}, "limit of 4096"),
        ("model.py:load", {"device": "cuda:99"}, "--device cpu"),
    ],
)
def test_refusals_name_the_cause(tmp_path, monkeypatch, net, spec, options, message):
    write_model(tmp_path, net)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        load_model(spec, **options)
