"""What a model folder records: `learned.json` says which run is live, and `history.jsonl` what each night did.

This needs no torch, so a day on which nothing changed costs little.
"""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from pipeline.data.manifest import Label
from pipeline.model.last import LEARNED, STATE
from pipeline.utils.checksums import check_overwrite, refuse_to_replace, with_checksum
from pipeline.utils.errors import PipelineError
from pipeline.workflows.learn.gate import HeldOutAnswer, PhotoCounts, Standing

FORMAT_VERSION = 3
PREVIOUS, FITTED = "previous.onnx", f"{LEARNED}/fitted"

HISTORY_VERSION = 1
HISTORY = "history.jsonl"


class MenuLine(NamedTuple):
    """One dish of a menu."""

    label: Label
    name: str
    photos: PhotoCounts


class Measured(BaseModel, frozen=True):
    """A model's menu and its held-out answers. With these stored, the gate needs none of yesterday's photos."""

    dishes: list[MenuLine]
    answers: dict[str, tuple[list[int], list[int], bool]]
    """For each photo's digest: the dish of each portion shown and answered, and whether it was unfamiliar."""
    not_ours: dict[str, bool]
    bills: dict[str, Any] | None = None
    """For trays, what `evaluate --detailed` gives on those photos."""

    def standing(self, name: Callable[[MenuLine], str], fit: str, removed: frozenset[str] = frozenset()) -> Standing:
        names = list(map(name, self.dishes))
        answers = {
            digest: HeldOutAnswer(Counter(names[i] for i in shown), Counter(names[i] for i in answered), unfamiliar)
            for digest, (shown, answered, unfamiliar) in self.answers.items()
        }
        return Standing(
            {name: line.photos for name, line in zip(names, self.dishes)}, answers, removed, fit, self.not_ours
        )


class Served(BaseModel, frozen=True):
    """A model as it was published. Its run's menu may have been changed since."""

    run: str
    """The name of its folder among the kept runs."""
    stage: str
    identity: str
    changes: list[str]
    """The ids of the menu's changes that it was published with."""
    precision: str
    thresholds: dict[str, float | None]
    since: float = 0.0
    dish_of: dict[str, Label] = {}
    """The dish that each correction was taken to mean."""
    measured: Measured | None = None
    """None for a model that `learn` found in the folder, and has not yet replaced."""

    def is_same_model(self, other: "Served") -> bool:
        fields = {"identity", "changes", "precision", "thresholds"}
        return self.model_dump(include=fields) == other.model_dump(include=fields)


class State(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    live: Served | None = None
    previous: Served | None = None
    rolled_back: str = ""
    """The identity of the run that the user went back from."""
    sources: list[str] = []
    """The folders and tables that have been read."""
    stamp: str = ""
    """A digest of all that `learn` last read and wrote."""
    figure: str = "top1"
    top1: float | None = None
    """The live model's headline figure, whichever `figure` that is."""
    run: str = ""
    """From format 1, which kept the live run outside the folder: where that was."""

    @classmethod
    def load(cls, out: Path) -> "State":
        check_overwrite(path := out / STATE, "learned")
        saved = json.loads(path.read_bytes() or "{}") if path.is_file() else {}
        if (version := saved.pop("format_version", 1)) > FORMAT_VERSION:
            raise PipelineError(f"{path} has format version {version}, from a newer release. Upgrade pipeline.")
        for served in filter(None, (saved.get("live"), saved.get("previous"))):
            if version < 3 and served["stage"] == "locate":  # Its answers have no counts, so it is measured again.
                served["measured"] = None
        return cls.model_validate(saved)

    def as_bytes(self) -> bytes:
        return with_checksum(self.model_dump(mode="json"), indent=None)

    def updated(self, **fields: object) -> "State":
        return self.model_copy(update=fields)

    @property
    def undone(self) -> set[str]:
        """The ids of the menu's changes that a rollback took back."""
        return set(self.previous.changes) - set(self.live.changes) if self.live and self.previous else set()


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


def read_history(out: Path) -> list[Attempt]:
    """Oldest first. A file of that name that holds anything else is the user's, and is refused."""
    path = out / HISTORY
    with suppress(FileNotFoundError, IsADirectoryError, ValidationError):
        attempts = [Attempt.model_validate_json(line) for line in path.read_bytes().splitlines() if line.strip()]
        if any(attempt.format_version > HISTORY_VERSION for attempt in attempts):
            raise PipelineError(f"{path} is from a newer release. Upgrade pipeline.")
        return attempts
    refuse_to_replace(path)
    return []


def history_with(out: Path, attempt: Attempt) -> bytes:
    return "".join(f"{each.model_dump_json()}\n" for each in (*read_history(out), attempt)).encode()
