"""Every method is held to the public contract, by what it declares."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
from helpers import assert_true_result, linear_case
from scipy.special import softmax
from torch.overrides import TorchFunctionMode

import pinprick
from pinprick.core import loop
from pinprick.core.structure import Structure
from pinprick.methods import METHODS

STEPS = 50  # Enough for every method to succeed on the small network.
FEW = 12  # For checks that need no success.

every_method = pytest.mark.parametrize("name", METHODS)
every_structure = pytest.mark.parametrize(
    ("name", "structure"), [(name, unit.value) for name, kind in METHODS.items() for unit in kind.supports.structures]
)


def methods_with(ability):
    return pytest.mark.parametrize("name", [name for name, kind in METHODS.items() if getattr(kind.supports, ability)])


@pytest.fixture
def few(batch):
    return batch[0][:3], batch[1][:3]


def checked(model, images, labels, name, steps=STEPS, **arguments):
    result = pinprick.attack(model, images, labels, name, steps=steps, **arguments)
    assert_true_result(model, images, labels, result)
    assert (result.backwards <= steps).all()
    return result


def size(result):
    return result.elements if result.structure == "element" else result.pixels


@every_structure
def test_succeeds_in_each_structure_within_few_steps(net, few, name, structure):
    result = checked(net, *few, name, structure=structure)
    assert result.success.all()
    assert (result.method, result.structure) == (name, structure)


@methods_with("targets")
def test_reaches_a_target(name):
    model, images, labels = linear_case(3)
    result = checked(model, images, labels, name, target="worst")
    assert torch.equal(result.targets, model(images).argmin(1))
    # Fifty queries are too few for a random search to hit every target.
    assert (
        result.success.all()
        if result.backwards.any()
        else checked(model, images, labels, name, 300, target="worst").success.any()
    )


@methods_with("max_change")
def test_keeps_max_change(name):
    model, images, labels = linear_case(3)
    result = checked(model, images, labels, name, max_change=64 / 255)
    assert result.success.any()
    assert (result.adversarial - images).abs().max() <= 64.01 / 255


@methods_with("mask")
def test_keeps_to_the_mask(name):
    model, images, labels = linear_case(3)
    mask = torch.zeros(images.shape, dtype=torch.bool)
    mask[0, :, :, 3:], mask[1, 1] = True, True  # The third image may not change at all.
    result = checked(model, images, labels, name, mask=mask)
    assert result.success.any()
    assert result.status[2] == "failure"
    assert torch.equal(result.adversarial[~mask], images[~mask])


@every_method
def test_keeps_the_budget(name):
    model, images, labels = linear_case(3)
    for budget in (0, 1, 3, images[0].numel()):
        result = checked(model, images, labels, name, STEPS if budget > 3 else FEW, budget=budget)
        assert (size(result) <= budget).all()
        # SparseEvo seldom misses twice in a row, so a dozen queries do not show that the scores respond.
        assert set(result.status) <= {"success", "failure"} or name == "sparse-evo"
    assert result.success.all()


@every_method
@pytest.mark.parametrize("shape", [(4, 9, 7), (1, 1, 30)], ids=str)
def test_takes_any_shape_and_two_classes(name, shape):
    model, images, labels = linear_case(3, shape, classes=2)
    for unit in METHODS[name].supports.structures:
        assert checked(model, images, labels, name, structure=unit.value).success.any()


@every_method
def test_leaves_unchanged_values_of_an_unrounded_image_alone(name):
    model, images, _ = linear_case(3)
    images = images * 0.99 + 0.003
    assert checked(model, images, model(images).argmax(1), name).success.any()


@every_method
@pytest.mark.parametrize("factor", [2**-10, 2**10])
def test_succeeds_at_any_scale_of_logits(net, few, name, factor):
    assert checked(lambda images: factor * net(images), *few, name).success.all()


@every_method
def test_a_single_step_is_a_cap_and_no_crash(net, few, name):
    for steps in (1, 2, 5):
        result = checked(net, *few, name, steps)
        if METHODS[name].supports.scores_only and not METHODS[name].supports.prefers_gradients:
            assert (result.forwards <= steps).all()


@every_method
@pytest.mark.parametrize("fault", ["no gradient", "not finite"])
def test_a_broken_model_never_reads_as_robust(net, few, name, fault):
    def model(images):
        if fault == "no gradient":
            return net((255 * images).round() / 255)
        is_clean = (images[:, None] == few[0]).flatten(2).all(2).any(1, keepdim=True)
        return net(images) * torch.where(is_clean, 1, torch.nan)

    # Without a limit every miss is inconclusive anyway. Within this one, no method can succeed.
    result = checked(model, *few, name, budget=1, max_change=1 / 255)
    if fault == "no gradient" and METHODS[name].supports.scores_only:
        assert result.status == ["failure"] * 3
    else:
        assert result.status == ["inconclusive"] * 3
        assert all(
            ("gradients were zero" if fault == "no gradient" else "gave a value") in note for note in result.notes
        )


@methods_with("scores_only")
def test_needs_no_gradients_if_it_says_so(name):
    model, images, labels = linear_case(3)
    assert checked(lambda images: model(images).detach(), images, labels, name).success.all()


@methods_with("scores_only")
@pytest.mark.parametrize("coarse", [lambda z: torch.eye(4)[z.argmax(1)], lambda z: softmax(20 * z.numpy(), 1).round(1)])
def test_a_search_that_saw_no_signal_is_inconclusive(net, few, name, coarse):
    result = checked(lambda x: torch.as_tensor(coarse(net(x).detach())), *few, name, budget=1, max_change=8 / 255)
    assert result.status == ["inconclusive"] * 3
    assert all("did not respond" in note for note in result.notes)


@every_method
def test_refusals_name_the_methods_that_can(net, few, name):
    needs = [({"structure": unit.value}, lambda can, unit=unit: unit in can.structures) for unit in Structure] + [
        ({"target": "best"}, lambda can: can.targets),
        ({"max_change": 0.5}, lambda can: can.max_change),
        ({"mask": torch.ones(1, dtype=torch.bool)}, lambda can: can.mask),
    ]
    for arguments, able in needs:
        if able(METHODS[name].supports):
            assert pinprick.attack(net, *few, name, budget=0, **arguments).status == ["failure"] * 3
        else:
            with pytest.raises(ValueError, match=f"{name} does not support") as refusal:
                pinprick.attack(net, *few, name, **arguments)
            named = str(refusal.value).rpartition(": ")[2].rstrip(".").split(", ")
            assert named == [other for other, kind in METHODS.items() if able(kind.supports)]


@every_method
def test_repeats_itself_in_small_batches_and_touches_nothing(net, few, name):
    batches = []
    net.train().register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    weights, given = copy.deepcopy(net.state_dict()), copy.deepcopy(few)
    results = []
    for outer_seed in (1, 2):
        random_state = torch.manual_seed(outer_seed).get_state()
        results.append(pinprick.attack(net, *few, name, steps=2 * FEW, batch_size=2, seed=5))
        assert torch.equal(torch.get_rng_state(), random_state)

    assert torch.equal(results[0].adversarial, results[1].adversarial)
    assert torch.equal(results[0].forwards, results[1].forwards)
    assert max(batches) == 2
    assert all(module.training for module in net.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in net.parameters())
    torch.testing.assert_close((net.state_dict(), few), (weights, given), rtol=0, atol=0)


class NoHostData(TorchFunctionMode):
    """A copy from the host cannot be captured either, and the meta device would let it pass."""

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor, torch.Tensor.cuda)
        return function(*arguments, **keywords or {})


def step_on_meta(step, problem, state, model):
    """The meta device holds no values, so a step that reads one raises."""
    on_meta = replace(problem.guide.classifier, model=copy.deepcopy(model).to("meta"), device=torch.device("meta"))
    problem = replace(problem, guide=replace(problem.guide, classifier=on_meta))
    problem, state = (rows.map(lambda tensor: tensor.to("meta")) for rows in (problem, state))
    before = problem.signature(), state.signature()
    with NoHostData():
        step(problem, state)
    assert (problem.signature(), state.signature()) == before
    assert all(tensor.is_meta and len(tensor) == len(problem) for tensor in problem.tensors() + state.tensors())


@every_structure
def test_each_step_can_be_captured(monkeypatch, name, structure):
    model, images, labels = linear_case(2)
    repeat, seen = loop.repeat, set()

    def watched(step, problem, state, *arguments, **keywords):
        if step not in seen:
            assert "<locals>" not in step.__qualname__
            step_on_meta(step, problem, state, model)
            seen.add(step)
        return repeat(step, problem, state, *arguments, **keywords)

    for module in [module for key, module in sys.modules.items() if key.startswith("pinprick.")]:
        if vars(module).get("repeat") is repeat:
            monkeypatch.setattr(module, "repeat", watched)
    # StrAttack's refinement begins only where steps are plenty.
    pinprick.attack(model, images, labels, name, structure, steps=120 if name == "strattack" else STEPS, form="plain")
    assert seen


def test_the_meta_device_catches_a_wait_for_the_host(monkeypatch):
    monkeypatch.setattr(pinprick.Spgd, "_step", lambda _self, _problem, state: state.stalled.any().item())
    monkeypatch.setattr(pinprick.Spgd._step, "__qualname__", "Spgd._step")
    with pytest.raises(RuntimeError, match="meta"):
        test_each_step_can_be_captured(monkeypatch, "spgd", "pixel")
