"""`auto` on exact answers: against a linear model's optimum, its peers, and guides of every quality."""

import pytest
import torch
from helpers import assert_true_result, linear_case, linear_optimum
from hypothesis import given, settings
from hypothesis import strategies as st

import pinprick
from pinprick.methods.auto.local.labels import LabelPool
from pinprick.methods.auto.local.scores import ScorePool


def spotted_case(count=8, lead=45):
    """A linear model of 24×24 images whose weight lies mostly in one spot, as a real one's lies on the object."""
    model, images, _ = linear_case(count, (3, 24, 24), classes=2)
    rows, columns = torch.meshgrid(torch.arange(24), torch.arange(24), indexing="ij")
    spot = 0.2 + 2 * (-((rows - 6) ** 2 + (columns - 16) ** 2) / 30).exp()
    model[1].weight.data *= spot.repeat(3, 1, 1).flatten()
    logits = model(images).detach()
    model[1].bias.data[0] += lead - (logits[:, 0] - logits[:, 1]).mean()
    return model.requires_grad_(False), images, model(images).argmax(1)


class Service:
    def __init__(self, model, answer=lambda logits: logits):
        self.answer, self.shown = lambda images: answer(model(images.detach())), 0

    def __call__(self, images):
        self.shown += len(images)
        return self.answer(images)


@pytest.mark.parametrize(
    ("answer", "peer", "excess"),
    [
        (lambda z: z, "sparse-rs", 1.3),
        (lambda z: z.argmax(1), "sparse-evo", 2),
        (lambda z: torch.eye(2)[z.argmax(1)], None, 2),
    ],
    ids=["scores", "labels", "one-hot rows"],
)
def test_without_gradients_it_nears_the_optimum_and_beats_its_peer(answer, peer, excess):
    model, images, labels = spotted_case()
    result = pinprick.attack(Service(model, answer), images, labels, queries=600)
    assert result.success.all()
    assert_true_result(model, images, labels, result)
    assert result.pixels.sum() <= excess * linear_optimum(model, images, labels, "pixel").sum()
    if peer is not None:
        theirs = pinprick.attack(Service(model, answer), images, labels, peer, queries=600)
        assert result.pixels[theirs.success].sum() < 0.8 * theirs.pixels.sum()


def test_a_poor_guide_costs_little_and_a_good_one_saves_most_queries():
    model, images, labels = spotted_case()

    def pixels(guide):
        service = Service(model)
        result = pinprick.attack(service, images, labels, guide=guide, queries=400)
        assert result.success.all()
        return int(result.pixels.sum()), service.shown

    (alone, queries), (guided, fewer) = pixels(None), pixels(model)
    assert guided <= alone
    assert fewer < queries / 4
    assert pixels(lambda x: model(x.flip(2, 3)))[0] <= 1.25 * alone
    assert pixels(lambda x: model(x) + torch.tensor([300.0, 0]))[0] <= 1.25 * alone  # It is never refuted.


def test_with_a_budget_exact_answers_overrule_gradients_that_mislead():
    model, images, labels = spotted_case(4)
    budget = int(1.3 * linear_optimum(model, images, labels, "pixel").max())

    def misleading(x):
        decoy = model(x.flip(2, 3))
        return model(x).detach() + decoy - decoy.detach()

    assert not pinprick.attack(misleading, images, labels, "spgd", budget=budget, steps=100).success.all()
    assert pinprick.attack(misleading, images, labels, budget=budget).success.all()


def test_an_image_just_above_its_budget_gets_far_more_steps_than_one_out_of_reach():
    def model(images):  # Each pixel closes about one unit of a lead that the corner sets.
        return torch.stack(
            [
                2.2 + 60 * images[:, 0, 0, 0].detach(),
                (images * torch.linspace(0.9, 1, 100).view(10, 10))[..., 1:].sum((1, 2, 3)),
            ],
            1,
        )

    images, mask = torch.zeros(2, 1, 10, 10), torch.arange(10).expand(10, 10) > 0
    images[1, 0, 0, 0] = 1
    result = pinprick.attack(model, images, budget=2, mask=mask, steps=1600)
    assert result.status == ["failure"] * 2
    assert result.forwards[0] > 1.5 * result.forwards[1] > 1500


@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.integers(1, 4),
    st.sampled_from(["element", "pixel"]),
    st.sampled_from([ScorePool, LabelPool]),
)
def test_a_pools_units_stay_distinct_and_within_every_limit(seed, channels, structure, kind):
    model, images, labels = linear_case(3, (channels, 4, 5), seed=seed)
    mask = torch.rand(images.shape, generator=torch.Generator().manual_seed(seed)) < (0.3, 0.9)[seed % 2]
    step, service = kind.step, Service(model, lambda z: z if kind is ScorePool else z.argmax(1))

    def watched(problem, pool):
        step(problem, pool)
        delta = pool.units.change(problem)
        assert (problem.clip(delta) == delta).all()
        assert torch.equal(problem.structure.size(delta), pool.size)
        assert all(not tensor.isnan().any() for tensor in pool.tensors())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "step", staticmethod(watched))
        result = pinprick.attack(service, images, labels, "auto", structure, None, 0.8, None, mask, steps=40)
    assert_true_result(model, images, labels, result)


@pytest.mark.parametrize("method", ["auto", "sparse-evo"])
@pytest.mark.parametrize(
    "answer", [lambda z: z.argmax(1), lambda z: torch.eye(2)[z.argmax(1)]], ids=["labels", "one-hot"]
)
def test_a_success_on_labels_survives_a_model_that_rounds_otherwise_for_one_image(method, answer):
    model, images, _ = spotted_case(lead=30)

    def rounding(x):  # As on a GPU, where another batch size takes other kernels.
        return answer(model(x) + torch.tensor([1.0, 0]) * (len(x) == 1))

    assert pinprick.attack(rounding, images, None, method, steps=200).success.all()
