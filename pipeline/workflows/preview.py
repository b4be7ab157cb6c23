"""`pipeline preview`: some photos beside their other views, with no dataset and no cache."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from pipeline.config import build
from pipeline.data.datasets import with_absolute_paths
from pipeline.data.images import Unreadable
from pipeline.data.maps import imported_maps
from pipeline.encoders.description import Frame
from pipeline.encoders.views import MAP_SIZE
from pipeline.features.graph import Batch, File, Models, Photo, Prepared, Reader, check_finite, prepare, upstream
from pipeline.features.pixels import expand
from pipeline.features.plan import make_views
from pipeline.utils.checksums import with_digest
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import write_bytes
from pipeline.utils.hardware import Hardware

MOST_PHOTOS, AT_ONCE = 200, 8
ACROSS = 6
"""Pictures in a row of the sheet."""
GAP, CAPTION = 8, 18

Card = tuple[str, Sequence[Image.Image]]
"""A caption, and the pictures above it."""


def preview(photos: Sequence[Path], out: Path, settings: Mapping[str, Any]) -> int:
    """Returns how many photos were drawn."""
    paths = [os.path.abspath(str(path)) for path in expand(photos)]
    if len(paths) > MOST_PHOTOS:
        raise PipelineError(f"{len(paths):,} photos are past the limit of {MOST_PHOTOS} for one preview. Name fewer.")
    config = build(with_absolute_paths(settings))
    hardware = Hardware.find(config.compute.device, config.precision)
    precision = hardware.fastest_precision(has_int8=True) if config.precision == "auto" else config.precision
    views, maps = make_views(config, Frame(MAP_SIZE), precision), imported_maps(config, paths)
    readers = [each for each in upstream(views).values() if isinstance(each, Reader)]
    photos_read: list[Prepared] = []
    for path in paths:
        prepared = prepare(Photo(File(path), {name: File(files[path]) for name, files in maps.items()}), readers)
        if isinstance(prepared, Unreadable):
            raise PipelineError(f"Cannot read {path}: {prepared}.")
        photos_read.append(prepared)
    hardware.announce(config.compute.device, precision)
    models = Models(hardware, int8=precision == "int8")

    def pictures() -> Iterator[list[Image.Image]]:
        for start in range(0, len(paths), AT_ONCE):
            batch = Batch(models, views, photos_read[start : start + AT_ONCE])
            by_view = [batch[view]["pixels"].cpu().numpy() for view in views]
            check_finite(batch.finite)
            yield from (list(map(Image.fromarray, own)) for own in zip(*by_view))

    write_sheet(out, list(zip(map(os.path.basename, paths), pictures())))
    return len(paths)


def write_sheet(out: Path, cards: Sequence[Card]) -> None:
    """A PNG of cards in rows. Each picture fits in a square of `MAP_SIZE`."""
    each = len(cards[0][1])
    across, width, height = min(len(cards), ACROSS // each), each * MAP_SIZE + GAP, MAP_SIZE + CAPTION + GAP
    sheet = Image.new("RGB", (across * width + GAP, -(-len(cards) // across) * height + GAP), "gainsboro")
    for place, (caption, pictures) in enumerate(cards):
        card = Image.new("RGB", (width - GAP, height - GAP), "gainsboro")
        for column, picture in enumerate(pictures):
            card.paste(picture, (column * MAP_SIZE, 0))
        ImageDraw.Draw(card).text((0, MAP_SIZE + 2), caption, "black", font_size=13)
        sheet.paste(card, (GAP + place % across * width, GAP + place // across * height))
    sheet.save(content := io.BytesIO(), "PNG", compress_level=1)
    write_bytes(out, with_digest(content.getvalue()))
