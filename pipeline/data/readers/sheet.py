"""Read and write tables as spreadsheets, labelling tools and people save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_text

HEADER_WITHIN = 50
SEPARATORS = ",\t;|"
FORMULA = ("=", "+", "-", "@", "\t", "\r")
FAILED_FORMULA = re.compile(
    r"#[¡¿]?[^\W\d][\w./ ]*[!?]|#(N/?[ABDV]|N\.A\.|N\.D\.?|N\.B\.|Н/Д|Δ/Υ|I/T|NUL|PUUTTUU|SAKNAS|HIÁNYZIK|YOK|BRAK"
    r"|NEDOSTUPNÝ|NEN[IÍ]_K_DISPOZICI|GETTING_DATA)|#{3,}|(Err|Fehler|Erreur|Errore):5\d\d",
    re.IGNORECASE,
)
"""What a spreadsheet shows for one, in any of its languages. It counts as an empty cell."""

Columns = Mapping[str, Sequence[str]]
"""For each column, the headings that mean it, best first."""
Rows = Iterator[tuple[int, list[str]]]
"""Each with its line number."""


class NoHeader(PipelineError):
    """No line of the table has the required headings."""


def read_grid(path: Path, required: Columns, wording: str = "") -> tuple[list[str], Rows]:
    """A table's headings, and its rows with a trimmed cell for each.

    The header is the first line that has the required headings under some separator, so titles above it do no harm.
    No heading serves two required columns. `wording` describes the required ones in an error.
    """

    def has_required(cells: Iterable[str]) -> bool:
        matches = [set(names) & set(map(heading, cells)) for names in required.values()]
        return all(matches) and len(set().union(*matches)) >= len(required)

    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl"):
        records = read_records(path, text)
        if has_required(keys := list(dict.fromkeys(key for _, record in records for key in record))):
            return keys, ((number, [record.get(key, "") for key in keys]) for number, record in records)
    lines = text.split("\n")
    for number, line in enumerate(lines[:HEADER_WITHIN] if "json" not in path.suffix.lower() else ()):
        for separator in SEPARATORS:
            if has_required(line.split(separator)):
                headings = [
                    cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                ]
                return headings, _rows(path, lines, number + 1, separator, headings)
    raise NoHeader(
        f"{path} has no header with the columns {wording or ', '.join(required)} in its first {HEADER_WITHIN} lines. "
        f"It starts with: {lines[0][:80]!r}"
    )


def read_rows(path: Path, required: Columns, optional: Columns, wording: str = "") -> tuple[list[str], Rows]:
    """The columns that a table has, and its rows over all the columns asked for."""
    written, rows = read_grid(path, required, wording)
    headings, places = list(map(heading, written)), dict[str, int | None]()
    for column, names in required.items():
        taken = [headings[place] for place in places.values() if place is not None]
        places[column] = place_of(path, headings, [name for name in names if name not in taken])
    places |= {column: place_of(path, headings, names) for column, names in optional.items()}

    def picked() -> Rows:
        for number, cells in rows:
            values = ["" if place is None else cells[place] for place in places.values()]
            if any("\n" in value for value in values):
                raise PipelineError(f"{path} row {number} has a line break in a cell, or a quote that is never closed.")
            if any(values):
                yield number, values

    return [column for column, place in places.items() if place is not None], picked()


def heading(cell: str) -> str:
    return re.sub(r"[\W_]+", " ", cell).strip().lower()


def place_of(path: Path, headings: list[str], names: Sequence[str]) -> int | None:
    name = next((name for name in names if name in headings), None)
    if name and headings.count(name) > 1:
        raise PipelineError(f"{path} has two columns headed {name!r}. Rename or remove one.")
    return headings.index(name) if name else None


def _rows(path: Path, lines: list[str], start: int, separator: str, headings: list[str]) -> Rows:
    reader = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
    width, number, header = len(headings), start, [each.lower() for each in headings]
    try:
        for written in reader:
            first, number, cells = number + 1, start + reader.line_num, list(map(str.strip, written))
            if any(cells[width:]):
                raise PipelineError(
                    f"{path} row {first} has more cells than the header. Put quotes round a value with a {separator!r}."
                )
            cells = ["" if FAILED_FORMULA.fullmatch(cell) else cell for cell in (cells + [""] * width)[:width]]
            if any(cells) and (cells[0].lower() != header[0] or list(map(str.lower, cells)) != header):
                yield first, cells
    except csv.Error as error:
        raise PipelineError(f"{path} row {number + 1} cannot be read ({error}). Is a quote never closed?") from error


def as_text(cell: str) -> str:
    """A cell without the mark that `as_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA) else cell


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """CSV in which no text can be taken for a formula."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA) else cell for cell in row] for row in rows
    )
    return out.getvalue()


def read_records(path: Path, text: str) -> list[tuple[int, dict[str, str]]]:
    """Each record's number, and its fields as text. JSON of another shape has none."""
    number = 1
    try:
        if path.suffix.lower() == ".jsonl":
            lines = enumerate(text.split("\n"), 1)
            records = [(number := place, json.loads(line)) for place, line in lines if line.strip()]
        else:
            records = list(enumerate(_listed(json.loads(text)), 1))
        return [(place, _flat(record)) for place, record in records if isinstance(record, dict)]
    except (ValueError, RecursionError) as error:
        raise PipelineError(f"{path} is not valid JSON, from line {number} on: {error}.") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise PipelineError(f"{path} is not laid out as Label Studio or FiftyOne export labels: {error!r}.") from error


def labels_in(value: Any) -> list[str]:
    """The labels in a value that is one, a list of some, or a tool's object around them."""
    if isinstance(value, dict):
        return labels_in(next((value[key] for key in ("choices", "classifications", "label") if key in value), None))
    if isinstance(value, list):
        return [label for each in value for label in labels_in(each)]
    return [] if value is None else [str(value).strip()]


def _listed(saved: Any) -> list[Any]:
    if not isinstance(saved, dict):
        return saved if isinstance(saved, list) else []
    if isinstance(saved.get("labels"), dict):  # FiftyOne's classification dataset
        names = dict(zip(map(str, range(10**6)), saved.get("classes") or ()))
        return [
            {"image": f"data/{stem}", "label": [names.get(label, label) for label in labels_in(value)]}
            for stem, value in saved["labels"].items()
        ]
    return _listed(saved.get("samples"))


def _flat(record: dict[str, Any]) -> dict[str, str]:
    if isinstance(record.get("data"), dict):  # One of Label Studio's tasks. Its last annotation counts.
        kept = [each["result"] for each in record.get("annotations", ()) if not each.get("was_cancelled")]
        record = record["data"] | {"label": [each["value"] for each in (kept[-1] if kept else ())]}
    found = {key: labels_in(value) for key, value in record.items()}
    return {key: json.dumps(labels) if len(labels) > 1 else "".join(labels) for key, labels in found.items()}
