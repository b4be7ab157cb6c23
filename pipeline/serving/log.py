"""`serve --log`: a line of JSON for each answer and correction. It holds no photo, and no photo's name."""

import hashlib
import heapq
import io
import logging
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from pipeline.data.manifest import OFF_MENU, Correction
from pipeline.scoring.prediction import Prediction
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
REMEMBERED = 10_000
"""A correction is tied to the answer for the same photo, if that is among this many latest ones."""
START = b'{"format_version":'


class Entry(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    event: Literal["answer", "correction", "withdrawal"]
    id: str | int
    """Of the answer, or of the correction that is made or taken back."""
    time: datetime = Field(default_factory=lambda: datetime.now().astimezone())
    dishes: list[str] | None = None
    """One for each portion."""
    model: str | None = None
    confidence: float | None = None
    unsure: bool | None = None
    off_menu: bool | None = None
    unknown: int | None = None
    answer: str | None = None
    """The id of the answer that a correction is of."""


class ServiceLog:
    """The file is opened for each line, so it can be rotated, and shared by several services."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock, self._answers = path, threading.Lock(), OrderedDict[bytes, str]()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("ab").close()
            with (
                path.open("rb") if path.is_file() else io.BytesIO() as file
            ):  # A stream, such as /dev/stdout, is not read.
                first = file.readline(2**20)
        except OSError as error:
            raise PipelineError(f"The log {path} cannot be written: {error.strerror}.") from error
        if (
            first
            and not path.is_relative_to("/dev")
            and not (_entry(first, path) or (first.startswith(START) and b'"event"' in first))
        ):
            raise PipelineError(f"{path} is not a log of this service. Give --log a new file.")

    def answered(self, number: str, model: str, found: Prediction, photo: bytes) -> None:
        with self._lock:
            self._answers[digest := hashlib.sha256(photo).digest()] = number
            self._answers.move_to_end(digest)
            if len(self._answers) > REMEMBERED:
                self._answers.popitem(last=False)
        entry = Entry(
            event="answer",
            id=number,
            model=model,
            dishes=[each.name for each in (found.top[:1] if found.items is None else found.items)],
            confidence=found.top[0].probability if found.confidence is None else found.confidence,
            unsure=found.unsure,
            off_menu=found.off_menu,
            unknown=None if found.unknown is None else len(found.unknown),
        )
        self._write(entry)

    def corrected(self, correction: Correction, photo: bytes) -> None:
        answer = self._answers.get(hashlib.sha256(photo).digest())
        self._write(Entry(event="correction", id=correction.id, dishes=correction.dishes, answer=answer))

    def withdrawn(self, correction: Correction) -> None:
        self._write(Entry(event="withdrawal", id=correction.id))

    def _write(self, entry: Entry) -> None:
        """A full disk must not stop the queue at the till."""
        try:
            with self._lock, self.path.open("ab") as file:
                file.write(f"{entry.model_dump_json(exclude_none=True)}\n".encode())
        except OSError as error:
            log.warning("A line was not written to %s: %s", self.path, error.strerror)


def _entry(line: bytes, path: Path) -> Entry | None:
    """A line that a full disk cut short is followed by the next one, which still counts."""
    with suppress(ValidationError):
        entry = Entry.model_validate_json(line[max(0, line.rfind(START)) :])
        if entry.format_version > FORMAT_VERSION:
            raise PipelineError(f"{path} is from a newer release. Upgrade pipeline.")
        return entry
    return None


def read_log(path: Path) -> Iterator[Entry]:
    broken = whole = 0
    with path.open("rb") as file:
        for line in filter(bytes.strip, file):
            entry = _entry(line, path)
            broken, whole = broken + (not entry), whole + bool(entry)
            yield from [entry] if entry else []
    if broken and not whole:
        raise PipelineError(f"{path} is not a log that `pipeline serve --log` wrote.")
    if broken:
        log.warning("%d lines of %s cannot be read, and are left out", broken, path)


class Day(NamedTuple):
    date: str
    answers: int
    unsure: int
    corrected: int

    @property
    def unsure_share(self) -> float:
        return 100 * self.unsure / max(1, self.answers)

    @property
    def corrected_share(self) -> float:
        return 100 * self.corrected / max(1, self.answers, self.corrected)


def _in_order(paths: Sequence[Path]) -> Iterator[Entry]:
    """Rotated files may be named in any order, and a line that is in two of them counts once."""
    seen = set[tuple[str, str | int, datetime]]()
    for entry in heapq.merge(*map(read_log, paths), key=lambda entry: entry.time):
        if (key := (entry.event, entry.id, entry.time)) not in seen:
            seen.add(key)
            yield entry


def by_day(*paths: Path) -> list[Day]:
    """In the service's own time zone. An answer is corrected if its last standing correction says something else."""
    answers, unsure = Counter[str](), Counter[str]()
    given: dict[str | int | None, tuple[str, list[str]]] = {}
    corrections: dict[int, Entry] = {}
    line_of: dict[str | int, int] = {}
    for line, entry in enumerate(_in_order(paths)):
        if entry.event == "answer":
            answers[date := str(entry.time.date())] += 1
            unsure[date] += bool(entry.unsure)
            given[entry.id] = date, sorted(entry.dishes or ()) if not entry.off_menu else [OFF_MENU]
        elif entry.event == "correction":
            if (first := corrections.get(line_of.get(entry.id, -1))) and first.dishes == entry.dishes:
                continue  # It was saved again.
            corrections[line], line_of[entry.id] = entry, line
        else:
            corrections.pop(line_of.get(entry.id, -1), None)
    corrected = Counter[str]()
    for entry in {entry.answer or line: entry for line, entry in corrections.items()}.values():
        date, answered = given.get(entry.answer, (str(entry.time.date()), []))
        corrected[date] += answered != sorted(entry.dishes or ())
    return [Day(date, answers[date], unsure[date], corrected[date]) for date in sorted(answers | corrected)]
