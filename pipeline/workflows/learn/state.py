"""What `learn` keeps in a model folder's record. This needs no torch, so a quiet night costs little."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from pipeline.model.last import Published
from pipeline.model.record import Record, Table

HISTORY_VERSION = 1


class PhotoCounts(NamedTuple):
    """How many a dish was trained on."""

    filed: int
    corrections: int = 0


class MenuLine(NamedTuple):
    dish: str
    """Its id."""
    name: str
    photos: PhotoCounts


class Measured(BaseModel, frozen=True):
    """A model's menu and its held-out answers. With these stored, the gate needs none of yesterday's photos or runs."""

    dishes: list[MenuLine]
    answers: dict[str, tuple[list[int], list[int], bool]]
    """For each photo's digest: the dish of each portion shown and answered, and whether it was unfamiliar."""
    not_ours: dict[str, bool]
    bills: dict[str, Any] | None = None
    """For trays, what `evaluate --detailed` gives on those photos."""


class Served(Published, frozen=True):
    stage: str
    precision: str
    corrections: list[str] = []
    """The keys of those that it learned from."""
    measured: Measured | None = None
    """None for a model that `learn` found in the folder, and has not yet replaced."""

    def is_same_model(self, other: "Served") -> bool:
        fields = {"identity", "changes", "precision", "thresholds"}
        return self.model_dump(include=fields) == other.model_dump(include=fields)


class State(BaseModel, frozen=True):
    live: Served | None = None
    previous: Served | None = None
    export: str = ""
    """The digest of the description of the export that is to be served."""
    best: Measured | None = None
    """Of the best recent model, unless that is the live one."""
    models_since_best: int = 0
    rolled_back: str = ""
    """The identity of the run that the user went back from."""
    sources: list[str] = []
    """The folders and tables that have been read."""
    stamp: str = ""
    """A digest of all that `learn` last read and wrote."""
    attempts_settled: int = 0
    """How many attempts there were when `learn` last ended well."""
    figure: str = "top1"
    top1: float | None = None
    """The live model's headline figure, whichever `figure` that is."""
    run: str = ""
    """Where the first `learn` kept the live run, outside the folder."""

    def updated(self, **fields: object) -> "State":
        return self.model_copy(update=fields)


class LearnedCorrection(BaseModel, frozen=True):
    """One dish of a correction that has gone live. Its key holds the photo's digest, its time and the name given."""

    dish: str
    """Its id, or nothing for "not ours"."""
    portions: int = 1
    source: str = ""
    rolled_back: bool = False


class Attempt(BaseModel, frozen=True):
    format_version: int = HISTORY_VERSION
    time: str = Field(default_factory=lambda: datetime.now().astimezone().isoformat(timespec="seconds"))
    verdict: Literal["replaced", "forced", "refused", "stopped", "rolled back"]
    """A refusal is the gate's. An attempt that was stopped did not get that far."""
    reasons: list[str] = []
    run: str = ""
    """The new model's identity."""
    photos: int = 0
    corrections: int = 0
    menu: list[str] = []
    new_dishes: list[str] = []
    held_back: list[str] = []
    figure: str = "top1"
    before: float | None = None
    after: float | None = None
    interval: tuple[float, float] | None = None
    compared: int = 0
    """How many photos the figures are from."""


class Nights:
    """The tables of a record that only a model folder uses."""

    def __init__(self, record: Record) -> None:
        self.states, self.attempts = Table[State](record, "state", State), Table[Attempt](record, "attempts", Attempt)
        self.corrections = Table[LearnedCorrection](record, "corrections", LearnedCorrection)

    @property
    def state(self) -> State:
        return self.states.get("state") or State()

    @property
    def history(self) -> list[Attempt]:
        """Oldest first."""
        return list(self.attempts.all().values())
