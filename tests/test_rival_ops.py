"""The building blocks of σ-zero, EAD, JSMA, SparseFool, C&W ℓ0 and GreedyFool, against brute force and torch's own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pinprick.ops.adam import Adam
from pinprick.ops.pair_search import best_pair
from pinprick.ops.proximal import soft_threshold
from pinprick.ops.weight_search import WeightSearch

seeds = st.integers(0, 2**16)


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def saliency_table(p, q, available):
    table = (p[:, :, None] + p[:, None]).clamp(min=0) * (q[:, :, None] + q[:, None]).clamp(min=0)
    return table * available[:, :, None] * available[:, None] * (1 - torch.eye(p.shape[1]))


@given(seeds, st.integers(1, 150), st.sampled_from([-0.999, -0.9, 0.0, 0.9, 1.0]), st.booleans(), st.floats(-2, 2))
def test_best_pair_is_the_best_of_the_whole_table(seed, size, correlation, ties, scarcity):
    p, noise, chance = random(seed, 3, 5, size)
    q = correlation * p + (1 - correlation**2) ** 0.5 * noise
    p, q = ((2 * p).round(), (2 * q).round()) if ties else (p, 100 * q)
    table = saliency_table(p, q, chance > scarcity)
    pair, admissible, exact = best_pair(p, q, chance > scarcity, 150)
    assert exact.all()
    assert torch.equal(admissible, table.amax((1, 2)) > 0)
    torch.testing.assert_close(table[range(5), pair[:, 0], pair[:, 1]], table.amax((1, 2)), rtol=1e-4, atol=0)


def test_a_best_pair_need_not_be_salient_singly():
    p, q = torch.tensor([[10.0, -1, 1, 1]]), torch.tensor([[-1.0, 10, 1, 1]])
    pair, _, _ = best_pair(p, q, torch.ones(1, 4, dtype=torch.bool), 4)
    assert sorted(pair[0].tolist()) == [0, 1]


def test_a_short_list_is_enough_for_many_elements_and_says_when_it_is_not():
    p, q = random(0, 2, 1, 3 * 224 * 224)
    everything = torch.ones_like(p, dtype=torch.bool)
    assert best_pair(p, q, everything, 64)[2].all()
    assert not best_pair(p, 0.1 - p, everything, 64)[2].any()


@given(seeds, st.floats(0, 2))
def test_soft_threshold_minimises_its_objective(seed, amount):
    values, grid = random(seed, 20).clamp(-3, 3).double(), torch.linspace(-3, 3, 6001).double()
    best = grid[((grid - values[:, None]) ** 2 / 2 + amount * grid.abs()).argmin(1)]
    torch.testing.assert_close(soft_threshold(values, amount), best, atol=1e-3, rtol=0)


@given(st.lists(st.floats(1e-3, 1e4), min_size=1, max_size=5))
def test_weight_search_closes_in_on_each_images_own_threshold(thresholds):
    thresholds = torch.tensor(thresholds)
    search = WeightSearch.starting_at(torch.ones_like(thresholds))
    for _ in range(25):
        search.update(search.weight >= thresholds, 10)
    assert (search.low < thresholds).all()
    assert search.high.tolist() == pytest.approx(thresholds.tolist(), rel=1e-3)


def test_weight_search_leaves_a_round_in_progress_alone():
    search = WeightSearch.starting_at(torch.ones(4))
    search.update(torch.tensor([True, False, True, False]), 10, ended=torch.tensor([True, True, False, False]))
    assert search.weight.tolist() == [0.5, 10, 1, 1]
    assert (search.low.tolist(), search.high.isinf().tolist()) == ([0, 1, 0, 0], [False, True, True, True])


def test_adam_is_torchs_and_restarts_one_image_alone():
    gradients = random(0, 12, 2, 1, 3, 3)
    ours, adam = torch.zeros(2, 1, 3, 3), Adam.like(gradients[0])
    theirs = [torch.zeros(1, 3, 3, requires_grad=True) for _ in range(2)]
    optimisers = [torch.optim.Adam([values], 0.1) for values in theirs]
    for step, gradient in enumerate(gradients):
        if step == 5:
            adam.restart(torch.tensor([False, True]))
            optimisers[1] = torch.optim.Adam([theirs[1]], 0.1)
        ours = ours - adam.step(gradient, 0.1)
        for values, optimiser, its_gradient in zip(theirs, optimisers, gradient, strict=True):
            values.grad = its_gradient
            optimiser.step()
    torch.testing.assert_close(ours, torch.stack(theirs).detach(), atol=1e-4, rtol=1e-4)
