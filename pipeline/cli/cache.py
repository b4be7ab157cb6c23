import sys
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.group("cache")
def cache_commands() -> None:
    """Look after the cache."""


@cache_commands.command()
@common.cache_option
@common.json_option
def status(cache: Path, as_json: bool) -> None:
    """Show what the cache holds, and its size."""
    from pipeline.features.cache import Cache, size_text
    from pipeline.features.housekeeping import status

    def form(grid: int | None, dtype: str, tail: list[int]) -> str:
        return f"{f'{grid}×{grid}' if grid else 'all'}, {dtype}{f', tail {tail}' if tail else ''}"

    held = status(Cache(cache))
    datasets = [
        (d["dataset"], d["photos"], d["backbone"], ",".join(d["views"]), form(**d["tokens"]), size_text(d["bytes"]))
        for d in held["datasets"]
    ]
    shelves = [(s["shelf"], s["rows"], s["shards"], s["damaged"], size_text(s["bytes"])) for s in held["shelves"]]
    tables = [
        common.columns([("dataset, newest first", "photos", "backbone", "views", "tokens", "its shards"), *datasets]),
        common.columns(
            [
                ("shard set", "rows", "shards", "damaged", "size"),
                *shelves,
                ("total", "", "", "", size_text(held["bytes"])),
            ]
        ),
    ]
    common.emit(held, as_json, "\n\n".join(tables))


@cache_commands.command()
@common.cache_option
@common.json_option
def verify(cache: Path, as_json: bool) -> None:
    """Check every shard against its checksum. Exits with 1 on damage."""
    from pipeline.features.cache import Cache
    from pipeline.features.housekeeping import verify

    found = verify(Cache(cache))
    faults = [f"damaged: {path}" for path in found["damaged"]]
    faults += [f"missing: {count} rows of {name}" for name, count in found["missing"].items()]
    verdict = (
        "Run `pipeline precompute` to rebuild just these." if faults else f"All {found['shards']} shards are intact."
    )
    common.emit(found, as_json, "\n".join([*faults, verdict]))
    if faults:
        raise SystemExit(1)


@cache_commands.command()
@click.option("--yes", is_flag=True, help="Remove without asking.")
@common.cache_option
@common.json_option
def prune(yes: bool, cache: Path, as_json: bool) -> None:
    """Remove rows that the newest precompute of each dataset and backbone does not use. Shows them first."""
    from pipeline.features.cache import Cache, size_text
    from pipeline.features.housekeeping import prune

    def confirm(removals: list[Any]) -> bool:
        listing = common.columns((f"  {size_text(removal.bytes)}", removal.what) for removal in removals)
        click.echo(common.printable(f"This would remove:\n{listing}"), err=as_json)
        return yes or (sys.stdin.isatty() and click.confirm("Remove these?", err=True))

    removals, removed = prune(Cache(cache), confirm)
    total = sum(removal.bytes for removal in removals)
    outcome = f"Freed {size_text(total)}." if removed else "Nothing was removed. Add --yes to go ahead."
    result = {"removed": removed, "bytes": total, "items": [removal.what for removal in removals]}
    common.emit(result, as_json, outcome if removals else "There is nothing to prune.")
