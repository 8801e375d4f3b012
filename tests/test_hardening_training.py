"""The inner attack, the losses and the data, each against an independent truth."""

import numpy as np
import pytest
import torch
from helpers import linear_case, shapes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pinprick import InputError
from pinprick.core.sizes import measure
from pinprick.hardening.adversary import Adversary
from pinprick.hardening.curriculum import Curriculum
from pinprick.hardening.examples import Examples
from pinprick.hardening.learner import Learner
from pinprick.hardening.recipe import Recipe
from pinprick.hardening.training import augmented, training_loss
from pinprick.methods import METHODS
from pinprick.sources.feed import open_feed
from pinprick.sources.models import in_memory

GRADIENT_METHODS = [name for name in METHODS if name not in ("sparse-rs", "one-pixel", "brusle", "sparse-evo")]


def recipe(**given):
    return Recipe.checked(**{"budget": 2} | given)


def attacked(model, images, labels, budget, **given):
    torch.manual_seed(0)
    return Adversary(Learner(model, images[:2], "fp32").classifier, recipe(**given), 8)(images, labels, budget)


def margins(model, images, labels):
    logits = model(images).detach()
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def examples_of(net, images, labels=None, seed=0):
    model = in_memory(net)
    return Examples.read(open_feed(images if labels is None else (images, labels), model), model, seed, False)


@given(
    st.integers(1, 20), st.sampled_from(["element", "pixel", "region"]), st.sampled_from([8, 255]), st.integers(1, 3)
)
def test_top_k_keeps_every_limit(budget, structure, levels, steps):
    model, images, labels = linear_case(4)
    changed = attacked(model, images, labels, budget, structure=structure, max_change=levels / 255, steps=steps)
    sizes = measure(images, changed)
    assert ((sizes.elements if structure == "element" else sizes.pixels) <= budget).all()
    assert (sizes.elements > 0).any()
    assert (sizes.linf <= levels / 255 + 1e-6).all()
    assert torch.equal(changed, (changed * 255).round().clamp(0, 255) / 255)


@pytest.mark.parametrize(("method", "budget"), [("top-k", 1), ("auto", 4)])
def test_the_change_is_the_strongest_on_a_linear_model_even_past_success(method, budget):
    model, images, labels = linear_case(8, classes=2)
    slopes = (model[1].weight[1 - labels] - model[1].weight[labels]).detach().view_as(images)
    gains = torch.maximum(slopes * (1 - images), -slopes * images).sum(1).flatten(1).topk(budget).values.sum(1)
    changed = attacked(model, images, labels, budget, method=method, steps=30)
    assert (margins(model, images, labels) - margins(model, changed, labels) >= 0.9 * gains).all()


@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_every_gradient_method_serves_as_the_inner_attack(net, batch, method):
    images, labels = batch
    changed = attacked(net, images, labels, 6, method=method, steps=20)
    sizes = measure(images, changed)
    assert ((sizes.elements if recipe(method=method).structure == "element" else sizes.pixels) <= 6).all()
    assert margins(net, changed, labels).mean() < margins(net, images, labels).mean()


def test_a_region_is_more_compact_than_pixels(net, batch):
    region, pixel = (measure(batch[0], attacked(net, *batch, 12, structure=unit)) for unit in ("region", "pixel"))
    assert region.clusters.sum() < pixel.clusters.sum() / 2


def test_the_losses_are_the_papers():
    model, images, labels = linear_case()
    changed = images.flip(3)
    clean, other = model(images).double().softmax(1), model(changed).double().softmax(1)
    entropy, divergence = -clean[range(16), labels].log().mean(), (clean * (clean / other).log()).sum(1).mean()
    sat, _ = training_loss(model, recipe(loss="sAT"), images, changed, labels)
    trades, _ = training_loss(model, recipe(loss="sTRADES", beta=3), images, changed, labels)
    assert sat.item() == pytest.approx(-other[range(16), labels].log().mean().item(), rel=1e-4)
    assert trades.item() == pytest.approx((entropy + 3 * divergence).item(), rel=1e-4)


def test_augmenting_only_shifts_and_mirrors():
    image = torch.arange(64.0).view(1, 1, 8, 8)
    centres = {tuple(each[0, 1:-1, 1:-1].flatten().tolist()) for each in augmented(image.expand(600, 1, 8, 8))}
    windows = [image[0, 0, row : row + 6, column : column + 6] for row in range(3) for column in range(3)]
    assert centres == {tuple(view.flatten().tolist()) for window in windows for view in (window, window.flip(1))}


def test_no_copy_of_a_held_out_image_is_trained_on(net):
    images, labels = shapes(40)
    training, held_out = examples_of(net, images.repeat(3, 1, 1, 1), labels.repeat(3)).split(None)
    assert (len(training), len(held_out)) == (108, 12)
    assert not set(training.rows % 40) & set(held_out.rows % 40)
    training, _ = examples_of(net, images, labels).split(examples_of(net, images[:10], labels[:10]))
    assert sorted(training.rows) == list(range(10, 40))


def test_an_epoch_shows_each_image_once_wherever_it_is_resumed(net):
    images, _ = shapes(24)
    examples = examples_of(net, images)
    whole = [rows for _, rows in examples.shuffled(8, range(6), 0)]
    assert sorted(np.concatenate(whole[3:])) == list(range(24))
    assert not np.array_equal(whole[:3], whole[3:])
    assert np.array_equal([rows for _, rows in examples.shuffled(8, range(2, 6), 0)], whole[2:])
    taken, labels = examples.take(whole[0], torch.device("cpu"))
    assert torch.equal(taken, images[whole[0]])
    assert torch.equal(labels, net(taken).argmax(1))


@pytest.mark.parametrize(("bearable", "reached"), [(0.5, 1), (10, 10), (500, 40)])
def test_the_budget_settles_where_the_model_can_bear_it(bearable, reached):
    curriculum = Curriculum(1, 40, clean_accuracy=0.9)
    for _ in range(300):
        curriculum.adapt(0.9 * 0.7 ** (curriculum.budget / bearable))
    assert curriculum.budget == reached


def test_defaults_follow_the_size_of_the_data():
    epochs = {count: recipe().schedule(count, (3, 32, 32)).updates / (count // 64) for count in (640, 6_400, 640_000)}
    assert epochs[640] == 30 > epochs[6_400] > epochs[640_000] == 1
    assert [recipe(budget=budget).schedule(99, (3, 16, 16)).most_budget for budget in (20, 40)] == [32, 40]


def test_a_network_that_cannot_take_channels_last_is_trained_without():
    class Viewing(nn.Conv2d):
        def forward(self, images):
            return super().forward(images).view(len(images), -1)

    assert Learner(Viewing(3, 2, 11), shapes(2)[0], None).layout == torch.contiguous_format


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"budget": 0}, "budget is 0"),
        ({"budget": 144}, "whole image"),
        ({"loss": "pgd"}, "sat or strades"),
        ({"rate": float("nan")}, "rate is nan"),
        ({"epochs": 0}, "epochs is 0"),
        ({"method": "sparse-rs"}, "no gradients"),
        ({"method": "spgd", "structure": "region"}, "These methods do: auto"),
    ],
)
def test_a_bad_recipe_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        recipe(**given).schedule(100, (3, 12, 12))
