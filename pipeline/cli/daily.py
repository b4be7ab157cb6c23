"""The commands of a canteen: learn, rollback, export and serve."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common

POSITIVE = click.IntRange(1)


@click.command()
@click.argument("photos", metavar="PHOTOS...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", type=common.FOLDER, required=True, help="The folder that `pipeline serve` serves.")
@click.option("--backbone", help="[default: siglip-b16, and for trays dinov2-s14-336 beside it]")
@click.option("--stage", type=common.STAGE, help="[default: locate for trays, and otherwise best]")
@common.classes_option
@click.option("--force", is_flag=True, help="Put the new model there whatever speaks against it.")
@common.settings_options
@common.cache_option
@common.runs_option
@common.json_option
def learn(
    photos: tuple[Path, ...],
    out: Path,
    force: bool,
    stage: str | None,
    cache: Path,
    runs: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """From folders or tables to a model to serve. Run it again whenever they, or the menu, have changed.

    If the new model is worse than the one in --out, or cannot be compared with it, that one stays,
    and the exit status is 1.
    """
    settings = common.gather(**flags)
    from pipeline.scoring.metrics import FIGURES
    from pipeline.workflows.learn.command import learn

    result = learn(photos, out, settings, cache, runs, force, stage)
    before, after = ("not known" if value is None else f"{value:.1f}" for value in (result.before, result.after))
    lines = [
        f"Encoded {result.encoded} new photos. The run is {result.run}.",
        *([f"New dishes: {', '.join(result.new_dishes)}."] if result.new_dishes else []),
        *(
            f"Held back: {name!r} has one correction, and is spelled nearly like {like!r}. "
            "Take that correction back, or put the dish on the menu with `pipeline menu add`."
            for name, like in result.held_back.items()
        ),
        f"{FIGURES[result.figure].title.capitalize()} before: {before}. After: {after}.",
        *([common.metrics_text(result.bills), common.tray_dishes(result.bills)] if result.bills else []),
        *([_all_unsure(*result.surest, result.trays_needed)] if result.trays_needed or result.surest[1] else []),
        f"{out} holds the new model." if result.replaced else f"{out} is as it was.",
    ]
    if as_json:  # The summary is for whoever reads the night's log.
        click.echo(common.printable("\n".join(lines)), err=True)
    keys = ("run", "encoded", "replaced", "before", "after", *(("bills", "trays_needed") if result.bills else ()))
    common.emit({key: getattr(result, key) for key in keys}, as_json, "\n".join(lines))
    if result.refusal:
        raise click.ClickException(common.printable(result.refusal))


def _all_unsure(right: int, bills: int, needed: int) -> str:
    said = "Every tray is marked unsure."
    said += f" Of its {bills} surest held-out bills, {right} were right ({right / bills:.0%})." if bills else ""
    if needed:
        return f"{said} A promise needs at least {needed} more labelled trays that show several portions."
    return f"{said} That is less than locate.promise. More trays help only if they make it bill better."


@click.command()
@click.argument("out", metavar="DIR", type=common.EXISTING_FOLDER)
@common.runs_option
def rollback(out: Path, runs: Path) -> None:
    """Go back to the model that `learn` last replaced in DIR. Doing it again undoes that."""
    from pipeline.workflows.learn.command import rollback

    rollback(out, runs)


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


@click.command()
@click.argument("folder", metavar="DIR", type=common.EXISTING_FOLDER)
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--max-bytes", type=POSITIVE, help="The largest upload.  [default: 20 million]")
@click.option("--max-pixels", type=POSITIVE, help="The largest photo.  [default: 50 million]")
@click.option("--queue", type=POSITIVE, help="Requests in hand before others get 503.  [default: 64]")
@click.option("--corrections", type=common.FOLDER, help="Store the photos that the page corrects in this folder.")
@click.option("--corrections-bytes", type=POSITIVE, help="That folder's cap.  [default: 2,000 million]")
@click.option("--allow-origin", metavar="URL", multiple=True, help="A site whose pages may call it. May be repeated.")
@click.option("--log", type=click.Path(dir_okay=False, path_type=Path), help="Add a line for each answer to this file.")
def serve(
    folder: Path,
    host: str,
    port: int,
    corrections: Path | None,
    allow_origin: tuple[str, ...],
    log: Path | None,
    **limits: int | None,
) -> None:
    """Serve an export over HTTP, with a page to try it on. Set PIPELINE_API_KEY to require a key."""
    from pipeline.serving.gate import Limits
    from pipeline.serving.server import serve

    serve(
        folder,
        host,
        port,
        Limits(**{name: value for name, value in limits.items() if value}),
        corrections,
        allow_origin,
        log,
    )
