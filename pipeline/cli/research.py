"""The commands that train and measure: train, evaluate, score, report and experiment."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli import common
from pipeline.methods.registry import stage_name
from pipeline.utils.checksums import check_overwrite

WEAKEST = 10
DETAILS = ("dishes", "coverage", "turned_away", "intervals")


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
    about = run.about
    how = "Cross-validated" if about.calibrated.cross_validated else "On validation, which also chose its weights"
    chosen = ["It chose these weights:", common.columns((f"  {w:.2f}", name) for name, w in about.chosen.items())]
    figures = (
        f" {how}:\n{common.metrics_text(about.val, about.vocabulary.is_plain)}"
        if about.val.get("top1") is not None
        else ""
    )
    lines = [*(chosen if about.chosen else []), f"The run is {run.path}.{figures}"]
    common.emit({"run": str(run.path), "val": about.val, "chosen": about.chosen}, as_json, "\n".join(lines))


@click.command()
@common.run_options
@click.option("--world", type=click.Choice(["closed", "real", "open"]), default="closed", show_default=True)
@click.option("--split", type=click.Choice(["val", "test"]), default="test", show_default=True)
@click.option("--on", type=click.Path(exists=True, path_type=Path), help="Measure on this folder or table instead.")
@click.option("--against", type=common.EXISTING_FOLDER, help="Compare with this run, on the same photos.")
@click.option("--names", is_flag=True, help="Also use the classes' names.")
@click.option("--transductive", is_flag=True, help="Adapt to the split's photos, without their labels.")
@click.option("--feasibility", is_flag=True, help="Drop implausible pairs from the open world.")
@click.option("--shortlist", type=click.IntRange(0), help="Pairs that DebiasAT refines for each photo; 0 for all.")
@click.option("--detailed", is_flag=True, help="Add 95% intervals, each class's accuracy, and more.")
@click.option("--out", type=common.NEW_FILE, help="Write the metrics to this JSON file.")
@click.option("--curve", type=common.NEW_FILE, help="Write the seen-unseen curve to this JSON file.")
@click.option("--scores", type=common.NEW_FILE, help="Write each photo's scores to this .npz file.")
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
    scores: Path | None,
    config: tuple[Path, ...],
    assignments: tuple[str, ...],
    cache: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure a run: S, U, HM and AUC, and how often `predict` is right."""
    check_overwrite(out, "metrics")
    check_overwrite(curve, "curve")
    if on and curve:
        raise click.UsageError("Give --on or --curve, not both.")
    folder, settings = common.find_run(stage, run, runs, model), common.gather(config, assignments)
    from pipeline.model.run import Run
    from pipeline.utils.files import write_json
    from pipeline.workflows.evaluate import evaluate, in_words
    from pipeline.workflows.evaluator import Protocol, curve_points

    opened, protocol, rival = (
        Run.open(folder),
        Protocol.parse(options, "Bad option"),
        Run.open(against) if against else None,
    )
    whole, evaluator = evaluate(opened, protocol, split, on, rival, cache, settings, detailed, True, scores)
    evaluator.model.context.hardware.announce(evaluator.model.context.config.compute.device)
    plain = opened.about.vocabulary.is_plain
    where = f"{split} split" if plain else f"{protocol.world} world, {split} split"
    where = f"on {on}" if on else "cross-validated" if evaluator.cross_validated(split) else where
    if curve and not evaluator.head.ranks_classes:
        raise click.UsageError("A run of `locate` has no seen-unseen curve. Leave out --curve.")
    if curve:
        write_json(curve, curve_points(evaluator.top_candidates(split)[1]))
    metrics = {key: value for key, value in whole.items() if detailed or key not in DETAILS}
    if out:
        write_json(out, metrics)
    marks = [flag if flag == "transductive" else f"with {flag}" for flag in protocol.marks]
    lines = [
        ", ".join([stage_name(opened.about.stage), where, *marks]),
        common.metrics_text(metrics | {"intervals": whole.get("intervals")}, plain),
        *(_details(whole, detailed, *evaluator.nouns) if "dishes" in whole else ()),
    ]
    lines += [f"\n{in_words(metrics['against'], str(against))}"] if against else []
    common.emit(metrics, as_json, "\n".join(lines))


def _details(report: dict[str, Any], every: bool, one: str, several: str) -> list[str]:
    if "bill" in report:
        return [f"\n{common.tray_dishes(report, None if every else WEAKEST)}"]
    dishes = sorted(report["dishes"], key=lambda dish: dish["top1"])
    shown = dishes if every else dishes[:WEAKEST]
    title = one if len(shown) == len(dishes) else f"weakest {several} (--detailed has all {len(dishes)})"
    by_dish = [(title, "photos", "top-1"), *((dish["name"], dish["photos"], f"{dish['top1']:.1f}") for dish in shown)]
    surest = [
        (f"{row['answered']:.0f}%", f"{row['top1']:.1f}", f"{row['probability']:.2f}") for row in report["coverage"]
    ]
    kinds = {"on_menu": f"photos of its own {several}", "others": "other photos"}
    away = [f"{share:.1f}% of {kinds[kind]}" for kind, share in report["turned_away"].items() if share is not None]
    tables = [by_dish, [("answering the surest", "top-1", "from a probability of"), *surest]] if dishes else []
    called = "Called off the menu" if one == "dish" else f"Taken for none of its {several}"
    return [*(f"\n{common.columns(table)}" for table in tables), f"\n{called}: {', '.join(away)}."]


@click.command()
@click.argument("file", type=common.EXISTING_FILE)
@click.option("--exact", is_flag=True, help="Sweep every bias, not the customary twenty or so.")
@common.json_option
def score(file: Path, exact: bool, as_json: bool) -> None:
    """Measure anyone's scores. FILE is a .npz with scores [N,P], truth [N], pairs [P,2] and seen [P]."""
    from pipeline.scoring.score_file import score_file

    metrics = score_file(file, exact)
    common.emit(metrics, as_json, common.metrics_text(metrics))


@click.command()
@click.option("--stage", type=common.STAGE, multiple=True, help="The last run of this stage.")
@click.option("--run", type=common.EXISTING_FOLDER, multiple=True, help="This run folder.")
@common.model_option
@click.option("--log", type=common.EXISTING_FILE, multiple=True, help="A log of `serve --log`, to count each day.")
@click.option("--out", type=common.NEW_FILE, default="report.html", show_default=True)
@common.cache_option
@common.runs_option
@common.json_option
def report(
    stage: tuple[str, ...],
    run: tuple[Path, ...],
    model: Path | None,
    log: tuple[Path, ...],
    out: Path,
    cache: Path,
    runs: Path,
    as_json: bool,
) -> None:
    """Write one HTML page that compares runs and looks closely at the last of them.

    By default: the last run of every stage, on the dataset that was trained last, and the last run's forerunner.
    After `learn`, or with --model: the live model and the one before it.
    """
    check_overwrite(out, "report")
    from pipeline.model.last import last_folders, last_run, last_runs, run_in
    from pipeline.model.run import Run
    from pipeline.workflows.report.page import forerunner, write_report

    chosen = [Run.open(path) for path in (*(last_run(runs, name) for name in stage), *run)]
    if not (chosen or model) and (last_folder := next(reversed(last_folders(runs).values()), None)):
        model = last_folder if run_in(last_folder) != last_folder else None
    if not (chosen or model):
        last = Run.open(last_run(runs))
        chosen = [
            each for each in map(Run.open, last_runs(runs).values()) if each.config.dataset == last.config.dataset
        ]
        chosen[-1:-1] = filter(None, [forerunner(last)])
    write_report(chosen, cache, out, model, log)
    common.emit({"report": str(out)}, as_json, f"The report is {out}.")


@click.command()
@click.argument("file", type=common.EXISTING_FILE)
@click.argument("table")
@click.option("--out", type=common.FOLDER, required=True, help="The folder for TABLE.md, .tex, .json and any plot.")
@common.dataset_options
@common.model_options
@common.settings_options
@common.cache_option
@common.runs_option
@common.json_option
def experiment(file: Path, table: str, out: Path, cache: Path, runs: Path, as_json: bool, **flags: Any) -> None:
    """Train and measure every row and seed of one TABLE that FILE describes."""
    from pipeline.workflows.experiment import read_experiments, run_table

    experiments = read_experiments(file)  # Its own methods may have settings.
    settings = common.gather(**flags)
    result, text = run_table(experiments, table, settings, cache, runs, out)
    common.emit(result.model_dump(exclude_defaults=True), as_json, text)
