from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli import common

if TYPE_CHECKING:
    from pipeline.model.recognizer import Recognizer

options = common.several(common.run_options, common.settings_options, common.unused_cache_option, common.json_option)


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
    table = [common.columns([("dish", "photos", "composition" * any(row[2] for row in rows)), *rows])] if rows else []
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
