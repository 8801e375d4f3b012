"""A goal of the user's own."""

import math

import pytest
import torch
from deciders import fewest_to_gain
from helpers import assert_true_result, linear_case

import pinprick
from pinprick.methods import METHODS


class OutOfTopTwo(pinprick.Goal):
    def margin(self, logits, classes):
        own = logits.gather(1, classes[:, None])[:, 0]
        return own - logits.scatter(1, classes[:, None], -1e9).topk(2).values[:, 1]


@pytest.mark.parametrize("method", METHODS)
def test_a_method_reaches_the_goal_or_refuses_it_by_name(net, batch, method):
    if not METHODS[method].supports.any_goal:
        with pytest.raises(pinprick.InputError, match=f"{method}.*OutOfTopTwo"):
            pinprick.attack(net, *batch, method, goal=OutOfTopTwo())
        return
    result = pinprick.attack(net, *batch, method, goal=OutOfTopTwo(), steps=150)
    assert_true_result(net, *batch, result)
    assert result.success.any() or method in ("exhaustive", "one-pixel")
    in_top_two = (net(result.adversarial).topk(2).indices == batch[1][:, None]).any(1)
    assert in_top_two.tolist() == (~result.success).tolist()


class Below(pinprick.Goal):
    """The first value of the output falls below a level."""

    def __init__(self, level):
        self.level, self.shapes = level, set()

    def margin(self, output, labels):
        self.shapes.add(output.shape[1:])
        return output.reshape(len(output), -1)[:, 0] - self.level


@pytest.mark.parametrize("shape", [(), (1,), (6,), (1, 2, 3)])
@pytest.mark.parametrize("unit", [1e-4, 1e3])
def test_a_margin_gets_the_output_as_it_is_and_reaches_the_linear_optimum(shape, unit):
    linear, images, _ = linear_case(6, classes=6)
    level, goal = linear(images)[:, 0].median().item() - 3, Below(0)
    result = pinprick.attack(
        lambda x: unit * (linear(x) - level)[:, : math.prod(shape)].reshape(-1, *shape), images, goal=goal, steps=60
    )
    gaps = linear(images)[:, 0] - level
    fewest = [int(fewest_to_gain(-linear[1].weight[0], *each)) for each in zip(images, gaps, strict=True)]
    assert goal.shapes == {shape}
    assert result.status == ["success" if gap > 0 else "misclassified" for gap in gaps]
    assert result.pixels.tolist() == [size * (gap > 0) for size, gap in zip(fewest, gaps.tolist(), strict=True)]
    assert [each.margin for each in result.clean_decisions] == pytest.approx((unit * gaps).tolist(), rel=1e-4)


def test_probabilities_reach_a_margin_unchanged(net, batch):
    images = batch[0][batch[1] == 0]
    result = pinprick.attack(lambda x: net(x).softmax(1), images, goal=Below(0.2), steps=60)
    assert result.success.all()
    assert (net(result.adversarial).softmax(1)[:, 0] < 0.2).all()
    assert torch.allclose(result.confidences, net(result.adversarial).softmax(1).amax(1), atol=1e-5)


def test_labels_may_be_any_rows(net, batch):
    class Apart(pinprick.Goal):
        def margin(self, embeddings, enrolled):
            return torch.cosine_similarity(embeddings, enrolled) - 0.9

    def embed(images):
        return torch.nn.functional.normalize(net[:7](images))

    enrolled = embed(batch[0][:3]).detach()
    result = pinprick.attack(embed, batch[0][:3], enrolled, goal=Apart(), steps=60)
    assert result.success.all()
    assert (torch.cosine_similarity(embed(result.adversarial), enrolled) < 0.9).all()


def test_a_margin_without_a_gradient_is_searched_on_its_values_and_never_reads_as_robust():
    class MostlyDark(pinprick.Goal):
        def margin(self, output, labels):
            return (output > 0.5).sum((1, 2, 3)) - 14.5

    images = torch.full((1, 1, 4, 4), 200 / 255)
    assert pinprick.attack(lambda x: x, images, goal=MostlyDark(), steps=100).pixels.tolist() == [2]
    assert pinprick.attack(lambda x: x, images, None, "pgd0", budget=3, goal=MostlyDark()).status == ["inconclusive"]


@pytest.mark.parametrize(
    ("margin", "cause"),
    [
        (lambda self, output, labels: output.sum(), r"Faulty.margin returns .* shape \(\)"),
        (lambda self, output, labels: output[:, 0] > 0, "returns torch.bool"),
        (lambda self, output, labels: output[:, 9], r"fails on an output of shape \(8, 4\).*IndexError"),
    ],
)
def test_a_faulty_margin_is_named(net, batch, margin, cause):
    with pytest.raises(pinprick.InputError, match=cause):
        pinprick.attack(net, *batch, goal=type("Faulty", (pinprick.Goal,), {"margin": margin})())


def test_a_margin_that_is_not_a_number_is_inconclusive(net, batch):
    assert pinprick.attack(net, batch[0][:1], goal=Below(math.nan), budget=1).status == ["inconclusive"]
