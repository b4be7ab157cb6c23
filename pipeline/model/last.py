"""Find a run: the live one of a model folder, or the last of its stage in `runs/last.json`. This needs no torch."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pipeline.methods.registry import stage_name
from pipeline.model.record import RECORD, Record, Table
from pipeline.utils.checksums import is_cut_short, is_ours, with_checksum
from pipeline.utils.errors import Damaged, PipelineError
from pipeline.utils.files import locked, write_bytes

log = logging.getLogger(__name__)


LEARNED, HISTORY = "learned", "history.jsonl"
KEPT = f"{LEARNED}/runs"
"""In a model folder: what `learn` can make again, its list of attempts, and its runs."""
OLD_STATE, OLD_FITS = "learned.json", f"{LEARNED}/fitted"
"""What earlier releases had there in place of a record."""


class Published(BaseModel, frozen=True):
    """A model that `learn` put live."""

    run: str
    """Its folder, among the kept runs."""
    identity: str
    changes: list[str]
    """The ids of the menu's changes that it was published with."""
    thresholds: dict[str, float | None]


class Models(BaseModel, frozen=True):
    live: Published | None = None
    previous: Published | None = None


def is_model_folder(folder: Path) -> bool:
    return ((folder / LEARNED).is_dir() and not (folder / "run.json").exists()) or (folder / OLD_STATE).is_file()


def model_folder_of(run: Path) -> Path | None:
    return run.absolute().parents[2] if run.absolute().parent.match(KEPT) else None


def old_state(model: Path) -> dict[str, Any]:
    if not (path := model / OLD_STATE).exists():
        return {}
    if not is_ours(path, "learned"):
        raise Damaged(f"{path} is damaged, or this command did not write it. Restore it, or name another place.")
    return json.loads(path.read_bytes())


def published(model: Path) -> Models:
    if (record := Record(model)).is_stored:
        return Table[Models](record, "state", Models).get("state") or Models()
    return Models.model_validate(old_state(model))


def live_run(model: Path) -> Path:
    """The run behind the model that `learn` has put in a folder."""
    if not is_model_folder(model):
        raise PipelineError(f"{model} holds no model of `pipeline learn`. For a run's own folder, use --run.")
    if live := published(model).live:
        return model / KEPT / live.run
    if (elsewhere := old_state(model).get("run")) and Path(elsewhere).is_dir():
        return Path(elsewhere)
    raise PipelineError(f"{model} does not say which run is live. Restore its {RECORD}, or run `pipeline learn`.")


def run_in(folder: Path) -> Path:
    """A run's own folder, from that or from a model folder."""
    return live_run(folder) if is_model_folder(folder) else folder


def _read(runs: Path) -> dict[str, str]:
    """One that was cut short says nothing, and is written anew."""
    if not (path := runs / "last.json").exists() or is_cut_short(path, b'{\n  "'):
        return {}
    if not is_ours(path, "last"):
        raise Damaged(f"{path} is damaged, or is not ours. Move it away, and name the run with --run or train again.")
    return {stage: folder for stage, folder in json.loads(path.read_bytes()).items() if stage != "checksum"}


def note_last(runs: Path, stage: str, folder: Path) -> None:
    """The folder is a run's or a model's."""
    runs.mkdir(parents=True, exist_ok=True)
    with locked(runs / "last.lock"):
        others = {name: each for name, each in _read(runs).items() if name != stage_name(stage)}
        place = os.path.relpath(folder.resolve(), runs.resolve())
        write_bytes(runs / "last.json", with_checksum(others | {stage_name(stage): place}))


def last_folders(runs: Path) -> dict[str, Path]:
    """For each stage, the last run or model folder that is still there, oldest first."""
    noted = {stage: runs / folder for stage, folder in _read(runs).items()}
    there = {stage: path for stage, path in noted.items() if (path / "run.json").exists() or is_model_folder(path)}
    return {stage: path.resolve() if ".." in path.parts else path for stage, path in there.items()}


def last_runs(runs: Path) -> dict[str, Path]:
    return {stage: run_in(folder) for stage, folder in last_folders(runs).items()}


def last_run(runs: Path, stage: str | None = None) -> Path:
    last = last_folders(runs)
    if not (folder := last.get(stage_name(stage or "") or next(reversed(last), ""))):
        raise PipelineError(
            f"There is no {stage or 'trained'} run in {runs}. Run `pipeline train --stage {stage or 'best'}`, "
            "or name the folder of `pipeline learn` with --model."
        )
    log.info("Using the run %s", path := run_in(folder))
    return path


def folder_name(stage: str, identity: str) -> str:
    return f"{stage_name(stage).replace('.py:', '-').replace(':', '-')}-{identity[:10]}"


def others_of_stage(run: Path) -> list[Path]:
    """The other runs of its stage and dataset, the newest last."""
    alike = folder_name(run.name.rpartition("-")[0], "?" * len(run.name))
    records = sorted(run.parent.glob(f"{alike}/run.json"), key=os.path.getmtime)
    return [path.parent for path in records if path.parent != run]
