"""BruSLeAttack and SparseEvo against plain versions of their published loops, and the order of Sparse-AutoAttack."""

import numpy as np
import pytest
import torch
from helpers import linear_case

import pinprick

COPIES = 96


def hard_case():
    model, images, labels = linear_case(1, (3, 12, 12), classes=2)
    model[1].bias.data[labels] += 25
    weight, bias = model[1].weight.detach().numpy(), model[1].bias.detach().numpy()
    slope, image = (weight[labels] - weight[1 - labels]).reshape(3, -1), images[0].flatten(1).numpy()
    lead = (slope * image).sum() + bias[labels] - bias[1 - labels]
    return model, images.repeat(COPIES, 1, 1, 1), image, slope, float(lead)


def brusle_by_the_book(image, slope, lead, budget, queries, random):
    change = random.integers(2, size=image.shape) - image
    effect, contrast = (slope * change).sum(0), np.abs(change).mean(0)
    harm, visits, everyone = np.zeros(144), np.zeros(144), np.arange(144)
    chosen = min((random.choice(144, budget, replace=False) for _ in range(10)), key=lambda each: effect[each].sum())

    def draw(among, weights, count):
        return random.choice(among, count, replace=False, p=weights[among] / weights[among].sum())

    for query in range(1, queries - 9):
        if lead + effect[chosen].sum() < 0:
            return query + 9
        replaced, score = max(int(budget * 0.3 * (query**-0.24 + 0.997**query) / 2), 1), (harm + 0.01) / (visits + 0.01)
        kept = draw(chosen, score, budget - replaced)
        candidate = np.concatenate([kept, draw(np.setdiff1d(everyone, chosen), score * contrast, replaced)])
        dropped = np.setdiff1d(chosen, kept)
        visits[np.union1d(dropped, candidate)] += 1
        if effect[candidate].sum() < effect[chosen].sum():
            chosen = candidate
        else:
            harm[dropped] += 1
    return queries


def test_brusle_needs_as_many_queries_as_the_published_loop():
    model, images, *plain = hard_case()
    random = np.random.default_rng(0)
    expected = np.array([brusle_by_the_book(*plain, 30, 300, random) for _ in range(COPIES)])
    spent = pinprick.attack(model, images, None, pinprick.Brusle(steps=300), budget=30).forwards.numpy()
    assert 20 < expected.mean() < 250
    assert spent.mean() == pytest.approx(expected.mean(), abs=3 * expected.std() * (2 / COPIES) ** 0.5)


def sparse_evo_by_the_book(effect, distance, lead, queries, random):
    def cleared(mask, count):
        mask[random.choice(mask.nonzero()[0], min(count, mask.sum()), replace=False)] = False
        return mask

    def fitness(mask):
        return distance[mask].sum() if lead + effect[mask].sum() < 0 else np.inf

    masks = [cleared(distance > 0, 4) for _ in range(10)]
    masks = [mask if fitness(mask) < np.inf else distance > 0 for mask in masks]
    scores = [fitness(mask) for mask in masks]
    for _ in range(queries - 10):
        best, worst = np.argmin(scores), np.argmax(scores)
        one, other = random.choice(np.delete(np.arange(10), best), 2, replace=False)
        child = masks[best] & np.where(random.random(144) < 0.5, masks[one], masks[other])
        child = cleared(child, max(int(0.04 * child.sum()), 1))
        if fitness(child) < scores[worst]:
            masks[worst], scores[worst] = child, fitness(child)
    return min(mask.sum() for mask in masks)


def test_sparse_evo_ends_as_small_as_the_published_loop_from_the_same_starts():
    model, images, image, slope, lead = hard_case()
    model[1].bias.data[model(images[:1]).argmax()] -= lead - 8
    starts = pinprick.attack(model, images, None, "sparse-evo", steps=20)
    ends = pinprick.attack(lambda x: model(x).argmax(1), images, None, pinprick.SparseEvo(mutation=0.04, steps=200))
    assert ends.success.float().mean() > 0.9
    random, expected = np.random.default_rng(0), []
    for _ in range(COPIES):
        density, effect = 1 / 16, np.zeros(144)
        while 8 + effect.sum() >= 0:
            change = (random.integers(2, size=144) - image) * (random.random(144) < density)
            effect, density = (slope * change).sum(0), min(1.5 * density, 1)
        expected.append(sparse_evo_by_the_book(effect, (change**2).sum(0), 8, 190, random))
    found = ends.pixels[ends.success].float().mean()
    assert found == pytest.approx(np.mean(expected), abs=3 * np.std(expected) * (2 / COPIES) ** 0.5)
    assert found < 0.6 * starts.pixels[starts.success].float().mean()


def test_saa_hands_each_part_only_the_survivors_of_the_last(net, batch):
    direct = pinprick.attack(net, *batch, "saa", budget=30, steps=450)
    assert direct.success.all()
    assert torch.equal(direct.forwards, direct.backwards)
    assert (direct.backwards < 150).all()

    misled = pinprick.attack(lambda x: net(2 * x.detach() - x), *batch, "saa", budget=30, steps=450)
    on_scores = misled.forwards > misled.backwards
    assert (misled.success & on_scores).sum() >= 4
    assert (misled.backwards[on_scores] == 300).all()
