from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.argument("photos", metavar="PHOTOS...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", type=common.FOLDER, required=True, help="The folder that `pipeline serve` serves.")
@click.option("--backbone", help="[default: siglip-b16]")
@click.option("--stage", type=common.STAGE, help="[default: locate for trays, and otherwise best]")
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
        f"{'F1' if result.figure == 'f1' else 'Top-1'} before: {before}. After: {after}.",
        f"{out} holds the new model." if result.replaced else f"{out} is as it was.",
    ]
    if as_json:  # The summary is for whoever reads the night's log.
        click.echo(common.printable("\n".join(lines)), err=True)
    keys = ("run", "encoded", "replaced", "before", "after")
    common.emit({key: getattr(result, key) for key in keys}, as_json, "\n".join(lines))
    if result.refusal:
        raise click.ClickException(common.printable(result.refusal))


@click.command()
@click.argument("out", metavar="DIR", type=common.EXISTING_FOLDER)
@common.runs_option
@common.unused_cache_option
def rollback(out: Path, runs: Path) -> None:
    """Go back to the model that `learn` last replaced in DIR. Doing it again undoes that."""
    from pipeline.workflows.learn.rollback import rollback

    rollback(out, runs)
