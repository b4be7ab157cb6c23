"""Find a run: the live one of a model folder, or the last of its stage in `runs/last.json`. This needs no torch."""

import json
import logging
import os
from pathlib import Path

from pipeline.utils.checksums import is_ours, with_checksum
from pipeline.utils.errors import Damaged, PipelineError
from pipeline.utils.files import locked, write_bytes

log = logging.getLogger(__name__)


STATE, LEARNED = "learned.json", "learned"
KEPT = f"{LEARNED}/runs"
"""In a model folder: the note of which run is live, the rest of what `learn` keeps, and the runs among that."""


def live_run(model: Path) -> Path:
    """The run behind the model that `learn` has put in a folder."""
    if not (model / STATE).is_file():
        raise PipelineError(f"{model} holds no model of `pipeline learn`. For a run's own folder, use --run.")
    if not is_ours(model / STATE, "learned"):
        raise Damaged(f"{model / STATE} is damaged. Restore it, or delete it and run `pipeline learn` again.")
    state = json.loads((model / STATE).read_bytes())
    if live := state.get("live"):
        return model / KEPT / live["run"]
    if state.get("run") and Path(state["run"]).is_dir():  # Format 1 kept the run elsewhere.
        return Path(state["run"])
    raise PipelineError(f"{model} does not hold the run behind its model yet. Run `pipeline learn` once more.")


def run_in(folder: Path) -> Path:
    """A run's own folder, from that or from a model folder."""
    return live_run(folder) if (folder / STATE).is_file() and not (folder / "run.json").exists() else folder


def is_kept(run: Path) -> bool:
    """Whether a run's folder lies in a model folder."""
    return run.absolute().parent.match(KEPT)


def _read(runs: Path) -> dict[str, str]:
    if not (path := runs / "last.json").exists():
        return {}
    if not is_ours(path, "last"):
        raise Damaged(f"{path} is damaged, or is not ours. Move it away, and name the run with --run or train again.")
    return {stage: folder for stage, folder in json.loads(path.read_bytes()).items() if stage != "checksum"}


def note_last(runs: Path, stage: str, folder: Path) -> None:
    """The folder is a run's or a model's."""
    runs.mkdir(parents=True, exist_ok=True)
    with locked(runs / "last.lock"):
        others = {name: each for name, each in _read(runs).items() if name != stage}
        place = os.path.relpath(folder.resolve(), runs.resolve())
        write_bytes(runs / "last.json", with_checksum(others | {stage: place}))


def last_folders(runs: Path) -> dict[str, Path]:
    """For each stage, the last run or model folder that is still there, oldest first."""
    noted = {stage: runs / folder for stage, folder in _read(runs).items()}
    there = {stage: path for stage, path in noted.items() if (path / "run.json").exists() or (path / STATE).exists()}
    return {stage: path.resolve() if ".." in path.parts else path for stage, path in there.items()}


def last_runs(runs: Path) -> dict[str, Path]:
    return {stage: run_in(folder) for stage, folder in last_folders(runs).items()}


def last_run(runs: Path, stage: str | None = None) -> Path:
    last = last_folders(runs)
    if not (folder := last.get(stage or next(reversed(last), ""))):
        raise PipelineError(
            f"There is no {stage or 'trained'} run in {runs}. Run `pipeline train --stage {stage or 'best'}`, "
            "or name the folder of `pipeline learn` with --model."
        )
    log.info("Using the run %s", path := run_in(folder))
    return path


def folder_name(stage: str, identity: str) -> str:
    return f"{stage}-{identity[:10]}"


def others_of_stage(run: Path) -> list[Path]:
    """The other runs of its stage and dataset, the newest last."""
    alike = folder_name(run.name.rpartition("-")[0], "?" * len(run.name))
    records = sorted(run.parent.glob(f"{alike}/run.json"), key=os.path.getmtime)
    return [path.parent for path in records if path.parent != run]
