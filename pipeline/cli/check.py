from pathlib import Path
from typing import Any

import click

from pipeline.cli import common
from pipeline.utils import outputs

SHOWN_FOR_RECEIPT = 10


@click.command()
@common.dataset_options
@common.map_options
@click.option("--quick", is_flag=True, help="Read only each photo's header, which misses truncated files.")
@click.option("--receipt", type=common.NEW_FILE, help="Write a digest of the dataset here, for DVC, and exit with 0.")
@common.settings_options
@common.cache_option
@common.json_option
def check(quick: bool, receipt: Path | None, cache: Path, as_json: bool, **flags: Any) -> None:
    """List all of a dataset's problems, without loading a model. Exits with 1 if there are any."""
    outputs.claim(receipt, "receipt")
    settings = common.gather(**flags)
    from pipeline.data.checks import understood
    from pipeline.features.cache import Cache
    from pipeline.features.catalog import precompute_config
    from pipeline.utils.files import write_json
    from pipeline.workflows.check import check

    store = Cache(cache)
    report, digest, manifest = check(store, precompute_config(store, settings), quick)
    pairs = ", ".join(f"{n} {split}" for split, n in report["pairs"].items())
    problems = report["problems"]
    lines = [
        *understood(manifest, SHOWN_FOR_RECEIPT if receipt else len(report["labels"])),
        *(
            [f"{report['attributes']} attributes, {report['objects']} objects. Pairs: {pairs}."]
            if report["attributes"]
            else []
        ),
        *(f"note, {note['kind']}: {note['message']}" for note in report["notes"]),
        *(f"{problem['kind']}: {problem['message']}" for problem in problems[: SHOWN_FOR_RECEIPT if receipt else None]),
        f"Problems: {len(problems) or 'none'}.",
    ]
    common.emit(report, as_json, "\n".join(lines))
    if receipt:
        write_json(receipt, {"digest": digest}, "receipt")
    elif problems:
        raise SystemExit(1)
