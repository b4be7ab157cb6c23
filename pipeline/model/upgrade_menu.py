"""Find a run's record. The journals and `learned.json` of earlier releases become one as they are opened."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from pydantic import JsonValue

from pipeline.data.manifest import Label
from pipeline.model.dishes import Dishes
from pipeline.model.item import pack
from pipeline.model.last import HISTORY, KEPT, OLD_FITS, OLD_STATE, model_folder_of, old_state
from pipeline.model.record import Change, Example, KnownDish, Record, Table
from pipeline.model.run import ADDITIONS, JOURNAL, JOURNAL_PHOTOS, RUN_FILE, Run
from pipeline.model.upgrade import read_additions
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import Damaged, PipelineError

NO_PHOTO = "vector-"
"""It begins what stands for a photo's digest, where the first releases kept only its vector."""
RESTORE = "It holds the menu's changes, so restore it from a backup."


def record_of(run: Run) -> Record:
    if model := model_folder_of(run.path):
        return record_of_model(model)
    if not (record := Record(run.path)).is_stored:
        _take_journal(record, run)
    return record


def record_of_model(model: Path) -> Record:
    if (record := Record(model)).is_stored:
        return record
    state, kept = old_state(model), sorted(path.parent for path in (model / KEPT).glob(f"*/{RUN_FILE}"))
    if kept and not (state or (model / OLD_FITS).exists()):
        raise Damaged(f"{record.path} is gone. {RESTORE} Or learn into a new folder.")
    served = [each for role in ("previous", "live") if (each := state.get(role))]
    named = [model / KEPT / each["run"] for each in served]
    for path in (*named, *(path for path in kept if path not in named)):
        if (path / JOURNAL).exists() or (path / ADDITIONS).exists():
            _take_journal(record, Run.open(path))
    changes = record.changes.all()
    if served and not set(served[-1]["changes"]) <= changes.keys():
        raise Damaged(f"{named[-1] / JOURNAL} is gone, or {model / OLD_STATE} is another day's. {RESTORE}")
    undone = set(served[0]["changes"]) - set(served[-1]["changes"]) if served else ()
    record.changes.update({key: changes[key].model_copy(update={"undone": True}) for key in undone if key in changes})
    source = str(*state["sources"]) if len(state.get("sources", ())) == 1 else ""
    for role in ("previous", "live"):
        state[role] = state.get(role) and _served(record, state[role], model, state["format_version"], source)
    Table[JsonValue](record, "state", JsonValue).update({"state": state | {"stamp": ""}})
    for number, line in enumerate((model / HISTORY).read_bytes().splitlines() if (model / HISTORY).is_file() else ()):
        with suppress(ValueError):  # A line that was cut short is lost.
            Table[JsonValue](record, "attempts", JsonValue).update({str(number): json.loads(line)})
    return record


def _served(record: Record, served: dict[str, Any], model: Path, version: int, source: str) -> dict[str, Any]:
    """With ids in place of labels. A run that cannot be read is known only by its labels."""
    dishes, measured = Dishes(record), served["measured"]
    if version < 3 and served["stage"] == "locate":  # Its answers have no counts, so it is measured again.
        measured = None
    with suppress(PipelineError):
        dishes = _entered(record, Run.open(model / KEPT / served["run"]))
    by_label = {known.label: dish for dish, known in dishes.known.items()} | dishes.ids

    def id_of(parts: list[str]) -> str:
        dish = by_label.get(label := Label(*parts)) or dishes.id_of(label)
        record.dishes.update({} if dish in dishes.known else {dish: KnownDish(label=label, name=str(label))})
        return dish

    if measured:
        measured["dishes"] = [(id_of(label), *rest) for label, *rest in measured["dishes"]]
    corrections = {key: {"dish": id_of(label), "source": source} for key, label in served["dish_of"].items()}
    Table[JsonValue](record, "corrections", JsonValue).update(dict(corrections))
    return served | {"measured": measured, "corrections": list(corrections)}


def _entered(record: Record, run: Run) -> Dishes:
    dishes, manifest, digests = Dishes(record), run.dataset.manifest, run.dataset.digests
    dishes.match(manifest, digests, manifest.vocabulary.labels)
    dishes.enter(run.about.id, manifest, digests)
    return dishes


def _take_journal(record: Record, run: Run) -> None:
    if not (entries := list(_entries(run))):
        return
    dishes, known, vectors_of = _entered(record, run), set(record.changes.keys()), dict[str, list[str]]()
    for dish in dishes.known:
        dishes.label_of(dish)
    for place, entry in enumerate(entries):
        action, label, name = entry["action"], Label(*entry["label"]), entry.get("name", "")
        key, vectors = entry.get("id") or _first_id(entry, place), entry.get("examples", [])
        photos = entry.get("photos") or [NO_PHOTO + digest_value(vector) for vector in vectors]
        dish = dishes.id_of(label) if action in ("add", "remove", "rename") else ""
        if dish and dish not in dishes.known:
            record.dishes.update({dish: KnownDish(label=label, name=name)})
        if "id" not in entry:  # Removing a dish then took its photos with it.
            vectors_of.setdefault(dish, []).extend(photos)
            if action == "remove":
                record.changes.update({f"{key}-photos": Change(action="withdraw", photos=vectors_of.pop(dish))})
        if key not in known:
            change = Change(action=action, dish=dish, name=name, photos=photos, time=entry.get("time", 0))
            record.changes.update({key: change})
        if action == "withdraw":
            record.forget_photos(photos)
            continue
        paths = (run.path / JOURNAL_PHOTOS / digest for digest in photos)
        record.photos.update({path.name: path.read_bytes() for path in paths if path.is_file()})
        if vectors and not entry.get("waiting"):
            record.examples.update({run.encoding + digest: Example(each) for digest, each in zip(photos, vectors)})
        for backbone, texts in zip(run.about.backbones, entry.get("texts", ())):
            record.texts.update({f"{backbone.weights.digest} {text}": vector for text, vector in texts.items()})


def _first_id(entry: dict[str, Any], place: int) -> str:
    """The id that earlier releases gave a change of a journal of format 1."""
    defaults = {"name": "", "id": "", "photos": [], "examples": [], "texts": [], "backbones": "", "waiting": False}
    return digest_value([place, defaults | entry])


def _entries(run: Run) -> Iterator[dict[str, Any]]:
    """A journal's first line says where its entries end, and holds their checksum."""
    for label, vectors in read_additions(run.path / ADDITIONS, run.about.backbones[0].weights.digest).items():
        yield {"action": "add", "label": label, "name": str(label), "examples": list(map(pack, vectors))}
    if not (path := run.path / JOURNAL).exists():
        return
    first, _, rest = path.read_bytes().partition(b"\n")
    with suppress(ValueError, KeyError, TypeError):
        header = json.loads(first)
        lines = rest[: int(header["end"]) - len(first) - 1]
        if xxhash.xxh3_64_hexdigest(lines) == header["checksum"]:
            yield from map(json.loads, lines.splitlines())
            return
    raise Damaged(f"{path} is damaged. {RESTORE}")
