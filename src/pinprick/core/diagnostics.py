"""Checks on a model before it is attacked, and the reasons why an image that resisted is not called robust."""

import torch
from torch import Tensor, nn

from pinprick.core.classifier import Classifier, model_failures
from pinprick.core.ledger import Ledger
from pinprick.core.outputs import Output
from pinprick.errors import ModelError

PROBE_IMAGES = 4
DRAWS = 16  # Of a random model: to estimate its noise, and again for each success.
NOISE_DEVIATIONS = 3

TRAINING = "The model was in training mode. It was attacked in evaluation mode, and its modes are as before."
RANDOM = f"The model is random. A success holds on {DRAWS} draws, with room to spare; the rest are inconclusive."
NO_AUTOGRAD = "The model gives no gradients. Only methods that work on scores alone can attack it."
OUTPUTS = {
    Output.SQUASHED: "The model returns probabilities. The search used the logits behind them, which do not saturate.",
    Output.PROBABILITIES: "The model returns probabilities. The search used their logarithms.",
}

SCORES_ONLY = "searched with scores alone: the gradients were zero, not finite or missing"
NO_GRADIENT = "the gradients were zero, not finite or missing; 'auto' and 'sparse-rs' can go on without them"
NOT_FINITE = "the model gave a value that is not finite"
NOT_REPEATABLE = "the model is random, so a miss says little"
REFUTED = "the search's best change did not pass the verdict"
TOO_FEW_STEPS = "too few steps to search; raise steps"
OWN_CLASS = "the target is the image's own class"


def probe(classifier: Classifier, sample: Tensor) -> tuple[Tensor, bool]:
    """Logits to compare with another pass's, and whether autograd reaches the images."""
    try:
        with torch.enable_grad(), model_failures():
            images = sample.to(classifier.device, copy=True).requires_grad_()
            logits = classifier(images)
            torch.autograd.grad(logits.sum(), images)
    except ModelError:
        return classifier.logits(sample, len(sample)), False
    return logits.detach(), True


def depends_on_mode(modules: list[nn.Module]) -> bool:
    """Whether training mode mattered: a new network is in it even when it has no such layer."""
    return any(word in type(module).__name__ for module in modules for word in ("Drop", "BatchNorm", "RReLU"))


def mostly_blind(ledger: Ledger) -> Tensor:
    return 2 * ledger.blind > ledger.backwards
