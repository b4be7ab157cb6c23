"""`history.jsonl`: a line for each time that a model folder's model was replaced, or was not."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from pipeline.utils.errors import PipelineError
from pipeline.utils.outputs import refuse_to_replace

FORMAT_VERSION = 1
HISTORY = "history.jsonl"


class Attempt(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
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
    figure: Literal["top1", "f1"] = "top1"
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
        if any(attempt.format_version > FORMAT_VERSION for attempt in attempts):
            raise PipelineError(f"{path} is from a newer release. Upgrade pipeline.")
        return attempts
    refuse_to_replace(path)
    return []


def history_with(out: Path, attempt: Attempt) -> bytes:
    return "".join(f"{each.model_dump_json()}\n" for each in (*read_history(out), attempt)).encode()
