"""Tags, the top k and detectors, each against a linear model's known optimum and the model's own rule."""

import itertools
import weakref

import gpu_stand_in
import pytest
import torch
from deciders import (
    IMAGES,
    LINEAR,
    ListDetector,
    QueryDetector,
    detected,
    fewest_for_each_tag,
    fewest_to_gain,
    logit,
    tagger,
)
from helpers import linear_case
from hypothesis import given
from hypothesis import strategies as st

import pinprick
from pinprick import InputError, Tags, TopK, Vanish
from pinprick.core.detections import PER_CLASS, Queries, steering_logits
from pinprick.methods import METHODS

LABELS, DETECTOR = LINEAR(IMAGES).argmax(1), ListDetector()


def attack(model, images=IMAGES, labels=None, steps=60, **options):
    return pinprick.attack(model, images, labels, steps=steps, **options)


@pytest.mark.parametrize("structure", ["pixel", "element"])
@pytest.mark.parametrize(("model", "goal"), [(tagger, None), (tagger, Tags(0.9)), (LINEAR, Tags(0.2))])
def test_tags_change_with_the_fewest_units(model, goal, structure):
    result, threshold = attack(model, goal=goal, structure=structure, steps=150), (goal or Tags()).threshold
    before, after = (tagger(each) > threshold for each in (IMAGES, result.adversarial))
    sizes = result.pixels if structure == "pixel" else result.elements
    assert torch.equal(sizes, fewest_for_each_tag(LINEAR, IMAGES, threshold, structure).amin(1))
    assert torch.equal(result.labels, before)
    assert torch.equal(result.predictions, after)
    for row, (clean, decision) in enumerate(zip(result.clean_decisions, result.decisions, strict=True)):
        assert before[row, decision.label] != after[row, decision.label]
        assert clean.score == pytest.approx(tagger(IMAGES)[row, decision.label].item(), abs=1e-4)
        assert sorted(each.label for each in decision.found) == after[row].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("target", [0, 3, "worst", "random"])
def test_the_target_tag_is_gained_or_lost_with_the_fewest_pixels(target):
    result = attack(tagger, target=target)
    flipped = (tagger(IMAGES) > 0.5) != (tagger(result.adversarial) > 0.5)
    assert flipped.gather(1, result.targets[:, None]).all()
    assert torch.equal(result.pixels, fewest_for_each_tag(LINEAR, IMAGES).gather(1, result.targets[:, None])[:, 0])
    assert target != "worst" or torch.equal(result.targets, LINEAR(IMAGES).abs().argmax(1))


@pytest.mark.parametrize("model", [lambda x: tagger(x)[:, 1], lambda x: LINEAR(x)[:, 1:2]])
def test_one_unit_is_one_tag_with_its_own_threshold(model):
    result = attack(model, labels=(tagger(IMAGES)[:, 1] > 0.8).long(), goal=Tags(0.8))
    assert torch.equal(result.pixels, fewest_for_each_tag(LINEAR, IMAGES, 0.8)[:, 1])


def test_a_softmax_is_held_against_the_threshold_as_it_is():
    for model in (lambda x: LINEAR(x).softmax(1), lambda x: LINEAR(x).log_softmax(1)):
        result = attack(model, goal=Tags(0.3))
        assert ((LINEAR(IMAGES).softmax(1) > 0.3) != (LINEAR(result.adversarial).softmax(1) > 0.3)).any(1).all()


def test_wrong_tags_leave_nothing_to_attack_unless_the_target_is_right():
    labels = (tagger(IMAGES) > 0.5).float()
    labels[0, 2] = 1 - labels[0, 2]
    result = attack(tagger, labels=labels)
    assert (result.status, result.success_rate) == (["misclassified"] + ["success"] * 5, 1)
    assert result.decisions[0].label == 2
    assert attack(tagger, labels=labels, target=1).success.all()
    assert attack(tagger, labels=labels, target=2).status[0] == "misclassified"


def test_exhaustive_search_agrees_with_the_optimum_for_tags():
    result = pinprick.exhaustive(LINEAR, IMAGES, goal=Tags(), quiet=True)
    assert torch.equal(result.success, fewest_for_each_tag(LINEAR, IMAGES).amin(1) == 1)
    assert 0 < result.success.sum() < len(IMAGES)


def test_top_one_reaches_the_optimum_and_top_three_is_near_its_lower_bound():
    weight, logits = LINEAR[1].weight, LINEAR(IMAGES)
    # Each rival needs so many pixels by itself, so k of them need at least as many as the k-th easiest.
    alone = torch.stack([
        fewest_to_gain(weight - weight[label], image, scores[label] - scores).sort().values[:-1]
        for image, label, scores in zip(IMAGES, LABELS, logits, strict=True)
    ])  # fmt: skip
    assert torch.equal(attack(LINEAR, goal=TopK(1), steps=150).pixels, alone[:, 0])
    result = attack(LINEAR, goal=TopK(3), steps=150)
    top = LINEAR(result.adversarial).topk(3).indices
    assert (top != LABELS[:, None]).all()
    assert [[each.label for each in decision.found] for decision in result.decisions] == top.tolist()
    assert (result.pixels >= alone[:, 2]).all()
    assert result.pixels.sum() <= 1.25 * alone[:, 2].sum()


def test_top_k_matches_brute_force_on_small_images():
    model, images, labels = linear_case(8, (1, 3, 3), 4, seed=5)
    model[1].bias.data = -model[1].weight.sum(1).detach() / 2
    labels, corners = model(images).argmax(1), torch.tensor(list(itertools.product([-1.0, 0, 1], repeat=9)))
    result = attack(model, images, goal=TopK(2), steps=200)
    for image, label, size in zip(images, labels, result.pixels, strict=True):
        fooled = (model(torch.where(corners < 0, image.flatten(), corners)).topk(2).indices != label).all(1)
        assert 0 < size <= (corners >= 0).sum(1)[fooled].min()


def test_a_label_in_the_top_k_is_attacked_and_one_outside_is_not():
    ranking = LINEAR(IMAGES[:2]).argsort(1, descending=True)
    result = attack(LINEAR, IMAGES[:2], torch.stack([ranking[0, 1], ranking[1, 2]]), goal=TopK(2))
    assert result.status == ["success", "misclassified"]


@pytest.mark.parametrize(("goal", "least"), [(None, 0.0), (Vanish(0.9), 0.0), (Vanish(0.1), 0.05), (None, 0.5)])
def test_the_most_confident_object_vanishes_with_the_fewest_pixels(goal, least):
    model, threshold = ListDetector(least=least), (goal or Vanish()).threshold
    result, (best, box) = attack(model, goal=goal), model.linear(IMAGES).max(1)
    seen = best >= logit(threshold)
    fewest = fewest_for_each_tag(model.linear, IMAGES, threshold).gather(1, box[:, None])[:, 0]
    assert result.status == ["success" if each else "misclassified" for each in seen]
    assert torch.equal(result.pixels, fewest * seen)
    assert torch.equal(result.labels[seen], box[seen] + 1)
    for images, decisions in ((IMAGES, result.clean_decisions), (result.adversarial, result.decisions)):
        found = [sorted(each.label for each in decision.found) for decision in decisions]
        assert found == detected(model(images), threshold)


def test_an_image_without_the_object_is_in_no_rate():
    result = attack(DETECTOR, labels=[2] * 6)
    present = [2 in each for each in detected(DETECTOR(IMAGES))]
    assert 0 < sum(present) < 6
    assert (result.success.tolist(), result.success_rate) == (present, 1)
    assert all("nothing to attack" in note for note, has in zip(result.notes, present, strict=True) if not has)
    nothing = attack(ListDetector(least=2.0))
    assert (nothing.success_rate, nothing.predictions.tolist()) == (None, [-1] * 6)


def test_every_object_of_the_class_must_vanish():
    model = ListDetector(labels=(1, 1, 1))
    result = attack(model, steps=100)
    assert max(map(len, detected(model(IMAGES)))) > 1
    assert detected(model(result.adversarial)) == [[]] * 6


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.8])
def test_queries_lose_their_class_by_detrs_rule(threshold):
    model = QueryDetector()
    result = attack(model, goal=Vanish(threshold))
    after = detected(model(result.adversarial), threshold)
    assert result.success.tolist() == [bool(each) for each in detected(model(IMAGES), threshold)]
    assert all(label not in each for label, each in zip(result.labels.tolist(), after, strict=True))
    boxes = {each.box for decision in result.clean_decisions for each in decision.found}
    assert set() < boxes <= {(0, 0, 3, 3), (3, 0, 6, 6), (0, 0, 6, 6)}


@given(st.integers(0, 999), st.floats(0.01, 0.99), st.sampled_from([1, 40]))
def test_logits_reach_the_threshold_exactly_where_a_class_is_detected(seed, threshold, size):
    logits = size * torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(seed))
    scores, labels = logits.softmax(2)[..., :-1].max(2)
    listed = [{"scores": each, "labels": its} for each, its in zip(scores, labels, strict=True)]
    counts = [[min(each.count(label), PER_CLASS) for label in range(3)] for each in detected(listed, threshold)]
    for output in (Queries(logits, logits), listed):
        assert (steering_logits(output, 3, threshold).view(2, 3, -1) >= logit(threshold)).sum(2).tolist() == counts


def test_the_models_own_post_processing_has_the_last_word():
    model = QueryDetector()

    def stubborn(images):
        kept = {"boxes": torch.zeros(1, 4), "labels": torch.tensor([0]), "scores": torch.tensor([0.9])}
        return Queries(*model(images).values(), lambda: [kept] * len(images))

    assert set(attack(stubborn, labels=[0] * 6, steps=30).status) == {"inconclusive"}


CASES = {
    "tags": (tagger, Tags(), lambda x: (tagger(x) > 0.5).tolist()),
    "top k": (LINEAR, TopK(2), lambda x: (LINEAR(x).topk(2).indices == LABELS[:2, None]).any(1).tolist()),
    "vanish": (ListDetector((1, 1, 1)), Vanish(), lambda x: list(map(bool, detected(ListDetector()(x))))),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("structure", ["pixel", "element", "region"])
@pytest.mark.parametrize("gradients", [True, False])
def test_auto_takes_each_goal_in_each_structure(case, structure, gradients):
    model, goal, decide = CASES[case]
    result = attack(model if gradients else torch.no_grad()(model), IMAGES[:2], goal=goal, structure=structure)
    assert all(before != after for before, after in zip(decide(IMAGES[:2]), decide(result.adversarial), strict=True))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "auto"])
def test_a_method_takes_an_implied_goal_or_refuses_it_by_name(method):
    for model, goal, decide in (CASES["tags"], CASES["vanish"]):
        if not METHODS[method].supports.any_goal:
            with pytest.raises(InputError, match=f"{method} does not support the goal {type(goal).__name__}"):
                attack(model, method=method)
            continue
        result = attack(model, IMAGES[:2], method=method, steps=20)
        changed = [
            before != after for before, after in zip(*map(decide, (IMAGES[:2], result.adversarial)), strict=True)
        ]
        assert changed == result.success.tolist()


@pytest.mark.parametrize(("model", "goal"), [(tagger, Tags()), (LINEAR, TopK(2)), (QueryDetector(), Vanish(0.3))])
def test_a_step_can_be_captured_as_a_graph(model, goal, monkeypatch):
    gpu_stand_in.install(monkeypatch)()
    result = attack(model, IMAGES[:2], goal=goal, form="plain", steps=30)
    assert (result.loop, result.success.tolist()) == ("cuda graph", [True, True])


def test_saturated_sigmoids_in_half_precision_still_guide():
    result = attack(lambda x: tagger(x).half(), target="worst")
    assert result.notes == [""] * 6
    assert torch.equal(result.pixels, fewest_for_each_tag(LINEAR, IMAGES).gather(1, result.targets[:, None])[:, 0])


def test_a_cap_on_queries_covers_the_boxes():
    shown = []
    result = attack(lambda x: shown.append(len(x)) or DETECTOR(x.detach()), IMAGES[:1], steps=None, queries=80)
    assert result.success.all()
    assert sum(shown) <= 80


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Tags(1), "threshold is 1"),
        (lambda: Vanish("high"), "threshold is 'high'"),
        (lambda: TopK(0), "k is 0"),
        (lambda: attack(LINEAR, goal=Tags), "give pinprick.Tags\\(\\)"),
        (lambda: attack(LINEAR, goal=TopK(5)), "only 5 classes"),
        (lambda: attack(LINEAR, goal=TopK(2), target=1), "TopK takes no target"),
        (lambda: attack(lambda x: LINEAR(x).argmax(1), goal=TopK(2)), "only its class"),
        (lambda: attack(lambda x: LINEAR(x).argmax(1) + 2, goal=Tags()), "only its class"),
        (lambda: attack(LINEAR, goal=Vanish()), "needs a detector"),
        (lambda: pinprick.explain(tagger, IMAGES, 1), "choice among classes"),
        (lambda: attack(DETECTOR, goal=Tags()), "is a detector"),
        (lambda: attack(DETECTOR, target=1), "Vanish takes no target"),
        (lambda: attack(DETECTOR, labels=[4] * 6), "class 4"),
        (lambda: attack(ListDetector((1, 2, 7))), "class 7, beyond its 4"),
        (lambda: attack(lambda x: [each | {"scores": each["scores"] * 100} for each in DETECTOR(x)]), "outside"),
        (lambda: attack(tagger, target=1, confidence=0.9), "not for the goal Tags"),
        (lambda: attack(tagger, labels=torch.ones(6, 4)), "5 tags"),
        (lambda: attack(tagger, labels=torch.full((6, 5), 0.5)), "other than 0 and 1"),
    ],
)
def test_what_cannot_be_is_refused_with_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_engines_for_other_shapes_are_let_go():
    attacker, engines = pinprick.Attacker(lambda x: x.mean((2, 3))), weakref.WeakSet()
    for side, kept in [(1, 1), (2, 2), (3, 3), (4, 4), (5, 4), (513, 1)]:
        with attacker.probed.engine(torch.rand(1, 3, side, side)) as engine:
            engines.add(engine)
        assert len(engines) == kept
