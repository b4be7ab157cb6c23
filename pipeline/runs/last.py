"""Find a run: by its identity, or as the last of its stage in `runs/last.json`. This needs no torch."""

import json
import logging
import os
from pathlib import Path

from pipeline.errors import Damaged, PipelineError
from pipeline.files import locked, write_json
from pipeline.outputs import is_ours

log = logging.getLogger(__name__)


def _read(runs: Path) -> dict[str, str]:
    if not (path := runs / "last.json").exists():
        return {}
    if not is_ours(path, "last"):
        raise Damaged(f"{path} is damaged, or is not ours. Move it away, and name the run with --run or train again.")
    return json.loads(path.read_bytes())


def note_last(runs: Path, stage: str, run: Path) -> None:
    with locked(runs / "last.lock"):
        others = {name: folder for name, folder in _read(runs).items() if name != stage}
        write_json(runs / "last.json", others | {stage: str(run.relative_to(runs))}, "last")


def last_runs(runs: Path) -> dict[str, Path]:
    """The last run of each stage, oldest first."""
    return {stage: runs / folder for stage, folder in _read(runs).items() if (runs / folder / "run.json").exists()}


def last_run(runs: Path, stage: str | None = None) -> Path:
    last = last_runs(runs)
    if not (path := last.get(stage or next(reversed(last), ""))):
        raise PipelineError(
            f"There is no {stage or 'trained'} run in {runs}. Run `pipeline train --stage {stage or 'best'}`."
        )
    log.info("Using the run %s", path)
    return path


def folder_name(stage: str, identity: str) -> str:
    return f"{stage}-{identity[:10]}"


def run_with_identity(runs: Path, identity: str) -> Path | None:
    return next((path.parent for path in runs.glob(f"*/{folder_name('*', identity)}/run.json")), None)


def other_of_stage(run: Path) -> Path | None:
    """The newest other run of its stage and dataset."""
    alike = folder_name(run.name.rpartition("-")[0], "?" * len(run.name))
    others = (path for path in run.parent.glob(f"{alike}/run.json") if path.parent != run)
    return newest.parent if (newest := max(others, key=os.path.getmtime, default=None)) else None
