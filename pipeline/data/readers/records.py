"""Labels in JSON, as rows of a table: JSON lines, and what Label Studio and FiftyOne export."""

import json
from pathlib import Path
from typing import Any

from pipeline.utils.errors import PipelineError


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
