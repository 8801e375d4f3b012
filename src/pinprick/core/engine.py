"""A model made ready for searching. It outlives a batch, so that forms are chosen and graphs captured once."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pinprick.core.classifier import Classifier
from pinprick.core.forms import PLAIN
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
    stand_in: tuple[str, Classifier] | None = None  # A float32 form for methods that bf16 harms, once one has asked.
    graphs: Graphs = field(default_factory=Graphs)
    on_steps: Callable[[int], None] = lambda steps: None  # Told of each stretch: its steps times its images.
