from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.option("--stage", type=click.Choice(common.STAGES), required=True)
@common.dataset_options
@common.model_options
@click.option("--seed", type=int)
@click.option("--force", is_flag=True, help="Train again even if this very run exists.")
@click.option("--out", type=common.FOLDER, help="Also copy the run to this folder.")
@common.settings_options
@common.cache_option
@common.runs_option
@common.json_option
def train(stage: str, force: bool, out: Path | None, cache: Path, runs: Path, as_json: bool, **flags: Any) -> None:
    """Train a stage from the cache, after any earlier ones that are missing."""
    from pipeline.training.runs import check_destination
    from pipeline.training.train import train

    if out:
        check_destination(out)
    run = train(stage, common.gather(**flags), cache, runs, force)
    if out:
        run.export(out)
    text = f"The run is {run.path}. On validation:\n{common.metrics_text(run.val)}"
    common.emit({"run": str(run.path), "val": run.val}, as_json, text)
