"""A success holds on what the model returns, for one image alone, and the model is left as it was."""

import copy
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from commands import pinprick_command, write_model
from helpers import assert_true_result, build_net, linear_case, shapes
from torch import nn
from torch.utils.checkpoint import checkpoint

import pinprick
from pinprick.core.ledger import Ledger
from pinprick.methods.auto import descent


def attack(model, images, labels=None, **options):
    return pinprick.attack(model, images, labels, **{"steps": 60} | options)


def alone(model):
    """The model on one image at a time, and each time from a fresh copy."""
    return lambda images: torch.cat([copy.deepcopy(model)(image[None]) for image in images])


def members(net, x):
    """Three views of an image, which agree on clean ones and are fooled by different changes."""
    return [20 * net(x), 20 * net(x.flip(1)), 20 * net(x.roll(1, 1))]


ENSEMBLES = {
    "two": lambda zs: (zs[0].softmax(1) + zs[1].softmax(1)) / 2,
    "three": lambda zs: sum(z.softmax(1) for z in zs) / 3,
    "stacked": lambda zs: torch.stack(zs).softmax(-1).mean(0),
    "stacked within": lambda zs: torch.stack(zs, 1).softmax(-1).mean(1),
    "one batch": lambda zs: torch.cat(zs).softmax(1).view(3, -1, 4).mean(0),
    "backup": lambda zs: torch.where((p := zs[0].softmax(1)).amax(1, True) > 0.7, p, zs[1].softmax(1)),
}


@pytest.mark.parametrize("kind", ENSEMBLES)
def test_an_ensemble_of_probabilities_is_judged_by_its_output_and_attacked_well(net, batch, kind):
    def model(x):
        return ENSEMBLES[kind](members(net, x))

    result, on_logits = attack(model, *batch), attack(lambda x: sum(members(net, x)), *batch)
    assert result.success.all()
    assert_true_result(model, *batch, result)
    assert result.pixels.sum() <= 1.5 * on_logits.pixels.sum()
    assert torch.allclose(result.confidences, model(result.adversarial).amax(1), atol=1e-4)


def test_a_softmax_that_is_not_the_output_neither_proves_nor_verifies_anything(tmp_path):
    def model(x):
        def sure(lead):
            return torch.stack([lead, 0 * lead], 1).softmax(1)

        # The first member decides, and yields to the first pixel. The last one yields to the second pixel.
        return 0.8 * sure(30 - 100 * (x[:, 0, 0, 0] - 0.5)) + 0.2 * sure(30 - 100 * (x[:, 0, 0, 1] - 0.5))

    image, only = torch.full((1, 1, 1, 2), 128, dtype=torch.uint8), torch.tensor([True, False])
    assert pinprick.exhaustive(model, image, structure="element", mask=only, quiet=True).status == ["success"]
    assert pinprick.exhaustive(model, image, structure="element", mask=~only, quiet=True).status == ["failure"]
    assert not attack(model, image, mask=~only).success.any()


def multi_label(net):
    net.config = SimpleNamespace(problem_type="multi_label_classification", num_labels=4)
    return lambda x: net(x)


@pytest.mark.parametrize(
    ("wrap", "threshold"),
    [
        (lambda net: lambda x: torch.sigmoid(net(x) - 4), 0.5),
        (lambda net: lambda x: torch.sigmoid(100 * (net(x) - net(x).amax(1, True)) + 50), 0.5),
        (lambda net: lambda x: (net(x).sigmoid() + net(x.flip(1)).sigmoid()) / 2, 0.5),
        (lambda net: lambda x: nn.functional.logsigmoid(net(x)), math.log(0.5)),
        (lambda net: lambda x: 1 / (1 + np.exp(-net(x).detach().numpy().clip(-50, 50))), 0.5),
        (multi_label, 0),
    ],
)
def test_independent_scores_are_attacked_as_tags(net, batch, wrap, threshold):
    model, images = wrap(net), batch[0][:2]
    result = pinprick.attack(model, images, steps=100)
    before, after = (torch.as_tensor(model(each)) > threshold for each in (images, result.adversarial))
    assert result.goal == pinprick.Tags(0.5)
    assert result.success.all()
    assert (before != after).any(1).all()
    assert torch.equal(result.predictions, after)


@pytest.mark.parametrize(
    ("wrap", "returned"),
    [
        (lambda net: lambda x: nn.functional.normalize(net(x)), "embeddings"),
        (lambda net: lambda x: {"image_embeds": net(x)}, "image_embeds"),
        (lambda net: net[:3], r"shape \(1, 8, 12, 12\)"),
        (lambda net: lambda x: ["a caption"] * len(x), "str"),
        (lambda net: lambda x: (10 * net(x)).long(), "whole numbers"),
    ],
)
def test_an_output_that_is_no_decision_is_named_and_points_to_goal(net, batch, wrap, returned):
    with pytest.raises(pinprick.InputError, match=rf"{returned}.*pinprick\.Goal"):
        attack(wrap(net), batch[0])


def test_a_timm_model_is_refused_only_if_it_ends_in_embeddings():
    small = {"img_size": 32, "depth": 1}
    images, clip = torch.rand(1, 3, 32, 32), timm.create_model("vit_xsmall_patch16_clip_224", num_classes=512, **small)
    backbone = timm.create_model("test_resnet", num_classes=0)
    for model in (clip, backbone):
        with pytest.raises(pinprick.InputError, match="no classifier"):
            attack(model, images)
    tuned = timm.create_model("vit_xsmall_patch16_clip_224", num_classes=10, **small)
    for model in (tuned, nn.Sequential(clip, nn.Linear(512, 512)), nn.Sequential(backbone, nn.LazyLinear(3))):
        assert attack(model, images, budget=0).status == ["failure"]


def test_cosine_similarities_are_classes(net, batch):
    assert attack(lambda x: 0.25 + 0.1 * torch.tanh(net(x) / 10), *batch).success.all()


def without_statistics(net):
    net[1].track_running_stats, net[1].running_mean, net[1].running_var = False, None, None
    return net


def exported_in_training(net):
    net[7].p = 0
    return torch.export.export(net.train(), shapes(2)[:1], dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()


class OnlyInLargeBatches(nn.Sequential):
    def forward(self, images):
        return super().forward(images) - 3 * (len(images) > 2) * torch.eye(4)[0]


@pytest.mark.parametrize("build", [without_statistics, exported_in_training, OnlyInLargeBatches])
def test_a_model_that_depends_on_its_batch_is_shown_each_image_alone(net, batch, build):
    model = build(net)
    truth, before = alone(copy.deepcopy(model)), copy.deepcopy(model.state_dict())
    result = attack(model, batch[0])
    assert any("other images in its batch" in diagnostic for diagnostic in result.diagnostics)
    assert result.success.all()
    assert_true_result(truth, batch[0], truth(batch[0]).argmax(1), result)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_verdict_and_verify_see_an_image_alone_even_if_no_probe_noticed(tmp_path, net, batch):
    """Changed images are fooled by nothing but company."""
    body = "return lambda x: net(x) - 1e3 * ((x.amax((1, 2, 3)) > 0.8) & (len(x) > 1))[:, None] * torch.eye(4)[0]"
    spec, images = write_model(tmp_path, net, body), batch[0][batch[1] == 0]
    run = pinprick.evaluate(spec, images, tmp_path / "run", "jsma", budget=2)
    assert {(record.status, "did not pass" in record.note) for record in run.records} == {("inconclusive", True)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pinprick.core.verdict._ALONE", 8)
        forged = pinprick.evaluate(spec, images, tmp_path / "forged", "jsma", budget=2)
    assert {record.status for record in forged.records} == {"success"}
    assert "not fooled" in pinprick_command("verify", forged.folder).out


def test_a_batch_that_a_dependent_model_cannot_do_without_is_refused(batch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 4), nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(pinprick.InputError, match="cannot take an image alone"):
        attack(model, batch[0])


def observed(net):
    observers = [torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=255) for _ in range(2)]
    return nn.Sequential(observers[0], *net[:3], observers[1], *net[3:])


class Smoothing(nn.Module):
    """Its answer is pulled towards the one before, which it keeps in a buffer that it replaces, or in a weight."""

    def __init__(self, net, where):
        super().__init__()
        self.net, self.where = net, where
        if where == "attribute":
            self.last = torch.zeros(4)
        elif where == "weight":
            self.last = nn.Parameter(torch.zeros(4))
        else:
            self.register_buffer("last", None if where == "empty buffer" else torch.zeros(4))

    def forward(self, images):
        logits = self.net(images) + (0 if self.last is None else self.last.detach().clone() / 2)
        if self.where == "weight":
            self.last.data.copy_(logits.detach().mean(0))
        else:
            self.last = logits.detach().mean(0)
        return logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("kind", ["observers", "buffer", "empty buffer", "weight"])
def test_a_model_that_writes_to_its_state_is_judged_as_it_was_given_and_left_so(net, batch, kind, hidden):
    model = observed(net) if kind == "observers" else Smoothing(net, kind)
    truth, before = alone(copy.deepcopy(model)), copy.deepcopy(model.state_dict())
    result = attack((lambda x: model(x)) if hidden else model, batch[0][:4])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "own state" in " ".join(result.diagnostics)
    assert "random" not in " ".join(result.diagnostics)
    assert result.success.all()
    assert_true_result(truth, batch[0][:4], truth(batch[0][:4]).argmax(1), result)


def test_a_buffer_that_only_a_changed_image_moves_is_put_back(net, batch):
    net.register_buffer("peak", torch.tensor(0.9))
    net.register_forward_pre_hook(lambda net, inputs: net.peak.clamp_(min=inputs[0].detach().max()) and None)
    assert attack(net, *batch).success.all()
    assert net.peak == 0.9


def test_a_memory_that_cannot_be_reset_is_refused(net, batch):
    model, calls = Smoothing(net, "attribute"), []
    for remembering in (model, lambda x: calls.append(1) or net(x) + 0.1 * len(calls) * torch.eye(4)[0]):
        with pytest.raises(pinprick.InputError, match="saw before"):
            attack(remembering, *batch)
    assert not model.last.any()


def test_threads_leave_a_model_in_training_as_it_was_and_repeat_a_lone_call(net, batch):
    expected, before, results = attack(net, *batch), copy.deepcopy(net.train().state_dict()), {}
    random_state = torch.get_rng_state()

    def work(steps):
        results[steps] = attack(net, *batch, steps=steps)

    threads = [threading.Thread(target=work, args=(steps,)) for steps in (12, 60, 30)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in net.modules())
    assert torch.equal(results[60].adversarial, expected.adversarial)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("shape", [(12, 12, 3), (12, 9, 1), (12, 12, 30)])
def test_channels_last_is_refused_unless_the_model_says_that_they_come_first(shape):
    model, images, _ = linear_case(2, shape)
    with pytest.raises(pinprick.InputError, match="channels-last"):
        attack(model, images, budget=3)
    model.input_size = shape
    assert attack(model, images).success.all()
    assert attack(nn.Sequential(nn.Conv2d(12, 2, shape[1:]), nn.Flatten()), images).success.all()


@pytest.mark.parametrize("form", ["fused", "bf16"])
def test_an_attacker_notices_new_weights(net, batch, form):
    model = build_net().eval()
    attacker = pinprick.Attacker(model, form=form)
    attacker.attack(batch[0], steps=10)
    model.load_state_dict(net.state_dict())
    assert torch.equal(
        attacker.attack(*batch, steps=110).adversarial, attack(net, *batch, form=form, steps=110).adversarial
    )


@pytest.mark.parametrize("size", [1, 4, 8, 5, 100])
def test_a_fixed_batch_is_padded(net, batch, size):
    images, labels = batch[0][:6], batch[1][:6]
    result = attack(lambda x: net(x.view(size, 3, 12, 12)), images, labels, steps=120)
    assert result.success.all()
    assert_true_result(net, images, labels, result)


@pytest.mark.filterwarnings("ignore")
def test_a_frozen_torchscript_module_is_attacked(net, batch):
    result = attack(torch.jit.freeze(torch.jit.script(net)), *batch)
    assert result.success.all()
    assert_true_result(net, *batch, result)


class LikeCudnnRnn(torch.autograd.Function):
    """Refuses its backward pass as cuDNN does for a recurrent layer in evaluation mode."""

    @staticmethod
    def forward(context, features):
        context.cudnn = torch.backends.cudnn.enabled
        return features.clone()

    @staticmethod
    def backward(context, gradient):
        if context.cudnn:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return gradient


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [lambda net: lambda x: net(LikeCudnnRnn.apply(x)), lambda net: lambda x: checkpoint(net, x, use_reentrant=True)],
)
@pytest.mark.parametrize("method", ["auto", "jsma"])
def test_a_backward_pass_that_is_refused_is_taken_another_way(net, batch, wrap, method):
    result = attack(wrap(net), *batch, method=method)
    assert torch.equal(result.adversarial, attack(net, *batch, method=method).adversarial)
    assert (result.diagnostics, torch.backends.cudnn.enabled) == ([], True)
    assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())


def test_a_true_lack_of_gradients_names_its_cause(net, batch):
    assert "detach" in attack(lambda x: net(x).detach(), *batch).diagnostics[0]
    assert "numpy()" in attack(lambda x: net(torch.tensor(x.numpy())), *batch).diagnostics[0]


@pytest.mark.parametrize("where", ["step", "pool"])
def test_memory_that_runs_out_in_our_own_code_halves_the_work(net, batch, monkeypatch, where):
    owner, name = (descent, "_strengths") if where == "step" else (Ledger, "blank")
    usual = getattr(owner, name)

    def hungry(rows, *rest):
        if len(rows) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(rows, *rest)

    monkeypatch.setattr(owner, name, hungry)
    assert attack(net, *batch).success.all()


def test_a_quicker_form_that_cannot_be_made_is_named(net, batch, monkeypatch):
    monkeypatch.setattr("pinprick.accel.forms._WORTH_COPYING", 0)
    net.lock = threading.Lock()  # It cannot be copied.
    result = attack(net, *batch)
    assert (result.form, result.success.all()) == ("plain", True)
    assert "no quicker form" in result.diagnostics[0]


def test_a_device_that_is_not_supported_is_refused(net, batch):
    with pytest.raises(pinprick.InputError, match="only CPUs and NVIDIA GPUs"):
        attack(net.to("meta"), *batch)
