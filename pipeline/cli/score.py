from pathlib import Path

import click

from pipeline.cli import common


@click.command()
@click.argument("file", type=common.EXISTING_FILE)
@click.option("--exact", is_flag=True, help="Sweep every bias, not the customary twenty or so.")
@common.json_option
def score(file: Path, exact: bool, as_json: bool) -> None:
    """Measure anyone's scores. FILE is a .npz with scores [N,P], truth [N], pairs [P,2] and seen [P]."""
    from pipeline.scoring.score_file import score_file

    metrics = score_file(file, exact)
    common.emit(metrics, as_json, common.metrics_text(metrics))
