from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.option("--stage", type=common.STAGE, required=True)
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
    settings = common.gather(**flags)
    from pipeline.workflows.train import train

    run = train(stage, settings, cache, runs, force, out)
    record = run.record
    how = "Cross-validated" if record.calibrated.cross_validated else "On validation, which also chose its weights"
    chosen = ["It chose these weights:", common.columns((f"  {w:.2f}", name) for name, w in record.chosen.items())]
    figures = (
        f" {how}:\n{common.metrics_text(record.val, record.vocabulary.is_plain)}"
        if record.val.get("top1") is not None
        else ""
    )
    lines = [*(chosen if record.chosen else []), f"The run is {run.path}.{figures}"]
    common.emit({"run": str(run.path), "val": record.val, "chosen": record.chosen}, as_json, "\n".join(lines))
