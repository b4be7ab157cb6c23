"""The commands that use a run: predict, menu and search."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import common

if TYPE_CHECKING:
    from pipeline.model.recognizer import Recognizer
    from pipeline.scoring.prediction import Prediction

CSV_HEADER = ("image", "rank", "attribute", "object", "probability", "unsure", "error", "name", "off_menu")
TRAY_COLUMNS = ("box", "confidence", "unknown")

options = common.several(common.run_options, common.settings_options, common.json_option)


@click.command()
@click.argument("photos", metavar="PHOTO...", nargs=-1, required=True)
@common.run_options
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="Guesses for each photo.")
@click.option("--only", type=common.EXISTING_FILE, help="A file of today's dishes, one a line.")
@click.option("--add", metavar="ATTRIBUTE,OBJECT", multiple=True, help="Add a pair. Without a comma, a name.")
@click.option("--add-name", metavar="TEXT", multiple=True, help="Add a dish by its name or a description.")
@click.option("--add-photos", metavar="DISH PATH", nargs=2, multiple=True, help="Add a dish with example photos.")
@click.option("--save", is_flag=True, help="Keep the additions in the run folder.")
@click.option("--names", is_flag=True, help="Also use the dishes' names from the label table.")
@click.option("--transductive", is_flag=True, help="Let the photos inform one another.")
@common.map_options
@common.settings_options
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@common.json_option
def predict(photos: tuple[str, ...], top: int, as_csv: bool, as_json: bool, **given: Any) -> None:
    """Recognise photos, or all the photos in folders. Exits with 1 if none could be read."""
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    folder: Path = common.find_run(given["stage"], given["run"], given["runs"], given["model"])
    settings = common.gather(given["config"], given["assignments"])
    from pipeline.data.readers import sheet
    from pipeline.features.pixels import expand
    from pipeline.model.recognizer import Recognizer
    from pipeline.utils.files import read_text

    only = [line for line in read_text(given["only"]).splitlines() if line.strip()] if given["only"] else None
    pictures = list(expand(photos))  # An empty folder is refused before any output, so that is never half a list.
    recognizer = Recognizer.load(folder, names=given["names"], settings=settings)
    for dish in (*map(_dish, given["add"]), *given["add_name"]):
        recognizer.add(dish)
    for label, path in given["add_photos"]:
        recognizer.add(_dish(label), path)
    if given["save"]:
        recognizer.save()
    maps = {"masks": given["masks"], "depth_maps": given["depth_maps"]}
    predictions = recognizer.stream(pictures, top=top, transductive=given["transductive"], only=only, **maps)
    header, any_read = (*CSV_HEADER, *TRAY_COLUMNS) if recognizer.locates else CSV_HEADER, False
    # Excel needs a byte-order mark to read UTF-8. Where all is ASCII, other programs are spared it.
    mark = (
        "" if all(str(text).isascii() for text in (*pictures, *(dish.name for dish in recognizer.menu))) else "\ufeff"
    )
    for place, prediction in enumerate(predictions):
        any_read |= not prediction.error
        if as_json:
            click.echo(("[" if place == 0 else ", ") + json.dumps(prediction.as_json()), nl=False)
        elif as_csv:
            rows = [header, *_cells(prediction)] if place == 0 else _cells(prediction)
            text = common.printable(sheet.as_csv(rows))
            click.echo(mark + text if place == 0 else text, nl=False)
        else:
            click.echo(common.printable(_lines(prediction)))
    if as_json:
        click.echo("]")
    if not any_read:
        raise SystemExit(1)


def _cells(found: "Prediction") -> list[tuple[Any, ...]]:
    from pipeline.data.manifest import OFF_MENU

    unsure, off_menu = str(found.unsure).lower(), str(found.off_menu).lower()
    if found.items is not None:
        bill = round(found.confidence or 0, 6), len(found.unknown or ())
        items = [(round(item.probability, 6), item.name, " ".join(map(str, item.box))) for item in found.items]
        return [
            (found.image, 1, "", "", probability, unsure, "", name, off_menu, box, *bill)
            for probability, name, box in items or [("", OFF_MENU, "")]  # type: ignore[list-item]
        ]
    return [
        (
            found.image,
            rank,
            guess.attribute,
            guess.object,
            round(guess.probability, 6),
            unsure,
            "",
            guess.name,
            off_menu,
        )
        for rank, guess in enumerate(found.top, 1)
    ] or [(found.image, "", "", "", "", unsure, found.error, "", off_menu)]


def _lines(found: "Prediction") -> str:
    doubt = "not on the menu" if found.off_menu else "unsure" if found.unsure else ""
    note = f"error: {found.error}" if found.error else doubt
    named = [(each.probability, each.name) for each in found.top]
    if found.items is not None:
        named = [(item.probability, f"{item.name} at {item.box}") for item in found.items]
        named += [(food.probability, f"unknown food at {food.box}") for food in found.unknown or ()]
        note = ", ".join(filter(None, [f"confidence {found.confidence:.0%}", "unsure" if found.unsure else ""]))
    first, *others = [(f"{probability:6.1%}", name) for probability, name in named] or [("", "")]
    return common.columns([(found.image, *first, note), *(("", *cells, "") for cells in others)])


def _dish(label: str) -> Any:
    if label.count(",") > 1:
        raise click.UsageError(f"{label!r} is not ATTRIBUTE,OBJECT. For a description with commas, use --add-name.")
    return tuple(label.split(",")) if "," in label else label


@click.group()
def menu() -> None:
    """Show or change the dishes that a run chooses among. A change is saved at once, and needs no training."""


def _change(given: dict[str, Any], change: Callable[["Recognizer"], object] | None = None) -> None:
    folder = common.find_run(given["stage"], given["run"], given["runs"], given["model"])
    settings = common.gather(given["config"], given["assignments"])
    from pipeline.model.recognizer import Recognizer

    recognizer = Recognizer.load(folder, settings=settings)
    before = dishes = recognizer.menu
    if change:
        change(recognizer)
        recognizer.save()
        dishes = recognizer.menu
    changed = set(dishes) - set(before) if change else set(dishes)
    rows = [(d.name, d.photos, f"{d.attribute} {d.object}" if d.attribute else "") for d in dishes if d in changed]
    header = ("dish", "photos", "composition" if any(composition for *_, composition in rows) else "")
    table = [common.columns([header, *rows])] if rows else []
    common.emit(list(map(asdict, dishes)), given["as_json"], "\n".join([*table, f"The menu has {len(dishes)} dishes."]))


@menu.command("list")
@options
def list_dishes(**given: Any) -> None:
    """List the dishes."""
    _change(given)


@menu.command()
@click.argument("name")
@click.argument("photos", metavar="[PHOTO]...", nargs=-1)
@options
def add(name: str, photos: tuple[str, ...], **given: Any) -> None:
    """Add a dish, with any photos or folders of it. A known dish gains the photos."""
    _change(given, lambda recognizer: recognizer.add(name, photos))


@menu.command("off-menu")
@click.argument("photos", metavar="PHOTO...", nargs=-1, required=True)
@options
def off_menu(photos: tuple[str, ...], **given: Any) -> None:
    """Give photos, or folders of photos, of what is not ours."""
    _change(given, lambda recognizer: recognizer.add_off_menu(photos))


@menu.command()
@click.argument("photos", metavar="[PHOTO]...", nargs=-1)
@click.option("--dish", help="All the photos that this dish, or off-menu, was given.")
@options
def withdraw(photos: tuple[str, ...], dish: str | None, **given: Any) -> None:
    """Take back photos that `add` or `off-menu` was given."""
    _change(given, lambda recognizer: recognizer.withdraw(photos, dish=dish))


@menu.command()
@click.argument("name")
@options
def remove(name: str, **given: Any) -> None:
    """Take a dish off the menu."""
    _change(given, lambda recognizer: recognizer.remove(name))


@menu.command()
@click.argument("old")
@click.argument("new")
@options
def rename(old: str, new: str, **given: Any) -> None:
    """Change what a dish is called."""
    _change(given, lambda recognizer: recognizer.rename(old, new))


@click.command()
@click.argument("text")
@common.run_options
@click.option("--dataset", help="Search this cached dataset with the frozen backbone, and no run.")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True)
@click.option("--split", type=click.Choice(["train", "val", "test", "real"]), help="Search only this split.")
@click.option("--out", type=common.NEW_FILE, callback=common.png_file, help="Draw the photos into this PNG file.")
@common.settings_options
@common.cache_option
@common.json_option
def search(
    text: str,
    stage: str | None,
    run: Path | None,
    model: Path | None,
    runs: Path,
    top: int,
    split: str | None,
    out: Path | None,
    cache: Path,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the cached photos that match TEXT best."""
    if flags["dataset"] and (stage or run or model):
        raise click.UsageError("A run searches its own dataset. Give --dataset, or one of --stage, --run and --model.")
    from pipeline.data.manifest import check_query

    check_query(text, top)
    settings = common.gather(**flags)
    from pipeline.model.last import last_runs
    from pipeline.model.run import Run
    from pipeline.workflows.preview import MOST_PHOTOS
    from pipeline.workflows.search import draw, search

    if out and top > MOST_PHOTOS:
        raise click.UsageError(f"--out draws at most {MOST_PHOTOS} photos. Lower --top.")
    use_run = stage or run or model or (not flags["dataset"] and last_runs(runs))
    opened = Run.open(common.find_run(stage, run, runs, model)) if use_run else None
    matches = search(text, cache, opened, settings, top, split)
    if out:
        draw(matches, out)
    rows = [(f"{match.score:.3f}", match.image, f"{match.attribute} {match.object}".strip()) for match in matches]
    common.emit([asdict(match) for match in matches], as_json, common.columns([("score", "photo", "labelled"), *rows]))
