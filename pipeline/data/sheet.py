"""Read and write tables as spreadsheets and people save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pipeline.errors import PipelineError
from pipeline.files import read_text

HEADER_WITHIN = 50
FORMULA = ("=", "+", "-", "@", "\t", "\r")

Columns = Mapping[str, Sequence[str]]
"""For each column, the headings that mean it, best first."""


class NoHeader(PipelineError):
    """No line of the table has the required headings."""


def read_rows(
    path: Path, required: Columns, optional: Columns, wording: str = ""
) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The columns that a table has, and its rows as (line number, trimmed cells) over all the columns asked for.

    The header is the first line that has the required headings under some separator, so titles above it do no harm.
    No heading serves two required columns. `wording` describes the required ones in an error.
    """
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for separator in ",\t;|":
            headings = [_heading(cell) for cell in line.split(separator)]
            matches = [set(names) & set(headings) for names in required.values()]
            if all(matches) and len(set().union(*matches)) >= len(required):
                headings = [_heading(cell) for cell in next(csv.reader([line], delimiter=separator))]
                places: dict[str, int | None] = {}
                for column, names in required.items():
                    taken = [headings[place] for place in places.values() if place is not None]
                    places[column] = _place(path, headings, [name for name in names if name not in taken])
                places |= {column: _place(path, headings, names) for column, names in optional.items()}
                present = [column for column, place in places.items() if place is not None]
                return present, _rows(path, lines, number + 1, separator, headings, list(places.values()))
    raise NoHeader(
        f"{path} has no header with the columns {wording or ', '.join(required)} in its first {HEADER_WITHIN} lines. "
        f"It starts with: {lines[0][:80]!r}"
    )


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]+", " ", cell).strip().lower()


def _place(path: Path, headings: list[str], names: Sequence[str]) -> int | None:
    name = next((name for name in names if name in headings), None)
    if name and headings.count(name) > 1:
        raise PipelineError(f"{path} has two columns headed {name!r}. Rename or remove one.")
    return headings.index(name) if name else None


def _rows(
    path: Path, lines: list[str], start: int, separator: str, headings: list[str], places: list[int | None]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
    width, number = len(headings), start
    indices = [width if place is None else place for place in places]
    try:
        for cells in reader:
            first, number = number + 1, start + reader.line_num
            if any(map(str.strip, cells[width:])):
                raise PipelineError(
                    f"{path} row {first} has more cells than the header. Put quotes round a value with a {separator!r}."
                )
            cells += [""] * (width + 1 - len(cells))
            values = [cells[index].strip() for index in indices]
            if number > first and any("\n" in value for value in values):
                raise PipelineError(f"{path} row {first} has a line break in a cell, or a quote that is never closed.")
            if any(values) and not (
                values[0].lower() == headings[indices[0]] and list(map(_heading, cells[:width])) == headings
            ):
                yield first, values
    except csv.Error as error:
        raise PipelineError(f"{path} row {number + 1} cannot be read ({error}). Is a quote never closed?") from error


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text can be taken for a formula."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA) else cell for cell in row] for row in rows
    )
    return out.getvalue()
