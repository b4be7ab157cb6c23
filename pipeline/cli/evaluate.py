from pathlib import Path
from typing import Any

import click

from pipeline.cli import common
from pipeline.utils import outputs

WEAKEST = 10
DETAILS = ("dishes", "coverage", "turned_away", "intervals")


@click.command()
@common.run_options
@click.option("--world", type=click.Choice(["closed", "real", "open"]), default="closed", show_default=True)
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--on", type=click.Path(exists=True, path_type=Path), help="Measure on this folder or table instead.")
@click.option("--against", type=common.EXISTING_FOLDER, help="Compare with this run, on the same photos.")
@click.option("--names", is_flag=True, help="Also use the dishes' names.")
@click.option("--transductive", is_flag=True, help="Adapt to the split's photos, without their labels.")
@click.option("--feasibility", is_flag=True, help="Drop implausible pairs from the open world.")
@click.option("--shortlist", type=click.IntRange(0), help="Pairs that DebiasAT refines for each photo; 0 for all.")
@click.option("--detailed", is_flag=True, help="Add 95% intervals, each dish's accuracy, and more.")
@click.option("--out", type=common.NEW_FILE, help="Write the metrics to this JSON file.")
@click.option("--curve", type=common.NEW_FILE, help="Write the seen-unseen curve to this JSON file.")
@common.settings_options
@common.cache_option
@common.json_option
def evaluate(
    stage: str | None,
    run: Path | None,
    model: Path | None,
    runs: Path,
    split: str,
    on: Path | None,
    against: Path | None,
    detailed: bool,
    out: Path | None,
    curve: Path | None,
    config: tuple[Path, ...],
    assignments: tuple[str, ...],
    cache: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure a run: S, U, HM and AUC, and how often `predict` is right."""
    outputs.claim(out, "metrics")
    outputs.claim(curve, "curve")
    if on and curve:
        raise click.UsageError("Give --on or --curve, not both.")
    folder, settings = common.find_run(stage, run, runs, model), common.gather(config, assignments)
    from pipeline.model.run import Run
    from pipeline.utils.files import write_json
    from pipeline.workflows.comparison import in_words
    from pipeline.workflows.evaluate import evaluate
    from pipeline.workflows.evaluator import Protocol, curve_points

    opened, protocol, rival = (
        Run.open(folder),
        Protocol.parse(options, "Bad option"),
        Run.open(against) if against else None,
    )
    whole, evaluator = evaluate(opened, protocol, split, on, rival, cache, settings, detailed, dishes=True)
    evaluator.model.contexts[0].hardware.announce(evaluator.model.contexts[0].config.compute.device)
    plain = opened.record.vocabulary.is_plain
    where = f"{split} split" if plain else f"{protocol.world} world, {split} split"
    where = f"on {on}" if on else "cross-validated" if evaluator.cross_validated(split) else where
    if curve and evaluator.model.method.locates:
        raise click.UsageError("A run of `locate` has no seen-unseen curve. Leave out --curve.")
    if curve:
        write_json(curve, curve_points(evaluator.top_candidates(split)[1]), "curve")
    metrics = {key: value for key, value in whole.items() if detailed or key not in DETAILS}
    if out:
        write_json(out, metrics, "metrics")
    marks = [flag if flag == "transductive" else f"with {flag}" for flag in protocol.marks]
    lines = [
        ", ".join([opened.record.stage, where, *marks]),
        common.metrics_text(metrics | {"intervals": whole.get("intervals")}, plain),
        *(_details(whole, detailed) if "dishes" in whole else ()),
    ]
    lines += [f"\n{in_words(metrics['against'], str(against))}"] if against else []
    common.emit(metrics, as_json, "\n".join(lines))


def _details(report: dict[str, Any], every: bool) -> list[str]:
    key, figure = ("f1", "F1") if "f1" in report else ("top1", "top-1")
    dishes = sorted(report["dishes"], key=lambda dish: dish[key])
    shown = dishes if every else dishes[:WEAKEST]
    title = "dish" if len(shown) == len(dishes) else f"weakest dishes (--detailed has all {len(dishes)})"
    by_dish = [(title, "photos", figure), *((dish["name"], dish["photos"], f"{dish[key]:.1f}") for dish in shown)]
    if key == "f1":
        return [f"\n{common.columns(by_dish)}"]
    surest = [
        (f"{row['answered']:.0f}%", f"{row['top1']:.1f}", f"{row['probability']:.2f}") for row in report["coverage"]
    ]
    kinds = {"on_menu": "photos of the menu's dishes", "others": "other photos"}
    away = [f"{share:.1f}% of {kinds[kind]}" for kind, share in report["turned_away"].items() if share is not None]
    tables = [by_dish, [("answering the surest", "top-1", "from a probability of"), *surest]] if dishes else []
    return [*(f"\n{common.columns(table)}" for table in tables), f"\nCalled off the menu: {', '.join(away)}."]
