from pathlib import Path
from typing import Any

import click

from pipeline import outputs
from pipeline.cli import common


@click.command()
@common.run_options
@click.option("--world", type=click.Choice(["closed", "real", "open"]), default="closed", show_default=True)
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--names", is_flag=True, help="Also use the dishes' names.")
@click.option("--transductive", is_flag=True, help="Adapt to the split's photos, without their labels.")
@click.option("--feasibility", is_flag=True, help="Drop implausible pairs from the open world.")
@click.option("--shortlist", type=click.IntRange(0), help="Pairs that DebiasAT refines for each photo; 0 for all.")
@click.option("--detailed", is_flag=True, help="Add 95% intervals and the HM at the validation bias.")
@click.option("--out", type=common.NEW_FILE, help="Write the metrics to this JSON file.")
@click.option("--curve", type=common.NEW_FILE, help="Write the seen-unseen curve to this JSON file.")
@common.settings_options
@common.cache_option
@common.json_option
def evaluate(
    stage: str | None,
    run: Path | None,
    runs: Path,
    split: str,
    detailed: bool,
    out: Path | None,
    curve: Path | None,
    config: tuple[Path, ...],
    assignments: tuple[str, ...],
    cache: Path,
    as_json: bool,
    **protocol: Any,
) -> None:
    """Measure a run: S, U, HM and AUC."""
    outputs.claim(out, outputs.is_metrics)
    outputs.claim(curve, outputs.is_curve)
    folder = common.find_run(stage, run, runs)
    from pipeline.files import write_json
    from pipeline.store.cache import Cache
    from pipeline.training.evaluate import Judge, Protocol, curve_points
    from pipeline.training.runs import Run

    store = Cache(cache)
    with store.reading():
        judge = Judge(Run.open(folder), store, Protocol(**protocol), common.gather(config, assignments))
        metrics = judge.metrics(split, detailed)
    if out:
        write_json(out, metrics)
    if curve:
        write_json(curve, curve_points(judge.finalists(split)[1]))
    extras = [f"with {flag}" if flag != "transductive" else flag for flag, value in metrics.items() if value is True]
    title = ", ".join([judge.run.stage, f"{protocol['world']} world", f"{split} split", *extras])
    common.emit(metrics, as_json, f"{title}\n{common.metrics_text(metrics)}")
