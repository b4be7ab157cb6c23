from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.option("--out", type=common.FOLDER, required=True, help="The folder for model.onnx and model.json.")
@common.run_options
@click.option("--int8", is_flag=True, help="Use 8-bit weights: a quarter of the size, and quicker on a CPU.")
@click.option("--photos", type=click.Path(exists=True), multiple=True, help="Check it on these, not the dataset's.")
@common.settings_options
@common.cache_option
@common.json_option
def export(out: Path, int8: bool, photos: tuple[str, ...], cache: Path, as_json: bool, **given: Any) -> None:
    """Write a run, with its current menu, as one ONNX graph."""
    folder = common.find_run(given["stage"], given["run"], given["runs"], given["model"])
    settings = common.gather(given["config"], given["assignments"])
    from pipeline.features.cache import size_text
    from pipeline.model.run import Run
    from pipeline.workflows.export import export

    done = export(Run.open(folder), out, int8, photos or None, cache, settings)
    text = (
        f"Wrote {out / 'model.onnx'} ({size_text(done.bytes)}). On {done.photos} photos, agreement with the run is "
        f"{done.agreement:.1f}%, and {done.shift:.2f}% of the probability moved."
    )
    common.emit(asdict(done), as_json, text)
