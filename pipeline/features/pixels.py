"""The features of new photos, through the very extractors that filled a cache."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from pipeline.config import Config
from pipeline.data.images import MAX_BYTES, Unreadable, list_images
from pipeline.data.maps import match_maps
from pipeline.encoders.backbones import find_again
from pipeline.features.dataset import CachedDataset
from pipeline.features.graph import (
    Batch,
    Extractor,
    File,
    Models,
    Photo,
    Prepared,
    Reader,
    check_finite,
    default_batch_size,
    prepare,
    upstream,
)
from pipeline.features.plan import format_1_ids, make_plan
from pipeline.features.source import Features, FeatureSource, FeatureSpec, decode
from pipeline.features.tokens import Encoding, Pixels, Pooled
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores

Picture = str | os.PathLike[str] | Image.Image | bytes | IO[bytes] | np.ndarray
MapFolders = Mapping[str, Path | str | None]
"""Folders of the user's own maps, under `masks` and `depth`."""
IMPORTED = {"masks": ("masks", "--masks"), "depth": ("depth maps", "--depth-maps")}


def expand(images: Picture | Iterable[Picture]) -> Iterator[Picture]:
    """One picture or many, with each folder standing for the photos in it."""
    single = isinstance(images, str | os.PathLike | Image.Image | bytes | bytearray | memoryview) or hasattr(
        images, "read"
    )
    single |= isinstance(images, np.ndarray) and images.dtype.kind not in "UO" and images.ndim < 4
    for image in [images] if single else images:  # type: ignore[union-attr]
        if isinstance(image, np.ndarray):
            yield _frame(image)
        elif not (isinstance(image, str | os.PathLike) and os.path.isdir(image)):
            yield image  # type: ignore[misc]
        elif found := list_images(os.fspath(image)):
            yield from found
        else:
            raise PipelineError(f"There is no photo in the folder {image}.")


def _frame(pixels: np.ndarray) -> Image.Image:
    """It is copied at once, since a camera may fill the same array again."""
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise PipelineError(
            f"A frame is uint8 of shape [height, width, 3] in RGB, not {pixels.dtype} {list(pixels.shape)}."
        )
    return Image.fromarray(pixels.copy())


def picture_name(picture: Picture, place: int) -> str:
    if isinstance(picture, str | os.PathLike):
        return os.fspath(picture)
    name = getattr(picture, "filename", None) or getattr(picture, "name", None)
    return name if name and isinstance(name, str) else f"image {place}"


def _as_photo(picture: Picture) -> Photo:
    if isinstance(picture, str | os.PathLike):
        return Photo(File(os.path.abspath(picture)))
    if isinstance(picture, Image.Image):
        return Photo(picture)
    content = picture.read(MAX_BYTES + 1) if hasattr(picture, "read") else picture
    if not isinstance(content, bytes | bytearray | memoryview):
        raise PipelineError(
            f"A photo is a path, bytes, a binary file, a PIL image or an array, not {type(content).__name__}."
        )
    return Photo(bytes(content))


class PhotoEncoder:
    """Loads only the models that the wanted features depend on, and keeps them."""

    def __init__(self, dataset: CachedDataset, configs: Sequence[Config], hardware: Hardware) -> None:
        self.dataset, self.configs, self.hardware = dataset, configs, hardware
        self.models = [Models(hardware, int8=features.precision == "int8") for features in dataset]
        self._extractors: dict[FeatureSpec, Extractor] = {}

    def source(self, pictures: Sequence[Picture], maps: MapFolders | None = None) -> "PixelSource":
        return PixelSource(self, list(map(_as_photo, pictures)), maps or {})

    def extractor(self, spec: FeatureSpec) -> Extractor:
        if not self._extractors:
            precision = "int8" if self.models[spec.backbone].int8 else self.hardware.frozen_precision
            self.hardware.announce(self.configs[0].compute.device, precision)
        if spec not in self._extractors:
            self._extractors[spec] = self._plan(spec)
        return self._extractors[spec]

    def _plan(self, spec: FeatureSpec) -> Extractor:
        features, config = self.dataset[spec.backbone], self.configs[spec.backbone]
        backbone = find_again(features.backbone, config.backbone)
        if spec == FeatureSpec(spec.backbone):
            return Pooled(Encoding(backbone, Pixels(backbone.frame), features.precision))
        config = config.updated({"views": ["original", spec.view], "precision": features.header.settings.precision})
        plan = make_plan(config, backbone, features.precision, format_1=not features.header.precision)
        wanted, extractor = features.header.shelves[spec.extractor], plan.get(spec.extractor)
        older = format_1_ids(config, backbone, features.precision, plan)
        if not extractor or wanted not in (extractor.id, older[extractor.id]):
            raise PipelineError(
                f"{spec.extractor} would not be made as in training: the weights or settings behind it differ. "
                "The run's own are in its config.yaml."
            )
        return extractor


@dataclass
class PixelSource(FeatureSource):
    """A picture that cannot be read is left out of the features, and noted in `faults` under its place."""

    encoder: PhotoEncoder
    photos: list[Photo]
    maps: MapFolders
    faults: dict[int, Unreadable] = field(default_factory=dict)

    def stream(self, specs: Collection[FeatureSpec], size: int = 64) -> Iterator[Features]:
        encoder = self.encoder
        extractors = {spec: encoder.extractor(spec) for spec in specs}
        readers = [each for each in upstream(extractors.values()).values() if isinstance(each, Reader)]
        photos = self._photos({name for each in extractors.values() for name in each.imports})
        backbones = [features.backbone for features in encoder.dataset]
        usual = default_batch_size(encoder.hardware, backbones, int8=all(models.int8 for models in encoder.models))
        size = min(size, encoder.configs[0].compute.batch_size or usual)

        def ready(photo: Photo | Unreadable) -> Prepared | Unreadable:
            return photo if isinstance(photo, Unreadable) else prepare(photo, readers)

        # PIL images are decoded lazily, which two threads must not do to one image at once.
        lazy = any(isinstance(photo.source, Image.Image) for photo in self.photos)
        with ThreadPoolExecutor(1 if lazy else min(cores(), 8)) as pool:
            for start in range(0, len(photos), size):
                results = list(pool.map(ready, photos[start : start + size]))
                self.faults |= {start + i: result for i, result in enumerate(results) if isinstance(result, Unreadable)}
                if prepared := [result for result in results if not isinstance(result, Unreadable)]:
                    yield self._features(extractors, prepared)

    def photo(self, place: int) -> Photo:
        return [photo for given, photo in enumerate(self.photos) if given not in self.faults][place]

    def _features(self, extractors: Mapping[FeatureSpec, Extractor], prepared: Sequence[Prepared]) -> Features:
        features: Features = {}
        for place, models in enumerate(self.encoder.models):
            own = {spec: each for spec, each in extractors.items() if spec.backbone == place}
            batch = Batch(models, list(own.values()), prepared)
            features |= {spec: decode(spec, batch[each], models.hardware) for spec, each in own.items()}
            check_finite(batch.finite)
        return features

    def _photos(self, imported: Collection[str]) -> list[Photo | Unreadable]:
        own = self.photos
        photos: list[Photo | Unreadable] = list(own)
        for name, (kind, flag) in IMPORTED.items():
            folder = self.maps.get(name)
            if name not in imported:
                if folder:
                    raise PipelineError(f"This run does not read {kind} of your own. Leave {flag} out.")
                continue
            paths = [photo.source.path for photo in own if isinstance(photo.source, File)]
            if not folder:
                # The training folder serves only the training photos: a new 1.jpg must not get the old one's map.
                folder = getattr(self.encoder.configs[0], name).folder
                paths = sorted(set(paths) & set(self.encoder.dataset.manifest.images))
            found = match_maps(str(folder), paths, kind) if paths else {}
            for index, photo in enumerate(own):
                if isinstance(photo.source, File) and photo.source.path in found:
                    photo.maps[name] = File(found[photo.source.path])
                else:
                    photos[index] = Unreadable(f"the run was trained on imported {kind}; give this file's with {flag}")
        return photos
