from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from pipeline.cli import common


@click.command()
@click.argument("photos", metavar="PHOTO...", nargs=-1, required=True)
@common.run_options
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, help="Guesses for each photo.")
@click.option("--add", metavar="ATTRIBUTE,OBJECT", multiple=True, help="Add a pair. Without a comma, a name.")
@click.option("--add-name", metavar="TEXT", multiple=True, help="Add a dish by its name or a description.")
@click.option("--add-photos", metavar="DISH PATH", nargs=2, multiple=True, help="Add a dish with example photos.")
@click.option("--save", is_flag=True, help="Keep the additions in the run folder.")
@click.option("--names", is_flag=True, help="Also use the dishes' names from the label table.")
@click.option("--transductive", is_flag=True, help="Let the photos inform one another.")
@common.map_options
@common.settings_options
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--cache", hidden=True, expose_value=False)
@common.json_option
def predict(photos: tuple[str, ...], top: int, as_csv: bool, as_json: bool, **given: Any) -> None:
    """Recognise photos, or all the photos in folders. Exits with 1 if none could be read."""
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    folder: Path = common.find_run(given["stage"], given["run"], given["runs"])
    from pipeline.data import csv_file
    from pipeline.inference.recognizer import Recognizer

    settings = common.gather(given["config"], given["assignments"])
    recognizer = Recognizer.load(folder, names=given["names"], settings=settings)
    maps = {"masks": given["masks"], "depth_maps": given["depth_maps"]}
    for dish in (*map(_dish, given["add"]), *given["add_name"]):
        recognizer.add(dish)
    for label, path in given["add_photos"]:
        recognizer.add(_dish(label), path, **maps)
    if given["save"]:
        recognizer.save()
    predictions = recognizer.predict(photos, top=top, transductive=given["transductive"], **maps)

    rows: list[tuple[object, ...]] = []
    for p in predictions:
        if as_csv:
            guesses: list[tuple[object, ...]] = [
                (rank, g.attribute, g.object, round(g.probability, 6)) for rank, g in enumerate(p.top, 1)
            ]
            rows += [(p.image, *guess, str(p.unsure).lower(), p.error or "") for guess in guesses or [("",) * 4]]
        else:
            cells = [(f"{g.probability:6.1%}", f"{g.attribute} {g.object}".strip()) for g in p.top] or [("", "")]
            rows.append((p.image, *cells[0], f"error: {p.error}" if p.error else "unsure" if p.unsure else ""))
            rows += [("", *cell, "") for cell in cells[1:]]
    header = ("image", "rank", "attribute", "object", "probability", "unsure", "error")
    text = csv_file.as_csv([header, *rows]).removesuffix("\n") if as_csv else common.columns(rows)
    common.emit([{k: v for k, v in asdict(p).items() if v is not None} for p in predictions], as_json, text)
    if all(prediction.error for prediction in predictions):
        raise SystemExit(1)


def _dish(label: str) -> Any:
    if label.count(",") > 1:
        raise click.UsageError(f"{label!r} is not ATTRIBUTE,OBJECT. For a description with commas, use --add-name.")
    return tuple(label.split(",")) if "," in label else label
