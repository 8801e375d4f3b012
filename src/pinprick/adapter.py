"""Pinprick's methods in the calling convention of Adversarial Library and AttackBench."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pinprick.attacker import attack
from pinprick.core.classifier import Model
from pinprick.core.method import Method
from pinprick.methods import method_named


def as_adv_lib(method: str | Method = "auto", **options: Any) -> Callable[..., Tensor]:
    """A function `attack(model, inputs, labels, targets=None, targeted=False)` that returns the attacked images.

    `options` are those of `pinprick.attack`, such as `structure` or `steps`. An image that is not fooled comes back
    clean. The model itself is searched, not a quicker copy, since these tools wrap it to count and check its calls.
    """
    chosen = method if isinstance(method, Method) else method_named(method)
    options.setdefault("form", "plain")

    def adapted(
        model: Model, inputs: Tensor, labels: Tensor, targets: Tensor | None = None, targeted: bool = False
    ) -> Tensor:
        # Adversarial Library passes the targets as `labels`; AttackBench passes both.
        truth = None if targeted and targets is None else labels
        target = None if not targeted else labels if targets is None else targets
        result = attack(model, inputs, truth, chosen, target=target, **options)
        return result.adversarial.to(inputs.dtype)

    return adapted
