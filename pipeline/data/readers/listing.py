"""Photos with their labels as the user wrote them, whatever the layout."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pipeline.data.manifest import Box, Problem

Written = tuple[str, str, str]
"""An attribute, an object and a name, as a user wrote them. Either the first two or the last may be empty."""
NOTHING: Written = ("", "", "")


class Row(NamedTuple):
    """One dish in one photo. An empty tray has one row, of `NOTHING`."""

    image: str
    written: Written
    split: str = ""
    """Empty if none was given."""
    group: str = ""
    line: int = 0
    box: Box | None = None
    corrected: bool = False
    time: float = 0.0
    """When a correction was made."""


@dataclass
class Listing:
    layout: str
    """What was recognised, in words."""
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    tables: list[Path] = field(default_factory=list)
    """The files that the labels were read from."""
    several: bool = False
    """Whether the layout itself says that a photo may show several dishes."""
    unlabelled: list[str] = field(default_factory=list)
    """Photos that need no label: those of a test, or those that a tool marked so."""

    def note(self, kind: str, message: str) -> None:
        self.problems.append(Problem(kind, message, note=True))
