"""A measured table, as its JSON file holds it."""

from pydantic import BaseModel


class Summary(BaseModel):
    """One metric over the seeds."""

    mean: float
    std: float | None
    interval: list[float]
    """The 95% bootstrap interval of the mean, over photos."""


class MeasuredRow(BaseModel):
    label: str
    skipped: str = ""
    runs: list[str] = []
    worlds: dict[str, dict[str, Summary]] = {}
    difference: dict[str, list[float]] = {}
    """For each world, its AUC less that of the row that the table compares with, then the 95% interval of that."""
    printed: dict[str, dict[str, float]] = {}


class MeasuredTable(BaseModel):
    title: str
    dataset: str
    backbone: str
    rows: list[MeasuredRow]
