from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.argument("text")
@common.run_options
@click.option("--dataset", help="Search this cached dataset with the frozen backbone, and no run.")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True)
@common.settings_options
@common.cache_option
@common.json_option
def search(
    text: str,
    stage: str | None,
    run: Path | None,
    model: Path | None,
    runs: Path,
    top: int,
    cache: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the cached photos that match TEXT best."""
    if flags["dataset"] and (stage or run or model):
        raise click.UsageError("A run searches its own dataset. Give --dataset, or one of --stage, --run and --model.")
    from pipeline.data.manifest import check_query

    check_query(text, top)
    settings = common.gather(**flags)
    from pipeline.model.last import last_runs
    from pipeline.model.run import Run
    from pipeline.workflows.search import search

    use_run = stage or run or model or (not flags["dataset"] and last_runs(runs))
    opened = Run.open(common.find_run(stage, run, runs, model)) if use_run else None
    matches = search(text, cache, opened, settings, top)
    rows = [(f"{match.score:.3f}", match.image, f"{match.attribute} {match.object}".strip()) for match in matches]
    common.emit([asdict(match) for match in matches], as_json, common.columns([("score", "photo", "labelled"), *rows]))
