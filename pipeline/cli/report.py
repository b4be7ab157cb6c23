from pathlib import Path

import click

from pipeline.cli import common
from pipeline.utils import outputs


@click.command()
@click.option("--stage", type=common.STAGE, multiple=True, help="The last run of this stage.")
@click.option("--run", type=common.EXISTING_FOLDER, multiple=True, help="This run folder.")
@common.model_option
@click.option("--out", type=common.NEW_FILE, default="report.html", show_default=True)
@common.cache_option
@common.runs_option
@common.json_option
def report(
    stage: tuple[str, ...], run: tuple[Path, ...], model: Path | None, out: Path, cache: Path, runs: Path, as_json: bool
) -> None:
    """Write one HTML page that compares runs and looks closely at the last of them.

    By default: the last run of every stage, on the dataset that was trained last, and the last run's forerunner.
    After `learn`, or with --model: the live model and the one before it.
    """
    outputs.claim(out, "report")
    from pipeline.model.last import KEPT, last_folders, last_run, last_runs, live_run, other_of_stage, run_in
    from pipeline.model.run import Run
    from pipeline.workflows.learn.state import State
    from pipeline.workflows.report.page import write_report

    chosen = [Run.open(path) for path in (*(last_run(runs, name) for name in stage), *run)]
    if not (chosen or model) and (last_folder := next(reversed(last_folders(runs).values()), None)):
        model = last_folder if run_in(last_folder) != last_folder else None
    if model:
        previous = State.load(model).previous
        chosen += [Run.open(model / KEPT / previous.run)] if previous else []
        chosen.append(Run.open(live_run(model)))
    if not chosen:
        last = Run.open(last_run(runs))
        chosen = [
            each for each in map(Run.open, last_runs(runs).values()) if each.config.dataset == last.config.dataset
        ]
        if (path := other_of_stage(last.path)) and last.is_kin(earlier := Run.open(path)):
            chosen.insert(-1, earlier)
    write_report(chosen, cache, out)
    common.emit({"report": str(out)}, as_json, f"The report is {out}.")
