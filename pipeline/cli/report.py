from pathlib import Path

import click

from pipeline import outputs
from pipeline.cli import common


@click.command()
@click.option("--stage", type=common.STAGE, multiple=True, help="The last run of this stage.")
@click.option("--run", type=common.EXISTING_FOLDER, multiple=True, help="This run folder.")
@click.option("--out", type=common.NEW_FILE, default="report.html", show_default=True)
@common.cache_option
@common.runs_option
@common.json_option
def report(stage: tuple[str, ...], run: tuple[Path, ...], out: Path, cache: Path, runs: Path, as_json: bool) -> None:
    """Write one HTML page that compares runs and looks closely at the last of them.

    By default: the last run of every stage, on the dataset that was trained last, and the last run's forerunner.
    """
    outputs.claim(out, "report")
    from pipeline.report.page import write_report
    from pipeline.runs.last import last_run, last_runs, other_of_stage
    from pipeline.runs.run import Run

    chosen = [Run.open(path) for path in (*(last_run(runs, name) for name in stage), *run)]
    if not chosen:
        last = Run.open(last_run(runs))
        chosen = [
            each for each in map(Run.open, last_runs(runs).values()) if each.config.dataset == last.config.dataset
        ]
        if (path := other_of_stage(last.path)) and last.is_kin(earlier := Run.open(path)):
            chosen.insert(-1, earlier)
    write_report(chosen, cache, out)
    common.emit({"report": str(out)}, as_json, f"The report is {out}.")
