from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.argument("file", type=common.EXISTING_FILE)
@click.argument("table")
@click.option("--out", type=common.FOLDER, required=True, help="The folder for TABLE.md, TABLE.json and any plot.")
@common.dataset_options
@common.model_options
@common.settings_options
@common.cache_option
@common.runs_option
@common.json_option
def experiment(file: Path, table: str, out: Path, cache: Path, runs: Path, as_json: bool, **flags: Any) -> None:
    """Train and measure every row and seed of one TABLE that FILE describes."""
    settings = common.gather(**flags)
    from pipeline.workflows.experiment_description import read_experiments

    experiments = read_experiments(file)
    from pipeline.workflows.experiment import run_table

    result, text = run_table(experiments, table, settings, cache, runs, out)
    common.emit(result.model_dump(exclude_defaults=True), as_json, text)
