"""The commands for datasets and their features: check, precompute, review and cache."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common
from pipeline.utils.checksums import check_overwrite

SHOWN_FOR_RECEIPT = 10


@click.command()
@common.dataset_options
@common.map_options
@click.option("--quick", is_flag=True, help="Read only each photo's header, which misses truncated files.")
@click.option("--rows", is_flag=True, help="Show every photo's split, dishes and boxes, as they were read.")
@click.option("--receipt", type=common.NEW_FILE, help="Write a digest of the dataset here, for DVC, and exit with 0.")
@common.settings_options
@common.cache_option
@common.json_option
def check(quick: bool, rows: bool, receipt: Path | None, cache: Path, as_json: bool, **flags: Any) -> None:
    """List all of a dataset's problems, without loading a model. Exits with 1 if there are any."""
    check_overwrite(receipt, "receipt")
    settings = common.gather(**flags)
    from pipeline.data.checks import summary_lines
    from pipeline.features.cache import Cache
    from pipeline.features.catalog import precompute_config
    from pipeline.utils.digests import digest_value
    from pipeline.utils.files import write_json
    from pipeline.workflows.check import check, rows_as_read

    store = Cache(cache)
    report, digest, manifest = check(store, precompute_config(store, settings), quick)
    pairs = ", ".join(f"{n} {split}" for split, n in report["pairs"].items())
    problems = report["problems"]
    report |= {"rows": rows_as_read(manifest)} if rows else {}
    lines = [
        *([common.columns([("photo", "split", "dish", "box"), *_cells(report["rows"])])] if rows else []),
        *summary_lines(manifest, SHOWN_FOR_RECEIPT if receipt else len(report["labels"])),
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
        write_json(receipt, {"digest": digest_value([digest, store.identity()])})
    elif problems:
        raise SystemExit(1)


def _cells(rows: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    for row in rows:
        for place, item in enumerate(row["items"] or [{"name": "(nothing)", "box": None}]):
            photo = ("", "") if place else (row["image"], row["split"])
            yield *photo, item["name"], " ".join(map(str, item["box"] or ()))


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
    check_overwrite(receipt, "receipt")
    settings = common.gather(**flags)
    from pipeline.features.precompute import precompute

    result = precompute(settings, cache, only, receipt)
    lines = [f"Skipped {entry['image']}: {entry['reason']}" for entry in result.skipped]
    lines.append(f"{result.images} photos are in {cache}.")
    lines += [f"  {name}: {count} computed" for name, count in result.computed.items()]
    if masks := result.computed.get("masks"):
        lines.append(
            f"{result.kept_nearly_all} of {masks} masks kept nearly everything, as suits a close-up. "
            "To look at some: pipeline preview PHOTO... --out FILE.png"
        )
    if result.kept_whole:
        lines.append(f"{result.kept_whole} masks left under 5% of the picture; those photos were kept whole.")
    common.emit(asdict(result), as_json, "\n".join(lines))


@click.command()
@click.argument("photos", type=click.Path(exists=True, path_type=Path), nargs=-1, required=True)
@click.option("--out", type=common.NEW_FILE, default="preview.png", show_default=True, callback=common.png_file)
@common.views_option
@common.map_options
@common.settings_options
@common.json_option
def preview(photos: tuple[Path, ...], out: Path, as_json: bool, **flags: Any) -> None:
    """Draw photos, or folders of them, beside their foreground and depth. It needs no dataset."""
    settings = common.gather(**flags)
    from pipeline.workflows.preview import preview

    count = preview(photos, out, settings)
    common.emit({"preview": str(out), "photos": count}, as_json, f"{count} photos and their views are in {out}.")


@click.command()
@common.dataset_options
@common.model_options
@common.settings_options
@common.cache_option
@common.json_option
def review(cache: Path, as_json: bool, **flags: Any) -> None:
    """List near-duplicate photos and doubtful labels, from the cache."""
    settings = common.gather(**flags)
    from pipeline.workflows.review import review

    found, lines = review(cache, settings), []
    for group in found.duplicates:
        across = len({found.splits[image] for image in group}) > 1
        lines += [
            f"Near-duplicates{', across splits' if across else ''}:",
            *(f"  {found.splits[i]:5}  {i}" for i in group),
        ]
    if found.doubtful:
        rows = [(doubt.image, doubt.label, doubt.suggested) for doubt in found.doubtful]
        lines.append(common.columns([("Doubtful labels:", "labelled", "looks like"), *rows]))
    labels = f"{len(found.doubtful)} doubtful labels" if found.labels_checked else "and the labels were not checked"
    lines.append(f"{len(found.duplicates)} groups of near-duplicates, {labels}.")
    common.emit(
        {"duplicates": found.duplicates, "doubtful": list(map(asdict, found.doubtful))}, as_json, "\n".join(lines)
    )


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
