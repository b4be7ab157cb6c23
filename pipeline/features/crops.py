"""The pooled vectors of parts of photos. They are cached by the photo's content and the box."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.images import Unreadable
from pipeline.data.sameness import SIDE, are_copies
from pipeline.encoders.backbones import load_image_encoder
from pipeline.encoders.description import Backbone, Frame
from pipeline.features.cache import CROP_DIGEST, CROPS
from pipeline.features.graph import File, Frozen, Models, Photo, check_finite
from pipeline.features.shard import write_shard
from pipeline.features.source import FeatureSource, ShardSource
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError, Unwritable
from pipeline.utils.hardware import Hardware

STEPS = 128
"""A box's sides are rounded to this many steps across the photo, so that nearly equal boxes share a vector."""
ZOOM = 3
"""Crops are cut from a square that is this many times as wide as they are."""
AT_ONCE, SHARD_SIZE = 16, 256


def rounded(boxes: Tensor) -> Tensor:
    """Boxes [..., 4] on those steps, inside the photo and at least one step wide."""
    steps = (boxes * STEPS).round()
    corner = steps[..., :2].clamp(0, STEPS - 1)
    return torch.cat([corner, torch.maximum(steps[..., 2:].clamp(max=STEPS), corner + 1)], dim=-1) / STEPS


def cut(canvases: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Pixels [N, S, S, 3] uint8 of one box [N, 4] of each square [N, C, C, 3], as Pillow's bilinear filter gives them.

    It is written with tensors so that an export can hold it.
    """
    side = int(canvases.shape[1])
    start, step = side * boxes[:, :2, None], side * (boxes[:, 2:, None] - boxes[:, :2, None]) / size
    centres = start + step * (torch.arange(size, device=boxes.device) + 0.5)
    distances = (centres[..., None] - torch.arange(side, device=boxes.device) - 0.5).abs()
    across, down = F.normalize((1 - distances / step.clamp(min=1)[..., None]).clamp(min=0), 1, -1).split(1, dim=1)
    pixels = down @ canvases.permute(0, 3, 1, 2).float() @ across.transpose(2, 3)
    return pixels.round().permute(0, 2, 3, 1).to(torch.uint8)


def thumbnails(canvases: Tensor) -> Tensor:
    """[N, SIDE × SIDE × 3] uint8"""
    whole = F.pad(torch.ones_like(canvases[:, 0, :2, 0], dtype=torch.float), (2, 0))
    return cut(canvases, whole, SIDE).flatten(1)


def find_copies(canvases: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """For each photo, the nearest of some `thumbnails` [N], and whether it is a copy of that one [N]."""
    own, known = thumbnails(canvases).float(), known.float()
    nearest = (2 * own @ known.T - known.square().sum(1)).argmax(1)
    return nearest, are_copies(own.view(-1, SIDE, SIDE, 3), known[nearest].view(-1, SIDE, SIDE, 3))


def canvases(photos: Sequence[Photo], frame: Frame) -> Tensor:
    """[N, C, C, 3] uint8. A photo that is named several times is decoded once."""
    squares = {}
    for photo in photos:
        if id(photo) not in squares:
            try:
                squares[id(photo)] = frame.cut(photo.open())[0]
            except Unreadable as fault:
                name = photo.source.path if isinstance(photo.source, File) else "given"
                raise PipelineError(f"The photo {name} must be opened again, and cannot be: {fault}.") from fault
    return torch.from_numpy(np.stack([squares[id(photo)] for photo in photos]))


class CropEncoder:
    def __init__(self, recorded: Backbone, find: Callable[[], Backbone], precision: str, hardware: Hardware) -> None:
        """`find` says where the weights now are. It is called only if a crop has to be encoded."""
        self._recorded, self._int8 = recorded, precision == "int8"
        self._models = Models(hardware, int8=self._int8)
        self._encoder = Frozen(recorded.identity, lambda: load_image_encoder(find()))
        self.size, self.frame = recorded.frame.size, Frame(ZOOM * recorded.frame.size)

    @cached_property
    def recipe(self) -> dict[str, object]:
        precision = "int8" if self._int8 else self._models.hardware.frozen_precision
        return {"stage": CROPS, "version": 1, "backbone": self._recorded.identity, "precision": precision}

    def __call__(self, source: FeatureSource, places: Sequence[int], boxes: Tensor) -> Tensor:
        """[N, D] for `rounded` boxes [N, 4], each in the photo at one of a source's `places`."""
        by_place = {place: source.photo(place) for place in places}
        photos, boxes = [by_place[place] for place in places], boxes.cpu()
        if isinstance(source, ShardSource):
            vectors = self._through_cache(source, places, photos, boxes)
        else:
            vectors = self._encode(photos, boxes)
        return vectors.float().to(self._models.hardware.device)

    def _through_cache(self, source: ShardSource, places: Sequence[int], photos: list[Photo], boxes: Tensor) -> Tensor:
        digests = (source.dataset.digests[source.rows[place]] for place in places)
        keys = [digest[:CROP_DIGEST] + bytes(box).hex() for digest, box in zip(digests, (boxes * STEPS).int().tolist())]
        shards, found = source.cache.shard_set(f"{CROPS}-{digest_value(self.recipe)[:16]}"), dict[str, Tensor]()
        if held := [key for key in keys if key in shards]:
            found |= zip(held, torch.from_numpy(shards.rows(held).read("pooled")))
        lacking = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        for start in range(0, len(lacking), SHARD_SIZE):
            rows = lacking[start : start + SHARD_SIZE]
            new, vectors = [keys[row] for row in rows], self._encode([photos[row] for row in rows], boxes[rows])
            found |= zip(new, vectors)
            with suppress(Unwritable, PermissionError), source.cache.writing():  # Keeping them only saves time.
                shards.create(self.recipe)
                write_shard(shards.folder, new, {"pooled": vectors.numpy()})
        return torch.stack([found[key] for key in keys])

    def _encode(self, photos: Sequence[Photo], boxes: Tensor) -> Tensor:
        hardware, parts = self._models.hardware, []
        for start in range(0, len(photos), AT_ONCE):
            rows = slice(start, start + AT_ONCE)
            with hardware.fast_products():
                pixels = hardware.put(cut(canvases(photos[rows], self.frame), boxes[rows], self.size))
            # There is one int8 graph, and it gives the patches too.
            parts.append(self._models.run(self._encoder, pixels, [], self._int8)[0][:, 0].half().cpu())
        vectors = torch.cat(parts)
        check_finite([(f"crops of {self._recorded.name}", vectors.isfinite().all())])
        return vectors
