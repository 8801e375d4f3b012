"""run.json: what a run is made of. docs/runs.md describes each field."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

FORMAT = 2

Count = Annotated[int, Meta(ge=1)]


class ModelRecord(Struct, kw_only=True):
    name: str
    spec: str | None
    sha256: str | None
    code_sha256: str | None
    answers: list[list[float]] | None
    random: bool
    mean: list[float] | None
    std: list[float] | None
    size: int | None
    preprocessing: str
    # A zero-shot model is made from these two.
    texts: list[str] | None = None
    prompt: str | None = None


class DataRecord(Struct, kw_only=True):
    name: str
    images: int
    shape: tuple[Count, Count, Count]
    sha256: str
    labels: str | None
    labels_sha256: str | None = None


class ClassesRecord(Struct):
    count: int
    names: list[str] | None


class AttackRecord(Struct, kw_only=True):
    method: str
    structure: Literal["element", "pixel", "region"]
    target: int | str | list[int] | None
    confidence: float | None
    settings: dict[str, Any]
    seed: int = 0
    code_sha256: str | None = None  # Of a user's own attack.
    images: int | None = None  # How many rows it has. None stands for one for each readable image.
    full_effort: bool = False  # It is `auto` with at least its default effort, whose failure means robustness.
    gate: bool = False  # A gate added it to the methods that the user chose.


class GoalRecord(Struct, kw_only=True, omit_defaults=True, frozen=True):
    kind: Literal["tags", "top-k", "vanish", "own"]
    threshold: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    k: int = 0
    name: str = ""  # That of a user's own goal.

    def __str__(self) -> str:
        return self.name or (f"top {self.k}" if self.k else f"{self.kind} at {self.threshold:g}")


class Settings(Struct, kw_only=True):
    methods: dict[str, AttackRecord]  # By the name in the `method` column.
    max_change: float | None
    budget: int | None
    smaller_budgets: list[int] = []  # These were searched first, in rising order.
    structure: str | None = None  # The one that the user asked for, and that every attack must then keep.
    mask: str | None
    seed: int  # The first attack's. It draws the random targets of them all.
    exhaustive: bool
    space: Literal["input", "file"] = "input"
    jpeg: int | None = None
    queries: int | None = None
    guide: str | None = None
    explanation: bool = False
    goal: GoalRecord | None = None  # None stands for the top class.

    @property
    def budgets(self) -> list[int]:
        """Every budget that was searched; none for a search for the smallest change."""
        return [] if self.budget is None else [*self.smaller_budgets, self.budget]


class Skipped(Struct):
    index: int
    image: str
    reason: str


class Manifest(Struct, kw_only=True):
    format_version: int = FORMAT
    begun_in_format: int = FORMAT
    complete: bool = False
    created: str
    versions: dict[str, str]
    model: ModelRecord
    data: DataRecord
    settings: Settings
    batch: Count
    batch_size: int | None = None
    device: str
    form: str | None = None
    loop: str | None = None
    diagnostics: list[str] = []
    skipped: list[Skipped] = []
    classes: ClassesRecord
