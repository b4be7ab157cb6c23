"""The YAML file that describes some tables. docs/dvc.md says what each key does."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, model_validator

from pipeline.config import Count, Section, Seed, merge
from pipeline.methods.registry import STAGES, check_settings
from pipeline.settings_file import read_settings
from pipeline.utils.errors import choose

World = Literal["closed", "real", "open"]
Column = Literal["seen", "unseen", "hm", "hm_fixed", "auc", "attr", "obj"]


class Options(Section):
    """Those of `evaluate`."""

    names: bool = False
    transductive: bool = False
    feasibility: bool = False
    shortlist: Count | Literal[0] | None = None


class Row(Section):
    label: str
    stage: str
    set: dict[str, JsonValue] = {}
    worlds: list[World] | None = None
    """Of the table's worlds, those that this row is measured in."""
    protocol: Options = Options()
    printed: dict[str, dict[World, dict[Column, float]]] = {}
    """A paper's figures for this row, by dataset and world."""


class Sweep(Section):
    stage: str
    setting: str
    values: Annotated[list[int | float], Field(min_length=1)]
    log: bool = False


class Table(Section):
    title: str
    worlds: list[World] = ["closed", "real"]
    columns: list[Column] = ["seen", "unseen", "hm", "hm_fixed", "auc"]
    set: dict[str, JsonValue] = {}
    rows: list[Row] = []
    sweep: Sweep | None = None
    against: str | None = None
    """The label of the row that the others are compared with, on the same resampled photos."""

    @property
    def all_rows(self) -> list[Row]:
        if not (sweep := self.sweep):
            return self.rows
        return [Row(label=f"{value:g}", stage=sweep.stage, set={sweep.setting: value}) for value in sweep.values]

    @model_validator(mode="after")
    def _runnable(self) -> "Table":
        """Every row is checked before any is trained."""
        if self.against and self.against not in [row.label for row in self.all_rows]:
            raise ValueError(f"against names {self.against!r}, which is no row's label")
        for row in self.all_rows:
            choose("stage", row.stage, STAGES)
            check_settings(merge(self.set, row.set))
        return self


class Experiments(Section):
    seeds: Annotated[list[Seed], Field(min_length=1)]
    tables: dict[str, Table]


def read_experiments(path: Path) -> Experiments:
    return Experiments.parse(read_settings([path]), f"{path}, at")
