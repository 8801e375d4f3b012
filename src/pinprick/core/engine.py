"""A model made ready for searching. It outlives a batch, so that forms are chosen and graphs captured once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from torch import Tensor

from pinprick.core.classifier import Classifier
from pinprick.core.forms import PLAIN, first_faithful
from pinprick.core.graphs import Graphs


@dataclass(eq=False)
class Engine:
    own: Classifier  # The user's model: it has the last word.
    search: Classifier  # The same function in the form that is searched.
    batch_size: int
    classes: int = 2
    form: str = PLAIN
    differentiable: bool = True
    draws: int = 1  # How often a success must repeat: more than once if the model is random.
    graphs: Graphs = field(default_factory=Graphs)
    on_steps: Callable[[int], None] = lambda steps: None  # Told of each stretch: its steps times its images.
    _stand_in: "Engine | None" = None  # Kept, since a graph belongs to the engine for which it was captured.

    def without_bf16(self, sample: Tensor) -> "Engine":
        """This engine, or its like in float32 if its form is bf16."""
        if self.form != "bf16":
            return self
        if self._stand_in is None:
            form, search = first_faithful(self.own, ["fused"], sample)
            self._stand_in = replace(self, form=form, search=search)
        self._stand_in.batch_size, self._stand_in.on_steps = self.batch_size, self.on_steps
        return self._stand_in
