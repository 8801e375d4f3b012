"""`attack`, and the `Attacker` that keeps a prepared model between calls."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pinprick import arguments, preparation
from pinprick.assembly import assemble, no_images
from pinprick.core import diagnostics, reasons
from pinprick.core.classifier import Model, evaluation_mode, home_of, isolated
from pinprick.core.engine import Engine
from pinprick.core.forms import FORMS, PLAIN
from pinprick.core.goal import Goal, named_targets
from pinprick.core.limits import Limits
from pinprick.core.method import Method
from pinprick.core.problem import Problem, usual_lead
from pinprick.errors import InputError
from pinprick.methods import check_support, method_named
from pinprick.result import Result
from pinprick.search import Outcome, solve

BATCHES_IN_FLIGHT = 8  # Images queue in pools of so many batches, which refill the slots of those that finish.


def attack(
    model: Model,
    images: Any,
    labels: Any = None,
    method: str | Method = "auto",
    structure: str | None = None,
    target: Any = None,
    max_change: float | None = None,
    budget: int | None = None,
    mask: Any = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    *,
    confidence: float | None = None,
    form: str | None = None,
) -> Result:
    """Find the smallest change to each image that alters the model's decision, and verify it in 8 bits.

    Args:
        model: Any callable or `nn.Module` from images in [0, 1] to class scores.
        images: (N, C, H, W) or (C, H, W); float in [0, 1] or uint8.
        labels: The true classes; None means the model's own predictions.
        method: A name from `pinprick methods`, or a settings object such as `pinprick.Atos(steps=500)`.
        structure: "element", "pixel" or "region"; None is the method's own.
        target: None (untargeted), "best", "random", "worst", a class index, or one index per image.
        max_change: A hard limit on any one value's change, such as 8/255.
        budget: At most this many elements (element) or pixels (pixel, region); None asks for as few as possible.
        mask: True where the image may change; broadcast to the images.
        steps: Gradient evaluations per image; None is the method's own.
        batch_size: None is chosen to fit the device.
        seed: Seeds the search. The global random state is left as it was.
        confidence: The softmax probability that the target must reach; None asks only that it wins.
        form: "plain", "fused", "bf16" or "fp16": the form of the model to search. None takes the quickest.
    """
    return Attacker(model, batch_size=batch_size, form=form).attack(
        images, labels, method, structure, target, max_change, budget, mask, steps, seed, confidence=confidence
    )


class Attacker:
    """Attacks one model many times, and probes it, chooses its form and captures its graphs only once.

    Any form but "plain" keeps weights derived from the model's: make a new `Attacker` when they change.
    `progress` is called now and then with an estimate of the share of the present call that is done.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        form: str | None = None,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        if not callable(model):
            raise InputError(f"model is a {type(model).__name__}: give a module or a function from images to scores.")
        if form is not None and form not in FORMS:
            raise InputError(f"form is {form!r}: use one of {', '.join(FORMS)}.")
        self.model, self.form, self.progress = model, form, progress
        self.batch_size = arguments.as_count(batch_size, "batch_size", 1)
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._formed_for: dict[Engine, int] = {}  # The passes of the job for which its form was chosen.

    def attack(
        self,
        images: Any,
        labels: Any = None,
        method: str | Method = "auto",
        structure: str | None = None,
        target: Any = None,
        max_change: float | None = None,
        budget: int | None = None,
        mask: Any = None,
        steps: int | None = None,
        seed: int = 0,
        *,
        confidence: float | None = None,
    ) -> Result:
        """As `pinprick.attack`."""
        started = time.perf_counter()
        method = method if isinstance(method, Method) else method_named(method)
        if steps is not None:
            method = replace(method, steps=arguments.as_count(steps, "steps", 1))
        unit = check_support(method, structure, target is not None, max_change is not None, mask is not None)
        arguments.check_confidence(confidence, target is not None)
        with torch.inference_mode(False):
            given = arguments.as_images(images)
            labels = None if labels is None else arguments.as_classes(labels, "labels", len(given)).to(given.device)
            target = arguments.as_target(target, len(given))
            budget, max_change = arguments.as_count(budget, "budget", 0), arguments.as_max_change(max_change)
            limits = Limits(unit, budget, max_change, arguments.as_mask(mask, given))
        device, seed = home_of(self.model, given).device, arguments.as_count(seed, "seed", 0) or 0

        with isolated(device, seed), evaluation_mode(self.model) as switched:
            if len(given) == 0:
                return no_images(given.float(), method, limits, target is not None)
            engine = self._engine(given)
            images = given.float()
            clean = preparation.clean_pass(engine, images)
            labels = clean.logits.argmax(1) if labels is None else labels
            goal = _goal(clean.logits, preparation.safe_tolerance(engine, images, clean), labels, target, confidence)
            notes = _unattackable(clean, labels, goal)
            correct = clean.logits.argmax(1) == labels
            attackable = correct & torch.tensor([not note for note in notes], device=images.device)
            outcome = self._search(engine, method, goal, limits, images, clean.logits, attackable, notes)
            noticed = diagnostics.noticed(engine, switched)
            return assemble(
                engine, method, limits, goal, images, labels, clean.logits, outcome, notes, noticed, started
            )

    def logits(self, images: Any) -> Tensor:
        """The model's own (N, K) logits, read as an attack reads them; NaN for an image on which it raises."""
        with torch.inference_mode(False):
            given = arguments.as_images(images)
        with isolated(home_of(self.model, given).device, 0), evaluation_mode(self.model):
            return preparation.clean_pass(self._engine(given), given.float()).logits

    def _engine(self, images: Tensor) -> Engine:
        home = home_of(self.model, images)
        key = (images.shape[1:], home.device, home.dtype)
        if key not in self._engines:
            # The probe runs on the first call alone, and must not move the search's random numbers.
            with isolated(home.device, 0):
                self._engines[key] = preparation.start_engine(self.model, images, self.batch_size)
        return self._engines[key]

    def _search(
        self,
        engine: Engine,
        method: Method,
        goal: Goal,
        limits: Limits,
        images: Tensor,
        logits: Tensor,
        attackable: Tensor,
        notes: list[str],
    ) -> Outcome:
        """Attack pool after pool on the model's device, and add each image's note to `notes`."""
        outcome, queue = Outcome.untouched(images, logits), attackable.nonzero()[:, 0]
        if len(queue) == 0:
            return outcome
        steps, device = method.steps or method.usual_steps, engine.own.device
        passes, earlier = len(queue) * steps, self._formed_for.get(engine)
        # A short first call, such as a trial, must not hold a long job to the plain form.
        if earlier is None or (self.form is None and engine.form == PLAIN and passes >= 2 * earlier):
            preparation.choose_form(engine, self.form, images[queue[: engine.batch_size]], passes)
            self._formed_for[engine] = passes
        meter = engine.on_steps = _Meter(self.progress, len(queue), steps)
        for rows in queue.split(BATCHES_IN_FLIGHT * engine.batch_size):
            meter.start(len(rows))

            def there(tensor: Tensor, rows: Tensor = rows) -> Tensor:
                return tensor[rows].to(device)

            posed = goal.map(there), limits.map(there), there(images), there(logits)
            problem = Problem.pose(engine, *posed, preparation.overhead(engine, steps), usual_lead(logits))
            part, its_notes = solve(method, problem, there(logits))
            outcome.put(rows, part.map(lambda tensor: tensor.to(images.device)))
            for row, note in zip(rows.tolist(), its_notes, strict=True):
                notes[row] = note
        self.progress(1.0)
        return outcome


class _Meter:
    """Turns steps into a share of the call. A pool that takes more steps than expected waits at its own end."""

    def __init__(self, report: Callable[[float], None], images: int, steps: int) -> None:
        self.report, self.images, self.steps = report, images, steps
        self.done = self.started = 0.0

    def start(self, images: int) -> None:
        self.done, self.started = self.started, self.started + images

    def __call__(self, steps: int) -> None:
        self.done = min(self.done + steps / self.steps, self.started)
        self.report(self.done / self.images)


def _goal(
    logits: Tensor, tolerance: Tensor, labels: Tensor, target: Tensor | str | None, confidence: float | None
) -> Goal:
    arguments.check_known(labels, "labels", logits.shape[1])
    if target is None:
        return Goal(labels, tolerance, targeted=False)
    targets = named_targets(target, logits, labels) if isinstance(target, str) else target.to(labels.device)
    arguments.check_known(targets, "target", logits.shape[1])
    return Goal(targets, tolerance, targeted=True, confidence=confidence)


def _unattackable(clean: preparation.CleanPass, labels: Tensor, goal: Goal) -> list[str]:
    """For each image, why no attack on it would mean anything; empty if one would."""
    finite = clean.logits.isfinite().all(1).tolist()
    own_class = ((goal.classes == labels) & (clean.logits.argmax(1) == labels) & goal.targeted).tolist()
    return [
        clean.crashes.get(row, reasons.NOT_FINITE) if not finite[row] else reasons.OWN_CLASS if own else ""
        for row, own in enumerate(own_class)
    ]
