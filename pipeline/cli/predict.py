import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import common

if TYPE_CHECKING:
    from pipeline.scoring.prediction import Prediction

CSV_HEADER = ("image", "rank", "attribute", "object", "probability", "unsure", "error", "name", "off_menu")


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
@common.unused_cache_option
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
    predictions, any_read = (
        recognizer.stream(pictures, top=top, transductive=given["transductive"], only=only, **maps),
        False,
    )
    for place, prediction in enumerate(predictions):
        any_read |= not prediction.error
        if as_json:
            click.echo(("[" if place == 0 else ", ") + json.dumps(prediction.as_json()), nl=False)
        elif as_csv:
            click.echo(
                common.printable(
                    sheet.as_csv([(*CSV_HEADER, *["box"] * recognizer.locates)] * (place == 0) + _cells(prediction))
                ),
                nl=False,
            )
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
        return [
            (
                found.image,
                1,
                "",
                "",
                round(item.probability, 6),
                unsure,
                "",
                item.name,
                off_menu,
                " ".join(map(str, item.box)),
            )
            for item in found.items
        ] or [(found.image, 1, "", "", "", unsure, "", OFF_MENU, off_menu, "")]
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
    note = f"error: {found.error}" if found.error else "not on the menu" if found.off_menu else "unsure" * found.unsure
    named = [(each.probability, each.name) for each in found.top]
    if found.items is not None:
        named = [(item.probability, f"{item.name} at {item.box}") for item in found.items]
    first, *others = [(f"{probability:6.1%}", name) for probability, name in named] or [("", "")]
    return common.columns([(found.image, *first, note), *(("", *cells, "") for cells in others)])


def _dish(label: str) -> Any:
    if label.count(",") > 1:
        raise click.UsageError(f"{label!r} is not ATTRIBUTE,OBJECT. For a description with commas, use --add-name.")
    return tuple(label.split(",")) if "," in label else label
