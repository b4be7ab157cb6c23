"""Options and output that the commands share. Nothing heavy is imported here."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from pipeline.methods.registry import STAGES, check_settings, resolve_stage
from pipeline.utils.checksums import check_overwrite
from pipeline.utils.process import in_project

FOLDER = click.Path(file_okay=False, path_type=Path)
EXISTING_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


class Stage(click.ParamType):
    name = "stage"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(STAGES)}|FILE.py:Class]"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return resolve_stage(value) if ":" in value else click.Choice(list(STAGES)).convert(value, param, ctx)


STAGE = Stage()

Decorator = Callable[[Any], Any]


def several(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def png_file(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Check where a picture is to be written."""
    if path and path.suffix.lower() != ".png":
        raise click.BadParameter("the picture is a PNG, so its name must end in .png")
    check_overwrite(path, "picture")
    return path


def _shared_folder(name: str, text: str) -> Decorator:
    return click.option(
        f"--{name}",
        type=FOLDER,
        default=name,
        show_default=True,
        help=text,
        callback=lambda *given: in_project(given[-1]),
    )


cache_option = _shared_folder("cache", "The cache folder.")
runs_option = _shared_folder("runs", "The folder of runs.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
classes_option = click.option("--classes", type=EXISTING_FILE, help="A table that names numeric labels.")
dataset_options = several(
    click.option("--dataset", help="demo, food101, vireo172, mit-states, ut-zappos, cgqa, a label table or a folder."),
    click.option("--root", type=FOLDER, help="Where the dataset's files are."),
    click.option("--compositions", type=EXISTING_FILE, help="A table that gives dishes their compositions."),
    classes_option,
    click.option("--download", flag_value=True, default=None, help="Fetch Food-101 if it is not there."),
)
views_option = click.option("--views", help="Some of original,foreground,depth.")
model_options = several(
    click.option("--backbone", help="clip-l14, siglip-b16, a hub model, a folder, and so on. A+B uses both."),
    views_option,
)
map_options = several(
    click.option("--masks", type=EXISTING_FOLDER, help="A folder of your own foreground masks."),
    click.option("--depth-maps", type=EXISTING_FOLDER, help="A folder of your own depth maps."),
)
settings_options = several(
    click.option("--config", type=EXISTING_FILE, multiple=True, help="A YAML file of settings."),
    click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="A setting, over any file."),
)
model_option = click.option("--model", type=EXISTING_FOLDER, help="Use the live model of this folder of `learn`.")
run_options = several(
    click.option("--stage", type=STAGE, help="Use the last run of this stage.  [default: the last run]"),
    click.option("--run", type=EXISTING_FOLDER, help="Use this run folder."),
    model_option,
    runs_option,
)

FLAGS = {
    "root": "data.root",
    "compositions": "data.compositions",
    "classes": "data.classes",
    "download": "data.download",
    "masks": "masks.folder",
    "depth_maps": "depth.folder",
    "workers": "compute.workers",
    "scheduler": "compute.scheduler",
}


def gather(config: Sequence[Path] = (), assignments: Sequence[str] = (), **flags: Any) -> dict[str, Any]:
    """Settings from files, then flags, then `--set`."""
    from pipeline.config import merge, read_settings

    if flags.get("views") is not None:
        flags["views"] = flags["views"].replace(",", " ").split()
    given = {FLAGS.get(flag, flag): value for flag, value in flags.items() if value is not None}
    check_settings(settings := merge(read_settings(config), given, read_settings(assignments=assignments)))
    return settings


def find_run(stage: str | None, run: Path | None, runs: Path, model: Path | None) -> Path:
    if stage and ":" in stage and (run or model):  # It only says where the run's method lies.
        stage = None
    if len([each for each in (stage, run, model) if each]) > 1:
        raise click.UsageError("Give only one of --stage, --run and --model.")
    from pipeline.model.last import last_run, live_run

    return live_run(model) if model else run or last_run(runs, stage)


def emit(value: Any, as_json: bool, text: str) -> None:
    click.echo(json.dumps(value) if as_json else printable(text))


def printable(text: str) -> str:
    """Text in which a label or file name cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u2028-\u202e\u2066-\u2069\ud800-\udfff]", "�", text)


def columns(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def metrics_text(metrics: Mapping[str, Any], plain: bool = False) -> str:
    from pipeline.scoring.metrics import FIGURES, main_figures

    shown = main_figures(metrics, plain)
    rows = [
        [FIGURES[key].title for key in shown],
        ["-" if metrics[key] is None else f"{metrics[key]:.1f}" for key in shown],
    ]
    if intervals := metrics.get("intervals"):
        rows.append(["{:.1f}–{:.1f}".format(*intervals[key]) if key in intervals else "" for key in shown])
    taps = "\nA bill takes {taps:.2f} taps to mend, and {taps_to_type:.2f} to type." if "taps" in metrics else ""
    return columns(rows) + taps.format_map(metrics)


def tray_dishes(report: dict[str, Any], most: int | None = None) -> str:
    """How often each dish is missed and invented, the worst first."""
    dishes = sorted(report["dishes"], key=lambda dish: -dish["missed"] - dish["invented"])
    title = "dish" if len(dishes[:most]) == len(dishes) else f"weakest dishes (--detailed has all {len(dishes)})"
    keys = ("portions", "missed", "invented")
    return columns([(title, *keys), *((dish["name"], *(dish[key] for key in keys)) for dish in dishes[:most])])
