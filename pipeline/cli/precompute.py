from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common
from pipeline.utils import outputs


@click.command()
@common.dataset_options
@common.model_options
@common.map_options
@click.option("--workers", type=click.IntRange(1), help="Worker processes: one for each GPU, or sharing the cores.")
@click.option("--scheduler", metavar="ADDRESS", help="Use this dask cluster, which must share the file system.")
@click.option("--only", metavar="WHAT", multiple=True, help="Only masks, depth, tokens-VIEW or hidden.")
@click.option("--receipt", type=common.NEW_FILE, help="Write a digest of the computed rows here, for DVC.")
@common.settings_options
@common.cache_option
@common.json_option
def precompute(only: tuple[str, ...], receipt: Path | None, cache: Path, as_json: bool, **flags: Any) -> None:
    """Compute masks, depth maps and tokens into the cache."""
    outputs.claim(receipt, "receipt")
    settings = common.gather(**flags)
    from pipeline.features.precompute import precompute

    result = precompute(settings, cache, only, receipt)
    lines = [f"Skipped {entry['image']}: {entry['reason']}" for entry in result.skipped]
    lines.append(f"{result.images} photos are in {cache}.")
    lines += [f"  {name}: {count} computed" for name, count in result.computed.items()]
    if result.kept_whole:
        lines.append(f"{result.kept_whole} masks left under 5% of the picture; those photos were kept whole.")
    common.emit(asdict(result), as_json, "\n".join(lines))
